"""One version of a table, as its log describes it. No data file is opened."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from petastorm_repeat._sources.layouts.listing import Listing
from petastorm_repeat._sources.parquet.old_calendar import allowing_for_old_calendar
from petastorm_repeat._sources.parquet.statistics import Bounds
from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.file_bytes import DataFile
from petastorm_repeat._sources.tables.columns import Column

NONE_DELETED = np.zeros(0, np.int64)
VACUUMED = (
    "VACUUM, or expiring snapshots, removes the files of old versions. Open a later table_version, and have "
    "the table keep old files for longer than a run takes."
)


@dataclass(frozen=True)
class TableFile(DataFile):
    number: int = 0  # its place in the snapshot
    deleted: Sized = field(default_factory=lambda: NONE_DELETED, compare=False)
    after_change: ClassVar[str] = f"after this version of the table was written. {VACUUMED}"

    def deleted_positions(self, store: Store) -> np.ndarray:
        """The positions of the file's deleted rows, in ascending order."""
        return np.asarray(self.deleted)

    def may_be_resized(self, rows: int) -> bool:
        """Whether a file of that many rows is this one, although the log gives it another size."""
        return False


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Snapshot(Listing):
    root: None = None
    files: tuple[TableFile, ...]
    sidecar: Mapping[bytes, bytes] = field(default_factory=dict)
    sidecar_files: Mapping[str, DataFile] = field(default_factory=dict)
    int96_unit: str = "us"
    columns: Mapping[str, Column]
    has_mapped_columns: bool  # so that a file's own names and values may not be the table's
    # A location that stands for this version, and can be pickled: a DeltaVersion or an Iceberg scan.
    origin: Any
    since_version: int | None = None  # The files are only those that were appended after it.

    @cached_property
    def partition_schema(self) -> pa.Schema:
        """The columns for which the log gives every file a value."""
        shared = set(self.columns).intersection(*(file.partition for file in self.files))
        return pa.schema(each.field for name, each in self.columns.items() if name in shared and self.files)

    def partition_scalar(self, file: DataFile, name: str) -> pa.Scalar:
        return pa.scalar(file.partition[name], self.columns[name].field.type)

    def bounds(self, file: DataFile, name: str) -> Bounds | None:
        if name not in self.columns or not isinstance(file, TableFile):
            return None
        values, nulls = self.logged_bounds(file.number, name)
        if values is None or values.is_null(nan_is_null=True).true_count:
            return None
        return Bounds(allowing_for_old_calendar(values), nulls != 0)

    def logged_bounds(self, number: int, name: str) -> tuple[pa.Array | None, Any]:
        """A file's least and greatest value in a column, and its number of nulls. None is unknown."""
        raise NotImplementedError

    def describe_table(self, columns: Sequence[str]) -> dict[str, Any]:
        # An Iceberg snapshot goes back to the columns that it was written with, once it is not the latest.
        ids = [f"{name}={number}" for name in columns if (number := self.columns[name].id) is not None]
        described = {
            "table_version": self.table_version,
            "since_version": self.since_version,
            "the columns' field ids": " ".join(ids) or None,
        }
        return {name: value for name, value in described.items() if value is not None}

    def with_int96_unit(self, unit: str) -> Listing:
        return self
