import shutil

import accelerate
import torch
import transformers

from petastorm_repeat import EpochValidator, make_reader
from petastorm_repeat.accelerate import prepare_loader
from petastorm_repeat.pytorch import ReaderDataset, make_parquet_loader
from petastorm_repeat.transformers import Trainer
from tests.support.trainers.run import EPOCHS, ROWS, real_ids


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


def on_accelerate(run):
    accelerator, model = accelerate.Accelerator(cpu=True), Model()
    loader = prepare_loader(accelerator, make_parquet_loader(run.url, run.batch_size, **run.options))
    model, steps = accelerator.prepare(model), []
    if run.checkpoint:
        accelerator.load_state(run.checkpoint)
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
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
    return transformers.TrainingArguments(str(folder), use_cpu=True, **sizes, **options)


def on_trainer(run, dataset=None, **options):
    dataset = dataset or make_parquet_loader(run.url, run.batch_size, **run.options)
    args = arguments(run.folder, run.batch_size, save_strategy="no" if run.checkpoint else "steps", **options)
    checks = [EpochValidator("id", run.url, keep="digest").trainer_callback("raise")]
    trainer = Trainer(model := Model(), args, train_dataset=dataset, callbacks=checks)
    trainer.train(run.checkpoint and str(run.checkpoint))
    for step in range(trainer.state.global_step) if run.rank == 0 else ():
        if path := run.saves(step):
            shutil.copytree(run.folder / f"checkpoint-{step}", path)
    return model.steps


def evaluating(run):
    for dispatches in (True, False):
        dataset = ReaderDataset(make_reader(run.url, shuffle_row_groups=False))
        args = arguments(run.folder, run.batch_size, accelerator_config={"dispatch_batches": dispatches})
        predicted = Trainer(Model(), args).predict(dataset).predictions[-1].tolist()
        assert predicted == list(range(ROWS)), (dispatches, predicted)
    return []


def prepared(run, reader, **options):
    configuration = accelerate.DataLoaderConfiguration(**options)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
    loader = accelerator.prepare(torch.utils.data.DataLoader(ReaderDataset(reader), run.batch_size))
    return list(map(real_ids, loader))


TRAINERS = {
    "accelerate": on_accelerate,
    "trainer": on_trainer,
    "evaluating": evaluating,
    "sharded twice by trainer": lambda run: on_trainer(run, ReaderDataset(run.reader())),
    "sharded twice on each rank": lambda run: prepared(run, run.reader(), dispatch_batches=False),
    "divided by accelerate": lambda run: prepared(run, make_reader(run.url)),
    "divided with no seed": lambda run: prepared(run, make_reader(run.url), dispatch_batches=False),
}
MOVES = {name: [(2, 2)] for name in list(TRAINERS)[2:]}
