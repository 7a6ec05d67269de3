"""A loader's loops. Each is whole, except that a loaded state is finished first."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from petastorm_repeat._adapters.torch.callers import lightning_calls
from petastorm_repeat._opening import open_foreign, runtime_of
from petastorm_repeat._operators.batch import Batch
from petastorm_repeat._operators.shuffle import WindowShuffle
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.clock import ENDLESS_STRIDE
from petastorm_repeat._runtime.cursor import Converter, Cursor
from petastorm_repeat._runtime.pipeline import ENDLESS, Pipeline
from petastorm_repeat._runtime.runtime import Runtime, checked_rows
from petastorm_repeat._sources.foreign import Passes


class Loops:
    def __init__(self, runtime: Runtime, pipeline: Pipeline, convert: Converter):
        self.runtime, self.pipeline, self._convert = runtime, pipeline, convert
        self._latest: tuple[Cursor, int] | None = None  # with the clock's generation
        self._is_read_ahead = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    def __iter__(self) -> Iterator[Any]:
        clock, cursor = self.runtime.clock, self._next_loop()
        last = self.pipeline.length(cursor.state)
        # Lightning reads a batch ahead where it has no length to tell it which batch is the last.
        self._is_read_ahead = last in (None, ENDLESS) and lightning_calls()
        this = self._latest = cursor, clock.generation
        if clock.loaded:
            clock.count_resumed_loop()
        try:
            for number, batch in enumerate(cursor, 1):
                if this[1] == clock.generation:
                    self._latest = this  # A peek may have come between.
                if number == last:  # A trainer that knows the length never reads the end.
                    clock.finish(cursor.state.at(cursor.state.passes or 0))
                yield batch
        finally:
            cursor.close()

    def rest(self, consumed: int | None) -> State:
        cursor = self._current() or self._next_loop()
        if consumed is None and self._is_read_ahead and cursor.rows and not cursor.state.has_ended:
            size = self.pipeline.batch.size if self.pipeline.batch else None
            consumed = cursor.rows - 1 - (cursor.rows - 1) % (size or 1)
        return cursor.rest(None if consumed is None else checked_rows(consumed))

    def follow_trainer(self, epoch: int) -> None:
        """Number the next loop as a trainer does, unless that loop is a rest or has been begun."""
        clock, cursor, batch = self.runtime.clock, self._current(), self.pipeline.batch
        is_begun = self._is_read_ahead and cursor and batch and 0 < cursor.rows <= (batch.size or 1)
        if clock.loaded is None and not is_begun and self.pipeline.source.is_seekable:
            first = epoch * (self.pipeline.passes or ENDLESS_STRIDE)
            self.runtime.set(clock.at_epoch(first, 0), resume=False)

    def _current(self) -> Cursor | None:
        cursor, generation = self._latest or (None, None)
        return cursor if generation == self.runtime.clock.generation else None

    def _next_loop(self) -> Cursor:
        return Cursor(self.runtime, self.pipeline, self._convert, self.runtime.clock.loaded)


def load(runtime: Runtime, state: State) -> None:
    """After a loop that had ended, the next is whole."""
    if state.has_ended:
        state = replace(state, loops_done=None if state.loops_done is None else state.loops_done + 1)
    runtime.set(state, resume=not state.has_ended)


def loop_length(runtime: Runtime, pipeline: Pipeline, *, whole: bool = False) -> int:
    loaded = None if whole else runtime.clock.loaded
    length = pipeline.length(loaded or runtime.clock.upcoming(pipeline.passes))
    if length is None or length > sys.maxsize:
        # A TypeError is what list() and progress bars take for "no length".
        raise TypeError(
            "The length is not known: the epochs are endless, or rows are chosen as they are read (by a "
            "predicate, filters, a batch transform, an NGram or a mixture). Count one loop's batches."
        )
    return int(length)


def open_reader(reader: Any, batch_size: int, passes: Passes | None = None) -> Runtime:
    if not (hasattr(reader, "schema") and hasattr(reader, "__iter__")):
        raise TypeError(
            f"A loader needs a reader, with a schema and rows to iterate, but got {reader!r}. "
            "Open one with make_reader or make_batch_reader."
        )
    return runtime_of(reader) or open_foreign(reader, passes, batch_size, enforces_types=False)


def widened_capacity(runtime: Runtime, pipeline: Pipeline, capacity: int) -> int:
    """What a state records of a consumer's shuffling queue: nothing, unless it has widened the windows."""
    return capacity if pipeline.order.shuffle != runtime.pipeline.order.shuffle else 0


def batched(pipeline: Pipeline, batch_size: int, capacity: int = 0) -> Pipeline:
    """As in Petastorm, a loader's batches run on from one pass into the next."""
    pipeline, order = replace(pipeline, batch=Batch(batch_size, spans_passes=True)), pipeline.order
    if capacity <= max(order.shuffle.buffer_size, 1):
        return pipeline
    if not pipeline.source.is_seekable:
        return pipeline.adding(WindowShuffle(capacity))
    return replace(pipeline, order=order.widened(capacity))
