"""Lightning's arguments, its ways of taking loaders, and its moments of saving, on one process."""

import logging
from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from petastorm_repeat import make_reader, mix
from petastorm_repeat.predicates import in_lambda
from petastorm_repeat.pytorch import DataLoader, InMemBatchedDataLoader, ReaderDataset, make_parquet_loader
from tests.support.datasets import assert_exact_epochs, write_ids
from tests.support.processes import run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch", "ignore:.*use of fork"),
]
ROWS, STEPS = 38, 4
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
UNCOUNTED = {"predicate": in_lambda(["id"], lambda i: i >= 0)}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    return write_ids(tmp_path_factory.mktemp("ids"), [10, 3, 21, 4])


class Model(lightning.LightningModule):
    """It saves at the `moments`, under the number of batches that are done."""

    def __init__(self, folder=None, moments=(), schedule=False, peeks=False):
        super().__init__()
        self.layer, self.steps, self.saved = torch.nn.Linear(1, 1), [], []
        self.folder, self.moments, self.schedule, self.peeks = folder, moments, schedule, peeks

    def training_step(self, batch):
        parts = batch.values() if "id" not in batch else [batch]
        self.steps.append([i for part in parts if part is not None for i in part["id"].tolist()])
        return self.layer(torch.ones(1)).sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        if not self.schedule:
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def save(self, moment):
        if self.peeks:
            next(iter(self.trainer.train_dataloader))
        if moment in self.moments:
            self.saved.append((self.folder / f"{moment}-{len(self.steps)}", len(self.steps)))
            self.trainer.save_checkpoint(self.saved[-1][0])

    def on_train_batch_start(self, *_):
        self.save("batch start")

    def on_train_batch_end(self, *_):
        self.save("batch end")

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.save("validation end")

    def on_train_epoch_start(self):
        self.save("epoch start")

    def on_train_epoch_end(self):
        self.save("epoch end")


def fit(model, loaders, checkpoint=None, **options):
    trainer = lightning.Trainer(**{"max_epochs": 2, "enable_checkpointing": False, **QUIET, **options})
    trainer.fit(model, *loaders if isinstance(loaders, tuple) else [loaders], ckpt_path=checkpoint)
    return model


def assert_resumes(make, folder, moments=("batch end", "epoch end"), model=Model, **options):
    whole = fit(model(folder, moments), make(), **options)
    assert whole.saved
    for path, done in whole.saved:
        if done <= STEPS + 1 and done < len(whole.steps):
            assert fit(model(), make(), path, **options).steps == whole.steps[done:], path.name
    return whole.steps


def flat(steps):
    return [i for step in steps for i in step]


def reader(url, **options):
    return make_reader(url, **{"shuffle_buffer_size": 20, "reader_pool_type": "dummy", **options})


def of_torch(kind, url, workers=0, **options):
    return kind(ReaderDataset(reader(url, **options), 10), batch_size=None, num_workers=workers)


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


class Forwarding(Wrapper):
    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


class Pairing(Wrapper):
    def __iter__(self):
        batches = iter(self.loader)
        for first in batches:
            yield {"first": first, "second": next(batches, None)}


LOADERS = {
    "one call": lambda url: make_parquet_loader(url, 10),
    "DataLoader": lambda url: DataLoader(reader(url), 10),
    "unknown length": lambda url: DataLoader(reader(url, **UNCOUNTED), 10),
    "in memory": lambda url: InMemBatchedDataLoader(reader(url, seed=0), 10, seed=None, shuffle=True),
    "mixture": lambda url: make_parquet_loader(mix({"a": reader(url)}, {"a": 1}, seed=None), 10),
    "wrapper": lambda url: Wrapper(make_parquet_loader(url, 10)),
    "wrapper with a state": lambda url: Forwarding(DataLoader(reader(url, **UNCOUNTED), 10)),
    "wrapper that joins batches": lambda url: Pairing(DataLoader(reader(url), 5)),
    "torch's loader": partial(of_torch, torch.utils.data.DataLoader),
    "torch's loader with workers": partial(of_torch, torch.utils.data.DataLoader, workers=2),
    "stateful": partial(of_torch, StatefulDataLoader),
    "stateful of unknown length": partial(of_torch, StatefulDataLoader, **UNCOUNTED),
}


