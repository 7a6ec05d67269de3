"""From the windows of an order to the jobs that read them: stored rows, samples, or a mixture's sources."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from petastorm_repeat._columns import Block
from petastorm_repeat._meter import Meter, Step, Timing
from petastorm_repeat._operators.base import BlockOperator
from petastorm_repeat._order.addresses import Portion, Span, Window
from petastorm_repeat._order.ranges import CountedWindow, Range
from petastorm_repeat._runtime.gather import gather
from petastorm_repeat._runtime.memory import allotments
from petastorm_repeat._runtime.mixture import Ingredient, MixtureSource, sources_of
from petastorm_repeat._runtime.open_groups import OpenGroups
from petastorm_repeat._runtime.pipeline import Pipeline
from petastorm_repeat._runtime.pool import Pool
from petastorm_repeat._runtime.read_ahead import Job
from petastorm_repeat._sharing import Once
from petastorm_repeat._sources.base import Oversized, Rows, as_block


class Loaded(NamedTuple):
    """A window whose jobs have all been given out."""

    window: Window
    parts: list[Once[Rows]]
    permutation: Callable[[int], np.ndarray] | None


class Loader:
    """For one iteration. One thread gives it the windows in turn. Each job's result is a size in bytes."""

    def __init__(self, pipeline: Pipeline, pool: Pool):
        self._own, self._meter, self._limit = Ingredient(pipeline, pool), pool.meter, pipeline.memory_limit
        self._mixture = pipeline.source if isinstance(pipeline.source, MixtureSource) else None
        sources, streams = sources_of(pipeline), pipeline.order.streams
        allotted = zip(sources, allotments(sources, streams, self._limit), strict=True)
        self._groups = OpenGroups(
            {each.source: own for each, own in allotted}, self._limit, streams * len(sources)
        )
        self._source_windows: dict[Hashable, tuple[Window, Once[Block]]] = {}  # of each stream

    def jobs(self, window: Window) -> Generator[Job, None, Loaded]:
        return self._jobs(self._own, window, None)

    def _jobs(self, of: Ingredient, window: Window, stream: int | None) -> Generator[Job, None, Loaded]:
        parts: list[Once[Rows]] = []
        for part in window.parts:
            if isinstance(part, Portion):
                work, rows = (yield from self._portion(part)), sum(s.stop - s.start for s in part.stretches)
            else:
                work, rows = (
                    self._span(of, part, part.stream if stream is None else stream),
                    part.stop - part.start,
                )
            parts.append(Once(work))
            is_guess = bool(of.pipeline.before_shuffle)
            yield _job(parts[-1], int(rows * of.pipeline.bytes_per_row), is_guess=is_guess)
        if window.permutation is None or not of.pipeline.counts_are_known:
            return Loaded(window, parts, window.permutation)
        permuted = Once(partial(_permuted, window, self._meter))
        yield _job(permuted, 0)
        return Loaded(window, parts, lambda _: permuted())

    def _span(self, of: Ingredient, span: Span, stream: int | None) -> Callable[[], Rows]:
        pipeline, samples = of.pipeline, of.pipeline.samples
        if samples is not None:
            wanted = samples.wanted(span)
            reads = self._groups.read(pipeline.source, stream, wanted.spans, wanted.later_units)
            load = partial(_load, of, self._meter, partial(wanted.gather, reads))
            return partial(_built, wanted.build, load, samples.step, self._meter)
        if any(operator.needs_whole_units for operator in pipeline.before_shuffle):
            whole = Span(span.unit, 0, int(pipeline.source.units.rows[span.unit]), order=span.order)
            load = partial(_load, of, self._meter, partial(pipeline.source.read, whole))
            return lambda: _share_of(as_block(load()), span, whole)
        later_units = range(span.unit, span.unit + bool(span.later))
        return partial(
            _load, of, self._meter, *self._groups.read(pipeline.source, stream, [span], later_units)
        )

    def _portion(self, portion: Portion) -> Generator[Job, None, Callable[[], Rows]]:
        """A source's window is shuffled once, and serves as many of the mixture's windows as it lasts."""
        assert self._mixture is not None
        of, cuts = self._mixture.ingredients[portion.source], []
        for stream, window, start, stop in portion.stretches:
            known, rows = self._source_windows.pop((portion.source, stream), (None, None))
            if rows is None or known is not window:
                rows = Once(
                    partial(_shuffled, (yield from self._jobs(of, window, stream)), self._limit, self._meter)
                )
                yield _job(rows, 0, is_charged=False)
            if stop < window.stop:
                self._source_windows[portion.source, stream] = window, rows
            cuts.append((rows, start - window.start, stop - window.start))
        return partial(_finished, self._mixture, of, cuts, self._meter)


def apply_each(operators: Sequence[BlockOperator], block: Block, of: Ingredient, meter: Meter) -> Block:
    stored = block  # Only it knows where its rows lie. An operator that follows another keeps their number.
    for operator in operators:
        with of.pipeline.source.locating_errors(stored), Timing(operator.step, meter) as timing:
            block = timing.made(operator.run(block, of.pool) if block.num_rows else block)
    return block


def _job(work: Once, nbytes: int, *, is_guess: bool = False, is_charged: bool = True) -> Job:
    return Job(lambda: int(work().nbytes) * is_charged, nbytes, int, is_guess)


def _permuted(window: Window, meter: Meter) -> np.ndarray:
    assert window.permutation is not None
    with Timing("shuffle", meter):
        rows = window.stop - window.start
        return window.permutation(rows).astype(np.uint32 if rows < 2**32 else np.int64, copy=False)


def _load(of: Ingredient, meter: Meter, read: Callable[[], Rows]) -> Rows:
    pipeline = of.pipeline
    with Timing("read", meter) as timing:
        stored = timing.made(read())
    if isinstance(stored, Oversized) and not pipeline.before_shuffle and not pipeline.keeps_source_batches:
        return stored
    block = apply_each(pipeline.before_shuffle, as_block(stored), of, meter)  # The user wants it whole.
    if pipeline.holds_length and block.num_rows != stored.num_rows:
        raise ValueError(
            "In make_parquet_loader, in a mixture, with virtual_shards, series or groups, or with a "
            "shard_remainder of 'drop' or 'pad', a transform must keep the number of rows, but it made "
            f"{block.num_rows} of {stored.num_rows}. Drop rows with a predicate."
        )
    return block


def _built(build: Callable[[Block], Block], load: Callable[[], Rows], step: Step, meter: Meter) -> Block:
    with Timing(step, meter) as timing:
        return timing.made(build(as_block(load())))


def _share_of(block: Block, span: Span, whole: Span) -> Block:
    """What was made of a whole unit is shared out among its spans, so that a cut loses none of it."""
    mine = CountedWindow(0, whole.stop, block.num_rows).rows_in(Range(None, span.start, span.stop))
    return block.slice(mine.start, mine.stop)


def _shuffled(loaded: Loaded, limit: int, meter: Meter) -> Block:
    rows = loaded.window.stop - loaded.window.start
    with Timing("shuffle", meter):
        order = loaded.permutation and loaded.permutation(rows)
        blocks = gather([part() for part in loaded.parts], order, range(rows), limit)
        return Block.concat([block.moved() for block in blocks])


def _finished(
    mixture: MixtureSource, of: Ingredient, cuts: Sequence[tuple[Once[Block], int, int]], meter: Meter
) -> Block:
    with Timing("mix", meter) as timing:
        block = Block.concat([rows().slice(start, stop) for rows, start, stop in cuts])
        return timing.made(mixture.in_one_form(apply_each(of.pipeline.after_shuffle, block, of, meter), of))
