import itertools
import json
import warnings
from pathlib import Path

import keras
import pytest
import tensorflow as tf

from petastorm_repeat import EpochValidator, make_parquet_dataset, make_petastorm_dataset, make_reader
from petastorm_repeat._adapters.tensorflow.keras.journal import Journal
from petastorm_repeat.callbacks import ResumeEpoch, SetEpoch
from petastorm_repeat.predicates import in_lambda
from petastorm_repeat.transform import TransformSpec
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids
from tests.support.keras_models import IS_KERAS_3, as_example, recording_model

pytestmark = pytest.mark.slow

ROWS = 23
SAMPLE = Path(__file__).parents[3] / "samples" / "keras_journal_v1.json"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("ids"), [7, 3, 8, 5])


class Interrupted(Exception):
    pass


class Interrupt(keras.callbacks.Callback):
    """After that many steps of training, and after their backups."""

    def __init__(self, batches, steps):
        super().__init__()
        self.batches, self.steps = batches, steps

    def on_train_batch_end(self, batch, logs=None):
        if len(self.batches) == self.steps:
            raise Interrupted


class Run:
    """One process's fit. `epochs` has the batches trained on in each of Keras's epochs."""

    def __init__(self, dataset, folder, *, stop=None, given=None, compile=None, backup=None, **options):
        self.batches, self.epochs = [], {}
        self.model = recording_model(self._record, **(compile() if compile else {}))
        saver = keras.callbacks.BackupAndRestore(str(folder), **{"save_freq": 1, **(backup or {})})
        begin = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: setattr(self, "_epoch", epoch))
        callbacks = [saver, ResumeEpoch(dataset if given is None else given, saver), begin]
        try:
            callbacks.append(Interrupt(self.batches, stop))
            self.model.fit(dataset, verbose=0, callbacks=callbacks, **{"epochs": 3, **options})
        except Interrupted:
            return
        assert stop is None

    def _record(self, ids):
        self.batches.append(ids)
        self.epochs.setdefault(self._epoch, []).append(ids)


def rows(url, **options):
    return make_petastorm_dataset(make_reader(url, **options))


def shuffled(url, seed):
    """Four row groups alone have just 24 orders, so two unseeded epochs would often be alike."""
    return rows(url, seed=seed, shuffle_rows=True)


def usual(url, **options):
    return rows(url, **options).shuffle(10).batch(4).map(as_example)


def assert_resumes(make, tmp_path, stops, unseeded=True, **options):
    """Interrupt after each number of steps in turn. An unseeded run is compared with one of its seed."""
    runs = [Run(make(None if unseeded else 5), tmp_path / "a", stop=stop, **options) for stop in stops]
    seed = json.loads((tmp_path / "a" / "reader-journal.json").read_text())["reader_state"]["seed"]
    runs.append(Run(make(None if unseeded else 5), tmp_path / "a", **options))
    whole = Run(make(seed), tmp_path / "b", **options)
    by_epoch = {epoch: [ids for run in runs for ids in run.epochs.get(epoch, [])] for epoch in range(3)}
    assert by_epoch == whole.epochs
    assert [w.tolist() for w in runs[-1].model.get_weights()] == [
        w.tolist() for w in whole.model.get_weights()
    ]
    assert not (tmp_path / "a" / "reader-journal.json").exists()
    return [i for ids in whole.batches for i in ids]


PIPELINES = {
    "shuffle, batch": (lambda url, seed: usual(url, seed=seed).prefetch(2), {}),
    "map between": (lambda url, seed: rows(url, seed=seed).shuffle(10).map(as_example).batch(4), {}),
    "steps given": (lambda url, seed: usual(url, seed=seed), {"steps_per_epoch": 6}),
    "repeat last": (
        lambda url, seed: shuffled(url, seed).map(as_example).batch(4).shuffle(3).repeat(),
        {"steps_per_epoch": 6},
    ),
    "repeat after map": (
        lambda url, seed: shuffled(url, seed).map(as_example).batch(4).repeat(),
        {"steps_per_epoch": 6},
    ),
    "batches span epochs": (
        lambda url, seed: make_parquet_dataset(url, 4, num_epochs=3, shuffle_seed=seed).map(as_example),
        {"steps_per_epoch": 6},
    ),
    "unknown length": (
        lambda url, seed: usual(url, seed=seed, predicate=in_lambda(["id"], lambda id: id >= 0)),
        {},
    ),
}


IN_KERAS_2_TOO = ("shuffle, batch", "steps given", "batches span epochs", "unknown length")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.both] * (name in IN_KERAS_2_TOO)) for name in PIPELINES]
)
def test_an_interrupted_fit_goes_on_as_if_it_had_not_been(url, tmp_path, name):
    make, options = PIPELINES[name]
    # Inside an epoch, at that epoch's very end, and inside the next but one.
    ids = assert_resumes(lambda seed: make(url, seed), tmp_path, [2, 4, 8], **options)
    assert_exact_epochs(ids, range(ROWS), 3)
    assert ids[:ROWS] != ids[ROWS : 2 * ROWS]


