"""Other pipelines as one source. Each is an endless stream, with its own order and operators."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from petastorm_repeat._columns import Block, from_cells, to_cells
from petastorm_repeat._columns.blocks.block import run_here
from petastorm_repeat._operators.base import BadRow
from petastorm_repeat._order.epoch import Window
from petastorm_repeat._order.options import Shard
from petastorm_repeat._order.randomness import Purpose, bits
from petastorm_repeat._order.ranges import GlobalEpoch, Range
from petastorm_repeat._order.shards import Units
from petastorm_repeat._order.spans import Span
from petastorm_repeat._runtime.pipeline import Pipeline
from petastorm_repeat._runtime.pool import Pool
from petastorm_repeat._runtime.reading import apply_each, span_job
from petastorm_repeat._runtime.windows import gather
from petastorm_repeat._sources.base import Read, Source


@dataclass(frozen=True)
class Ingredient:
    pipeline: Pipeline
    pool: Pool
    seed: int | None  # None takes one from the mixture's.


class MixtureSource(Source):
    step = "mix"

    def __init__(self, ingredients: Sequence[Ingredient], rows: int, shards: int, as_stored: Collection[str]):
        """The fields `as_stored` are in the same form in all sources. The others are brought to one."""
        self._ingredients, self._shards, self._as_stored = ingredients, shards, as_stored
        self.units = Units(np.array([rows]), np.array([rows]))
        self.bytes_per_row = max(each.pipeline.source.bytes_per_row for each in ingredients)

    @property
    def bad_rows(self) -> list[BadRow]:
        return [row for each in self._ingredients for row in each.pipeline.bad_rows]

    def start_reading(self) -> Callable[[Span], Read]:
        streams: dict[int, _Stream] = {}

        def read(span: Span) -> Read:
            if span.is_padding:
                return self._padding, 0
            number, residue = divmod(span.unit, self._shards)
            if span.unit not in streams:
                streams[span.unit] = _Stream(self._ingredients[number], number, residue, self._shards)
            parts = list(streams[span.unit].parts(span))
            nbytes = int((span.stop - span.start) * self.bytes_per_row)
            return lambda: self._finished(self._ingredients[number], [part() for part in parts]), nbytes

        return read

    def check_running(self) -> None:
        for each in self._ingredients:
            each.pool.check_running()

    def release(self) -> None:
        for each in self._ingredients:
            each.pool.release()
            each.pipeline.source.release()

    def _padding(self) -> Block:
        each = next(each for each in self._ingredients if each.pipeline.source.units.total_rows)
        unit = int(np.flatnonzero(each.pipeline.source.units.rows)[0])
        window = Window((Span(unit, 0, 1, is_padding=True),), 0, 1)
        return self._finished(
            each, [_Mixed(each, each.pipeline.source.start_reading(), window, None).rows(0, 1)]
        )

    def _finished(self, each: Ingredient, blocks: Sequence[Block]) -> Block:
        block = apply_each(each.pipeline.after_mixing, Block.concat(blocks), each.pipeline, each.pool)
        columns = {}
        for field in each.pipeline.output.fields:
            column = block.columns[field.name]
            is_ready = field.name in self._as_stored or isinstance(column, np.ndarray)
            columns[field.name] = column if is_ready else from_cells(to_cells(column, field), field)
        return Block(columns, block.num_rows)


class _Stream:
    """Every `step`th row of a source's passes, from `residue` on. In each pass that is one of its shards."""

    def __init__(self, ingredient: Ingredient, number: int, residue: int, step: int):
        self._ingredient, self._number, self._residue, self._step = ingredient, number, residue, step
        self._read = ingredient.pipeline.source.start_reading()
        self._whole: Range | None = None
        self._windows: Iterator[Window] = iter(())
        self._mixed: _Mixed | None = None

    def parts(self, span: Span) -> Iterator[Callable[[], Block]]:
        assert isinstance(span.order, GlobalEpoch)
        order, seed = self._ingredient.pipeline.order, self._ingredient.seed
        if seed is None:
            seed = int(bits(Purpose.SOURCES, span.order.seed, self._number).random_raw() >> 11)
        position = span.start
        while position < span.stop:
            epoch, place = divmod(self._residue + position * self._step, order.units.total_rows)
            row, index = divmod(place, self._step)
            shard = Shard(index, self._step, virtual=order.shard.virtual)
            own = replace(order, shard=shard).widened(span.order.buffer_size)
            (whole,) = own.whole(seed, epoch, epoch)
            mixed = self._mixed
            if mixed is None or whole != self._whole or not mixed.window.start <= row < mixed.window.stop:
                if mixed is None or whole != self._whole or row != mixed.window.stop:
                    self._whole, self._windows = whole, own.windows(whole._replace(start=row))
                mixed = self._mixed = _Mixed(self._ingredient, self._read, next(self._windows), whole)
            rows = min(span.stop - position, mixed.window.stop - row)
            yield partial(mixed.rows, row, row + rows)
            position += rows


class _Mixed:
    """A source's window. The first worker that needs some of its rows reads and mixes all of them."""

    def __init__(self, each: Ingredient, read: Callable[[Span], Read], window: Window, whole: Range | None):
        self.window, self._lock, self._block = window, threading.Lock(), Block({}, 0)
        spans = (span._replace(order=whole and whole.order) for span in window.spans)
        self._jobs = [span_job(each.pipeline, each.pool, read, span).work for span in spans]

    def rows(self, start: int, stop: int) -> Block:
        with self._lock:
            if self._jobs:
                size = self.window.stop - self.window.start
                spans: list = [job() for job in self._jobs]
                blocks = gather(spans, self.window.order(size), range(size), run_here)
                self._block = Block.concat([block.moved() for block in blocks])
                self._jobs = []
        return self._block.slice(start - self.window.start, stop - self.window.start)
