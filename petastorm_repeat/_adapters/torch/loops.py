"""A loader's loops. Each is whole, except that a loaded state is finished first."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from petastorm_repeat._adapters.torch.loop import Loop
from petastorm_repeat._opening import open_foreign, runtime_of
from petastorm_repeat._operators.batch import Batch
from petastorm_repeat._operators.shuffle import WindowShuffle
from petastorm_repeat._order.options import Shuffle
from petastorm_repeat._order.order import Order
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.cursor import Converter, Cursor
from petastorm_repeat._runtime.pipeline import Pipeline
from petastorm_repeat._runtime.runtime import Runtime, checked_rows
from petastorm_repeat._sources.foreign import Passes


class Loops:
    def __init__(self, runtime: Runtime, pipeline: Pipeline, convert: Converter, *, reads_on: bool = False):
        self.runtime, self.pipeline, self._convert, self._reads_on = runtime, pipeline, convert, reads_on
        # The loop that was read last, and the last other one that was more than a peek.
        self.latest: Loop | None = None
        self._earlier: Loop | None = None
        self.batches = 0  # given by all of them
        # Set while a trainer numbers the epochs and knows which of the batches it has trained on.
        self.place_of_trainer: Callable[[], State] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["latest", "_earlier", "place_of_trainer"])

    def run(self, convert: Converter | None = None) -> Iterator[Any]:
        clock, held = self.runtime.clock, self._current(self.latest)
        if held and held.is_open and held.is_peek and not (clock.loaded or self.pipeline.order.shard.virtual):
            # The two may go on side by side, and no other rank depends on it.
            clock.move_past(held.cursor.state)
        cursor = Cursor(
            self.runtime,
            self.pipeline,
            convert or self._convert,
            clock.loaded,
            counts_peek=False,
            reads_on=self._reads_on,
        )
        cursor.begin()
        self._note(loop := Loop(cursor, clock.generation))
        with contextlib.closing(loop.elements()) as batches:
            for batch in batches:
                if loop is not self.latest:
                    self._note(loop)
                self.batches += 1
                yield batch
        if loop is not self.latest:  # To ask for the end is to read it, too.
            self._note(loop)

    def rest(self, consumed: int | None) -> State:
        if consumed is None and self.place_of_trainer is not None:
            return self.place_of_trainer()
        loop = self._meant(consumed := None if consumed is None else checked_rows(consumed))
        return (self.upcoming() if loop is None else loop.cursor).rest(consumed)

    def upcoming(self) -> Cursor:
        return Cursor(self.runtime, self.pipeline, self._convert, self.runtime.clock.loaded)

    def _note(self, loop: Loop) -> None:
        if self._current(loop) is None:
            return
        other = self._current(self.latest)
        is_looping = other is not None and not other.is_peek
        if other and is_looping and other.is_open and loop.batches and other.epoch == loop.epoch:
            raise RuntimeError(
                "Two loops over this loader have the same order, since the second began when the first had "
                "taken one batch, as a peek does. Give each a loader of its own, with its own seed."
            )
        earlier = other if is_looping else self._earlier
        self.latest, self._earlier = loop, None if earlier is loop else earlier

    def _meant(self, consumed: int | None) -> Loop | None:
        """The loop whose place is asked for."""
        latest, earlier = self._current(self.latest), self._current(self._earlier)
        if latest is None or earlier is None or (latest.is_open and not latest.is_peek):
            return latest
        has_stopped = latest.is_peek and not latest.is_open
        if (has_stopped and earlier.is_open) or (consumed or 0) > latest.cursor.rows:
            return earlier
        if earlier.is_open:
            raise ValueError(
                "state_dict() could mean either of two loops over this loader: the latest, and an earlier "
                "one that is still open. Use another loader to evaluate inside a loop, and delete an "
                "iterator that you have finished with."
            )
        if has_stopped and consumed is None and latest.cursor.pipeline.length(latest.cursor.state) != 1:
            raise ValueError(
                "state_dict() cannot tell whether the latest loop, which stopped after one batch, was a "
                "peek. If it was, save before it, or pass consumed=0 for the start of its epoch. If that "
                f"batch was trained on, save inside the loop, or pass consumed={latest.cursor.rows}."
            )
        return latest

    def _current(self, loop: Loop | None) -> Loop | None:
        return loop if loop is not None and loop.generation == self.runtime.clock.generation else None


def load(runtime: Runtime, state: State) -> None:
    """After a loop that had ended, the next is whole."""
    if state.has_ended:
        state = replace(state, loops_done=None if state.loops_done is None else state.loops_done + 1)
    runtime.set(state, resume=not state.has_ended)


def loop_length(pipeline: Pipeline, state: State) -> int:
    length = pipeline.length(state)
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


def in_storage_order(pipeline: Pipeline) -> Pipeline:
    """A mixture has no such order, and keeps its own."""
    order = pipeline.order
    if order.mixture is not None:
        return pipeline
    return replace(
        pipeline, order=Order(order.units, Shuffle(row_groups=False), replace(order.shard, virtual=0))
    )
