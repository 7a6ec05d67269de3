"""Runs a pipeline from a state: reads spans ahead, mixes windows, applies operators and cuts chunks."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np

from petastorm_repeat._columns.blocks.block import Block, RunAll
from petastorm_repeat._meter import Timing, timed
from petastorm_repeat._operators.base import BlockOperator
from petastorm_repeat._operators.batch import Chunk, Chunker, Gauge
from petastorm_repeat._order.epoch import Window
from petastorm_repeat._order.ranges import CountedWindow, Range, Ranges, Reordered, between, size_of
from petastorm_repeat._order.spans import Span
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.history import History, Seen
from petastorm_repeat._runtime.pipeline import Pipeline, Plan
from petastorm_repeat._runtime.pool import Pool
from petastorm_repeat._runtime.read_ahead import Job, ReadAhead, Ready
from petastorm_repeat._runtime.windows import gather
from petastorm_repeat._sources.base import Oversized, Read, Rows

# Is told of each window of a range before its rows come, and which of them will.
Note = Callable[[CountedWindow, range], None]

_EMPTY_PASSES_BY_CHANCE = 100


class _Supply(NamedTuple):
    """What the workers do for the thread that orders the rows."""

    loaded: Iterator[Any]  # what `_jobs` gives
    run: RunAll


def read_chunks(history: History, pool: Pool, gauge: Gauge, peek_rows: int) -> Generator[Chunk, None, None]:
    """From where the history's consumer stands. A chunk ends with the element that completes a peek."""
    pipeline, state = history.pipeline, history.handed_over
    chunker, empty_passes = Chunker(pipeline.batch, gauge, state, peek_rows), 0
    with contextlib.closing(_read_ahead(pipeline, pool, state)) as loaded:
        supply = _Supply(timed(loaded, None, pool.meter), partial(_in_workers, pool))
        while (state := chunker.state).has_pass and empty_passes <= _empty_passes_allowed(pipeline, state):
            plan = pipeline.plan(state)
            blocks = timed(_read_pass(history, plan, state, supply), "shuffle", pool.meter)
            yield from chunker.cut(blocks, pipeline.order.split_row(plan.ranges))
            rows = chunker.state.row
            if pipeline.counts_are_known and rows != plan.rows:
                raise _miscounted("A pass", plan.rows, rows)
            empty_passes = 0 if rows or state.pass_number < len(state.remaining) else empty_passes + 1
            yield from chunker.end_pass()
    yield from chunker.end()


def apply_each(operators: Sequence[BlockOperator], block: Block, pipeline: Pipeline, pool: Pool) -> Block:
    for operator in operators:
        with pipeline.source.locating_errors(block), Timing(operator.step, pool.meter) as timing:
            block = timing.made(operator.run(block, pool) if block.num_rows else block)
    return block


