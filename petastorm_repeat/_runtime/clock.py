"""Hands out epoch numbers and a loaded state: the only things that the iterations of one reader share."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from petastorm_repeat._checks import warn_caller
from petastorm_repeat._order.randomness import draw_seed
from petastorm_repeat._order.shards import Part
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.pool import renew_after_fork
from petastorm_repeat._runtime.worker_clock import Key, Loop, Origin, WorkerClock

ENDLESS_STRIDE = 1 << 32


def warn_of_repeats(resumed_loops: int) -> None:
    """The first may have been a peek."""
    if resumed_loops == 3:
        warn_caller(
            "This is the third loop to start at the loaded state, since none has finished its epoch, so it "
            "repeats their rows. If each loop takes a fixed number of steps, keep one iterator for all of "
            "them, or call reader.reset() after the first."
        )


class EpochClock:
    def __init__(self, seed: int | None, *, reassigns: bool = False, counts_peeks: bool = True):
        """Where workers must agree on the epoch, one worker's peek must not count."""
        self.given_seed, self._reassigns, self.counts_peeks = seed, reassigns, counts_peeks
        self._epoch_read: int | None = None  # beyond a peek
        self.generation = 0  # how often it has been set
        self.workers: WorkerClock | None = None
        self._next = State(draw_seed() if seed is None else seed, 0, 0, None)
        self._loaded: State | None = None
        self._start_once: State | None = None
        self._has_used_assignment = False
        self._parts_delivered: set[tuple[Part, ...]] = set()  # of the loaded state
        self._resumed_datasets: Counter[tuple[Part, ...]] = Counter()
        self._resumed_loops = 0
        self._renew_lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._renew_lock()

    @property
    def seed(self) -> int:
        return self._origin[0]

    @property
    def loaded(self) -> State | None:
        """The rest of an interrupted iteration, until some consumer has delivered all of it."""
        return self._loaded if self.workers is None or self.workers.is_resuming else None

    def has_delivered(self, parts: tuple[Part, ...]) -> bool:
        """Whether that shard of a dataset has delivered its share of the loaded state."""
        return parts in self._parts_delivered

    def check_seed(self, seeds: Collection[int]) -> None:
        """Of states that are to be loaded. Where workers had a seed each, there is none to compare with."""
        if self.given_seed is not None and len(seeds) == 1 and self.given_seed not in seeds:
            raise ValueError(
                f"The state was saved with seed {min(seeds)}, but this reader has seed={self.given_seed}. "
                "Pass that seed, or none to take it from the state."
            )

    def upcoming(self, passes: int | None) -> State:
        """The whole iteration that would begin next."""
        seed, quotas = self._origin
        return replace(self._next, seed=seed, passes=passes, quotas=quotas)

    def at_epoch(self, epoch: int, passes: int | None) -> State:
        seed, quotas = self._origin
        return State(seed, epoch, epoch, passes, quotas=quotas)

    def begin(self, passes: int | None, start: State | None = None) -> State:
        """Reserve the numbers of all passes at once, so that read-ahead cannot affect the count."""
        with self._lock:
            state, self._start_once = start or self._start_once or self.upcoming(passes), None
            self._move_past(state)
        if start is None and self._reassigns and self._has_used_assignment:
            warn_caller(
                f"reshard_each_epoch=True, but the shards of epoch {state.assignment} are used again, so "
                "this one holds the same rows as before. Call reader.set_epoch(epoch) on every worker before "
                "each epoch, or give Keras the callback petastorm_repeat.callbacks.SetEpoch(reader)."
            )
        return state

    def finish(self, state: State, parts: tuple[Part, ...] = ()) -> None:
        """An iteration has delivered a pass to its end, or has ended."""
        with self._lock:
            if not self.counts_peeks:
                self._next = replace(self._next, epoch=max(self._next.epoch, state.epoch + state.pass_number))
            loaded = self._loaded
            if loaded is not None and (state.seed, state.epoch) == (loaded.seed, loaded.epoch):
                rest = max(len(loaded.remaining), 1) if loaded.passes is None else loaded.passes
                if state.has_ended or state.pass_number >= rest:
                    self._parts_delivered.add(parts)
                    if len(parts) <= len(loaded.parts):
                        self.forget_loaded()
            if state.opening_assignment != self._next.assignment:
                return
            self._has_used_assignment = True
            if state.has_ended:
                is_empty = not (state.rows or state.passes_done or state.remaining)
                loops = max(self._next.loops_done or 0, (state.loops_done or 0) + 1)
                self._next = replace(
                    self._next, loops_done=None if is_empty or state.loops_done is None else loops
                )

    def set(self, state: State, *, resume: bool) -> None:
        """Count on after the state's iteration. With `resume`, that iteration is delivered first."""
        with self._lock:
            self._next = State(
                state.seed, state.epoch, state.opening_assignment, None, state.loops_done, state.quotas
            )
            self._move_past(state)
            self._loaded, self._start_once = state if resume else None, None
            self._has_used_assignment, self._parts_delivered, self._resumed_datasets = False, set(), Counter()
            self.generation, self._resumed_loops, self._epoch_read = self.generation + 1, 0, None
            if self.workers is not None:
                self.workers.set(
                    self.generation,
                    (state.seed, state.quotas),
                    self._first_epoch_of_workers,
                    is_resuming=resume,
                )

    def note_reading(self, epoch: int) -> None:
        """More than a peek has been read of an iteration that began with that epoch."""
        is_again, self._epoch_read = epoch == self._epoch_read, epoch
        if is_again and not self.counts_peeks:
            warn_caller(
                f"Epoch {epoch} is read again, in the same order: with virtual_shards, only a pass that is "
                "read to its end moves on to the next epoch. Call set_epoch(epoch) before each epoch, or "
                "give Keras the callback petastorm_repeat.callbacks.SetEpoch(reader)."
            )

    def forget_loaded(self) -> None:
        self._loaded = None
        if self.workers is not None:
            self.workers.stop_resuming()

    def start_next_at(self, state: State) -> None:
        """For an iterator that someone else makes, such as Keras: the next to begin starts there."""
        self._start_once = state

    def count_resumed_dataset(self, parts: tuple[Part, ...]) -> None:
        """A dataset's length is fixed, so it cannot become whole. One peek is not worth a warning."""
        self._resumed_datasets[parts] += 1
        if self._resumed_datasets[parts] > (1 if self.has_delivered(parts) else 2):
            warn_caller(
                "This dataset was made from a loaded state, so each iteration of it is only the rest of that "
                "epoch. For whole epochs, call repeat() on it, or call reader.reset() and make a new one."
            )

    def count_resumed_loop(self) -> None:
        self._resumed_loops += 1
        warn_of_repeats(self._resumed_loops)

    def share_with_workers(self) -> WorkerClock:
        """The count for loops whose workers are other processes, each with a copy of this clock."""
        if self.workers is None:
            self.workers = WorkerClock()
            self.workers.set(
                self.generation,
                (self._next.seed, self._next.quotas),
                self._first_epoch_of_workers,
                is_resuming=self._loaded is not None,
            )
        self.workers.move_to(self._first_epoch_of_workers)
        return self.workers

    def begin_in_worker(
        self, key: Key | None, count: int, passes: int | None, own: State | None = None
    ) -> tuple[State, Loop]:
        """The iteration of the loop with this key, which is the same in each of its `count` workers.

        Unless each has its `own` rest of it.
        """
        assert self.workers is not None
        # The shards must not move with the count, which one trainer's peek could advance.
        advances = self.counts_peeks and not self._reassigns
        epochs = passes or ENDLESS_STRIDE if advances else 0
        if own is not None and key is not None:
            return own, self.workers.resume(key, count, epochs, (own.seed, own.quotas), own.opening_epoch)
        loop = self.workers.begin(key, count, epochs)
        if not loop.is_resumed:
            return self.at_epoch(loop.epoch, passes), loop
        if self._loaded is None or loop.generation != self.generation:
            raise RuntimeError(
                "A state was loaded after this DataLoader's workers had started, so they do not have it. "
                "Make a new torch DataLoader after load_state_dict()."
            )
        warn_of_repeats(loop.times_resumed)
        return self._loaded, loop

    @property
    def _origin(self) -> Origin:
        """A StatefulDataLoader loads its state in the worker processes alone."""
        return (self._next.seed, self._next.quotas) if self.workers is None else self.workers.origin

    @property
    def _first_epoch_of_workers(self) -> int:
        return self._next.assignment if self._reassigns else self._next.epoch

    def _move_past(self, state: State) -> None:
        used = (ENDLESS_STRIDE if state.passes is None else state.passes) if self.counts_peeks else 0
        self._next = replace(self._next, epoch=max(self._next.epoch, state.epoch + used))

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()
        renew_after_fork(self, EpochClock._renew_lock)
