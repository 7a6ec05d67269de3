"""Decoding chosen columns of one row group."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, pairwise

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from petastorm_repeat._sharing import crew_size, share
from petastorm_repeat._sources.limits import Pace, TooLarge
from petastorm_repeat._sources.parquet.footer import Layout, open_reader
from petastorm_repeat._sources.stores.file_bytes import Source

_LEAST_BUFFER_BYTES, _MOST_BUFFER_BYTES = 16 << 10, 8 << 20  # for each column that is read in pieces
_THREAD_BYTES = 16 << 20  # A group has a thread for each such part of its columns.
_READ_AT_ONCE_BYTES = 1 << 20
# Only decoding tells how large text is, so it is decoded in steps. A step may still meet larger rows.
_FIRST_STEP_ROWS, _MOST_STEP_ROWS, _STEP_BYTES = 256, 4096, 8 << 20
_EXPANDING = {"PLAIN_DICTIONARY", "RLE_DICTIONARY", "DELTA_BYTE_ARRAY"}
# No writer counts beyond microseconds' range, so a value there is one that overflowed when it was written.
_INT96_RANGE_IN_MS = {"ns": (2**63 - 1) // 10**6, "us": (2**63 - 1) // 10**3, "ms": (2**63 - 1) // 10**3}


class UnfitValueError(ValueError):
    """The file is sound, but a value cannot be delivered. The message has the column and the remedy."""


@dataclass(frozen=True)
class Projection:
    """How files of one layout give some columns. Worked out once, not for each row group."""

    schema: pa.Schema
    leaves_of: dict[str, list[int]]  # of the columns that the file holds
    leaves: list[int]
    int96_leaves: list[int]
    text_leaves: frozenset[int]  # and binary ones
    varying_leaves: frozenset[int]  # those, and the leaves of lists
    is_as_stored: bool
    int96_unit: str
    old_calendar: list[str]  # the columns whose early times may be in it
    with_members: pa.Schema | None = None  # What was asked for, if some of it lies in `schema`'s structs.

    @classmethod
    def of(
        cls, layout: Layout, schema: pa.Schema, partition_names: Sequence[str], int96_unit: str
    ) -> Projection:
        held = [name for name in schema.names if layout.leaves_of.get(name) and name not in partition_names]
        leaves_of = {name: layout.leaves_of[name] for name in held}
        leaves = [leaf for each in leaves_of.values() for leaf in each]
        int96 = [leaf for leaf in leaves if layout.leaves[leaf].physical_type == "INT96"]
        as_stored = pa.schema([layout.schema.field(name) for name in held]).equals(
            schema, check_metadata=False
        )
        text = frozenset(leaf for leaf in leaves if layout.leaves[leaf].physical_type == "BYTE_ARRAY")
        old_calendar = [
            name
            for name, each in leaves_of.items()
            if any(
                layout.leaves[leaf].physical_type in layout.notes.old_calendar.physical_types for leaf in each
            )
        ]
        varying = frozenset(layout.varying_leaves).intersection(leaves)
        return cls(schema, leaves_of, leaves, int96, text, varying, as_stored, int96_unit, old_calendar)


@dataclass(frozen=True)
class GroupReader:
    source: Source
    metadata: pq.FileMetaData
    index: int
    projection: Projection

    @cached_property
    def group(self) -> pq.RowGroupMetaData:
        return self.metadata.row_group(self.index)

    def read(self, most_bytes: int | None = None) -> pa.Table:
        self.source.prefetch(self._byte_ranges())
        self._check_int96()
        table = _side_by_side(share([partial(self._read, some, most_bytes) for some in self._split(1)]))
        self._check_rows(table.num_rows)
        return table

    def stream(self, pace: Pace, buffer_bytes: int, streams: int) -> Iterator[pa.Table]:
        buffer_size = min(
            max(buffer_bytes // len(self.projection.leaves), _LEAST_BUFFER_BYTES), _MOST_BUFFER_BYTES
        )
        self._check_int96(max(buffer_size, 1 << 20))
        yield from self._steps(
            [(self._reader(buffer_size), list(chain(*some))) for some in self._split(streams)], pace
        )

    def damaged_column(self) -> str | None:
        """After a failure, the first column that cannot be decoded alone."""
        for name, leaves in self.projection.leaves_of.items():
            try:
                reader = self._reader(1 << 20)
                batches = reader.iter_batches(1024, [self.index], leaves, use_threads=False)
                self._check_rows(sum(batch.num_rows for batch in batches))
            except (OSError, ValueError, pa.ArrowException):
                return name
        return None

    def _reader(self, buffer_size: int = 0, int96_unit: str | None = None) -> pq.ParquetReader:
        return open_reader(
            self.source.stream,
            metadata=self.metadata,
            buffer_size=buffer_size,
            coerce_int96_timestamp_unit=int96_unit or self.projection.int96_unit,
        )

    def _split(self, streams: int) -> list[list[list[int]]]:
        """The leaves of each column, for each of the threads that decode the group."""
        columns, nbytes = list(self.projection.leaves_of.values()), self.group.total_byte_size
        wanted = nbytes * len(self.projection.leaves) // self.metadata.num_columns
        # Past 2 GB, pyarrow may end a step early in one column and not in another.
        if (ways := min(crew_size() // streams, len(columns), wanted // _THREAD_BYTES)) < 2 or nbytes >> 31:
            return [columns]
        edges = [len(columns) * way // ways for way in range(ways + 1)]
        return [columns[first:last] for first, last in pairwise(edges)]

    def _read(self, columns: list[list[int]], most_bytes: int | None) -> pa.Table:
        """A few columns at a time: the decoder keeps every column's scratch space until it returns."""
        reader = self._reader()
        column_bytes = self.group.total_byte_size // self.metadata.num_columns
        at_once = max(_READ_AT_ONCE_BYTES // max(column_bytes, 1), 1)
        tables: list[pa.Table] = []
        for first in range(0, len(columns), at_once):
            leaves = list(chain(*columns[first : first + at_once]))
            if most_bytes is not None and any(map(self._may_expand, leaves)):
                tables.append(self._read_within(reader, leaves, most_bytes))
                most_bytes -= measured(tables[-1])
            else:
                tables.append(reader.read_row_group(self.index, leaves, use_threads=False))
        return _side_by_side(tables)

    def _may_expand(self, leaf: int) -> bool:
        """Whether the text may be much larger than its pages."""
        if leaf not in self.projection.text_leaves:
            return False
        chunk = self.group.column(leaf)
        return not _EXPANDING.isdisjoint(chunk.encodings) and chunk.num_values > _FIRST_STEP_ROWS

    def _read_within(self, reader: pq.ParquetReader, leaves: list[int], most_bytes: int) -> pa.Table:
        """Gives up as soon as the rows so far show that the group would be too large."""
        total, tables, rows, nbytes = self.group.num_rows, [], 0, 0
        for table in self._steps([(reader, leaves)], Pace(total)):
            tables.append(table)
            rows, nbytes = rows + table.num_rows, nbytes + measured(table)
            if nbytes * total > most_bytes * rows:
                raise TooLarge
        return pa.concat_tables(tables)

    def _steps(self, readers: list[tuple[pq.ParquetReader, list[int]]], pace: Pace) -> Iterator[pa.Table]:
        """Of at most `pace.rows`. Where the rows' size varies, each step is sized by the one before."""
        varies = any(not self.projection.varying_leaves.isdisjoint(leaves) for _, leaves in readers)
        first, most, rows = min(pace.rows, _FIRST_STEP_ROWS) if varies else pace.rows, 1 << 30, 0
        steps = [
            each.iter_batches(first, [self.index], leaves, use_threads=False) for each, leaves in readers
        ]
        while all(batches := share([partial(next, each, None) for each in steps])):
            made = [_side_by_side([pa.Table.from_batches([batch]) for batch in batches])]
            rows += made[0].num_rows
            if varies:
                most = min(_STEP_BYTES * made[0].num_rows // max(measured(made[0]), 1), _MOST_STEP_ROWS)
            del batches
            yield made.pop()  # So that nothing here keeps it alive.
            for reader, _ in readers:
                reader.set_batch_size(max(min(pace.rows, most), 1))
        self._check_rows(rows)

    def _byte_ranges(self) -> Iterator[tuple[int, int]]:
        for chunk in map(self.group.column, self.projection.leaves):
            start = chunk.data_page_offset
            if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
                start = chunk.dictionary_page_offset
            yield start, start + chunk.total_compressed_size

    def _check_rows(self, rows: int) -> None:
        promised = self.group.num_rows
        if rows != promised:
            raise ValueError(f"it has {rows} rows, but the footer promises {promised}")

    def _check_int96(self, buffer_size: int = 0) -> None:
        """pyarrow lets nanoseconds wrap around. Milliseconds cannot, so they show which values would."""
        limit = _INT96_RANGE_IN_MS[self.projection.int96_unit]
        for leaf in self.projection.int96_leaves:
            reader = self._reader(buffer_size, "ms")
            for batch in reader.iter_batches(1 << 16, [self.index], [leaf], use_threads=False):
                extremes = pc.min_max(_leaf_values(batch.column(0)).cast(pa.int64())).as_py().values()
                if any(not -limit <= (ms or 0) < limit for ms in extremes):
                    problem = (
                        "outside the years 1677 to 2262, which nanoseconds cannot hold. Pass int96_unit='us'"
                        if self.projection.int96_unit == "ns"
                        else "over 290,000 years away, which is an overflow in its writer. Rewrite the file"
                    )
                    raise UnfitValueError(
                        f"column {batch.schema.names[0]!r} has an int96 timestamp {problem}, or leave the "
                        "column out with schema_fields."
                    )


def _side_by_side(tables: Sequence[pa.Table]) -> pa.Table:
    if len(tables) == 1:
        return tables[0]
    schema = pa.schema([field for table in tables for field in table.schema])
    return pa.Table.from_arrays([column for table in tables for column in table.columns], schema=schema)


def measured(table: pa.Table) -> int:
    """Its bytes, once dictionaries are decoded."""
    coded = [
        table.column(n) for n, kind in enumerate(table.schema.types) if isinstance(kind, pa.DictionaryType)
    ]
    return table.get_total_buffer_size() + sum(
        _decoded_bytes(chunk) for each in coded for chunk in each.chunks
    )


def _decoded_bytes(array: pa.DictionaryArray) -> int:
    if array.type.value_type not in (pa.string(), pa.binary()):
        return 0
    return 4 * len(array) + (pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0)


def _leaf_values(array: pa.Array) -> pa.Array:
    while not pa.types.is_timestamp(array.type):
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        else:
            array = array.field(0) if pa.types.is_struct(array.type) else array.values
    return array
