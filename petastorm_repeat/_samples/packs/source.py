"""A source whose rows are packs. A unit is a run of row groups, and holds the packs that begin in it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from functools import cached_property
from typing import TypeVar

import numpy as np

from petastorm_repeat._columns import Block
from petastorm_repeat._columns.blocks.buffers import offsets_of
from petastorm_repeat._formats.fingerprints import digest
from petastorm_repeat._operators.base import Workers
from petastorm_repeat._operators.fields import PADDING_FIELD
from petastorm_repeat._options import ReaderOptions
from petastorm_repeat._order.addresses import NOTHING_OMITTED, Span, Units
from petastorm_repeat._samples.packs import cutting
from petastorm_repeat._samples.packs.counting import scanned
from petastorm_repeat._samples.packs.cutting import Documents
from petastorm_repeat._samples.packs.documents import DocumentReader
from petastorm_repeat._samples.packs.fields import packed_dtype
from petastorm_repeat._schema.pack import Pack
from petastorm_repeat._sources.base import Oversized, RowGroups, Rows, as_block
from petastorm_repeat._sources.limits import GroupSize, Pace, TooLarge, span_limit
from petastorm_repeat._sources.parquet.source import LARGE_GROUP_BYTES, PIECE_BYTES
from petastorm_repeat.errors import DataReadError

T = TypeVar("T")
_RUN_BYTES = 16 << 20  # Best fit joins smaller row groups. It is part of a seed's order.
_STEP_BYTES = 24 << 20  # What an open unit holds at most of decoded documents and of packs.


class Packs(RowGroups):
    def __init__(self, reader: DocumentReader, pack: Pack, options: ReaderOptions, workers: Workers):
        self._reader, self._pack, self._has_flag = reader, pack, options.has_padding
        self._source, self._most_bytes = reader.source, span_limit(options.memory_limit)
        self.fingerprint = reader.source.fingerprint
        self.bytes_per_row = 16 + pack.length * sum(packed_dtype(f, pack).itemsize for f in reader.fields)
        stored = self._source.stored_bytes
        self._is_split = pack.method == "split"
        runs = np.arange(len(stored)) if self._is_split else offsets_of(stored)[:-1] // _RUN_BYTES
        self._edges = np.append(np.flatnonzero(np.diff(runs, prepend=-1)), len(stored))
        self._counts = counts = self._counted(options, workers)  # of tokens to split, and otherwise of packs
        for unit in np.flatnonzero(counts == 0).tolist() if pack.length_field else ():
            list(self._documents(unit, Pace(1024)))  # No pack would show that its stated lengths are wrong.
        self._first_token = offsets_of(counts)
        packs = np.diff(-(-self._first_token // pack.length)) if self._is_split else counts
        is_large = packs * self.bytes_per_row > LARGE_GROUP_BYTES
        self.units = Units(
            packs, np.maximum(np.where(is_large, int(PIECE_BYTES / self.bytes_per_row), packs), 1)
        )

    def read(self, span: Span) -> Rows:
        if self.is_large(span.unit):
            rows = self.finished(None, span)
            return rows if rows.num_rows * self.bytes_per_row > self._most_bytes else as_block(rows)
        block = self.whole(span.unit, self._most_bytes).slice(span.start, span.stop)
        return self.finished(
            block.compacted() if 2 * block.num_rows <= self.units.rows[span.unit] else block, span
        )

    @cached_property
    def footprint(self) -> tuple[GroupSize, int]:
        return self.size_of(int(self.units.rows.argmax())), int(self.units.total_rows * self.bytes_per_row)

    def size_of(self, unit: int) -> GroupSize:
        decoded = int(self.units.rows[unit] * self.bytes_per_row)
        return GroupSize(
            decoded, self._source.size_of(int(self._edges[unit])).decoder + min(decoded, _STEP_BYTES)
        )

    def is_large(self, unit: int) -> bool:
        return bool(self.units.rows[unit] * self.bytes_per_row > min(self._most_bytes, LARGE_GROUP_BYTES))

    def is_ruled_out(self, unit: int) -> bool:
        return False

    def whole(self, unit: int, most_bytes: int) -> Block:
        if self.units.rows[unit] * self.bytes_per_row > most_bytes:
            raise TooLarge
        return Block.concat(list(self._packs(unit, None, PIECE_BYTES, 1)))

    def pieces(self, unit: int, buffer_bytes: int, streams: int, pace: Pace) -> Generator[Block, None, None]:
        rows = int(self._source.units.rows[self._edges[unit] : self._edges[unit + 1]].sum())
        stored, rows_each = Pace(), rows / max(int(self.units.rows[unit]), 1)
        with contextlib.closing(self._packs(unit, stored, buffer_bytes, streams)) as blocks:
            while True:
                stored.rows = int(pace.rows * rows_each) + 16
                if (block := next(blocks, None)) is None:
                    return
                yield block

    def finished(self, block: Block | None, span: Span) -> Rows:
        if block is None:
            return Oversized(
                span.stop - span.start - (span.omitted != NOTHING_OMITTED), lambda: self._of(span)
            )
        if span.omitted != NOTHING_OMITTED:
            block = block.take(np.delete(np.arange(block.num_rows), span.omitted - span.start))
        flag = {PADDING_FIELD: np.full(block.num_rows, span.is_padding)} if self._has_flag else {}
        return block.with_columns(flag)

    def release(self) -> None:
        self._source.release()

    def _of(self, span: Span) -> Iterator[Block]:
        first, pace = 0, Pace(int(min(PIECE_BYTES, self._most_bytes // 8) // self.bytes_per_row))
        for block in self.pieces(span.unit, PIECE_BYTES, 1, pace):
            start, stop = max(span.start, first), min(span.stop, first + block.num_rows)
            if start < stop:
                omitted = span.omitted if start <= span.omitted < stop else NOTHING_OMITTED
                own = span._replace(start=start, stop=stop, omitted=omitted)
                yield as_block(self.finished(block.slice(start - first, stop - first), own))
            if (first := first + block.num_rows) >= span.stop:
                return

    def _counted(self, options: ReaderOptions, workers: Workers) -> np.ndarray:
        pack, source = self._pack, self._source
        counts = np.full(len(self._edges) - 1, -1)
        for group in range(len(counts)) if self._is_split else ():
            if (known := source.list_counts(group, pack.field)) is not None:
                counts[group] = known[0] + known[1] * (pack.eos is not None)
        if unknown := np.flatnonzero(counts < 0).tolist():
            groups = [group for unit in unknown for group in self._groups(unit)]
            column = pack.length_field or pack.field
            described = pack.method, pack.length, pack.eos is None, options.fill_nulls, unknown
            key = digest(ascii((described, [source.identity(group, column) for group in groups])))
            counts[unknown] = scanned(
                self._count, unknown, key, int(source.stored_bytes[groups].sum()), workers
            )
        return counts

    def _count(self, unit: int) -> int:
        lengths = (each for group in self._groups(unit) for each in self._reader.lengths(group))
        return (
            sum(each.tokens for each in lengths)
            if self._is_split
            else cutting.count_best_fit(lengths, self._pack)
        )

    def _groups(self, unit: int) -> range:
        return range(int(self._edges[unit]), int(self._edges[unit + 1]))

    def _documents(
        self, unit: int, pace: Pace | None, buffer_bytes: int = PIECE_BYTES, streams: int = 1
    ) -> Iterator[Documents]:
        stream = (
            d
            for group in self._groups(unit)
            for d in self._reader.documents(group, pace, buffer_bytes, streams)
        )
        return self._as_planned(stream, unit, lambda each: each.tokens) if self._is_split else stream

    def _packs(
        self, unit: int, pace: Pace | None, buffer_bytes: int, streams: int
    ) -> Generator[Block, None, None]:
        own = self._documents(unit, pace, buffer_bytes, streams)
        if not self._is_split:
            blocks = self._as_planned(cutting.best_fit(own, self._pack), unit, lambda each: each.num_rows)
            yield from blocks
            return

        def stream() -> Iterator[Documents]:
            yield from own
            for following in range(unit + 1, len(self._counts)):  # The last pack runs on.
                yield from self._documents(following, Pace(64), 0) if self._counts[following] else ()

        skipped = int(-self._first_token[unit] % self._pack.length)
        yield from cutting.split(stream(), self._pack, skipped, int(self.units.rows[unit]))

    def _as_planned(self, items: Iterator[T], unit: int, size_of: Callable[[T], int]) -> Iterator[T]:
        """A reader stops at the last item that it needs, so the end is checked before that is given."""
        planned, found = int(self._counts[unit]), 0
        for item in items:
            if (found := found + size_of(item)) >= planned:
                found += sum(map(size_of, items))
            if found <= planned:
                yield item
        if found != planned:
            raise DataReadError(
                f"Cannot pack {self._source.describe(int(self._edges[unit]))}: it was counted at {planned} "
                f"{'tokens' if self._is_split else 'packs'}, but has {found}. Its footer is wrong, or a list "
                "holds a null. Write it again."
            )
