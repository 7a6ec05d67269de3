"""A snapshot from an Iceberg table's manifests, which pyiceberg reads."""

from __future__ import annotations

import contextlib
import datetime
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyiceberg.conversions import from_bytes
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.expressions.visitors import bind
from pyiceberg.io.pyarrow import _read_deletes, expression_to_pyarrow, schema_to_pyarrow
from pyiceberg.manifest import DataFileContent, FileFormat
from pyiceberg.schema import Schema, sanitize_column_names
from pyiceberg.table import DataScan, FileScanTask, Table
from pyiceberg.transforms import IdentityTransform

from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.file_bytes import in_words
from petastorm_repeat._sources.stores.retries import in_parallel, refuses_keys
from petastorm_repeat._sources.stores.urls import StorageOptions, renewal, resolve
from petastorm_repeat._sources.tables.appends import check_not_vacuumed
from petastorm_repeat._sources.tables.columns import FIELD_ID, Column, delivered_field, inner_fields
from petastorm_repeat._sources.tables.iceberg_appends import AppendedTask, AppendsScan
from petastorm_repeat._sources.tables.iceberg_stores import LatestIO, located, scan_of_file
from petastorm_repeat._sources.tables.narrowing import narrowed
from petastorm_repeat._sources.tables.snapshot import NONE_DELETED, VACUUMED, Snapshot, TableFile
from petastorm_repeat.errors import DataReadError

_EQUALITY = "equality deletes"


@dataclass(frozen=True)
class IcebergFile(TableFile):
    rows: int = 0

    def may_be_resized(self, rows: int) -> bool:
        return rows == self.rows  # Some writers leave a wrong size in the manifest.


class Statistics(NamedTuple):
    """One column's statistics, with an entry for each file. A null entry is unknown."""

    least: pa.Array
    greatest: pa.Array
    nulls: pa.Array


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class IcebergSnapshot(Snapshot):
    statistics: Mapping[str, Statistics]

    def logged_bounds(self, number: int, name: str) -> tuple[pa.Array | None, Any]:
        if name not in self.statistics:
            return None, None
        least, greatest, nulls = (each.slice(number, 1) for each in self.statistics[name])
        return pa.concat_arrays([least, greatest]), nulls[0].as_py()


def open_table(
    table: Any,
    version: int | datetime.datetime | None,
    filesystem: Any,
    storage_options: StorageOptions | None,
    since: int | None,
) -> Snapshot:
    """`table` is a Table, a scan, or the URL of a metadata file."""
    if isinstance(table, str):
        found, _ = resolve(table, filesystem=filesystem, storage_options=storage_options)
        return snapshot_in(Store(found, renewal(table, filesystem, storage_options)), table, version, since)
    scan = _scan(table)
    latest_io = LatestIO(table, scan)
    try:
        return _opened(scan, version, since, filesystem, storage_options, latest_io)
    except OSError as error:  # The table may have been loaded hours ago.
        if not refuses_keys(error):
            raise
    return _opened(scan.update(io=latest_io()), version, since, filesystem, storage_options, latest_io)


def snapshot_in(
    store: Store, url: str, version: int | datetime.datetime | None = None, since: int | None = None
) -> Snapshot:
    with _explaining_missing_files():
        scan = scan_of_file(url, store)
    return _opened(scan, version, since, None, None, LatestIO(None, scan))


def _opened(
    scan: DataScan,
    version: int | datetime.datetime | None,
    since: int | None,
    filesystem: Any,
    storage_options: StorageOptions | None,
    latest_io: LatestIO,
) -> Snapshot:
    with _explaining_missing_files():
        if version is not None and (chosen := _chosen(scan, version)) != scan.snapshot():
            scan = scan.update(snapshot_id=chosen.snapshot_id)  # That also brings back its columns.
        scan = scan if since is None else AppendsScan.of(scan, since)
        tasks = _tasks(scan)
        urls = [task.file.file_path for task in tasks]
        store, paths = located(scan, urls, filesystem, storage_options, latest_io)
        files = _files(scan, tasks, store, paths)
    if isinstance(scan, AppendsScan):
        pairs = zip(paths, tasks, strict=True)
        commits = {path: task.commit for path, task in pairs if isinstance(task, AppendedTask)}
        check_not_vacuumed(store, scan.table_in_words, scan.since, commits)
    if scan.row_filter != AlwaysTrue():
        schema = scan.table_metadata.schema()  # pyiceberg reads a filter by the latest names.
        bound = bind(schema, scan.row_filter, scan.case_sensitive)
        plain = sanitize_column_names(schema)  # It would take a dot in a name for a step into a struct.
        snapshot = _snapshot(scan, schema, plain, tasks, store, files)
        files = narrowed(snapshot, expression_to_pyarrow(bound, plain))
    return _snapshot(scan, scan.projection(), scan.projection(), tasks, store, files)


@contextlib.contextmanager
def _explaining_missing_files() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise DataReadError(
            f"A file of the Iceberg table is missing: {in_words(error)}. If the table was moved, pass a "
            f"Table whose FileIO maps the old paths. {VACUUMED}"
        ) from error


def _has_mapped_columns(metadata: Any) -> bool:
    schema = metadata.schema()
    ever = {(each, old.find_column_name(each)) for old in metadata.schemas for each in old.field_ids}
    return any(
        name != schema.find_column_name(each) or schema.find_field(each).initial_default is not None
        for each, name in ever
    )


def _scan(table: Any) -> DataScan:
    scan = table.scan() if isinstance(table, Table) else table
    if not isinstance(scan, DataScan) or scan.limit is not None:
        raise ValueError(
            f"Of pyiceberg's objects, a reader takes a Table, or a table.scan() with no limit, but got "
            f"{table!r:.100}. To read fewer rows, give the scan a row_filter."
        )
    return scan


