"""Parquet files as a source: a unit is a row group, and filters and predicates are masks of its rows."""

from __future__ import annotations

import contextlib
import copy
import hashlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns import Block, fill_column, normalize_column
from petastorm_repeat._columns.blocks.buffers import NUMBER_DTYPES
from petastorm_repeat._columns.blocks.table_block import TableBlock
from petastorm_repeat._columns.nulls.advice import suggested_fill
from petastorm_repeat._operators.base import Workers
from petastorm_repeat._operators.fields import PADDING_FIELD, PASS_KEY, STORED_ROW, Fields
from petastorm_repeat._operators.filter import Filter
from petastorm_repeat._options import ReaderOptions
from petastorm_repeat._order.addresses import NOTHING_OMITTED, Span, Units
from petastorm_repeat._order.randomness import Purpose, bits
from petastorm_repeat._schema.unischema import UnischemaField
from petastorm_repeat._sources.base import NO_ROWS, Oversized, RowGroups, Rows
from petastorm_repeat._sources.cache.base import CacheBase
from petastorm_repeat._sources.limits import GroupSize, Pace, TooLarge, span_limit
from petastorm_repeat._sources.parquet.selection import Selection
from petastorm_repeat.errors import DataReadError

# Both are part of a seed's order.
LARGE_GROUP_BYTES = 256 << 20
PIECE_BYTES = 32 << 20
_MOST_CHUNKS_ASKED = 1 << 18  # for an error's advice, so that the error comes within seconds


