from functools import partial

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torchdata.stateful_dataloader import StatefulDataLoader

from petastorm_repeat import make_reader
from petastorm_repeat.predicates import in_lambda
from petastorm_repeat.pytorch import DataLoader, InMemBatchedDataLoader, ReaderDataset, make_parquet_loader
from tests.support.trainers.run import EPOCHS, PAIRS, ROWS, SAVED_IN_PAIRS, STEPS, real_ids


class Model(lightning.LightningModule):
    def __init__(self, run, has_schedule):
        super().__init__()
        self.has_schedule = has_schedule
        self.layer, self.steps, self.run, self.validated = torch.nn.Linear(1, 1), [], run, []

    def training_step(self, batch):
        self.steps.append(real_ids(batch))
        return self.layer(batch["id"][:, None].float()).square().mean()

    def validation_step(self, batch):
        self.validated += real_ids(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.0)
        if not self.has_schedule:
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-9, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_train_batch_end(self, *_):
        if path := self.run.saves(len(self.steps)):
            self.trainer.save_checkpoint(path)

    def on_train_epoch_end(self):
        if path := self.run.saves_after(self.current_epoch):
            self.trainer.save_checkpoint(path)


def trainer_for(run, **options):
    ddp = DDPStrategy(cluster_environment=LightningEnvironment()) if run.ranks > 1 else "auto"
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu",
        devices=run.ranks,
        strategy=ddp,
        max_epochs=EPOCHS,
        enable_checkpointing=False,
        **quiet,
        **options,
    )


def fit(run, loader, held_out=None, has_schedule=False, **options):
    trainer_for(run, **options).fit(
        model := Model(run, has_schedule), loader, held_out, ckpt_path=run.checkpoint
    )
    if held_out and model.validated:
        last = [None] * run.ranks
        last[run.rank] = model.validated[-held_out.reader.num_rows :]
        if run.ranks > 1:
            torch.distributed.all_gather_object(last, last[run.rank])
        assert sorted(i for ids in last for i in ids) == list(range(ROWS))
    return model.steps


def paired(pair, run):
    options = {
        "accumulate_grad_batches": 2 if "accumulating" in pair else 1,
        "limit_train_batches": 3 if "limited" in pair else None,
        "has_schedule": "scheduled" in pair,
    }
    if "evaluating" in pair:
        options |= {"held_out": make_parquet_loader(run.url, run.batch_size), "val_check_interval": 2}
    return fit(run._replace(saved=SAVED_IN_PAIRS), make_parquet_loader(run.url, run.batch_size), **options)


def predicting(run):
    class Predicting(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def predict_step(self, batch):
            return batch

    loader = make_parquet_loader(
        run.url, run.batch_size, collate_fn=lambda rows: [int(r["id"]) for r in rows]
    )
    return trainer_for(run).predict(Predicting(), loader)


def released(run, **options):
    return DataLoader(run.reader(virtual_shards=None, **options), run.batch_size)


def stateful(reader, run, workers=0):
    return StatefulDataLoader(ReaderDataset(reader, run.batch_size), batch_size=None, num_workers=workers)


UNCOUNTED = {"predicate": in_lambda(["id"], lambda i: i >= 0), "shard_remainder": "keep"}
TRAINERS = {
    "loader": lambda run: fit(run, make_parquet_loader(run.url, run.batch_size, **run.options)),
    "released": lambda run: fit(run, DataLoader(run.reader(), run.batch_size)),
    "stateful": lambda run: fit(run, stateful(run.reader(), run)),
    "stateful with workers": lambda run: fit(run, stateful(run.reader(), run, 2)),
    "plain shards": lambda run: fit(run, released(run, reshard_each_epoch=True)),
    "in memory": lambda run: fit(
        run, InMemBatchedDataLoader(make_reader(run.url, seed=0), run.batch_size, shuffle=True)
    ),
    "unknown length": lambda run: fit(run, released(run, **UNCOUNTED)),
    "endless": lambda run: fit(run, released(run, num_epochs=None), max_steps=EPOCHS * STEPS),
    "wrapped": lambda run: fit(
        run, torch.utils.data.DataLoader(ReaderDataset(run.reader(), run.batch_size), None)
    ),
    "predicting": predicting,
    **{pair: partial(paired, pair) for pair in PAIRS},
    "validating": lambda run: [
        fit(run._replace(checkpoint=None), released(run), each, limit_train_batches=1)[0]
        for each in (released(run), make_parquet_loader(run.url, 12))
    ],
}
MOVES = {name: [(2, 2)] for name in ("plain shards", "wrapped", "predicting")}
MOVES |= {
    name: [(1, 1)]
    for name in ("in memory", "unknown length", "endless", "validating", "stateful with workers")
}
MOVES |= {pair: [(1, 2), (2, 1)] for pair in PAIRS}
