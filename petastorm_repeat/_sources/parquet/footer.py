"""A data file's footer, and what planning needs from it."""

from __future__ import annotations

import hashlib
import inspect
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from petastorm_repeat._columns.types.extensions import lost_meaning, meant_field, needs_reading
from petastorm_repeat._sources.parquet.chunks import check_chunks, has_known_width
from petastorm_repeat._sources.parquet.encryption import is_signed, without_encryption
from petastorm_repeat._sources.parquet.old_calendar import OldCalendar, old_calendar
from petastorm_repeat._sources.parquet.writers import RangeIndex, range_index
from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.file_bytes import (
    DataFile,
    Source,
    changed,
    first_open,
    in_words,
    unreachable,
)
from petastorm_repeat._sources.stores.retries import Abandoned
from petastorm_repeat.errors import DataReadError

_FIRST_GUESS = 64 << 10  # holds most footers, so that one read is enough
_LARGEST_FOOTER = 1 << 30
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 8, "FLOAT": 4, "DOUBLE": 8, "BYTE_ARRAY": 8}

CHECKS_PAGES = "page_checksum_verification" in inspect.signature(pq.ParquetFile.__init__).parameters
_READER_OPTIONS = {"pre_buffer": False, **({"page_checksum_verification": True} if CHECKS_PAGES else {})}


def open_reader(stream: pa.NativeFile, **options: Any) -> pq.ParquetReader:
    """ParquetFile's inner reader. It picks columns by number, so that a dot in a name is no path."""
    reader = pq.ParquetReader()
    reader.open(stream, **_READER_OPTIONS, **options)
    return reader


def fetch_footer(source: Source, size: int, limit: int = _LARGEST_FOOTER) -> bytes:
    tail = source.read_range(max(0, size - _FIRST_GUESS), size) if size else b""
    if tail.endswith(b"PARE"):
        raise ValueError("it is encrypted")
    if len(tail) < 12 or not tail.endswith(b"PAR1"):
        is_cut = size >= 4 and source.read_range(0, 4) == b"PAR1"
        raise ValueError("it is truncated or still being written" if is_cut else "it is not a Parquet file")
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if length > min(size, limit):
        raise ValueError(f"it claims a footer of {length} bytes, but at most {min(size, limit)} are possible")
    if length > len(tail):
        return source.read_range(size - length, size - len(tail)) + tail
    return tail[-length:]


