"""One version of a table, as its log describes it. No data file is opened."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from petastorm_repeat._sources.parquet import DataFile, Listing
from petastorm_repeat._sources.parquet.statistics import Bounds
from petastorm_repeat._sources.tables.columns import Column

NONE_DELETED = np.zeros(0, np.int64)
VACUUMED = (
    "VACUUM, or expiring snapshots, removes the files of old versions. Open a later table_version, and have "
    "the table keep old files for longer than a run takes."
)


@dataclass(frozen=True)
class TableFile(DataFile):
    number: int = 0  # its place in the snapshot's statistics
    deleted: np.ndarray = field(default_factory=lambda: NONE_DELETED, compare=False)  # positions, sorted
    after_change: ClassVar[str] = f"after this version of the table was written. {VACUUMED}"


class Statistics(NamedTuple):
    """Of one column, with an entry for each file. Null is unknown."""

    least: pa.Array
    greatest: pa.Array
    nulls: pa.Array


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Snapshot(Listing):
    root: None = None
    files: tuple[TableFile, ...]
    sidecar: Mapping[bytes, bytes] = field(default_factory=dict)
    sidecar_files: Mapping[str, DataFile] = field(default_factory=dict)
    int96_unit: str = "us"
    columns: Mapping[str, Column]
    statistics: Mapping[str, Statistics]
    # A location that stands for this version, and can be pickled: a DeltaVersion or an Iceberg scan.
    origin: Any

    @cached_property
    def partition_schema(self) -> pa.Schema:
        """The columns for which the log gives every file a value."""
        shared = set(self.columns).intersection(*(file.partition for file in self.files))
        return pa.schema(each.field for name, each in self.columns.items() if name in shared and self.files)

    def partition_values(self, file: DataFile) -> dict[str, Any]:
        return {name: self.partition_scalar(file, name).as_py() for name in self.partition_schema.names}

    def partition_scalar(self, file: DataFile, name: str) -> pa.Scalar:
        return pa.scalar(file.partition[name], self.columns[name].field.type)

    def bounds(self, file: DataFile, name: str) -> Bounds | None:
        if name not in self.statistics or not isinstance(file, TableFile):
            return None
        least, greatest, nulls = (each.slice(file.number, 1) for each in self.statistics[name])
        values = pa.concat_arrays([least, greatest])
        if values.is_null(nan_is_null=True).true_count:
            return None
        return Bounds(values, nulls[0].as_py() != 0)

    def describe_table(self, columns: Sequence[str]) -> dict[str, Any]:
        # An Iceberg snapshot goes back to the columns that it was written with, once it is not the latest.
        ids = [f"{name}={number}" for name in columns if (number := self.columns[name].id) is not None]
        described = {"table_version": self.table_version, "the columns' field ids": " ".join(ids) or None}
        return {name: value for name, value in described.items() if value is not None}

    def with_int96_unit(self, unit: str) -> Listing:
        return self
