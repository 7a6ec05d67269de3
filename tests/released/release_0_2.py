"""Orders, states and trainers' checkpoints of release 0.2.0. Run this module there to record missing ones."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import petastorm_repeat
from petastorm_repeat import mix
from petastorm_repeat.ngram import NGram
from petastorm_repeat.pytorch import DataLoader, make_parquet_loader
from tests.released.orders import iterations, loops, workers
from tests.released.readers import NOT_THIRDS, WINDOW
from tests.released.samples import PLAIN, ROOT, add, batches, flat, read, rows
from tests.released.states import HandedOver, Resumed

SAMPLES = ROOT / "tests" / "samples" / "v0_2_0"
TABLE = str(SAMPLES / "table")


def loader(size=4, url=PLAIN, fields=("id",), **options):
    return make_parquet_loader(url, size, schema_fields=list(fields), **options)


def mixture(make=rows, weight=3, **options):
    options = {
        "schema_fields": ["id"],
        "seed": 3 if "virtual_shards" in options else None,
        **WINDOW,
        **options,
    }
    readers = {"all": make(**options), "some": make(predicate=NOT_THIRDS, **options)}
    return mix(readers, {"all": 1, "some": weight}, rows_per_epoch=45)


def mixture_loader(**shard):
    return make_parquet_loader(mixture(virtual_shards=4, shard_remainder="pad", **shard), 4)


def series(overlap=True, seed=3, shuffle=WINDOW, cur_shard=None, shard_count=None, **options):
    ngram = NGram({0: ["id"], 2: ["id"]}, 3, "id", overlap, **options)
    return rows(schema_fields=ngram, seed=seed, cur_shard=cur_shard, shard_count=shard_count, **shuffle)


def series_loader(**options):
    return DataLoader(series(**options), 4)


bucketed = partial(loader, fields=("id", "tokens"), bucket_by="tokens", pad_value=0)
LOADERS = {
    "loader": loader,
    "loader, seed and window": partial(loader, seed=7, shuffle_buffer_size=100, virtual_shards=6),
    "loader, unshuffled": partial(loader, shuffle=False),
    "loader, drop_last": partial(loader, drop_last=True),
    "loader, batches of one": partial(loader, 1),
    "loader, predicate": partial(loader, predicate=NOT_THIRDS),
    "loader, bucketed": bucketed,
    "loader, bucketed, drop_last": partial(bucketed, drop_last=True),
    "loader, table": partial(loader, url=TABLE),
    "loader, mixture": mixture_loader,
}
READERS = {
    "mixture": mixture,
    "mixture, virtual shards": partial(mixture, virtual_shards=4, num_epochs=2),
    "mixture of batches": partial(mixture, batches, batch_size=3, virtual_shards=2, shard_remainder="drop"),
    "table": partial(rows, TABLE, seed=3, **WINDOW),
    "table, version 0, virtual shards": partial(rows, TABLE, seed=3, table_version=0, virtual_shards=4),
    "NGram in row groups": partial(series, span_row_groups=False),
    "NGram, spanning": partial(series, span_row_groups=True),
    "NGram, spanning, no overlap": partial(series, False, span_row_groups=True),
    "NGram, group_by": partial(series, span_row_groups=False, group_by="label"),
    "NGram, spanning, group_by": partial(series, span_row_groups=True, group_by="label"),
}


def real_rows(make, count):
    """Each rank's rows in two epochs, without padding and however they are cut into batches."""
    return [[[i for i in flat(epoch) if i >= 0] for epoch in loops(each)] for each in workers(make, count)]


def rows_of_readers(make, count):
    return [iterations(each) for each in workers(make, count)]


ORDERS = {
    **{
        f"{name}, {count} ranks": partial(order, make, count)
        for order, cases in [(real_rows, LOADERS), (rows_of_readers, READERS)]
        for name, make in cases.items()
        for count in (1, 2)
    },
    "loader, 3 ranks": partial(real_rows, loader, 3),
}


@dataclass(frozen=True)
class OneForAll:
    """The last of `before` ranks saves in the second epoch, and `after` ranks go on from its state."""

    make: object
    before: int
    steps: int | None
    after: int

    def save(self):
        last = workers(self.make, self.before)[-1]
        read(last)
        batches = iter(last)
        read(batches, self.steps)
        return last.state_dict()

    def resume(self, state):
        return [loops(each) for each in workers(self.make, self.after, state)]


