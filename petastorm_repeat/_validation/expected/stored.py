"""A dataset's row groups, read with plain pyarrow. Only the files and their folders come from our store."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from petastorm_repeat import _columns
from petastorm_repeat._columns.types.extensions import as_meant, needs_reading
from petastorm_repeat._schema.unischema import UnischemaField
from petastorm_repeat._sources.layouts.listing import Listing
from petastorm_repeat._sources.parquet.chunks import check_chunks
from petastorm_repeat._sources.parquet.encryption import is_signed, without_encryption
from petastorm_repeat._sources.parquet.members import members_of
from petastorm_repeat._sources.parquet.old_calendar import old_calendar, rebased
from petastorm_repeat._sources.parquet.writers import range_index
from petastorm_repeat._sources.stores.file_bytes import DataFile
from petastorm_repeat.errors import DataReadError

T = TypeVar("T")
_TAIL_BYTES = 4096


class OpenFile:
    def __init__(self, listing: Listing, file: DataFile, handle: Any):
        self.listing, self.file, self._handle = listing, file, handle
        self.encrypted: set[str] = set()
        with _naming_faults(self.file):
            self.parquet = pq.ParquetFile(handle, coerce_int96_timestamp_unit=listing.int96_unit)
            self._pass_over_encryption()
            check_chunks(self.parquet.metadata)
            self.schema = self.parquet.schema_arrow
        footer = self.parquet.metadata
        index = range_index(footer.metadata or {}, footer.num_rows)
        self.index = (
            None if index is None or index.values is None or index.name in self.schema.names else index
        )

    @property
    def names(self) -> list[str]:
        folders = [name for name in self.file.partition if name in self.listing.stored_columns]
        index = [] if self.index is None else [self.index.name]
        return list(
            dict.fromkeys([*self.listing.partition_schema.names, *self.schema.names, *index, *folders])
        )

    def rows_in(self, group: int) -> int:
        return self.parquet.metadata.row_group(group).num_rows

    def mark(self) -> bytes:
        """Tells this file from others by its footer, which holds the sizes and statistics of its columns."""
        start = max(0, self.file.size - _TAIL_BYTES)
        with _naming_faults(self.file):
            return hashlib.sha256(self._handle.read_at(self.file.size - start, start)).digest()

    def read(self, group: int, name: str, kind: pa.DataType | None = None) -> pa.Array:
        """A column that this file lacks is null, as the reader has it. `kind` is its type in all files."""
        footer = self.parquet.metadata
        rows = footer.row_group(group).num_rows
        if name in self.listing.partition_schema.names and name not in self.schema.names:
            return pa.repeat(self.listing.partition_scalar(self.file, name), rows)
        if self.index is not None and name == self.index.name:
            return self.index.column(sum(footer.row_group(each).num_rows for each in range(group)), rows)
        if name not in self.schema.names:
            if name in self.file.partition:
                return pa.repeat(self.listing.folder_value(self.file, name, kind or pa.string()), rows)
            return pa.nulls(rows)
        if name in self.encrypted:
            raise DataReadError(
                f"Cannot read {self.file.path}: its column {name!r} is encrypted. Use another."
            )
        with _naming_faults(self.file):
            table = self.parquet.read_row_group(group, [name], use_threads=False)
        column, field = _columns.contiguous(table.column(name)), table.schema.field(name)
        if (calendar := old_calendar(footer.metadata or {})).physical_types:
            paths = enumerate(self.parquet.reader.column_paths)
            stored = [footer.schema.column(leaf).physical_type for leaf, path in paths if path[0] == name]
            column = rebased(column, stored, calendar)
        if needs_reading(field):
            return as_meant(column, field)
        if kind is not None and column.null_count == rows and not isinstance(kind, pa.BaseExtensionType):
            return pa.nulls(rows, kind)  # The writer may have guessed another type.
        return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column

    def _pass_over_encryption(self) -> None:
        length = 8 + int.from_bytes(self._handle.read_at(4, self.file.size - 8), "little")
        if is_signed(self.parquet.metadata, length):
            footer, leaves = without_encryption(self._handle.read_at(length, self.file.size - length))
            metadata = pq.read_metadata(pa.BufferReader(footer))
            self.parquet = pq.ParquetFile(
                self._handle, metadata=metadata, coerce_int96_timestamp_unit=self.listing.int96_unit
            )
            self.encrypted = {self.parquet.reader.column_paths[leaf][0] for leaf in leaves}


@contextlib.contextmanager
def _naming_faults(file: DataFile) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise DataReadError(
            f"Cannot read {file.path} as Parquet: {error} Restore the file, or move it out of the dataset."
        ) from error


def for_each_file(
    listing: Listing, files: Sequence[DataFile], job: Callable[[OpenFile], T], *, in_turn: bool = False
) -> Iterator[T]:
    def run(file: DataFile) -> T:
        with _naming_faults(file):
            handle = listing.store.open(file.path)
        with handle:
            return job(OpenFile(listing, file, handle))

    pool = ThreadPoolExecutor(1 if in_turn else 2 if listing.is_local else 16)
    try:
        yield from pool.map(run, files)
    finally:
        pool.shutdown(cancel_futures=True)


class TableBatch:
    """Stands for a file of one row group, whose rows a table's library has read."""

    def __init__(self, listing: Listing, batch: pa.RecordBatch):
        self.listing, self.names, self._batch = listing, batch.schema.names, batch

    def rows_in(self, group: int) -> int:
        return self._batch.num_rows

    def read(self, group: int, name: str, kind: pa.DataType | None = None) -> pa.Array:
        return _columns.normalize_column(self._batch.column(name), self._batch.schema.field(name))


