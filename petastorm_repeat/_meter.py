"""Counts the rows, bytes and seconds of each step of a reader, and how long its consumer has waited."""

from __future__ import annotations

import ctypes
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from petastorm_repeat._cpython import is_starting_a_process

# In the order in which rows usually meet them.
Step = Literal[
    "read",
    "reread",
    "spill",
    "mix",
    "shuffle",
    "decode",
    "transform",
    "stack",
    "ngram",
    "group",
    "pack",
    "convert",
]
STEPS: tuple[Step, ...] = get_args(Step)
# Each of a DataLoader's worker processes adds to a slot of its own, so that no lock is shared.
_SLOTS = 65
_CONSUMER = len(STEPS)
_SHAPE = _SLOTS, len(STEPS) + 1, 4
_running = threading.local()


class Work(NamedTuple):
    """What one step has done."""

    rows: int
    bytes: int  # that it has made, in memory
    seconds: float  # summed over the workers, with the time that they waited for a store or for the GIL
    cpu_seconds: float


class Timing:
    """One step on some rows. What is timed inside it is not counted twice."""

    def __init__(self, step: Step | None, meter: Meter | None = None):
        """With no step it is a wait, which counts for nothing. With no meter it takes the outer timing's."""
        self.step, self.meter = step, meter
        self._rows = self._bytes = 0

    def __enter__(self) -> Timing:
        self._outer: Timing | None = getattr(_running, "timing", None)
        if self.meter is None and self._outer is not None:
            self.meter = self._outer.meter
        self.inner_seconds = self.inner_cpu = 0.0
        self._start, self._cpu_start, _running.timing = time.perf_counter(), time.thread_time(), self
        return self

    def __exit__(self, *exception: object) -> None:
        seconds, cpu = time.perf_counter() - self._start, time.thread_time() - self._cpu_start
        _running.timing = outer = self._outer
        if outer is not None:
            outer.inner_seconds += seconds
            outer.inner_cpu += cpu
        if self.meter is not None and self.step is not None:
            own = seconds - self.inner_seconds, cpu - self.inner_cpu
            self.meter.add(STEPS.index(self.step), self._rows, self._bytes, *own)

    def made(self, rows: Any) -> Any:
        """Notes a block's size, and returns it."""
        self._rows, self._bytes = rows.num_rows, rows.nbytes
        return rows


def timed_alike() -> Callable[[Callable[[], Any]], Any]:
    """A function that runs a job, in any thread, as a part of the step that is being timed here."""
    outer = getattr(_running, "timing", None) or Timing(None)

    def run(job: Callable[[], Any]) -> Any:
        with Timing(outer.step, outer.meter):
            return job()

    return run


def timed(items: Iterator[Any], step: Step | None, meter: Meter | None = None) -> Iterator[Any]:
    """Times the making of each block. With no step, it is the wait for any item."""
    while True:
        with Timing(step, meter) as timing:
            try:
                item = next(items)
            except StopIteration:
                return
            if step is not None:
                timing.made(item)
        yield item
        del item


class Meter:
    def __init__(self, shared: Any = None):
        self._shared, self.slot = shared, 0
        self._counts = np.zeros(_SHAPE) if shared is None else np.frombuffer(shared).reshape(_SHAPE)

    def __reduce__(self) -> tuple[Any, ...]:
        """A plain pickle or copy counts on its own, from nothing."""
        return Meter, (self._shared if is_starting_a_process() else None,)

    def share_with_workers(self) -> None:
        """From here on, processes that are started with this meter add to it."""
        if self._shared is None:
            self._shared = multiprocessing.RawArray(ctypes.c_double, self._counts.size)
            counts, self._counts = self._counts, np.frombuffer(self._shared).reshape(_SHAPE)
            self._counts += counts

    def enter_worker(self, number: int) -> None:
        self.slot = 1 + number % (_SLOTS - 1)

    def add(self, index: int, *values: float) -> None:
        counts = self._counts[self.slot, index]
        np.add(counts, values, out=counts)  # So few values are added without letting go of the GIL.

    def note_request(self, rows: int, waited: float, away: float | None) -> None:
        """The consumer has been given a chunk. Before that it was `away`, unless this is its first."""
        self.add(_CONSUMER, rows, away is not None, waited, away or 0)

    def reset(self) -> None:
        self._counts[...] = 0

    @property
    def steps(self) -> dict[str, Work]:
        totals = zip(STEPS, self._counts.sum(0).tolist(), strict=False)
        return {step: Work(int(rows), int(size), *times) for step, (rows, size, *times) in totals if times[0]}

    @property
    def consumer(self) -> tuple[int, int, float, float]:
        """Its rows, how often it came back, and the seconds that it waited and was away, for each process."""
        counts = self._counts[:, _CONSUMER]
        (rows, returns, waited, away), processes = (
            counts.sum(0).tolist(),
            np.count_nonzero(counts[1:, 2]) or 1,
        )
        return int(rows), int(returns), waited / int(processes), away / int(processes)
