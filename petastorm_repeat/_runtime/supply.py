"""The windows of an iteration, read ahead of the thread that orders their rows."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from petastorm_repeat._meter import Timing
from petastorm_repeat._order.ranges import Range, Ranges, Reordered, between, size_of
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.loading import Loaded, Loader
from petastorm_repeat._runtime.mixture import sources_of
from petastorm_repeat._runtime.pipeline import Pipeline
from petastorm_repeat._runtime.pool import Pool
from petastorm_repeat._runtime.read_ahead import Job, ReadAhead, Ready


class Supply:
    """The next window is read while this one is consumed."""

    def __init__(self, pipeline: Pipeline, pool: Pool, state: State, loader: Loader | None = None):
        self._pipeline, self._pool, self._state, self._pid = pipeline, pool, state, os.getpid()
        self._loader: Loader | None = loader or Loader(pipeline, pool)
        order, jobs, nbytes = pipeline.order, 4 * pool.threads, 0.0
        for each in sources_of(pipeline):
            units, shuffle = each.order.units, each.order.shuffle
            rows = min(
                shuffle.buffer_size // (order.shard.count if each.order.shard.virtual else 1),
                units.total_rows,
            )
            jobs += int(rows / max(units.total_rows, 1) * np.count_nonzero(units.rows)) * shuffle.slices
            jobs, nbytes = jobs + 4 * order.streams, nbytes + rows * each.bytes_per_row
        # With one stream, the spans are whole row groups, and no open groups need the memory.
        ceiling = pipeline.memory_limit // (4 if order.streams == 1 else 16)
        self._ahead: ReadAhead = ReadAhead(
            pool, _jobs(pipeline, self._loader, state), jobs, ceiling, int(nbytes)
        )

    def following(self) -> Supply:
        """That of the next epoch, once this one's single pass has been read. It begins to read at once."""
        supply = Supply(self._pipeline, self._pool, replace(self._state.after(1), passes=1), self._loader)
        supply._ahead.start()
        return supply

    def serves(self, pipeline: Pipeline, state: State) -> bool:
        if pipeline is not self._pipeline or self._pid != os.getpid():
            return False
        is_at_start = (state.passes, state.pass_number, state.row) == (1, 0, 0)
        return is_at_start and pipeline.plan(state).ranges == pipeline.plan(self._state).ranges

    def windows(self) -> Iterator[Loaded]:
        """Those of the next range of stored rows."""
        while True:
            with Timing(None):
                while isinstance(item := next(self._ahead), int):
                    pass
            if item is None:
                return
            yield item

    def close(self) -> None:
        self._loader = None
        if self._pid == os.getpid():  # After a fork, its lock may be held by a thread that is not there.
            self._ahead.close()


def _jobs(pipeline: Pipeline, loader: Loader, state: State) -> Iterator[Job | Ready]:
    """Each window's jobs, and then the window itself. None ends a range."""
    while state.has_pass:
        ranges = between(pipeline.plan(state).ranges, first_row(pipeline, state))
        for wanted in _stored_ranges(pipeline, ranges):
            for window in pipeline.order.windows(wanted):
                yield Ready((yield from loader.jobs(window)))
            yield Ready(None)
        yield Ready(0)  # So that endless empty passes fill the queue too.
        state = state.next_pass()


def first_row(pipeline: Pipeline, state: State) -> int:
    """Where reading starts. With unknown counts, only reading the pass tells where a row lies."""
    return state.row if pipeline.counts_are_known else 0


def _stored_ranges(pipeline: Pipeline, ranges: Ranges) -> Iterator[Range]:
    """The ranges of the source's own rows that will be asked for, in that order."""
    for wanted in ranges:
        if not isinstance(wanted.order, Reordered):
            yield wanted
        elif pipeline.counts_are_known:
            yield from _stored_ranges(
                pipeline, between(wanted.order.ranges, *operator_bounds(wanted.order, wanted)[0])
            )
        else:
            yield from _stored_ranges(pipeline, wanted.order.ranges)


def operator_bounds(order: Reordered, wanted: Range) -> list[tuple[int, int]]:
    """The rows that each operator needs, and last those that are wanted of them."""
    lengths = itertools.accumulate(
        order.operators, lambda rows, op: op.length(rows), initial=size_of(order.ranges)
    )
    bounds = [(wanted.start, wanted.stop)]
    for operator, rows in reversed(list(zip(order.operators, lengths, strict=False))):
        bounds.insert(0, operator.inputs_for(order.context, *bounds[0], rows))
    return bounds