@pytest.mark.legacy
def test_keras_2_resumes_with_several_steps_in_an_execution(url, tmp_path):
    """test_backends.py has Keras 3."""
    options = {"compile": lambda: {"steps_per_execution": 4}, "unseeded": False}
    ids = assert_resumes(lambda seed: usual(url, seed=seed), tmp_path, [4, 8], **options)
    assert_exact_epochs(ids, range(ROWS), 3)
    endless, folder = PIPELINES["batches span epochs"][0], tmp_path / "steps"
    ids = assert_resumes(lambda seed: endless(url, seed), folder, [10, 2], steps_per_epoch=6, **options)
    assert_exact_epochs(ids, range(ROWS), 3)


def test_steps_that_only_accumulate_gradients_count(url, tmp_path):
    def accumulating():
        return {"optimizer": keras.optimizers.SGD(1e-5, gradient_accumulation_steps=4)}

    assert_resumes(lambda seed: usual(url, seed=seed), tmp_path, [7], unseeded=False, compile=accumulating)


@pytest.mark.both
def test_steps_whose_gradients_overflow_count(url, tmp_path):
    def scaled():
        made.append(
            keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(1e-5), initial_scale=2.0**127)
        )
        return {"optimizer": made[-1]}

    made = []
    ids = assert_resumes(lambda seed: usual(url, seed=seed), tmp_path, [4, 5], unseeded=False, compile=scaled)
    assert (made[0].dynamic_scale if IS_KERAS_3 else made[0].loss_scale).numpy() < 2.0**127
    assert_exact_epochs(ids, range(ROWS), 3)


def test_an_overflow_counts_though_the_process_died_before_its_mark(url, tmp_path, monkeypatch):
    def scaled():  # Just the first few steps overflow.
        optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(1e-5), 2.0**127)
        return {"optimizer": optimizer, "steps_per_execution": 4}

    def unmarked(journal, entry):
        if entry.step == 0:
            add(journal, entry)

    add = Journal.add
    monkeypatch.setattr(Journal, "add", unmarked)
    first = Run(usual(url, seed=1), tmp_path, stop=4, compile=scaled, epochs=1)
    assert 0 < int(first.model.optimizer.inner_optimizer.iterations.numpy()) < 4
    second = Run(usual(url, seed=1), tmp_path, compile=scaled, epochs=1)
    assert_exact_epochs([i for ids in first.batches + second.batches for i in ids], range(ROWS), 1)


@pytest.mark.both
def test_a_backup_at_an_epochs_end_restarts_the_next_in_its_own_order(url, tmp_path):
    first = Run(usual(url), tmp_path, stop=8, backup={"save_freq": "epoch"})
    second = Run(usual(url), tmp_path, backup={"save_freq": "epoch"})
    assert list(second.epochs) == [1, 2]
    assert second.epochs[1][:2] == first.epochs[1]


@pytest.mark.both
def test_a_kept_backup_goes_on_with_further_epochs(url, tmp_path):
    Run(usual(url, seed=1), tmp_path, backup={"delete_checkpoint": False}, epochs=1)
    more = Run(usual(url, seed=1), tmp_path, backup={"delete_checkpoint": False}, epochs=2)
    assert more.model.history.epoch == [1]
    assert_exact_epochs([i for ids in more.batches for i in ids], range(ROWS), 1)


@pytest.mark.both
def test_finished_steps_are_not_read_again(url, tmp_path):
    def make(read):
        noting = TransformSpec(lambda row: read.append(row["id"]) or row)
        return rows(url, num_epochs=3, transform_spec=noting).shuffle(10).batch(4).map(as_example)

    Run(make([]), tmp_path, stop=15, steps_per_epoch=6)
    read = []
    rest = [i for ids in Run(make(read), tmp_path, steps_per_epoch=6).batches for i in ids]
    assert len(rest) == 3 * ROWS - 15 * 4
    assert sorted(read) == sorted(rest)


def test_a_dataset_that_hides_its_reader_is_resumed_by_the_reader(url, tmp_path):
    def run(stop):
        reader = make_reader(url)
        watched = EpochValidator("id").watch(make_petastorm_dataset(reader).shuffle(10).batch(4))
        with pytest.raises(ValueError, match="pass the reader"):
            SetEpoch(watched)
        return Run(watched.map(as_example), tmp_path, given=reader, stop=stop).batches

    assert_exact_epochs([i for ids in run(8) + run(None) for i in ids], range(ROWS), 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda url, folder: usual(url, seed=2), "saved with seed 1"),
        (lambda url, folder: usual(url, seed=1, shuffle_rows=True), "shuffle_rows was False"),
        (lambda url, folder: rows(url, seed=1).batch(5).map(as_example), "6 steps per epoch.*has 5"),
        (lambda url, folder: (folder / "reader-journal.json").unlink() or usual(url, seed=1), "is missing"),
        (
            lambda url, folder: (folder / "reader-journal.json").write_text("{") and usual(url),
            "cannot be read",
        ),
    ],
)
def test_what_cannot_be_continued_is_refused(url, tmp_path, change, message):
    Run(usual(url, seed=1), tmp_path, stop=2)
    with pytest.raises(ValueError, match=message):
        Run(change(url, tmp_path), tmp_path)


