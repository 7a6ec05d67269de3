"""Interrupts and resumes fits on the backend that KERAS_BACKEND names, and writes what was trained on.

Arguments: the dataset, and a folder for the backups and `results.json`.
"""

import contextlib
import io
import json
import runpy
import sys
import traceback
from pathlib import Path

import keras

from petastorm_repeat import make_petastorm_dataset, make_reader
from petastorm_repeat.callbacks import ResumeEpoch, SetEpoch
from petastorm_repeat.transform import TransformSpec
from tests.support.keras_log import logging_model
from tests.support.keras_models import as_example

URL, FOLDER = sys.argv[1], Path(sys.argv[2])

if keras.backend.backend() == "jax":  # Read one batch ahead, as Keras does on an accelerator.
    from keras.src.backend.jax.trainer import JAXEpochIterator as Epochs

    get_iterator = Epochs._get_iterator
    Epochs._get_iterator = lambda self: self._one_batch_ahead_iterator(get_iterator(self))


def fit(dataset, folder=None, per_execution=1, stop=None, **options):
    """All the steps so far. It is interrupted once there are `stop` of them."""

    def interrupt(batch, logs):
        if len(backup.model.layers[0].steps()) == stop:  # On JAX, a callback's `model` is up to date.
            backup._save_model()  # Only the last backup matters, and each takes time.
            raise InterruptedError

    model = logging_model(per_execution)
    callbacks = [SetEpoch(dataset)]
    if folder:
        backup = keras.callbacks.BackupAndRestore(str(FOLDER / folder), save_freq=99)
        callbacks = [backup, ResumeEpoch(dataset, backup)]
    if stop:
        callbacks.append(keras.callbacks.LambdaCallback(on_train_batch_end=interrupt))
    with contextlib.suppress(InterruptedError):
        model.fit(dataset, epochs=3, verbose=0, shuffle=False, callbacks=callbacks, **options)
        assert stop is None
    return model.layers[0].steps()


def resumed(name, make, stops, per_execution=1, **options):
    """`read` has the number of rows that each run decoded."""

    def dataset():
        read.append(rows := [])
        noting = TransformSpec(lambda row: rows.append(row["id"]) or row)
        return make(make_petastorm_dataset(make_reader(URL, seed=1, transform_spec=noting))).map(as_example)

    read = []
    whole = fit(dataset(), None, per_execution, **options)
    for stop in (*stops, None):
        steps = fit(dataset(), name, per_execution, stop, **options)
    return {"whole": whole, "steps": steps, "read": [len(rows) for rows in read[1:]]}


def set_epoch(_):
    reader = make_reader(URL, seed=3, cur_shard=0, shard_count=2, reshard_each_epoch=True)
    dataset = make_petastorm_dataset(reader).batch(3).map(as_example).prefetch(2)
    next(iter(dataset))
    steps = fit(dataset, initial_epoch=1)
    return {"steps": steps, "ids": [int(row.id) for epoch in (1, 2) for row in reader.epoch(epoch)]}


def example(_):
    """It is run here, since to start a backend takes longer than the example does."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "keras_resume.py"), run_name="__main__")
    return {"output": output.getvalue()}


def batches(rows):
    return rows.shuffle(10).batch(3)


def of_unknown_length(rows):
    return batches(rows).filter(lambda batch: True)


def endless(rows):
    return batches(rows).repeat()


# 23 rows make 8 batches. The stops follow the first, the last and a middle execution of an epoch.
CASES = {
    "single steps": lambda name: resumed(name, batches, [1, 16, 20]),
    "executions": lambda name: resumed(name, batches, [3, 16, 22], 3),
    "unknown length": lambda name: resumed(name, of_unknown_length, [16, 22], 3),
    "endless": lambda name: resumed(name, endless, [18, 24], 3, steps_per_epoch=8),
    "half epochs": lambda name: resumed(name, batches, [6], steps_per_epoch=4),
    "set epoch": set_epoch,
    "example": example,
}

results = {}
for name in sys.argv[3:]:
    try:
        results[name] = CASES[name](name)
    except Exception:
        results[name] = {"error": traceback.format_exc()}
(FOLDER / "results.json").write_text(json.dumps({"backend": keras.backend.backend(), **results}))
