import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torchdata.stateful_dataloader import StatefulDataLoader

from petastorm_repeat import make_reader
from petastorm_repeat.predicates import in_lambda
from petastorm_repeat.pytorch import DataLoader, InMemBatchedDataLoader, ReaderDataset, make_parquet_loader
from tests.support.trainers.run import EPOCHS, ROWS, STEPS, real_ids


class Model(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.layer, self.steps, self.run, self.validated = torch.nn.Linear(1, 1), [], run, []

    def training_step(self, batch):
        self.steps.append(real_ids(batch))
        return self.layer(batch["id"][:, None].float()).square().mean()

    def validation_step(self, batch):
        self.validated += real_ids(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)

    def on_train_batch_end(self, *_):
        if path := self.run.saves(self.global_step):
            self.trainer.save_checkpoint(path)

    def on_train_epoch_end(self):
        if path := self.run.saves_after(self.current_epoch):
            self.trainer.save_checkpoint(path)


def fit(run, loader, held_out=None, **options):
    ddp = DDPStrategy(cluster_environment=LightningEnvironment()) if run.ranks > 1 else "auto"
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=run.ranks,
        strategy=ddp,
        max_epochs=EPOCHS,
        enable_checkpointing=False,
        **quiet,
        **options,
    )
    trainer.fit(model := Model(run), loader, held_out, ckpt_path=run.checkpoint)
    assert not held_out or sorted(model.validated[-ROWS:]) == list(range(ROWS))
    return model.steps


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
    "stateful of unknown length": lambda run: fit(
        run._replace(checkpoint=None),
        stateful(run.reader(virtual_shards=None, **UNCOUNTED), run),
        max_steps=1,
    ),
    "validating": lambda run: [
        fit(run._replace(checkpoint=None), released(run), each, limit_train_batches=1)[0]
        for each in (released(run), make_parquet_loader(run.url, 12))
    ],
    "unsharded": lambda run: fit(run, DataLoader(make_reader(run.url), 12), max_steps=1),
}
MOVES = {"plain shards": [(2, 2)], "unsharded": [(2, 2)], "stateful with workers": [(1, 1)]}
MOVES |= {
    name: [(1, 1)]
    for name in ("in memory", "unknown length", "endless", "validating", "stateful of unknown length")
}
