import shutil
from functools import partial

import accelerate
import torch
import transformers

from petastorm_repeat import EpochValidator, make_reader, mix
from petastorm_repeat.accelerate import prepare_loader
from petastorm_repeat.pytorch import ReaderDataset, make_parquet_loader
from petastorm_repeat.transformers import Trainer
from tests.support.cpu_checkpoints import allow_resuming_on_several_cpus
from tests.support.trainers.run import EPOCHS, PAIRS, ROWS, SAVED_IN_PAIRS, real_ids

allow_resuming_on_several_cpus()


class Model(torch.nn.Module):
    """It notes the rows from which a gradient comes back."""

    def __init__(self):
        super().__init__()
        self.weight, self.steps = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, id):
        losses = self.weight * torch.ones(len(id))
        if self.training:
            losses.register_hook(lambda gradient: self.steps.append(id[gradient != 0].tolist()))
        return {"loss": losses.mean(), "logits": id}


def on_accelerate(run, accumulated=1):
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulated), Model()
    loader = prepare_loader(accelerator, make_parquet_loader(run.url, run.batch_size, **run.options))
    model, steps = accelerator.prepare(model), []
    if run.checkpoint:
        accelerator.load_state(run.checkpoint)
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["id"])["loss"])
            steps.append(real_ids(batch))
            if path := run.saves(len(steps)):
                accelerator.save_state(path)
        if path := run.saves_after(epoch):
            accelerator.save_state(path)
    return steps


def arguments(folder, batch_size, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "dataloader_pin_memory": False}
    options = {"num_train_epochs": EPOCHS, "save_steps": 1, **quiet, **options}
    sizes = {"per_device_train_batch_size": batch_size, "per_device_eval_batch_size": batch_size}
    return transformers.TrainingArguments(str(folder), use_cpu=True, **sizes | options)


class KeepCheckpoints(transformers.TrainerCallback):
    def __init__(self, run, model):
        self.run, self.model = run, model

    def on_save(self, args, state, control, **_):
        if self.run.rank == 0 and (path := self.run.saves(len(self.model.steps))):
            self.kept.append((self.run.folder / f"checkpoint-{state.global_step}", path))

    def on_train_begin(self, *_, **__):
        self.kept = []

    def on_train_end(self, *_, **__):
        for checkpoint, path in self.kept:
            shutil.copytree(checkpoint, path)


def on_trainer(run, dataset=None, held_out=None, **options):
    dataset = dataset or make_parquet_loader(run.url, run.batch_size, **run.options)
    args = arguments(run.folder, run.batch_size, save_strategy="no" if run.checkpoint else "steps", **options)
    model = Model()
    callbacks = [
        EpochValidator("id", run.url, keep="digest").trainer_callback("raise"),
        KeepCheckpoints(run, model),
    ]
    trainer = Trainer(model, args, train_dataset=dataset, eval_dataset=held_out, callbacks=callbacks)
    trainer.train(run.checkpoint and str(run.checkpoint))
    return model.steps


def paired(pair, run):
    options = {"gradient_accumulation_steps": 2 if "accumulating" in pair else 1}
    if "limited" in pair:
        options["max_steps"] = 7 if "accumulating" in pair else 12
    if "scheduled" in pair:
        options |= {"lr_scheduler_type": "cosine", "warmup_steps": 2}
    loader = make_parquet_loader(run.url, run.batch_size)
    if "evaluating" in pair:
        options |= {"held_out": loader, "eval_strategy": "steps", "eval_steps": 2}
    return on_trainer(run._replace(saved=SAVED_IN_PAIRS), loader, **options)


class Scoring(torch.nn.Linear):
    def forward(self, id, labels):
        return {"loss": id.double().mean(), "logits": id}


def with_labels(rows):
    return dict.fromkeys(["id", "labels"], torch.tensor([row["id"] for row in rows]))


def evaluating(run):
    for dispatches in (True, False):
        dataset = ReaderDataset(make_reader(run.url, shuffle_rows=True))
        args = arguments(run.folder, run.batch_size, accelerator_config={"dispatch_batches": dispatches})
        predicted = Trainer(Model(), args).predict(dataset).predictions[-1].tolist()
        assert predicted == list(range(ROWS)), (dispatches, predicted)
    for size in (1, 5, run.batch_size):
        trainer = Trainer(Scoring(1, 1), arguments(run.folder, run.batch_size))
        predicted = trainer.predict(loader := make_parquet_loader(run.url, size, collate_fn=with_labels))
        assert predicted.predictions.tolist() == predicted.label_ids.tolist() == list(range(ROWS)), predicted
        assert abs(trainer.evaluate(loader)["eval_loss"] - (ROWS - 1) / 2) < 1e-9
    return []


def gathering(run):
    accelerator = accelerate.Accelerator(cpu=True)
    loader = prepare_loader(accelerator, make_parquet_loader(run.url, run.batch_size))
    gathered = [
        accelerator.gather_for_metrics((batch["id"], batch["id"].sum()))[0].tolist() for batch in loader
    ]
    return gathered if run.rank == 0 else [[] for _ in gathered]


def unsharded_mixture(run):
    return on_trainer(
        run, make_parquet_loader(mix({"a": make_reader(run.url, shuffle_rows=True)}, {"a": 1}), 12)
    )


def prepared(run, reader, trains=False, **options):
    configuration = accelerate.DataLoaderConfiguration(**options)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
    loader = accelerator.prepare(torch.utils.data.DataLoader(ReaderDataset(reader), run.batch_size))
    optimizer, steps = torch.optim.SGD(Model().parameters(), 0.0), []
    for batch in loader:
        steps.append(real_ids(batch))
        if trains:
            optimizer.step()
    return steps


TRAINERS = {
    "accelerate": on_accelerate,
    "trainer": on_trainer,
    **{pair: partial(paired, pair) for pair in PAIRS},
    "accelerate, accumulating": partial(on_accelerate, accumulated=4),
    "evaluating": evaluating,
    "gathering": gathering,
    "batches of one": lambda run: on_trainer(
        run._replace(saved={}),
        make_parquet_loader(run.url, 1),
        per_device_train_batch_size=1,
        num_train_epochs=1,
        save_steps=99,
    ),
    "unsharded mixture": unsharded_mixture,
    "split batches": lambda run: on_trainer(run, accelerator_config={"split_batches": True}),
    "filled by trainer": lambda run: on_trainer(run, ReaderDataset(make_reader(run.url, seed=0))),
    "sharded twice by trainer": lambda run: on_trainer(
        run, ReaderDataset(run.reader()), dataloader_drop_last=True
    ),
    "sharded twice on each rank": lambda run: prepared(run, run.reader(), dispatch_batches=False),
    "divided by accelerate": lambda run: prepared(run, make_reader(run.url)),
    "filled by accelerate": lambda run: prepared(
        run, make_reader(run.url, seed=0), trains=True, dispatch_batches=False
    ),
    "divided with no seed": lambda run: prepared(run, make_reader(run.url), dispatch_batches=False),
}
MOVES = {name: [(2, 2)] for name in list(TRAINERS)[2:]}
MOVES |= {name: [(1, 2), (2, 1)] for name in [*PAIRS, "accelerate, accumulating"]}
