"""Keras callbacks that tie a reader's epochs to those of `fit`. For Keras 2, and Keras 3 on any backend."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow.distribution import is_among_workers
from petastorm_repeat._adapters.tensorflow.keras import private_api, seeking, workers
from petastorm_repeat._adapters.tensorflow.keras.journal import Journal
from petastorm_repeat._formats.keras_journal import Entry, Run
from petastorm_repeat._opening import runtime_of
from petastorm_repeat.reader import Reader

__all__ = ["ResumeEpoch", "SetEpoch"]


class SetEpoch(tf.keras.callbacks.Callback):
    """Makes Keras's epoch n the reader's epoch n, whatever was peeked at and whatever `initial_epoch` is.

    `reshard_each_epoch` needs it. Where one iteration has k passes, Keras's epoch n starts at epoch n * k.

    Args:
        reader: The reader, or a dataset made from it, such as `make_parquet_dataset` returns.

    Raises:
        ValueError: No reader of this package can be found in it.
    """

    def __init__(self, reader: Reader | tf.data.Dataset):
        super().__init__()
        self._input = _Input(reader, "SetEpoch")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._input.set_epoch(epoch, (self.params or {}).get("steps"))


class ResumeEpoch(tf.keras.callbacks.Callback):
    """After a restore, trains on just the rest of the interrupted epoch, in the uninterrupted order.

    List it after `backup`. It does the work of `SetEpoch` too, and restores an unseeded reader's seed.
    With `virtual_shards`, the backup may be of another number of workers.

    Another number of workers is refused if you passed the reader, or if the dataset does anything but map,
    batch, repeat and prefetch. It is also refused if an epoch does not divide into whole batches on all
    workers and the backup was made after the first short one, since the steps differ from there on.

    It usually jumps to the interrupted window. It reads and discards the iterator's earlier batches instead
    if you passed the reader, under tf.distribute on several workers, with a predicate, or with a batch reader
    that has no `batch_size`. It does so too if the dataset does anything but shard, shuffle rows, map, batch,
    repeat and prefetch, or if `map` and `batch` follow a finite `repeat` or `num_epochs`.

    Args:
        dataset: The very dataset that `fit` gets. Where that hides its reader, as a distributed or a watched
            one does, pass the reader, and see to it that no `shuffle` of tf.data's own follows.
        backup: The `BackupAndRestore` callback of the same `fit`.

    Raises:
        ValueError: The dataset has a `shuffle` of tf.data's own. Or, during `fit`: the backup is of other
            data, reader options, steps per epoch or `steps_per_execution`, or a training step
            does not update `model.optimizer` exactly once.
    """

    def __init__(self, dataset: tf.data.Dataset | Reader, backup: tf.keras.callbacks.BackupAndRestore):
        super().__init__()
        if not isinstance(backup, tf.keras.callbacks.BackupAndRestore):
            raise ValueError(f"ResumeEpoch needs the fit's BackupAndRestore callback, but got {backup!r}.")
        self._input, self._backup = _Input(dataset, "ResumeEpoch"), backup
        if seeking.has_plain_shuffle(self._input.above):
            raise ValueError(
                "ResumeEpoch needs an order that can be made again, but this dataset has a shuffle() of "
                "tf.data's own. Call shuffle() straight after make_petastorm_dataset(), with fuse=True."
            )
        self._save_freq = backup.save_freq
        self._short_count: tuple[int, int] | None = None  # steps and updates of the last execution

    def set_model(self, model: Any) -> None:
        """Keras calls this with the `model` that is to be trained."""
        if self._backup.model is not model:
            raise _misplaced()
        super().set_model(model)
        self._trained = model  # On JAX, each use of `self.model` copies the whole state into the variables.
        self._updates_before_restore = private_api.count_updates(model)

    def on_train_begin(self, logs: Any = None) -> None:
        model = self._trained
        private_api.restore_step(model)
        self._backup.save_freq, self._iterator, self._short_count = self._save_freq, None, None
        self._run = self._input.describe(self.params["steps"], private_api.steps_per_execution(model))
        self._loop = self._find_loop()
        updates = private_api.count_updates(model)
        name = f"reader-journal{self._input.worker_name(model)}.json"
        path = posixpath.join(os.fspath(self._backup.backup_dir), name)
        journal = Journal.load(path)
        self._is_resuming = journal is not None
        if journal is not None:
            self._journal, self._place = journal, self._restore(journal, updates)
        elif updates == self._updates_before_restore:
            self._input.reader.set_epoch(0)
            self._journal = Journal(path, self._run, self._input.reader.state_dict())
            self._place = Entry(updates, 0, 0, 0, 0)
        else:
            raise ValueError(
                f"A backup was restored, but {path} is missing, so the place in the data is unknown. Finish "
                "that run with the callbacks and workers that it had, or delete the backup directory."
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._is_resuming:
            self._place = self._place._replace(epoch=epoch, step=0)
        elif epoch != self._place.epoch:
            raise ValueError(
                f"The backup is in epoch {self._place.epoch}, but fit went on with epoch {epoch}. "
                "Call fit as the interrupted run did."
            )
        if self._iterator is None and private_api.count_updates(self._trained) != self._place.updates:
            raise _misplaced()
        self._is_epoch_new = True
        if self._is_resuming:
            self._seek()
        if self._loop is not None and private_api.backend() == "torch":
            self._loop.open_epoch_with(self._open_epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._is_step_done = batch < self._place.step
        # Keras 3 cannot start inside an epoch. It counts through the finished steps, which need no backups.
        self._backup.save_freq = "epoch" if self._is_step_done else self._save_freq
        if private_api.backend() != "torch":
            private_api.replace_next_step(self._trained, self._step)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._is_step_done:
            self._backup.save_freq = self._save_freq
            return
        before, updates = self._place, private_api.count_updates(self._trained)
        steps, made = self._end_of_execution(before.step + 1) - before.step, updates - before.updates
        if self._short_count is not None:  # It was not for want of data.
            raise _miscounted(*self._short_count)
        may_overflow = private_api.is_loss_scaled(self._trained.optimizer)
        if made > steps or made < (0 if may_overflow else 1):
            raise _miscounted(steps, made)
        self._place = before.after(steps)._replace(updates=updates)
        if made < steps:  # The gradients overflowed, or the data ended.
            self._short_count = None if may_overflow else (steps, made)
            self._journal.add(self._place)

    def on_train_end(self, logs: Any = None) -> None:
        private_api.forget_start(self._trained)
        if self._backup.delete_checkpoint:
            self._journal.delete()
        elif self._iterator is not None and not self.model.stop_training:
            epoch = self._place.epoch + 1
            self._journal.add(Entry(self._place.updates, epoch, 0, epoch, 0))
        self._iterator = self._loop = None

    def _find_loop(self) -> private_api.Loop | None:
        if private_api.is_keras_2(self._trained):
            return None
        loop = private_api.Loop.of_running_fit(self._trained)
        if loop is None and (private_api.backend() != "tensorflow" or self._run.steps_per_execution > 1):
            raise ValueError(
                "On JAX or torch, or with steps_per_execution above 1, ResumeEpoch must reach the "
                "iterator of Keras's own fit, but found none. Upgrade Keras and petastorm_repeat."
            )
        return loop

    def _end_of_execution(self, step: int) -> int:
        """Keras runs several steps at once. Only Keras 2 cuts the last of those runs to fit the epoch."""
        end = step + -step % self._run.steps_per_execution
        if self._run.steps and private_api.is_keras_2(self._trained):
            return min(end, self._run.steps)
        return end

    def _restore(self, journal: Journal, updates: int) -> Entry:
        self._input.reader.load_state_dict(journal.reader_state)
        self._input.reader.set_epoch(0)
        old, new = journal.run, self._run
        has_moved = old.workers not in (None, new.workers)
        # Under tf.distribute, several workers do not know their length.
        if old.steps != new.steps and not (has_moved and None in (old.steps, new.steps)):
            raise ValueError(
                f"The backup is of a run with {old.steps} steps per epoch, but this one has {new.steps}. "
                "Batch the data as that run did, or delete the backup directory."
            )
        if old.steps_per_execution != new.steps_per_execution:
            raise ValueError(
                f"The backup is of a run with steps_per_execution={old.steps_per_execution}, but this one "
                f"has {new.steps_per_execution}. Compile as that run did, or delete the backup directory."
            )
        place = journal.rewind_to(updates)
        # A backup follows a whole execution, even if some of its steps made no update.
        place = place.after(self._end_of_execution(place.step) - place.step)._replace(updates=updates)
        if has_moved:
            place = workers.moved(place, old, new)
        journal.run = new
        # Keras 2 fails on an epoch of no steps, so where none may be left it counts through the last again.
        is_unfinished = place.step < (new.steps or 0)
        private_api.start_fit_at(
            self._trained, place.epoch, place.step if is_unfinished else max(place.step - 1, 0)
        )
        return place

    def _seek(self) -> None:
        place, length = self._place, self._run.length
        self._input.set_epoch(place.first_epoch, self._run.steps)
        if self._run.has_used_up_dataset(place):
            self._to_discard = 0  # Nothing more is read of this iterator.
        elif self._input.seek(place.delivered):
            self._to_discard = 0
            # At the end, tf.data would find fewer batches than the length. The last of several steps reads
            # that far, and so does JAX on an accelerator, where Keras stays a batch ahead.
            reads_end = self._run.steps_per_execution > 1 or private_api.backend() == "jax"
            if self._loop is not None and length is not None and reads_end:
                self._loop.end_next_iterator_after(length - place.delivered)
        else:
            self._to_discard = place.delivered

    def _step(self, train: Callable[[Any], Any], iterator: Any) -> Any:
        if self._is_epoch_new:
            self._open_epoch(iterator)
        try:
            return None if self._is_step_done else train(iterator)
        except tf.errors.OutOfRangeError:
            # Keras 2 sometimes counts an update for the step that finds the end of the data.
            if private_api.is_keras_2(self._trained) and self._run.steps_per_execution == 1:
                private_api.update_counter(self._trained.optimizer).assign(self._place.updates)
            raise

    def _open_epoch(self, iterator: Any) -> int:
        """Prepares the epoch's iterator, and returns how many of the epoch's steps are done already."""
        place = self._place
        if self._is_resuming:
            _discard(iterator, self._to_discard, self._run.steps_per_execution)
            if self._loop is not None:
                self._loop.count_as_taken(place.delivered - place.step)
        elif iterator is not self._iterator:  # With steps_per_epoch, one iterator may serve several epochs.
            self._place, self._short_count = place._replace(first_epoch=place.epoch, delivered=0), None
            self._input.set_epoch(place.epoch, self._run.steps)
        self._journal.add(self._place)
        self._iterator, self._is_resuming, self._is_epoch_new = iterator, False, False
        return place.step


def _discard(iterator: Any, batches: int, per_execution: int) -> None:
    # On JAX an element is all the batches of an execution.
    for taken in range(0, batches, per_execution if private_api.backend() == "jax" else 1):
        if next(iterator, None) is None:
            if batches - taken < per_execution:  # The last execution was short.
                return
            raise ValueError(
                f"The interrupted run had taken {batches} batches, but this dataset ends after {taken}. "
                "Build it as that run did, or delete the backup directory."
            )


def _miscounted(steps: int, updates: int) -> ValueError:
    return ValueError(
        "ResumeEpoch counts steps by the updates of model.optimizer, but "
        f"{'one step' if steps == 1 else f'{steps} steps'} made {updates}. "
        "Use a loop of your own with tf.train.Checkpoint."
    )


def _misplaced() -> ValueError:
    return ValueError(
        "ResumeEpoch must follow the callback that restores the model. "
        "Pass callbacks=[backup, ResumeEpoch(dataset, backup)]."
    )


class _Input:
    """A reader, and what is known of the way from it to Keras."""

    def __init__(self, given: Any, caller: str):
        found = list(seeking.chains_beneath(given)) if isinstance(given, tf.data.Dataset) else []
        self._chain = found[0][0] if len(found) == 1 else None
        self.above = tuple(each for _, above in found for each in above)
        self.reader = given if self._chain is None else self._chain.owner
        if (runtime := runtime_of(self.reader)) is None:
            raise ValueError(
                f"{caller} needs one of petastorm_repeat's readers, or a dataset that is made from one, but "
                f"got {given!r:.200}. Where a dataset hides its reader, pass the reader."
            )
        self._dataset, self._shard = given, runtime.pipeline.order.shard
        self._passes = (self._chain and self._chain.pipeline.passes) or self.reader.num_epochs or 1

    def set_epoch(self, epoch: int, steps: int | None) -> None:
        if steps is None and self._shard.each_epoch and self.reader.num_rows is None:
            raise ValueError(
                "With reshard_each_epoch this reader's length varies, but Keras ends each later epoch after "
                "as many steps as the first had. Pass a shard_remainder of 'drop' or 'pad'."
            )
        self.reader.set_epoch(epoch * self._passes)

    def describe(self, steps: int | None, per_execution: int) -> Run:
        sharing = workers.sharing_of(self._chain, self.above)
        length = -1 if self._chain is None else int(self._dataset.cardinality())
        return Run(steps, per_execution, self._shard.count, sharing, None if length < 0 else length)

    def worker_name(self, model: Any) -> str:
        if self._shard.virtual:  # All workers have one state, and so one journal.
            return ""
        if private_api.backend() == "tensorflow":
            return private_api.worker_name(model)
        return f"-shard-{self._shard.index}" if self._shard.count > 1 else ""

    def seek(self, batches: int) -> bool:
        """Start the next iterator that many batches in, if that can be done without reading them."""
        # Among several workers a step takes only a part of a batch.
        if not (self._chain and batches) or is_among_workers():
            return False
        if state := seeking.state_after(self._chain, self.above, batches):
            self._chain.runtime.clock.start_next_at(state)
        return state is not None