def _in_workers(pool: Pool, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    def run(job: Callable[[], Any]) -> Any:
        with Timing("shuffle", pool.meter):
            return job()

    with Timing(None):
        return pool.share([partial(run, job) for job in jobs])


def _empty_passes_allowed(pipeline: Pipeline, state: State) -> float:
    """An iteration of nothing but empty passes must end, yet a share of the rows may be empty by chance."""
    if not pipeline.counts_are_known and not state.is_as_good_as_endless:
        return math.inf
    order, slices = pipeline.order, pipeline.worker_slice
    if slices is not None and order.shuffle.is_random and not pipeline.counts_are_known:
        return _EMPTY_PASSES_BY_CHANCE * slices.of
    return _EMPTY_PASSES_BY_CHANCE if order.shard.each_epoch else 0


def _read_ahead(pipeline: Pipeline, pool: Pool, state: State) -> ReadAhead[Any]:
    """The next window is read while this one is consumed."""
    units, shuffle = pipeline.order.units, pipeline.order.shuffle
    rows = min(shuffle.buffer_size, units.total_rows)
    spans = int(rows / max(units.total_rows, 1) * np.count_nonzero(units.rows)) * shuffle.slices
    spans += 2 * pipeline.order.shard.virtual
    # A span's job may be followed by the end of a window.
    jobs = _jobs(pipeline, pool, state)
    return ReadAhead(pool, jobs, 4 * pool.threads + spans, int(rows * pipeline.source.bytes_per_row))


def _jobs(pipeline: Pipeline, pool: Pool, state: State) -> Iterator[Job | Ready]:
    """Each window's blocks and then the window itself. None ends a range, and one more ends the pass."""
    if not pipeline.source.is_seekable:
        yield from itertools.repeat(Ready(None))
    read_of = pipeline.source.start_reading()
    while state.has_pass:
        for wanted in _stored_ranges(
            pipeline, between(pipeline.plan(state).ranges, _first_row(pipeline, state))
        ):
            for window in pipeline.order.windows(wanted):
                for span in window.spans:
                    yield span_job(pipeline, pool, read_of, span._replace(order=wanted.order))
                yield Ready(window)
            yield Ready(None)
        yield Ready(None)
        state = state.next_pass()


def span_job(pipeline: Pipeline, pool: Pool, read_of: Callable[[Span], Read], span: Span) -> Job:
    read = span
    if any(operator.needs_whole_units for operator in pipeline.before_mixing):
        read = Span(span.unit, 0, int(pipeline.order.units.rows[span.unit]), order=span.order)
    with Timing(pipeline.source.step, pool.meter):  # A large group is read here.
        work, nbytes = read_of(read)
    load = partial(_load, pipeline, pool, work, span, read)
    return Job(load, nbytes, attrgetter("nbytes"), is_guess=bool(pipeline.before_mixing))


def _load(pipeline: Pipeline, pool: Pool, work: Callable[[], Rows], span: Span, read: Span) -> Rows:
    with Timing(pipeline.source.step, pool.meter) as timing:
        stored = timing.made(work())
    if isinstance(stored, Oversized):
        if not pipeline.before_mixing and not pipeline.keeps_source_batches:
            return stored
        stored = Block.concat(list(stored.blocks()))  # The user has asked to see it whole.
    block = apply_each(pipeline.before_mixing, stored, pipeline, pool)
    if pipeline.is_counted and block.num_rows != stored.num_rows:
        raise ValueError(
            "In a mixture, with virtual_shards, or with a shard_remainder of 'drop' or 'pad', a transform "
            f"must keep the number of rows, but it made {block.num_rows} of {stored.num_rows}. Drop rows "
            "with a predicate."
        )
    if read == span:
        return block
    # What was made of a whole unit is shared out among its spans, so that a cut loses none of it.
    mine = CountedWindow(0, read.stop, block.num_rows).rows_in(Range(None, span.start, span.stop))
    return block.slice(mine.start, mine.stop)


def _first_row(pipeline: Pipeline, state: State) -> int:
    """Where reading starts. With unknown counts, only reading the pass tells where a row lies."""
    return state.row if pipeline.counts_are_known else 0


def _stored_ranges(pipeline: Pipeline, ranges: Ranges) -> Iterator[Range]:
    """The ranges of the source's own rows that `_read_range` will ask for, in its order."""
    for wanted in ranges:
        if not isinstance(wanted.order, Reordered):
            yield wanted
        elif pipeline.counts_are_known:
            yield from _stored_ranges(
                pipeline, between(wanted.order.ranges, *_bounds(wanted.order, wanted)[0])
            )
        else:
            yield from _stored_ranges(pipeline, wanted.order.ranges)


def _bounds(order: Reordered, wanted: Range) -> list[tuple[int, int]]:
    """The rows that each operator needs, and last those that are wanted of them."""
    lengths = itertools.accumulate(
        order.operators, lambda rows, op: op.length(rows), initial=size_of(order.ranges)
    )
    bounds = [(wanted.start, wanted.stop)]
    for operator, rows in reversed(list(zip(order.operators, lengths, strict=False))):
        bounds.insert(0, operator.inputs_for(order.context, *bounds[0], rows))
    return bounds


def _read_pass(history: History, plan: Plan, state: State, supply: _Supply) -> Iterator[Block]:
    pipeline, first = history.pipeline, _first_row(history.pipeline, state)
    ranges, row, noted = between(plan.ranges, first), first, 0

    def note(index: int, window: CountedWindow, delivered: range) -> None:
        nonlocal noted
        if not pipeline.counts_are_known and not pipeline.why_not_resumable:
            history.record(Seen(replace(state, row=noted), ranges[index:], window, delivered))
        noted += len(delivered)

    def read_ranges() -> Iterator[Block]:
        nonlocal row, noted
        for index, wanted in enumerate(ranges):
            noted = row
            for block in _read_range(pipeline, wanted, supply, partial(note, index)):
                row += block.num_rows
                yield block
        next(supply.loaded)

    blocks = read_ranges()
    for operator in plan.last_operators:
        blocks = operator.apply(blocks, plan.context, first, supply.run)
    return map(methodcaller("moved"), _cut(blocks, [state.row - first, sys.maxsize]))


def _read_range(pipeline: Pipeline, wanted: Range, supply: _Supply, note: Note) -> Iterator[Block]:
    if not isinstance(wanted.order, Reordered):
        return (
            _mix(pipeline, wanted, supply, note)
            if pipeline.source.is_seekable
            else timed(pipeline.source.read_pass(), "read")
        )
    order = wanted.order
    if not pipeline.counts_are_known:
        return _reorder_all(pipeline, order, wanted, supply, note)
    bounds = _bounds(order, wanted)
    inputs = between(order.ranges, *bounds[0])
    blocks: Iterator[Block] = (b for each in inputs for b in _read_range(pipeline, each, supply, note))
    for operator, (first, _), (start, stop) in zip(order.operators, bounds, bounds[1:], strict=False):
        blocks = _cut(operator.apply(blocks, order.context, first, supply.run), [start - first, stop - first])
    return blocks


def _reorder_all(
    pipeline: Pipeline, order: Reordered, wanted: Range, supply: _Supply, note: Note
) -> Iterator[Block]:
    """With unknown counts, a position stands for the same row number in the output as in the input.

    An operator cannot give its nth row before it has taken its nth, so the number is known in time.
    """
    bounds = [0, 0] if pipeline.source.is_seekable else [0, sys.maxsize]

    def note_input(offset: int, within: Range, window: CountedWindow, delivered: range) -> None:
        start, stop = max(window.start, within.start), min(window.stop, within.stop)
        window = CountedWindow(start - within.start + offset, stop - within.start + offset, len(delivered))
        rows = window.rows_in(wanted)
        bounds[:] = bounds[0] + rows.start, bounds[1] + rows.stop
        if rows:
            note(window, rows)

    offsets = itertools.accumulate((each.size for each in order.ranges), initial=0)
    blocks: Iterator[Block] = (
        block
        for offset, each in zip(offsets, order.ranges, strict=False)
        for block in _read_range(pipeline, each, supply, partial(note_input, offset, each))
    )
    for operator in order.operators:
        blocks = operator.apply(blocks, order.context, 0, supply.run)
    return _cut(blocks, bounds)


def _mix(pipeline: Pipeline, wanted: Range, supply: _Supply, note: Note) -> Iterator[Block]:
    spans: list[Rows] = []
    while (item := next(supply.loaded)) is not None:
        if not isinstance(item, Window):
            spans.append(item)
            continue
        edges = [0, *itertools.accumulate(span.num_rows for span in spans)]
        window = CountedWindow(item.start, item.stop, edges[-1])
        if pipeline.counts_are_known and window.rows != item.stop - item.start:
            raise _miscounted("A window", item.stop - item.start, window.rows)
        rows = window.rows_in(wanted)
        blocks, spans = gather(spans, item.order(window.rows) if rows else None, rows, supply.run), []
        if not rows:
            continue
        note(window, rows)
        if not pipeline.keeps_source_batches:
            yield from blocks
            continue
        (block,) = blocks
        inner = {edge - rows.start for edge in edges if edge in rows}
        for low, high in itertools.pairwise(sorted({0, *inner, len(rows)})):
            yield block.slice(low, high)


def _cut(blocks: Iterable[Block], bounds: list[int]) -> Iterator[Block]:
    """The rows between two bounds, which may move while it runs. All blocks are read, to keep in step."""
    position = 0
    for block in blocks:
        start, stop = (max(bound - position, 0) for bound in bounds)
        position += block.num_rows
        if start < min(stop, block.num_rows):
            yield block.slice(start, stop)


def _miscounted(what: str, planned: int, delivered: int) -> RuntimeError:
    return RuntimeError(
        f"{what} was planned to hold {planned} rows, but held {delivered}, so the epoch would not be exact. "
        "If the reader has a cache of your own, make it return what it was given. Otherwise a source or an "
        "operator has misstated its length, which is a fault of petastorm_repeat: please report it."
    )