class ParquetSource(RowGroups):
    """Spans count stored rows, or the selected ones once the source is `counted`."""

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
        self.files, self._first_row = self._manifest.group_file, np.cumsum(rows) - rows
        self._kinds: dict[tuple[str, ...], tuple[dict[str, int], list[str]]] = {}
        self._most_bytes = span_limit(options.memory_limit)
        in_pieces = (group_bytes > LARGE_GROUP_BYTES) & (fields.ngram is None)  # Windows have no pieces.
        piece_rows = np.where(in_pieces, PIECE_BYTES * rows // np.maximum(group_bytes, 1), rows)
        self._is_large = in_pieces | (group_bytes > self._most_bytes)
        self.units = Units(rows * selection.is_kept, np.maximum(piece_rows, 1))
        self._masks: dict[
            int, np.ndarray
        ] = {}  # Once it is counted, a bit for each row that had to be asked.
        self.counts_are_live = not selection.is_undecided.any()
        files, digest = len(self._manifest.files), self._manifest.fingerprint[:16]
        self.fingerprint = f"{int(rows.sum())} rows in {files} files, {digest}"
        # Of all columns, with the 16 that a row's number and its place in a permutation take.
        self.bytes_per_row = 16 + float(group_bytes.sum() / max(rows.sum(), 1))

    def counted(self) -> ParquetSource:
        if self.counts_are_live:
            return self
        groups = np.flatnonzero(self._selection.is_undecided & ~self._selection.is_ruled_out).tolist()
        asked_twice = [group for group in groups if self._selection.needs_predicate[group]][:1]
        scanned = self._workers.map(partial(self._scan, group) for group in groups + asked_twice)
        source, masks = copy.copy(self), dict(zip(groups, scanned, strict=False))
        if any(masks[group][1].tobytes() != scanned[-1][1].tobytes() for group in asked_twice):
            raise ValueError(
                "The predicate must keep the same rows each time, but in "
                f"{self._manifest.describe(asked_twice[0])} it did not. Make it depend on the row alone."
            )
        rows = self.units.rows * ~self._selection.is_ruled_out
        rows[groups] = [count for count, _ in masks.values()]
        vars(source).pop("footprint", None)
        vars(source).update(units=Units(rows, self.units.piece_rows), counts_are_live=True)
        vars(source).update(_masks={group: mask for group, (_, mask) in masks.items()})
        return source

    def narrowed(self, fields: Sequence[UnischemaField]) -> ParquetSource:
        """The same rows, with only these fields."""
        source = copy.copy(self)
        vars(source).update(_fields=replace(self._fields, selected=tuple(fields)))
        return source

    @property
    def stored_bytes(self) -> np.ndarray:
        """Of each unit that has selected rows, with all its columns."""
        return self._manifest.group_bytes * (self.units.rows > 0)

    def describe(self, unit: int) -> str:
        return self._manifest.describe(unit)

    def identity(self, unit: int, name: str) -> str:
        """Differs where that column's selected values may differ. The source must be counted."""
        if not self.units.rows[unit]:
            return ""
        mask = self._masks[unit].tobytes() if unit in self._masks else b""
        return self._manifest.cache_key(unit, [name]) + hashlib.sha256(mask).hexdigest()

    def list_counts(self, unit: int, name: str) -> tuple[int, int] | None:
        """As the manifest's, of the selected rows. The source must be counted."""
        if not self.units.rows[unit]:
            return 0, 0
        is_whole = self.units.rows[unit] == self._manifest.group_rows[unit]
        return self._manifest.list_counts(unit, name) if is_whole and name not in self._fields.fills else None

    def read(self, span: Span) -> Rows:
        group, deciding = span.unit, self._deciding_columns(span.unit)
        if self.is_ruled_out(group):
            return NO_ROWS
        try:
            if self._is_large[group] and self.size_of(group).decoded > self._most_bytes:
                raise TooLarge
            if not deciding:
                block = self.finished(self.whole(group, self._most_bytes).slice(span.start, span.stop), span)
            else:  # The other columns are read only if a row is selected.
                block = self._read(group, deciding, self._most_bytes).slice(span.start, span.stop)
                if not len(rows := self._selected_rows(block, group)):
                    return NO_ROWS
                names = [name for name in self._fields.stored_names if name not in deciding]
                others = self._read(group, names, self._most_bytes).slice(span.start, span.stop)
                return self._prepare(block.with_columns(others.columns).take(rows), span)
        except TooLarge:
            return self._oversized(span)
        # A slice would keep its whole row group in memory.
        is_small = 2 * (span.stop - span.start) <= self.units.rows[group]
        return block.compacted() if is_small and isinstance(block, Block) else block

    @cached_property
    def footprint(self) -> tuple[GroupSize, int]:
        stored = self._manifest.group_bytes * (self.units.rows / np.maximum(self._manifest.group_rows, 1))
        size = self.size_of(largest := int(np.argmax(stored + (self.units.rows > 0))))
        return size, max(int(size.decoded * stored.sum() / max(stored[largest], 1)), size.decoded)

    def size_of(self, unit: int) -> GroupSize:
        size, share = (
            self._manifest.size_of(unit, self._columns(unit)),
            self.units.rows[unit] / self._manifest.group_rows[unit],
        )
        return size._replace(decoded=int(size.decoded * share))

    def is_large(self, unit: int) -> bool:
        return bool(self._is_large[unit])

    def is_ruled_out(self, unit: int) -> bool:
        return bool(self._selection.is_ruled_out[unit])

    def whole(self, unit: int, most_bytes: int) -> Block:
        if unit in self._masks and self._is_large[unit]:  # Its selected rows may be far fewer.
            return Block.concat(list(self.pieces(unit, PIECE_BYTES, 1, Pace(self._piece_rows(unit)))))
        return _masked(self._read(unit, self._columns(unit), most_bytes), self._masks.get(unit), 0)

    def pieces(self, unit: int, buffer_bytes: int, streams: int, pace: Pace) -> Generator[Block, None, None]:
        return self._pieces(unit, self._columns(unit), pace, self._masks.get(unit), buffer_bytes, streams)

    def finished(self, block: Block | None, span: Span) -> Rows:
        if block is None:
            return self._oversized(span)
        if self._deciding_columns(span.unit):
            block = block.take(self._selected_rows(block, span.unit))
        if span.omitted != NOTHING_OMITTED:
            block = block.take(np.delete(np.arange(block.num_rows), span.omitted - span.start))
        return self._prepare(block, span)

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

    def suggested_fills(self, holds_text: bool) -> dict[str, Any]:
        fields, fills = self._fields, {}
        unfilled = fields.schema.fields.keys() - fields.fills.keys() - fields.in_float_stacks
        names = [name for name in fields.stored_names if name in unfilled]
        groups = np.flatnonzero(self.units.rows).tolist()
        groups = groups[:: len(groups) * len(names) // _MOST_CHUNKS_ASKED + 1]
        with contextlib.suppress(DataReadError):  # It must not hide the error that asks for advice.
            for name in names:
                value = suggested_fill(fields.known[name], fields.arrow_schema.field(name).type, holds_text)
                if value is not None and any(self._manifest.shows_nulls(group, name) for group in groups):
                    fills[name] = value
        return fills

    def address(self, row_id: int) -> tuple[str, int]:
        group = int(np.searchsorted(self._first_row, row_id, side="right")) - 1
        return self._manifest.address(group, row_id - int(self._first_row[group]))

    def release(self) -> None:
        self._manifest.release()

    def _oversized(self, span: Span) -> Oversized:
        group, total = span.unit, int(self._manifest.group_rows[span.unit])
        mask = self._scan(group)[1] if self._deciding_columns(group) else self._masks.get(group)
        rows = np.arange(total) if mask is None else np.flatnonzero(np.unpackbits(mask))
        if self.counts_are_live:
            numbers = np.arange(span.start, span.stop)
            rows = rows[numbers[numbers != span.omitted]]
        else:
            rows = rows[slice(*np.searchsorted(rows, [span.start, span.stop]))]
        wanted, count = np.zeros(total, bool), len(rows)
        wanted[rows] = True
        mask = np.packbits(wanted)

        def blocks() -> Iterator[Block]:
            left, pace = count, Pace(self._piece_rows(group))
            for block in self._pieces(group, self._fields.stored_names, pace, mask) if count else [NO_ROWS]:
                yield self._prepare(block, span)
                if not (left := left - block.num_rows):
                    return

        return Oversized(count, blocks)

    def _scan(self, group: int) -> tuple[int, np.ndarray]:
        """How many of the group's rows are selected, and a bit for each row."""
        deciding, mask = self._deciding_columns(group), np.zeros(self._manifest.group_rows[group], bool)
        blocks: Iterable[Block] = self._pieces(group, deciding, Pace(self._piece_rows(group)))
        if not self._is_large[group]:
            with contextlib.suppress(TooLarge):
                blocks = [self._read(group, deciding, self._most_bytes)]
        for block in blocks:
            mask[block.columns[STORED_ROW][self._selected_rows(block, group)] - self._first_row[group]] = True
        return int(mask.sum()), np.packbits(mask)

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

    def _deciding_columns(self, group: int) -> list[str]:
        filters, names = self._selection.filters, set[str]()
        if self.counts_are_live:
            return []
        if filters is not None and self._selection.needs_filters[group]:
            names.update(filters.columns)
        if self._filter is not None and self._selection.needs_predicate[group]:
            names.update(self._filter.predicate.get_fields())
        return sorted(names)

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

    def _columns(self, group: int) -> list[str]:
        return list(dict.fromkeys([*self._fields.stored_names, *self._deciding_columns(group)]))

    def _piece_rows(self, group: int) -> int:
        nbytes = min(PIECE_BYTES, self._most_bytes // 8)
        return max(
            nbytes * int(self._manifest.group_rows[group]) // max(int(self._manifest.group_bytes[group]), 1),
            1,
        )

    def _read(self, group: int, columns: Sequence[str], most_bytes: int) -> Block:
        read = partial(self._manifest.read, group, columns, most_bytes)
        if self._cache is None or not columns:
            table = read()
        else:
            table = self._cache.get(self._manifest.cache_key(group, columns), read)
        return self._block(table, int(self._first_row[group]))

    def _pieces(
        self,
        group: int,
        columns: Sequence[str],
        pace: Pace,
        mask: np.ndarray | None = None,
        buffer_bytes: int = PIECE_BYTES,
        streams: int = 1,
    ) -> Generator[Block, None, None]:
        start, stored = 0, Pace()
        tables = self._manifest.stream(group, columns, stored, min(buffer_bytes, PIECE_BYTES), streams)
        is_sparse = mask is not None or self._manifest.has_deletes(group)
        with contextlib.closing(tables):
            while True:
                self._workers.check_running()
                # Where rows are left out, exact steps would become ever shorter.
                stored.rows = (
                    max(pace.rows, min(self._piece_rows(group), 1 << 15)) if is_sparse else pace.rows
                )
                if (table := next(tables, None)) is None:
                    return
                made = [_masked(self._block(table, int(self._first_row[group]) + start), mask, start)]
                start, table = start + table.num_rows, None
                yield made.pop()  # So that nothing here keeps it alive.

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


def _masked(block: Block, mask: np.ndarray | None, start: int) -> Block:
    """`start` is the number of the block's first row in its group."""
    if mask is None:
        return block
    bits = np.unpackbits(mask[start // 8 :], count=start % 8 + block.num_rows)[start % 8 :]
    return block if bits.all() else block.take(np.flatnonzero(bits))
