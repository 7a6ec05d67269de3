"""Runs a pipeline from a state: reads spans ahead, shuffles windows, applies operators and cuts chunks."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial

from petastorm_repeat._columns import Block
from petastorm_repeat._meter import timed
from petastorm_repeat._operators.batch import Chunk, Chunker, Gauge
from petastorm_repeat._order.global_state import split_row
from petastorm_repeat._order.ranges import CountedWindow, Range, Reordered, between
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.gather import gather
from petastorm_repeat._runtime.history import History, Seen
from petastorm_repeat._runtime.pipeline import Pipeline, Plan
from petastorm_repeat._runtime.pool import Pool
from petastorm_repeat._runtime.supply import Supply, first_row, operator_bounds

# Is told of each window of a range before its rows come, and which of them will.
Note = Callable[[CountedWindow, range], None]

_EMPTY_PASSES_BY_CHANCE = 100


def read_chunks(
    history: History,
    pool: Pool,
    gauge: Gauge,
    peek_rows: int,
    supply: Supply,
    at_end: Callable[[Supply], None] | None,
) -> Generator[Chunk, None, None]:
    """From where the history's consumer stands. A chunk ends with the element that completes a peek."""
    pipeline, state = history.pipeline, history.handed_over
    chunker, empty_passes = Chunker(pipeline.batch, gauge, state, peek_rows), 0
    with contextlib.closing(supply):
        while (state := chunker.state).has_pass and empty_passes <= _empty_passes_allowed(pipeline, state):
            plan = pipeline.plan(state)
            blocks = timed(_read_pass(history, plan, state, supply), "shuffle", pool.meter)
            yield from chunker.cut(blocks, split_row(pipeline.order, plan.ranges))
            rows = chunker.state.row
            if pipeline.counts_are_known and rows != plan.rows:
                raise _miscounted("A pass", plan.rows, rows)
            empty_passes = 0 if rows or state.pass_number < len(state.remaining) else empty_passes + 1
            yield from chunker.end_pass()
        if at_end is not None:
            at_end(supply)
    yield from chunker.end()


def _empty_passes_allowed(pipeline: Pipeline, state: State) -> float:
    """An iteration of nothing but empty passes must end, yet a share of the rows may be empty by chance."""
    if not pipeline.counts_are_known and not state.is_as_good_as_endless:
        return math.inf
    order, slices = pipeline.order, pipeline.worker_slice
    if slices is not None and order.shuffle.is_random and not pipeline.counts_are_known:
        return _EMPTY_PASSES_BY_CHANCE * slices.of
    return _EMPTY_PASSES_BY_CHANCE if order.shard.each_epoch else 0


def _read_pass(history: History, plan: Plan, state: State, supply: Supply) -> Iterator[Block]:
    pipeline, first = history.pipeline, first_row(history.pipeline, state)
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

    blocks = read_ranges()
    for operator in plan.last_operators:
        blocks = operator.apply(blocks, plan.context, first)
    return _cut(blocks, [state.row - first, sys.maxsize])


def _read_range(pipeline: Pipeline, wanted: Range, supply: Supply, note: Note) -> Iterator[Block]:
    if not isinstance(wanted.order, Reordered):
        return (
            _read_windows(pipeline, wanted, supply, note)
            if pipeline.source.is_seekable
            else timed(pipeline.source.read_pass(), "read")
        )
    order = wanted.order
    if not pipeline.counts_are_known:
        return _reorder_all(pipeline, order, wanted, supply, note)
    bounds = operator_bounds(order, wanted)
    inputs = between(order.ranges, *bounds[0])
    blocks: Iterator[Block] = (b for each in inputs for b in _read_range(pipeline, each, supply, note))
    for operator, (first, _), (start, stop) in zip(order.operators, bounds, bounds[1:], strict=False):
        blocks = _cut(operator.apply(blocks, order.context, first), [start - first, stop - first])
    return blocks


def _reorder_all(
    pipeline: Pipeline, order: Reordered, wanted: Range, supply: Supply, note: Note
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
        blocks = operator.apply(blocks, order.context, 0)
    return _cut(blocks, bounds)


def _read_windows(pipeline: Pipeline, wanted: Range, supply: Supply, note: Note) -> Iterator[Block]:
    for planned, parts, permutation in supply.windows():
        spans, size = [part() for part in parts], planned.stop - planned.start
        parts.clear()
        edges = [0, *itertools.accumulate(span.num_rows for span in spans)]
        window = CountedWindow(planned.start, planned.stop, edges[-1])
        if pipeline.counts_are_known and window.rows != size:
            raise _miscounted("A window", size, window.rows)
        rows = window.rows_in(wanted)
        order = permutation(window.rows) if permutation and rows else None
        blocks = gather(spans, order, rows, pipeline.memory_limit)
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