@pytest.mark.parametrize("name", LOADERS)
def test_each_kind_of_loader_is_exact_and_resumes(url, tmp_path, name):
    steps = assert_resumes(partial(LOADERS[name], url), tmp_path)
    assert_exact_epochs(flat(steps), range(ROWS), 2)
    assert steps[:STEPS] != steps[STEPS:]


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        ("DataLoader", {"limit_train_batches": 3}, 6),
        ("unknown length", {"limit_train_batches": 3}, 6),
        ("one call", {"limit_train_batches": 0.5}, 4),
        ("one call", {"max_steps": 7}, 7),
        ("unknown length", {"max_steps": 7}, 7),
        ("one call", {"accumulate_grad_batches": 3}, 8),
        ("one call", {"overfit_batches": 2}, 4),
    ],
)
def test_arguments_that_count_steps(url, tmp_path, name, options, count):
    steps = assert_resumes(partial(LOADERS[name], url), tmp_path, **options)
    per_epoch = min(-(-count // 2), STEPS)
    assert len(steps) == count
    assert (steps[0] == steps[per_epoch]) == ("overfit_batches" in options)


@pytest.mark.parametrize("name", ["one call", "DataLoader", "stateful"])
def test_a_schedule_that_asks_for_the_number_of_steps(url, tmp_path, name):
    steps = assert_resumes(partial(LOADERS[name], url), tmp_path, model=partial(Model, schedule=True))
    assert_exact_epochs(flat(steps), range(ROWS), 2)


@pytest.mark.parametrize("name", ["one call", "unknown length"])
def test_the_other_moments_of_saving_with_peeks_and_one_loader_for_validation_too(url, tmp_path, name):
    moments, model = ("batch start", "validation end", "epoch start"), partial(Model, peeks=True)
    steps = assert_resumes(lambda: (LOADERS[name](url),) * 2, tmp_path, moments, model, val_check_interval=2)
    assert_exact_epochs(flat(steps), range(ROWS), 2)


@pytest.mark.parametrize("mode", ["max_size_cycle", "min_size", "max_size"])
def test_several_loaders(url, tmp_path, mode):
    def make():
        short = make_parquet_loader(url, 5, filters=[("id", "<", 13)], seed=1)
        return CombinedLoader({"long": make_parquet_loader(url, 10), "short": short}, mode)

    assert len(assert_resumes(make, tmp_path)) == (6 if mode == "min_size" else 8)


def test_loaders_that_are_made_anew_for_each_epoch(url, tmp_path):
    class Making(Model):
        def train_dataloader(self):
            return make_parquet_loader(url, 10)

    steps = assert_resumes(lambda: (), tmp_path, model=Making, reload_dataloaders_every_n_epochs=1)
    assert steps == fit(Model(), make_parquet_loader(url, 10)).steps


class StopAfter(lightning.Callback):
    """As the callback of `max_time` does."""

    def on_train_batch_end(self, trainer, module, *_):
        trainer.should_stop = len(module.steps) == 2


@pytest.mark.parametrize("name", ["one call", "unknown length"])
@pytest.mark.parametrize("options", [{"max_steps": 2}, {"callbacks": [StopAfter()]}], ids=["steps", "time"])
def test_a_run_that_was_stopped_inside_an_epoch_finishes_it(url, tmp_path, name, options):
    stopped = fit(Model(tmp_path, ["epoch end"]), LOADERS[name](url), **options)
    stopped.trainer.save_checkpoint(tmp_path / "afterwards")
    for path in (stopped.saved[0][0], tmp_path / "afterwards"):
        resumed = fit(Model(), LOADERS[name](url), path)
        assert_exact_epochs(flat(stopped.steps + resumed.steps), range(ROWS), 2)


def test_a_step_that_raised_is_made_again(url, tmp_path):
    class Failing(Model):
        def training_step(self, batch):
            assert len(self.steps) < 2
            return super().training_step(batch)

    saving = lightning.pytorch.callbacks.OnExceptionCheckpoint(tmp_path)
    with pytest.raises(AssertionError):
        fit(
            failed := Failing(),
            LOADERS["unknown length"](url),
            callbacks=[saving],
            enable_checkpointing=True,
            default_root_dir=tmp_path,
        )
    resumed = fit(Model(), LOADERS["unknown length"](url), saving.ckpt_path)
    assert_exact_epochs(flat(failed.steps + resumed.steps), range(ROWS), 2)


def test_the_tuner_leaves_the_epochs_as_they_were(url, tmp_path):
    class Tuned(Model):
        lr = 0.1

    trainer = lightning.Trainer(max_epochs=2, enable_checkpointing=False, default_root_dir=tmp_path, **QUIET)
    loader, model = make_parquet_loader(url, 10), Tuned()
    lightning.pytorch.tuner.Tuner(trainer).lr_find(model, loader, num_training=6, update_attr=False)
    model.steps.clear()
    trainer.fit(model, loader)
    assert model.steps == fit(Model(), make_parquet_loader(url, 10)).steps


def test_what_cannot_be_resumed_inside_an_epoch_is_refused(url, tmp_path):
    (path, _), *_, (end, _) = fit(
        Model(tmp_path, ["batch end"]), make_parquet_loader(url, 10), max_epochs=1
    ).saved
    with pytest.raises(ValueError, match=r"steps of \[10\] rows over all ranks, and this run has \[5\]"):
        fit(Model(), make_parquet_loader(url, 5), path)
    assert len(fit(Model(), make_parquet_loader(url, 19), end).steps) == 2
    (path, _), *_ = fit(Model(tmp_path, ["batch end"]), LOADERS["torch's loader"](url), max_epochs=1).saved
    with pytest.raises(ValueError, match="same data, options and number of ranks"):
        fit(Model(), LOADERS["torch's loader"](url, shuffle_buffer_size=9), path)


def test_without_a_loader_of_ours_the_callback_stores_and_imports_nothing(tmp_path):
    done = run_python(f"""
        import sys, torch, pytorch_lightning as lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def training_step(self, batch):
                return self.layer(torch.ones(1)).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        trainer = lightning.Trainer(max_epochs=1, enable_checkpointing=False, **{QUIET})
        trainer.fit(Model(), [torch.ones(1)])
        trainer.save_checkpoint({str(tmp_path / "saved")!r})
        print([type(each).__name__ for each in trainer.callbacks], "petastorm_repeat.reader" in sys.modules)
    """)
    assert done.stdout.strip() == "['ExactEpochs'] False", done.stderr
    assert b"petastorm" not in (tmp_path / "saved").read_bytes()