@pytest.mark.both
def test_misuse_is_refused(url, tmp_path):
    dataset, backup = usual(url), keras.callbacks.BackupAndRestore(str(tmp_path))
    with pytest.raises(ValueError, match="must follow"):
        recording_model(len).fit(dataset, verbose=0, callbacks=[ResumeEpoch(dataset, backup), backup])
    with pytest.raises(ValueError, match="BackupAndRestore callback, but got"):
        ResumeEpoch(dataset, str(tmp_path))
    with pytest.raises(ValueError, match=r"of tf\.data's own"):
        ResumeEpoch(make_petastorm_dataset(make_reader(url), fuse=False).shuffle(5, seed=1), backup)
    with pytest.raises(ValueError, match="needs one of petastorm_repeat's readers"):
        SetEpoch(tf.data.Dataset.range(3))
    Run(dataset, tmp_path, stop=1)
    with pytest.raises(ValueError, match="steps_per_execution=1, but this one has 2"):
        Run(dataset, tmp_path, compile=lambda: {"steps_per_execution": 2})


def test_a_step_of_two_updates_is_refused(url, tmp_path):
    dataset, backup = usual(url), keras.callbacks.BackupAndRestore(str(tmp_path))
    model = recording_model(len)
    once = model.train_step
    model.train_step = lambda data: once(data) and once(data)
    with pytest.raises(ValueError, match="one step made 2"):
        model.fit(dataset, verbose=0, callbacks=[backup, ResumeEpoch(dataset, backup)])


def test_an_execution_in_which_a_step_makes_no_update_is_refused(url, tmp_path):
    dataset, backup = usual(url), keras.callbacks.BackupAndRestore(str(tmp_path))
    model, calls = recording_model(len, steps_per_execution=2, run_eagerly=True), itertools.count()
    train = model.train_step
    model.train_step = lambda data: model.test_step(data) if next(calls) % 2 else train(data)
    with pytest.raises(ValueError, match="2 steps made 1"):
        model.fit(dataset, verbose=0, callbacks=[backup, ResumeEpoch(dataset, backup)])


def test_a_journal_of_version_2_is_read_and_written(tmp_path):
    sample = SAMPLE.with_name("keras_journal_v2.json")
    journal = Journal.load(str(sample))
    assert journal.run == (6, 2, 2, (4, 5), 6)
    journal.path = str(tmp_path / "copy.json")
    journal.add(journal.entries[-1])
    assert json.loads(Path(journal.path).read_text()) == json.loads(sample.read_text())


def test_a_journal_of_version_1_is_read():
    journal = Journal.load(str(SAMPLE))
    assert (journal.run, journal.reader_state["seed"]) == ((6, 1, None, None, None), 1)
    assert tuple(journal.rewind_to(8)) == (8, 1, 2, 1, 2)
    assert tuple(journal.rewind_to(5)) == (5, 0, 5, 0, 5)


@pytest.mark.both
@pytest.mark.parametrize("num_epochs", [1, 2])
def test_set_epoch_gives_each_keras_epoch_its_own_deal(url, num_epochs):
    reader = make_reader(
        url, seed=3, cur_shard=0, shard_count=2, reshard_each_epoch=True, num_epochs=num_epochs
    )
    dataset = make_petastorm_dataset(reader).batch(4).map(as_example)
    next(iter(dataset))
    ids = []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "reshard_each_epoch")
        recording_model(ids.extend).fit(
            dataset, initial_epoch=2, epochs=4, verbose=0, callbacks=[SetEpoch(reader)]
        )
    assert ids == [i for epoch in range(2 * num_epochs, 4 * num_epochs) for i in ids_of(reader.epoch(epoch))]
    assert sorted(ids[:12]) != sorted(ids[12:24])


@pytest.mark.both
def test_set_epoch_refuses_a_length_that_keras_would_cut_short(url):
    options = {"cur_shard": 0, "shard_count": 2, "reshard_each_epoch": True, "seed": 3}
    reader = make_reader(url, predicate=in_lambda(["id"], lambda i: i < 9), **options)
    dataset = make_petastorm_dataset(reader).batch(4).map(as_example)
    with pytest.raises(ValueError, match="length varies"):
        recording_model([].extend).fit(dataset, epochs=2, verbose=0, callbacks=[SetEpoch(reader)])
