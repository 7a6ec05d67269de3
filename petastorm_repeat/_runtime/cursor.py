"""The only mutable iterator. It reads ahead, and remembers the state of what it last handed over."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from petastorm_repeat._columns.blocks.block import Block
from petastorm_repeat._meter import Timing
from petastorm_repeat._operators.base import BlockOperator
from petastorm_repeat._operators.batch import Chunk, Gauge
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.clock import Turn
from petastorm_repeat._runtime.history import History
from petastorm_repeat._runtime.loading import apply_each
from petastorm_repeat._runtime.mixture import Ingredient
from petastorm_repeat._runtime.pipeline import Pipeline
from petastorm_repeat._runtime.pool import Pool, renew_after_fork, stopped_error
from petastorm_repeat._runtime.read_ahead import Job, ReadAhead
from petastorm_repeat._runtime.reading import read_chunks
from petastorm_repeat._runtime.runtime import Runtime

# Makes a consumer's elements of a finished block, in a worker. All of them hold the same number of rows.
# One that costs time by the row has a `max_rows`, as an operator does. One that lets its consumer write
# to the block's Arrow buffers says so with `writes_in_place`.
Converter = Callable[[Block], Sequence[Any]]

# Lets the consumer go on while the next window is shuffled.
_SLACK_BYTES = 8 << 20
_never_closed: list[object] = []


class _Finished(NamedTuple):
    elements: Sequence[Any]
    state: State  # after them
    nbytes: int = 0


class Cursor:
    """One iteration of a pipeline. It holds nothing that cannot be made again from its state.

    With no `start` it is a whole iteration, numbered when it is first read. One that is not `uses_clock`
    needs a start, and leaves the clock alone. It is a peek until it is asked for more than `peek_rows`.
    With `reads_on`, it begins to read the next epoch once it has read its own. Threads may share it.
    """

    def __init__(
        self,
        runtime: Runtime,
        pipeline: Pipeline,
        convert: Converter,
        start: State | None = None,
        *,
        uses_clock: bool = True,
        counts_peek: bool = True,
        peek_rows: int = 1,
        reads_on: bool = False,
    ):
        self._runtime, self.pipeline, self._convert = runtime, pipeline, convert
        self._start, self._uses_clock, self._peek_rows = start, uses_clock, peek_rows
        # Workers that share one order must agree on the epoch, whichever of them has peeked.
        self._counts_peek = counts_peek and not pipeline.order.shard.virtual
        self._reads_on = reads_on
        self._loop: Turn | None = None
        self._history: History | None = None
        self._ahead: ReadAhead[_Finished] | None = None
        # A chunk's elements, how many have been handed over, and the rows before the chunk and in each.
        # It is replaced in one step, so that a signal handler never sees half a move.
        self._place: tuple[Sequence[Any], int, int, int] = ((), 0, 0 if start is None else start.rows, 0)
        self._epoch: int | None = None
        self._answered_at: float | None = None
        self._renew_lock()

    def __reduce__(self) -> tuple[Any, ...]:
        start = self._start if self._history is None else replace(self.rest(), has_ended=False)
        return partial(Cursor, uses_clock=self._uses_clock), (
            self._runtime,
            self.pipeline,
            self._convert,
            start,
        )

    def __iter__(self) -> Cursor:
        return self

    def __next__(self) -> Any:
        place, moved = self._place, None
        try:
            with self._lock:
                if self._runtime.pool.stopped:
                    raise stopped_error()
                while (place := self._place)[1] == len(place[0]):
                    if not self._advance():
                        raise StopIteration
                elements, index, before, each = place
                self._place = moved = elements, index + 1, before, each
            return elements[index]
        except (KeyboardInterrupt, SystemExit):
            if self._place is moved:
                self._place = place
            raise

    def next_chunk(self) -> Sequence[Any] | None:
        """All elements of the next chunk: none at the end of a pass, and None at the end."""
        if not self._advance():
            return None
        elements, self._place = self._place[0], ((), 0, self.state.rows, 0)
        return elements

    @property
    def state(self) -> State:
        """After the latest chunk. Before the first, the one that it would start from."""
        if self._history is not None:
            return self._history.handed_over
        return self._start or self._runtime.clock.upcoming(self.pipeline.passes)

    @property
    def has_begun(self) -> bool:
        return self._history is not None

    @property
    def rows(self) -> int:
        """How many have been handed over."""
        _, index, before, each = self._place
        return before + index * each

    @property
    def epoch(self) -> int:
        """Of the latest element; before the first, of the first pass."""
        return self.state.epoch if self._epoch is None else self._epoch

    @property
    def queued(self) -> int | None:
        """How many chunks are being read ahead. None if it is not reading."""
        return None if self._ahead is None else self._ahead.queued

    def rest(self, consumed: int | None = None) -> State:
        """The iteration of what follows the elements handed over, or that many rows. It takes no lock."""
        state, history = self.state, self._history
        if consumed is None and state.has_ended:
            passes = state.pass_number if state.is_as_good_as_endless else state.passes or 0
            return replace(state.after(passes), has_ended=True)
        if not consumed and history is None and self.pipeline.worker_slice is None:
            return state
        return (history or History(self.pipeline, state)).rest_after(
            self.rows if consumed is None else consumed
        )

    def begin(self) -> History:
        """Take its epoch numbers, if it has not yet."""
        if self._history is None:
            if self._uses_clock and self._loop is None:
                self._loop = self._runtime.clock.begin(
                    self.pipeline.passes,
                    self._start,
                    self.pipeline.order.parts,
                    counts_peek=self._counts_peek,
                )
            start = self._start if self._loop is None else self._loop.start
            assert start is not None
            self._history = self._runtime.begin(self, start, uses_clock=self._uses_clock)
        return self._history

    def abandon(self) -> None:
        """It will not be read again."""
        if self._history is not None:
            self._history.is_over = True
        self.close()

    def close(self) -> None:
        """Drop what has been read ahead. It would be read again if the cursor went on."""
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            ahead.close()

    def close_when_idle(self) -> None:
        """Let a thread that is waiting for an element have it first."""
        with self._lock:
            self.close()

    def _advance(self) -> bool:
        self._runtime.check_running()
        history = self.begin()
        before, place = history.handed_over, self._place
        if before.has_ended:
            return False
        if history.is_peek and before.rows >= self._peek_rows:
            if self._loop is not None:
                self._runtime.clock.use_up(self._loop)
            history.is_peek = False
        try:
            end = _Finished((), replace(before, has_ended=True))
            asked_at = time.perf_counter()
            elements, state, _ = next(self._ahead or self._read_ahead(history), end)
            self._note_request(asked_at, state.rows - before.rows)
            self._runtime.pool.check_running()
            each = (state.rows - before.rows) // max(len(elements), 1)
            history.handed_over, self._place = state, (elements, 0, before.rows, each)
        except Exception:
            self._runtime.check_running()
            raise
        except BaseException:  # Ctrl-C may strike anywhere, so start again from the last chunk.
            history.handed_over, self._place = before, place
            self.close()
            raise
        if elements:
            self._epoch = state.epoch + (state.pass_number if state.row else state.pass_number - 1)
        if state.has_ended:
            history.is_peek, history.is_whole = False, True
            self.abandon()
            if self._loop is not None:
                is_empty = not (state.rows or state.passes_done or state.remaining)
                self._runtime.clock.end(self._loop, is_empty=is_empty)
        return not state.has_ended

    def _note_request(self, asked_at: float, rows: int) -> None:
        away = None if self._answered_at is None else asked_at - self._answered_at
        self._answered_at = time.perf_counter()
        self._runtime.pool.meter.note_request(rows, self._answered_at - asked_at, away)

    def _read_ahead(self, history: History) -> ReadAhead[_Finished]:
        pipeline, pool = self.pipeline, self._runtime.pool
        if history.handed_over.row and not pipeline.source.is_seekable:
            raise RuntimeError(
                "A reader that can only be read in sequence cannot go back to where this iterator stood, "
                "after a checkpoint, an interrupt or newer iterations. Use petastorm_repeat's own reader."
            )
        limit, max_rows = pipeline.memory_limit, getattr(self._convert, "max_rows", BlockOperator.max_rows)
        gauge = Gauge(pipeline.after_shuffle, max_rows, limit // 32)
        finish = partial(_finish, pipeline, pool, gauge, self._convert)
        supply = self._runtime.supply_for(pipeline, history.handed_over)
        reads_on = self._reads_on and pool.kind != "dummy" and history.handed_over.passes == 1
        chunks = read_chunks(
            history, pool, gauge, self._peek_rows, supply, self._runtime.read_on if reads_on else None
        )
        jobs = (
            Job(partial(finish, chunk), chunk.nbytes, attrgetter("nbytes"), gauge.is_guessing)
            for chunk in chunks
        )
        most = self._runtime.max_queued_chunks
        ahead = self._ahead = ReadAhead(pool, jobs, most, limit // 8, min(_SLACK_BYTES, limit // 64))
        return ahead

    def _renew_lock(self) -> None:
        if self._ahead is not None:  # Its locks may be held by threads that a fork has left behind.
            _never_closed.append(self._ahead)
        self._lock, self._ahead = threading.RLock(), None
        renew_after_fork(self, Cursor._renew_lock)


def _finish(pipeline: Pipeline, pool: Pool, gauge: Gauge, convert: Converter, chunk: Chunk) -> _Finished:
    pool.check_running()
    if chunk.block is None:
        return _Finished((), chunk.state)
    with Timing("shuffle", pool.meter):
        rows = chunk.block.moved(alone=getattr(convert, "writes_in_place", False)).joined()
    block = apply_each(pipeline.after_shuffle, rows, Ingredient(pipeline, pool), pool.meter)
    with pipeline.source.locating_errors(rows), Timing("convert", pool.meter) as timing:
        return _Finished(convert(timing.made(block)), chunk.state, gauge.record(block))