class Leaf(NamedTuple):
    """One stored column of plain values. A struct or a map has several."""

    physical_type: str
    width: int
    is_repeated: bool
    has_known_width: bool

    def describes(self, chunk: pq.ColumnChunkMetaData) -> bool:
        """If not, asking for the chunk's statistics makes pyarrow abort the process."""
        return self.has_known_width and chunk.physical_type == self.physical_type

    def bytes_in_memory(self, chunk: pq.ColumnChunkMetaData) -> int:
        if chunk.physical_type != self.physical_type:
            raise ValueError("a column's type in its footer differs from that in its schema")
        stored = chunk.total_uncompressed_size
        if self.physical_type != "BYTE_ARRAY":
            stored = 0
        elif chunk.has_dictionary_page and (known := chunk.statistics) is not None and known.has_min_max:
            # A dictionary holds each value once; the two that the footer shows stand for all.
            stored = max(stored, known.num_values * (len(known.min_raw) + len(known.max_raw)) // 2)
        return stored + chunk.num_values * self.width


class Derived(pa.ExtensionType):
    """In a layout, wraps the type of a column that is not delivered as stored. No statistics describe it."""

    def __init__(self, delivered: pa.DataType):
        super().__init__(delivered, "petastorm_repeat.derived")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> Derived:
        return cls(storage_type)


class Notes(NamedTuple):
    """What a footer says about the columns outside its schema."""

    index_name: str | None  # of a pandas index that is not stored
    old_calendar: OldCalendar
    encrypted: frozenset[int]  # leaves


@dataclass(frozen=True, eq=False)
class Layout:
    """A file's columns. Files of one schema share one."""

    schema: pa.Schema
    leaves: tuple[Leaf, ...]
    leaves_of: dict[str, list[int]]
    fixed_row_bytes: int
    varying_leaves: tuple[int, ...]
    notes: Notes
    unreadable: Mapping[str, str]  # for each such column, why
    cautions: Mapping[str, str]

    @classmethod
    def of(cls, reader: pq.ParquetReader, notes: Notes) -> Layout:
        stored, leaves = reader.schema_arrow, []
        counts = Counter(stored.names)
        unreadable = {name: f"it has several columns named {name!r}" for name in counts if counts[name] > 1}
        leaves_of: dict[str, list[int]] = {name: [] for name in counts}
        for index, path in enumerate(reader.column_paths):
            column = reader.metadata.schema.column(index)
            width = _WIDTHS.get(column.physical_type, column.length)
            is_repeated = column.max_repetition_level > 0
            leaves.append(Leaf(column.physical_type, width, is_repeated, has_known_width(column)))
            leaves_of[path[0]].append(index)
            if index in notes.encrypted:
                unreadable[path[0]] = f"its column {path[0]!r} is encrypted"
        fields = {}
        for field in stored:
            meant = meant_field(field) if needs_reading(field) else field
            is_plain = meant is field and field.name not in unreadable
            fields[field.name] = field if is_plain else meant.with_type(Derived(meant.type))
        varying = [leaf.is_repeated or leaf.physical_type == "BYTE_ARRAY" for leaf in leaves]
        layout = cls(
            pa.schema(fields.values(), stored.metadata),
            tuple(leaves),
            leaves_of,
            sum(leaf.width for leaf, varies in zip(leaves, varying, strict=True) if not varies),
            tuple(index for index, varies in enumerate(varying) if varies),
            notes,
            unreadable,
            {field.name: caution for field in stored if (caution := lost_meaning(field))},
        )
        return layout.with_unstored(
            [] if notes.index_name is None else [pa.field(notes.index_name, pa.int64())]
        )

    def with_unstored(self, fields: Sequence[pa.Field]) -> Layout:
        """With columns whose values come from elsewhere."""
        derived = [field.with_type(Derived(field.type)) for field in fields]
        return replace(
            self,
            schema=pa.schema([*self.schema, *derived], self.schema.metadata),
            leaves_of=self.leaves_of | {field.name: [] for field in fields},
        )

    def statistics(self, group: pq.RowGroupMetaData, name: str) -> pq.Statistics | None:
        """Of a column of single values that is delivered as it is stored."""
        kind = self.schema.field(name).type
        if kind.num_fields or isinstance(kind, pa.BaseExtensionType):
            return None
        (leaf,) = self.leaves_of[name]
        chunk = group.column(leaf)
        return chunk.statistics if self.leaves[leaf].describes(chunk) else None

    def bytes_in_memory(self, group: pq.RowGroupMetaData) -> int:
        """Of all its columns. It is part of a seed's order."""
        varying = (self.leaves[index].bytes_in_memory(group.column(index)) for index in self.varying_leaves)
        return min(max(group.num_rows * self.fixed_row_bytes + sum(varying), 0), 2**62)


class Layouts:
    """Finds the layout of each footer, with little work when it is one of the last few."""

    def __init__(self, int96_unit: str = "ns") -> None:
        self.int96_unit = int96_unit
        self._recent: list[tuple[pq.ParquetSchema, bytes | None, pa.Schema, Layout]] = []

    def of(self, reader: pq.ParquetReader, arrow_hint: bytes | None, notes: Notes) -> Layout:
        stored = reader.metadata.schema
        for known, known_hint, fields, layout in self._recent:
            if layout.notes != notes or not known.equals(stored):
                continue
            # A field's metadata may hold a tensor's shape.
            if known_hint == arrow_hint or fields.equals(
                reader.schema_arrow.remove_metadata(), check_metadata=True
            ):
                return layout
        layout = Layout.of(reader, notes)
        self._recent = [
            (stored, arrow_hint, reader.schema_arrow.remove_metadata(), layout),
            *self._recent[:7],
        ]
        return layout


class Footer(NamedTuple):
    layout: Layout
    digest: bytes
    stamp: Hashable  # of the remote file that it came from
    group_rows: list[int]
    group_bytes: list[int]
    pandas_index: RangeIndex | None


def read_footer(store: Store, file: DataFile, layouts: Layouts) -> tuple[Footer, pq.FileMetaData]:
    try:
        with closing(first_open(store, file)) as source:
            if store.is_local:
                source.check_unchanged()
            data = fetch_footer(source, file.size)
    except (DataReadError, Abandoned):
        raise
    except FileNotFoundError as error:
        raise changed(file, "removed") from error
    except ValueError as error:
        raise _unreadable(file, error) from error
    except Exception as error:
        raise unreachable(file.path, error) from error
    try:
        return _parse(data, source.stamp, layouts)
    except Exception as error:
        raise _unreadable(file, error) from error


def _parse(data: bytes, stamp: Hashable, layouts: Layouts) -> tuple[Footer, pq.FileMetaData]:
    reader = open_reader(pa.BufferReader(data), coerce_int96_timestamp_unit=layouts.int96_unit)
    encrypted = frozenset[int]()
    if is_signed(reader.metadata, len(data)):
        plain, encrypted = without_encryption(data)
        reader = open_reader(pa.BufferReader(plain), coerce_int96_timestamp_unit=layouts.int96_unit)
    metadata = reader.metadata
    check_chunks(metadata)
    keys = metadata.metadata or {}
    index = range_index(keys, metadata.num_rows)
    if index is not None and index.name in reader.schema_arrow.names:
        index = None  # As after set_index(name, drop=False).
    index_name = None if index is None or index.values is None else index.name
    layout = layouts.of(reader, keys.get(b"ARROW:schema"), Notes(index_name, old_calendar(keys), encrypted))
    rows, sizes = _measure_groups(metadata, layout)
    return Footer(layout, hashlib.sha256(data).digest(), stamp, rows, sizes, index), metadata


def _measure_groups(metadata: pq.FileMetaData, layout: Layout) -> tuple[list[int], list[int]]:
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    rows = [group.num_rows for group in groups]
    # Some old writers leave the total at 0.
    if min(rows, default=0) < 0 or metadata.num_rows not in (0, sum(rows)):
        raise ValueError("the row counts in its footer do not add up")
    if any(group.num_columns != len(layout.leaves) for group in groups):
        raise ValueError("its row groups do not have the columns of its schema")
    if groups and layout.leaves and groups[0].column(0).file_path:
        raise ValueError("it only describes other files")
    return rows, [layout.bytes_in_memory(group) for group in groups]


def _unreadable(file: DataFile, error: Exception) -> DataReadError:
    if file.path.endswith(".arrow"):
        return DataReadError(
            f"Cannot read {file.path}: {in_words(error)}. Hugging Face's save_to_disk writes Arrow files. "
            "Save the dataset with to_parquet instead."
        )
    return DataReadError(
        f"Cannot read {file.path}: {in_words(error)}. Restore it if it is damaged. If it is not data, "
        "move it away, start its name with '_', or pass a glob such as 'folder/**/*.parquet'."
    )