STATES = {
    **{
        f"{name}, {before} to {after}": OneForAll(make, before, 2, after)
        for name, make in LOADERS.items()
        for before, after in [(1, 1), (2, 2), (1, 2), (2, 1)]
        if before == after or not ("bucketed" in name or ("unshuffled" in name and after > before))
    },
    "loader, before a step of padding": OneForAll(partial(loader, 29), 2, 1, 2),
    "loader, after the last batch": OneForAll(loader, 2, 8, 2),
    "loader, ended": OneForAll(loader, 2, None, 2),
    **{name: Resumed(make, 7) for name, make in READERS.items()},
    **{f"{name}, 2 to 1": HandedOver(READERS[name], [[5, 3]], 1) for name in ("table", "NGram, spanning")},
    "NGram with its defaults": Resumed(series, 7),
    "NGram with its defaults, loader": Resumed(series_loader, 2, loops),
}


def lightning(make, folder, checkpoint=None):
    """The ids of each step of two epochs. With no checkpoint, it saves those of LIGHTNING_SAVES."""
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.steps = torch.nn.Linear(1, 1), []

        def training_step(self, batch):
            self.steps.append(batch["id"].tolist())
            return self.layer(batch["id"][:, None].float()).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

        def on_train_batch_end(self, *_):
            if not checkpoint and self.global_step in (2, 5):
                self.trainer.save_checkpoint(folder / f"step-{self.global_step}")

        def on_train_epoch_end(self):
            if not checkpoint and self.current_epoch == 0:
                self.trainer.save_checkpoint(folder / "epoch-5")

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, enable_checkpointing=False, **quiet)
    trainer.fit(model := Model(), make(), ckpt_path=checkpoint)
    return model.steps


def trainer(folder, checkpoint=None):
    from petastorm_repeat.transformers import Trainer
    from tests.support.trainers.on_hugging_face import Model, arguments

    args = arguments(folder, 12, num_train_epochs=2, save_strategy="no" if checkpoint else "steps")
    Trainer(model := Model(), args, train_dataset=loader(12)).train(checkpoint and str(checkpoint))
    return model.steps


def accelerate(folder, checkpoint=None):
    from accelerate import Accelerator

    from petastorm_repeat.accelerate import prepare_loader

    accelerator, steps = Accelerator(cpu=True), []
    prepared = prepare_loader(accelerator, loader(12))
    if checkpoint:
        accelerator.load_state(checkpoint)
    for epoch in range(prepared.epoch, 2):
        prepared.set_epoch(epoch)
        for batch in prepared:
            steps.append(batch["id"].tolist())
            if not checkpoint:
                accelerator.save_state(folder / f"step-{len(steps)}")
    return steps


LIGHTNING_SAVES = ["step-2", "step-5", "epoch-5"]
# Each checkpoint's name ends in the number of steps before it.
CHECKPOINTS = {
    "lightning": (partial(lightning, partial(loader, 12)), LIGHTNING_SAVES),
    "lightning_data_loader": (
        partial(lightning, lambda: DataLoader(rows(schema_fields=["id"], seed=1, **WINDOW), 12)),
        LIGHTNING_SAVES,
    ),
    "trainer": (trainer, ["checkpoint-2", "checkpoint-5"]),
    "accelerate": (accelerate, ["step-2"]),
}


def _record_checkpoints(name):
    run, saves = CHECKPOINTS[name]
    (kept := SAMPLES / "checkpoints" / name).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        steps = run(Path(folder))
        for save in saves:
            shutil.move(Path(folder) / save, kept / save)
    for path in [*kept.glob("*/training_args.bin"), *kept.glob("*/r*_state*.p*")]:
        path.unlink()  # They hold a local path, and the states of random number generators.
    return steps


def _record_state(name):
    saved = json.loads(json.dumps(STATES[name].save()))
    return {"saved": saved, "following": STATES[name].resume(saved)}


if __name__ == "__main__":
    assert petastorm_repeat.__version__ == "0.2.0"
    add("orders", ORDERS, lambda name: ORDERS[name](), SAMPLES)
    add("states", STATES, _record_state, SAMPLES)
    add("trainers", CHECKPOINTS, _record_checkpoints, SAMPLES)