def path_of(name: str, types: Mapping[str, pa.DataType]) -> tuple[str, ...]:
    """The column that holds a field, and then the members that lead to it."""
    return (name,) if name in types else members_of(pa.schema(types), [name]).get(name, (name,))


class StoredRows:
    """Some rows of one row group. A column is read when it is first asked for."""

    def __init__(
        self,
        file: OpenFile | TableBatch,
        group: int,
        types: Mapping[str, pa.DataType],
        *,
        decode: bool,
        row_ids: tuple[str, int] | None,
    ):
        self._file, self._group, self._types = file, group, types
        stored = file.listing.stored_schema
        self._declared = stored.fields if stored is not None and decode else {}
        self._kept = np.arange(file.rows_in(group))
        self._whole = {} if row_ids is None else {row_ids[0]: pa.array(self._kept + row_ids[1])}
        self._fills: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._kept)

    def __contains__(self, name: object) -> bool:
        return name in self._whole or path_of(str(name), self._types)[0] in self._file.names

    @property
    def places(self) -> np.ndarray:
        """Where the rows stand in their file."""
        return self._kept + sum(map(self._file.rows_in, range(self._group)))

    def keep(self, rows: np.ndarray) -> None:
        """Narrow to these rows, given as a mask or as positions."""
        self._kept = self._kept[rows]

    def fill_nulls(self, fills: Any) -> None:
        self._fills = dict(fills)

    def stored(self, name: str) -> pa.Array:
        if name not in self._whole:
            outer, *steps = path_of(name, self._types)
            found = self._file.read(self._group, outer, self._types.get(outer))
            for step in steps:
                place = found.type.get_field_index(step) if pa.types.is_struct(found.type) else -1
                found = pa.nulls(len(found)) if place < 0 else found.flatten()[place]
            self._whole[name] = found
        whole = self._whole[name]
        column = whole if len(whole) == len(self) else whole.take(self._kept)
        # NaN makes floats of integers, even where there is no null.
        if name not in self._fills or not (column.null_count or pa.types.is_integer(column.type)):
            return column
        fill = self._fills[name]
        return (
            pa.repeat(fill, len(self))
            if column.type == pa.null()
            else _columns.fill_column(column, fill, name)
        )

    def decoded(self, name: str) -> tuple[Any, UnischemaField]:
        """The column as user code is given it. This much is shared with the reader."""
        column = self.stored(name)
        column = _columns.normalize_column(column, pa.field(name, column.type))
        field = self._declared.get(name) or _columns.infer_field(pa.field(name, column.type))
        return _columns.decode_column(column, field), field

    def cells(self, name: str) -> Sequence[Any]:
        return _columns.to_cells(*self.decoded(name))
