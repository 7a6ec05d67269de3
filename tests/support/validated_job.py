"""Runs Lightning and Trainer with the validator's callbacks, and writes each rank's report.

Usage: URL FOLDER PORT STAGES, a JSON list of [number of ranks, a dict from each run's name to its options].
"""

import json
import logging
import os
import sys
import warnings
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from transformers import Trainer, TrainingArguments

from petastorm_repeat import EpochValidator, make_batch_reader
from petastorm_repeat._validation.frameworks import steps
from petastorm_repeat.pytorch import ReaderDataset, make_parquet_loader
from tests.support.cpu_checkpoints import allow_resuming_on_several_cpus

ROWS, GLOBAL_BATCH, EPOCHS = 53, 12, 2


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch.pop("id")[:, None].float()).square().mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


class Model(torch.nn.Module):
    """It does not take the key."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def forward(self, x, labels):
        return {"loss": (self.layer(x[:, None].float()) - labels[:, None]).square().mean()}


def in_lightning(url, out, ranks, checkpoint, callback, drop_last=False, unsharded=False, **options):
    saving = [
        ModelCheckpoint(out, "checkpoint-{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(out, "checkpoint-end{epoch}", save_top_k=-1),
    ]
    for each in saving:
        each.auto_insert_metric_name = False
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=DDPStrategy(cluster_environment=LightningEnvironment()) if ranks > 1 else "auto",
        max_epochs=EPOCHS,
        logger=False,
        use_distributed_sampler=not unsharded,
        callbacks=[*saving, *callback("lightning_callback")],
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    loader = make_parquet_loader(url, GLOBAL_BATCH // ranks, drop_last=drop_last)
    if unsharded:
        loader = torch.utils.data.DataLoader([{"id": i, "labels": i % 2} for i in range(ROWS)], 6)
    held_out = torch.utils.data.DataLoader([{"id": 0, "labels": 0}] * 2)
    trainer.fit(Module(), loader, held_out, ckpt_path=checkpoint and f"{checkpoint}.ckpt")


def in_trainer(url, out, ranks, checkpoint, callback, rows=ROWS, reader=False, **options):
    listed = [{"id": i, "x": i, "labels": i % 2} for i in range(rows)]
    defaults = {"remove_unused_columns": False, "per_device_train_batch_size": GLOBAL_BATCH // ranks}
    arguments = TrainingArguments(
        out,
        num_train_epochs=EPOCHS,
        learning_rate=0.0,
        save_steps=1,
        eval_strategy="epoch",
        use_cpu=True,
        ddp_backend="gloo" if ranks > 1 else None,
        report_to=[],
        disable_tqdm=True,
        **defaults | options,
    )
    dataset = ReaderDataset(make_batch_reader(url, seed=0)) if reader else listed
    callbacks = callback("trainer_callback")
    trainer = Trainer(Model(), arguments, train_dataset=dataset, eval_dataset=listed[:4], callbacks=callbacks)
    trainer.train(checkpoint)


def run(url, folder, rank, ranks, name, resume=None, keep="digest", on_fault="warn", checked=True, **options):
    share = (rank, ranks) if options.pop("share", False) else None
    expected = range(options["rows"]) if "rows" in options else url
    if options.pop("expect_shard", False):
        shard = {"cur_shard": rank, "shard_count": ranks, "shard_remainder": "drop"}
        expected = make_batch_reader(url, batch_size=GLOBAL_BATCH // ranks, drop_final_batch=True, **shard)
    validator = EpochValidator("id", expected, label="labels", keep=keep, share=share)
    train = in_lightning if name.startswith("lightning") else in_trainer

    def callback(method):
        return [getattr(validator, method)(on_fault)] if checked else []

    error = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            train(url, folder / name, ranks, resume and str(folder / resume), callback, **options)
        except (AssertionError, ValueError) as raised:
            error = str(raised)
    told = [str(each.message) for each in caught if "Not exact" in str(each.message)]
    result = {"error": error, "warnings": told, **validator.report().to_dict()}
    (folder / f"{name}-{rank}.json").write_text(json.dumps(result))


def work(rank, url, folder, ranks, port, runs):
    if ranks > 1:
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks)
        )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    allow_resuming_on_several_cpus()
    logging.disable(logging.WARNING)
    steps._STEPS_PER_EXCHANGE = 2
    for name, options in runs.items():
        run(url, folder, rank, ranks, name, **options)


if __name__ == "__main__":
    url, folder, port, stages = sys.argv[1:]
    for ranks, runs in json.loads(stages):
        arguments = (url, Path(folder), ranks, port, runs)
        torch.multiprocessing.start_processes(work, arguments, ranks, start_method="fork")
