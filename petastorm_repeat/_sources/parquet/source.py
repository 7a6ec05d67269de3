"""Parquet files as a source: a unit is a row group, and filters and predicates are masks of its rows."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns import Block, fill_column, normalize_column
from petastorm_repeat._columns.blocks.buffers import NUMBER_DTYPES
from petastorm_repeat._columns.blocks.table_block import TableBlock
from petastorm_repeat._operators.base import Workers
from petastorm_repeat._operators.fields import PADDING_FIELD, PASS_KEY, STORED_ROW, Fields
from petastorm_repeat._operators.filter import Filter
from petastorm_repeat._options import ReaderOptions
from petastorm_repeat._order.randomness import Purpose, bits
from petastorm_repeat._order.shards import Units
from petastorm_repeat._order.spans import NOTHING_OMITTED, Span
from petastorm_repeat._sources.base import Oversized, Read, Rows, Source
from petastorm_repeat._sources.cache.base import CacheBase
from petastorm_repeat._sources.parquet.groups import STREAM_BUFFERS, TooLarge
from petastorm_repeat._sources.parquet.open_group import NO_ROWS, OpenGroup, spilled
from petastorm_repeat._sources.parquet.selection import Selection

# Both are part of a seed's order.
LARGE_GROUP_BYTES = 256 << 20
PIECE_BYTES = 32 << 20
_MOST_PIECE_BYTES = 128 << 20  # Pieces have equal numbers of rows, but the rows may differ in size.
_OPEN_GROUPS_BYTES, _LEAST_SHARE_BYTES = 640 << 20, 4 << 20
_OPEN_COLUMN_BYTES = 2 << 20  # A decoder holds a page and a dictionary, and writers allow each 1 MB.


class ParquetSource(Source):
    def __init__(
        self,
        selection: Selection,
        fields: Fields,
        row_filter: Filter | None,
        options: ReaderOptions,
        workers: Workers,
        cache: CacheBase | None,
    ):
        self._selection, self._fields, self._filter, self._options = selection, fields, row_filter, options
        self._manifest, self._workers, self._cache = selection.manifest, workers, cache
        rows, group_bytes = self._manifest.group_rows, self._manifest.group_bytes
        self._first_row = np.cumsum(rows) - rows
        self._kinds: dict[tuple[str, ...], tuple[dict[str, int], list[str]]] = {}
        self._may_split = fields.ngram is None  # An NGram must see a whole group.
        self._is_large = (group_bytes > LARGE_GROUP_BYTES) & self._may_split
        piece_rows = np.where(self._is_large, PIECE_BYTES * rows // np.maximum(group_bytes, 1), rows)
        self.units = Units(rows * selection.is_kept, np.maximum(piece_rows, 1))
        # When lengths must be equal, spans count selected rows; otherwise they count stored rows.
        self._counts_selected_rows, self.counts_are_live = False, not selection.is_undecided.any()
        if options.shard.is_counted:
            self._count_selected_rows()
        files, digest = len(self._manifest.files), self._manifest.fingerprint[:16]
        self.fingerprint = f"{int(rows.sum())} rows in {files} files, {digest}"
        # Of all columns, with the 16 that a row's number and its place in a permutation take.
        self.bytes_per_row = 16 + float(group_bytes.sum() / max(rows.sum(), 1))

    def start_reading(self) -> Callable[[Span], Read]:
        large: OpenGroup | None = None
        kept_open: dict[tuple[int, int], OpenGroup] = {}  # by the group, and the row at which it stands

        def read(span: Span) -> Read:
            nonlocal large
            if self._selection.is_ruled_out[span.unit]:
                return (lambda: NO_ROWS), 0
            group_bytes = int(self._manifest.group_bytes[span.unit])
            opened = None if span.is_padding else kept_open.pop((span.unit, span.start), None)
            if opened or span.goes_on:
                opened = opened or OpenGroup(span.unit, self._kept_open(span))
                if span.goes_on:
                    kept_open[span.unit, span.stop] = opened
                nbytes = group_bytes * (span.stop - span.start) // int(self._manifest.group_rows[span.unit])
                rows = opened.rows_later(span.start, span.stop, _MOST_PIECE_BYTES)
                return lambda: self._finish(rows(), span), nbytes
            if not self._is_large[span.unit]:
                large = None
                return partial(self._load, span), group_bytes
            # A large group's pieces must be read in order, so that is not left to the workers.
            if large is None or large.group != span.unit or large.position > span.start:
                large = OpenGroup(span.unit, self._stream(span.unit))
            block = large.rows(span.start, span.stop, _MOST_PIECE_BYTES)
            return partial(self._finish, block, span), 0 if block is None else block.nbytes

        return read

    def locate(self, block: Block, row: int | None) -> str:
        if STORED_ROW not in block.columns or not block.num_rows:
            return ""
        stored_rows = block.columns[STORED_ROW] if row is None else block.columns[STORED_ROW][row : row + 1]
        first, *others = np.unique(np.searchsorted(self._first_row, stored_rows, side="right") - 1).tolist()
        where, rows = self._manifest.describe(first), stored_rows - self._first_row[first]
        if others:
            return f"rows of {where}, and of {len(others)} other row groups"
        rows = self._manifest.stored_positions(first, rows)
        return (
            f"row {rows[0]} of {where}" if len(rows) == 1 else f"rows {rows.min()} to {rows.max()} of {where}"
        )

    def address(self, row_id: int) -> tuple[str, int]:
        group = int(np.searchsorted(self._first_row, row_id, side="right")) - 1
        return self._manifest.address(group, row_id - int(self._first_row[group]))

    def counted(self) -> Source:
        if self._counts_selected_rows:
            return self
        source = copy.copy(self)
        source.units = Units(self.units.rows.copy(), self.units.piece_rows)
        source._count_selected_rows()  # noqa: SLF001
        return source

    def release(self) -> None:
        self._manifest.release()

    def _load(self, span: Span) -> Rows:
        try:
            if self._counts_selected_rows:
                block = self._complete(self._read_selected(span.unit).slice(span.start, span.stop), span)
            else:
                block = self._prepare(self._read_selected(span.unit, span.start, span.stop), span)
        except TooLarge:
            return self._oversized(span)
        # A slice would keep its whole row group in memory.
        return block.compacted() if 2 * (span.stop - span.start) <= self.units.rows[span.unit] else block

    def _finish(self, block: Block | None, span: Span) -> Rows:
        return self._oversized(span) if block is None else self._complete(block, span)

    def _kept_open(self, span: Span) -> Iterator[Block]:
        """The span's group, within its share of the memory for a worker's virtual shards."""
        group, shard = span.unit, self._options.shard
        share = max(_OPEN_GROUPS_BYTES * shard.count // (shard.virtual or shard.count), _LEAST_SHARE_BYTES)
        share, group_bytes = min(share, 4 * PIECE_BYTES), int(self._manifest.group_bytes[group])
        with contextlib.suppress(TooLarge):
            if group_bytes <= min(share, PIECE_BYTES) and self._counts_selected_rows:
                yield self._read_selected(group)
                return
        rows = max(int(self._manifest.group_rows[group]) * (share // 4) // max(group_bytes, 1), 1)
        if (
            self._manifest.leaves_read(group, self._columns_to_stream(group)) * _OPEN_COLUMN_BYTES
            <= share // 2
        ):
            yield from self._stream(group, rows, share // 4)
        else:
            most = self.units.total_rows // max(shard.virtual, 1) + 1  # in a virtual shard
            yield from spilled(self._stream(group, rows), span.start, span.start + most)

    def _oversized(self, span: Span) -> Oversized:
        rows = self._select_in_pieces(span.unit)
        if self._counts_selected_rows:
            numbers = Block({STORED_ROW: rows}, len(rows)).slice(span.start, span.stop)
            rows = self._without_omitted(numbers, span).columns[STORED_ROW]
        else:
            rows = rows[slice(*np.searchsorted(rows, [span.start, span.stop]))]

        def blocks() -> Iterator[Block]:
            left, first = rows, 0
            for block in self._pieces(span.unit, self._fields.stored_names) if len(rows) else [NO_ROWS]:
                here, left = np.split(left, [np.searchsorted(left, first + block.num_rows)])
                yield self._prepare(block if len(here) == block.num_rows else block.take(here - first), span)
                first += block.num_rows
                if not len(left):
                    return

        return Oversized(len(rows), blocks)

    def _select_in_pieces(self, group: int) -> np.ndarray:
        """The numbers of the group's selected rows."""
        if not (deciding := self._deciding_columns(group)):
            return np.arange(self._manifest.group_rows[group])
        pieces = self._pieces(group, deciding)
        found = [block.columns[STORED_ROW][self._selected_rows(block, group)] for block in pieces]
        return np.concatenate(found) - self._first_row[group]

    def _complete(self, block: Block, span: Span) -> Block:
        """Finish a block that has been cut to the span's planned rows."""
        if not self._counts_selected_rows:
            return self._prepare(self._selected(block, span.unit), span)
        return self._prepare(self._without_omitted(block, span), span)

    def _without_omitted(self, block: Block, span: Span) -> Block:
        if block.num_rows != span.stop - span.start:
            raise ValueError(
                "The predicate must keep the same rows each time, but in "
                f"{self._manifest.describe(span.unit)} it kept fewer than when they were counted. Make it "
                "depend on the row alone."
            )
        if span.omitted != NOTHING_OMITTED:
            block = block.take(np.delete(np.arange(block.num_rows), span.omitted - span.start))
        return block

    def _prepare(self, block: Block, span: Span) -> Block:
        if not block.num_rows:
            return NO_ROWS
        block = block.select([*self._fields.stored_names, STORED_ROW])
        options = self._options
        with self.locating_errors(block):
            fills = self._fields.fills.items()
            columns = {n: fill_column(block.columns[n], value, n) for n, value in fills if n in block.columns}
        if options.row_id_field is not None:
            columns[options.row_id_field] = block.columns[STORED_ROW]
        if options.has_padding:
            columns[PADDING_FIELD] = np.full(block.num_rows, span.is_padding)
        if getattr(options.transform_spec, "with_rng", False):
            path = (0, 0) if span.is_padding or span.order is None else (span.order.seed, span.order.epoch)
            columns[PASS_KEY] = np.full(block.num_rows, bits(Purpose.ROWS, *path).random_raw(), np.uint64)
        return block.with_columns(columns)

    def _read_selected(self, group: int, start: int = 0, stop: int | None = None) -> Block:
        wanted, deciding = self._fields.stored_names, self._deciding_columns(group)
        if not deciding:
            return self._read(group, wanted).slice(start, stop)
        block = self._read(group, deciding).slice(start, stop)
        rows = self._selected_rows(block, group)
        if not len(rows):
            return NO_ROWS
        others = self._read(group, [name for name in wanted if name not in deciding]).slice(start, stop)
        return block.with_columns(others.columns).take(rows)

    def _deciding_columns(self, group: int) -> list[str]:
        filters, names = self._selection.filters, set[str]()
        if filters is not None and self._selection.needs_filters[group]:
            names.update(filters.columns)
        if self._filter is not None and self._selection.needs_predicate[group]:
            names.update(self._filter.predicate.get_fields())
        return sorted(names)

    def _selected(self, block: Block, group: int) -> Block:
        return block.take(self._selected_rows(block, group)) if self._deciding_columns(group) else block

    def _selected_rows(self, block: Block, group: int) -> np.ndarray:
        filters, rows = self._selection.filters, np.arange(block.num_rows)
        if filters is not None and self._selection.needs_filters[group]:
            rows = rows[filters.mask(pa.table(dict(block.select(filters.columns).columns)))]
        if self._filter is not None and self._selection.needs_predicate[group] and len(rows):
            asked = block.select([*self._filter.predicate.get_fields(), STORED_ROW])
            asked = asked if len(rows) == block.num_rows else asked.take(rows)
            with self.locating_errors(asked):
                rows = rows[self._workers.run(self._filter, asked)]
        return rows

    def _read(self, group: int, columns: Sequence[str]) -> Block:
        read = partial(self._manifest.read, group, columns, LARGE_GROUP_BYTES if self._may_split else None)
        if self._cache is None or not columns:
            table = read()
        else:
            table = self._cache.get(self._manifest.cache_key(group, columns), read)
        return self._block(table, int(self._first_row[group]))

    def _columns_to_stream(self, group: int) -> list[str]:
        return list(dict.fromkeys([*self._fields.stored_names, *self._deciding_columns(group)]))

    def _stream(
        self, group: int, rows: int | None = None, buffers: int = STREAM_BUFFERS
    ) -> Generator[Block, None, None]:
        for block in self._pieces(group, self._columns_to_stream(group), rows, buffers):
            yield self._selected(block, group) if self._counts_selected_rows else block

    def _pieces(
        self, group: int, columns: Sequence[str], rows: int | None = None, buffers: int = STREAM_BUFFERS
    ) -> Iterator[Block]:
        first_row = int(self._first_row[group])
        for table in self._manifest.stream(
            group, columns, rows or int(self.units.piece_rows[group]), buffers
        ):
            self._workers.check_running()
            yield self._block(table, first_row)
            first_row += table.num_rows

    def _block(self, table: pa.Table, first_row: int) -> Block:
        stored_rows = {STORED_ROW: np.arange(first_row, first_row + table.num_rows)}
        widths, others = self._kinds_of(table.schema)
        with self.locating_errors(Block(stored_rows, table.num_rows)):
            columns = {name: normalize_column(table[name], table.field(name)) for name in others}
        return TableBlock.of(table, widths, columns | stored_rows)

    def _kinds_of(self, schema: pa.Schema) -> tuple[dict[str, int], list[str]]:
        """The width of each column of numbers, and the other columns. A name has one type in all groups."""
        if (names := tuple(schema.names)) not in self._kinds:
            widths = {f.name: NUMBER_DTYPES[f.type.id].itemsize for f in schema if f.type.id in NUMBER_DTYPES}
            self._kinds[names] = widths, [name for name in names if name not in widths]
        return self._kinds[names]

    def _count_selected_rows(self) -> None:
        def count(group: int) -> int:
            if self._selection.is_ruled_out[group]:
                return 0
            with contextlib.suppress(TooLarge):
                if not self._is_large[group]:
                    return len(self._selected_rows(self._read(group, self._deciding_columns(group)), group))
            return len(self._select_in_pieces(group))

        groups = np.flatnonzero(self._selection.is_undecided)
        self.units.rows[groups] = self._workers.map(partial(count, group) for group in groups.tolist())
        self._counts_selected_rows = self.counts_are_live = True