def _chosen(scan: DataScan, version: int | datetime.datetime) -> Any:
    metadata, number = scan.table_metadata, version
    if isinstance(version, datetime.datetime):
        earlier = [each for each in metadata.snapshot_log if each.timestamp_ms / 1000 <= version.timestamp()]
        number = earlier[-1].snapshot_id if earlier else version
    if not isinstance(number, int) or (snapshot := metadata.snapshot_by_id(number)) is None:
        raise ValueError(
            f"The Iceberg table {metadata.location} has no snapshot for table_version={version}. Pass a time "
            f"or a snapshot's id; the latest are {[each.snapshot_id for each in metadata.snapshots[-3:]]}. "
            f"{VACUUMED}"
        )
    return snapshot


def _tasks(scan: DataScan) -> list[FileScanTask]:
    def refusal(what: str) -> ValueError:
        return ValueError(
            f"The Iceberg table {scan.table_metadata.location} has {what}, which cannot be read. Compact it "
            "into Parquet files first, as Spark's rewrite_data_files does."
        )

    try:
        tasks = sorted(scan.plan_files(), key=lambda task: task.file.file_path)
    except (ValueError, NotImplementedError) as error:
        if _EQUALITY in str(error):
            raise refusal(_EQUALITY) from error
        raise
    for file in (file for task in tasks for file in (task.file, *task.delete_files)):
        if file.content == DataFileContent.EQUALITY_DELETES:
            raise refusal(_EQUALITY)
        if file.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
            raise refusal(f"{FileFormat(file.file_format).name} files, such as {file.file_path}")
    return tasks


def _files(
    scan: DataScan, tasks: Sequence[FileScanTask], store: Store, paths: Sequence[str]
) -> list[TableFile]:
    deletes = list({file for task in tasks for file in task.delete_files})
    read = in_parallel(lambda file: _read_deletes(scan.io, file), deletes, store.threads)
    positions, files = dict(zip(deletes, read, strict=True)), list[TableFile]()
    for number, (task, path) in enumerate(zip(tasks, paths, strict=True)):
        url, size = task.file.file_path, task.file.file_size_in_bytes
        parts = [np.asarray(positions[each].get(url, ()), np.int64) for each in task.delete_files]
        name = url.removeprefix(scan.table_metadata.location).lstrip("/")
        deleted = np.unique(np.concatenate([NONE_DELETED, *parts]))
        files.append(IcebergFile(path, name, size, None, {}, number, deleted, task.file.record_count))
    return files


def _snapshot(
    scan: DataScan,
    declared: Schema,
    schema: Schema,
    tasks: Sequence[FileScanTask],
    store: Store,
    files: Sequence[TableFile],
) -> Snapshot:
    """`schema` is the `declared` one, perhaps with other names and without its defaults."""
    metadata, current = scan.table_metadata, scan.snapshot()
    specs, names = metadata.specs(), {each.field_id: each.name for each in schema.fields}
    stored_names = _mapped_names(metadata.name_mapping() or ())
    columns = {each.name: _column(each, declared, stored_names) for each in schema_to_pyarrow(schema)}

    def partition(file: Any) -> dict[str, Any]:
        return {
            names[each.source_id]: _plain(file.partition[place])
            for place, each in enumerate(specs[file.spec_id].fields)
            if isinstance(each.transform, IdentityTransform) and each.source_id in names
        }

    pairs = zip(files, tasks, strict=True)
    return IcebergSnapshot(
        store=store,
        paths=metadata.location,
        files=tuple(replace(file, partition=partition(task.file)) for file, task in pairs),
        table_version=None if current is None else current.snapshot_id,
        since_version=scan.since if isinstance(scan, AppendsScan) else None,
        columns=columns,
        statistics={
            each.name: _statistics(tasks, each, kind)
            for each in schema.fields
            if _has_bounds(kind := columns[each.name].field.type)
        },
        has_mapped_columns=_has_mapped_columns(metadata),
        origin=scan.update(catalog=None),  # A catalog holds connections.
    )


def _column(stored: pa.Field, schema: Schema, stored_names: Mapping[int, tuple[str, ...]]) -> Column:
    number = int(stored.metadata[FIELD_ID])
    return Column(
        delivered_field(stored),
        tuple(_column(part, schema, stored_names) for part in inner_fields(stored.type)),
        number,
        stored_names.get(number, ()),
        default=_plain(schema.find_field(number).initial_default),
    )


def _mapped_names(mapping: Any) -> dict[int, tuple[str, ...]]:
    """By field id, the names in files that were added to the table as they were."""
    names: dict[int, tuple[str, ...]] = {}
    for each in mapping:
        names |= {each.field_id: tuple(each.names), **_mapped_names(each.fields)}
    return names


def _has_bounds(kind: pa.DataType) -> bool:
    return (pa.types.is_primitive(kind) and kind != pa.null()) or kind == pa.large_string()


def _statistics(tasks: Sequence[FileScanTask], column: Any, kind: pa.DataType) -> Statistics:
    is_wide = pa.types.is_primitive(kind) and kind.bit_width == 64

    def each_file(name: str) -> list[Any]:
        return [(getattr(task.file, name) or {}).get(column.field_id) for task in tasks]

    def value(data: bytes | None) -> Any:
        was_narrower = data is not None and is_wide and len(data) != 8
        return None if data is None or was_narrower else from_bytes(column.field_type, data)

    least, greatest = (
        pa.array(map(value, each_file(name)), kind) for name in ("lower_bounds", "upper_bounds")
    )
    return Statistics(least, greatest, pa.array(each_file("null_value_counts"), pa.int64()))


def _plain(value: Any) -> Any:
    return value.bytes if isinstance(value, uuid.UUID) else value
