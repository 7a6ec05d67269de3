"""A snapshot from a Delta table's log, which deltalake reads."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from deltalake.exceptions import DeltaError

from petastorm_repeat._sources.parquet.access import Store
from petastorm_repeat._sources.parquet.file_bytes import in_words
from petastorm_repeat._sources.parquet.urls import parse_url, resolve
from petastorm_repeat._sources.tables.columns import Column, delivered_field, inner_fields
from petastorm_repeat._sources.tables.delta_stores import our_options, url_and_options
from petastorm_repeat._sources.tables.snapshot import NONE_DELETED, VACUUMED, Snapshot, Statistics, TableFile
from petastorm_repeat.errors import DataReadError

_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}
_MODE = "delta.columnMapping.mode"


@dataclass(frozen=True)
class DeltaVersion:
    """Stands for a DeltaTable, which cannot be pickled and moves on when it is written to."""

    url: str
    options: dict[str, str] | None = field(repr=False)
    number: int | None = None

    def open(self) -> deltalake.DeltaTable:
        return deltalake.DeltaTable(self.url, self.number, self.options)


def open_table(
    table: Any,
    version: int | datetime.datetime | None,
    filesystem: Any,
    storage_options: Mapping[str, Any] | None,
) -> Snapshot:
    """`table` is a DeltaTable, a DeltaVersion, or the URL of a folder on `filesystem`."""
    origin = _origin(table, filesystem)
    if isinstance(version, int):
        origin = replace(origin, number=version)
    if storage_options is None:
        storage_options = our_options(origin.url, origin.options or {})
    filesystem, root = resolve(origin.url, filesystem=filesystem, storage_options=storage_options)
    store = Store(filesystem)
    with _explained(origin):
        opened = _opened(origin)
        if isinstance(version, datetime.datetime):
            opened.load_as_version(version)
            _check_is_as_old(opened.version(), version, store, root)
        return _snapshot(opened, replace(origin, number=opened.version()), store, root)


def misreads_as_files(url: str, filesystem: Any) -> bool:
    with _explained(origin := _origin(url, filesystem)):
        table = origin.open()
        is_mapped = table.metadata().configuration.get(_MODE, "none") != "none"
        return is_mapped or any(batch.num_rows for batch in table.deletion_vectors())


def _origin(table: Any, filesystem: Any) -> DeltaVersion:
    if isinstance(table, deltalake.DeltaTable):
        options = table._storage_options  # noqa: SLF001  Nothing public tells them.
        return DeltaVersion(_plain(table.table_uri), options, table.version())
    return table if isinstance(table, DeltaVersion) else DeltaVersion(*url_and_options(table, filesystem))


def _opened(origin: DeltaVersion) -> deltalake.DeltaTable:
    """deltalake does not tell a version that never was from one that has been removed."""
    try:
        return origin.open()
    except (DeltaError, OverflowError) as error:
        if origin.number is None:
            raise
        newest = replace(origin, number=None).open().version()
        if 0 <= origin.number <= newest:
            raise
        raise DataReadError(
            f"Cannot open version {origin.number} of the Delta table {origin.url}: its versions go from 0 to "
            f"{newest}. Pass one of those as table_version, or leave it out for the newest."
        ) from error


def _plain(uri: str) -> str:
    """A local path, or a URL with no escapes."""
    return unquote(uri).removeprefix("file://").rstrip("/")


@contextlib.contextmanager
def _explained(origin: DeltaVersion) -> Iterator[None]:
    try:
        yield
    except (DeltaError, OSError, OverflowError, pa.ArrowException) as error:
        problem, which = in_words(error), "" if origin.number is None else f"version {origin.number} of "
        if "Unsupported" in problem:
            raise _unsupported(origin, problem) from error
        raise DataReadError(
            f"Cannot open {which}the Delta table {origin.url}: {problem}. Check the version, and that "
            f"deltalake can reach the store. {VACUUMED}"
        ) from error
    except BaseException as error:
        if "Forked process" not in str(error):  # Rust's panics are no Exceptions, and have no public class.
            raise
        raise RuntimeError(
            "deltalake cannot open a table in a forked child of a process that has used it. Make the reader "
            "before the fork, or start processes by 'spawn'."
        ) from error


def _unsupported(origin: DeltaVersion, what: str) -> ValueError:
    return ValueError(
        f"The Delta table {origin.url} needs what this reader lacks: {what}. Upgrade deltalake and "
        "petastorm_repeat, or export the table to plain Parquet."
    )


def _check_is_as_old(number: int, time: datetime.datetime, store: Store, root: str) -> None:
    """For a time before all versions, deltalake gives the first."""
    (commit,) = store.infos([f"{root}/_delta_log/{number:020}.json"])
    if commit.mtime is not None and commit.mtime - time >= datetime.timedelta(milliseconds=1):
        raise ValueError(
            f"table_version={time} is before the oldest version of {root}, which is {number}, of "
            f"{commit.mtime}. Pass a later time."
        )


def _snapshot(table: deltalake.DeltaTable, origin: DeltaVersion, store: Store, root: str) -> Snapshot:
    if unknown := sorted(set(table.protocol().reader_features or ()) - _FEATURES):
        raise _unsupported(origin, f"the reader features {unknown}")
    mode, schema = table.metadata().configuration.get(_MODE, "none"), pa.schema(table.schema().to_arrow())
    columns = {each.name: _column(each, mode) for each in schema}
    # The log's own order changes when a checkpoint is written.
    added = pa.table(table.get_add_actions()).sort_by(
        [(key, "ascending") for key in ("modification_time", "path")]
    )
    uris, sizes = added["path"].to_pylist(), added["size_bytes"].to_pylist()
    is_partitioned = bool(table.metadata().partition_columns and uris)
    partitions = added["partition"].to_pylist() if is_partitioned else [{}] * len(uris)
    deleted, base, files = _deleted(table), _plain(table.table_uri), []
    for number, (uri, size, partition) in enumerate(zip(uris, sizes, partitions, strict=True)):
        name = unquote(uri)
        if parse_url(uri).scheme or uri.startswith("/"):  # as in a shallow clone
            whole, path = _plain(uri), resolve(name, filesystem=store.filesystem)[1]
        else:
            whole, path = f"{base}/{name}", f"{root}/{name}"
        files.append(TableFile(path, name, size, None, partition, number, deleted.pop(whole, NONE_DELETED)))
    if deleted:
        raise _unsupported(origin, f"a deletion vector for {next(iter(deleted))}, which no file matches")
    statistics = {
        each.name: known for each in schema if (known := _statistics(added, each, columns[each.name]))
    }
    return Snapshot(
        store=store,
        paths=origin.url,
        files=tuple(files),
        table_version=origin.number,
        columns=columns,
        statistics=statistics,
        origin=origin,
    )


def _column(stored: pa.Field, mode: str) -> Column:
    notes = {} if mode == "none" else stored.metadata or {}
    number = notes.get(b"delta.columnMapping.id") if mode == "id" else None
    return Column(
        delivered_field(stored),
        tuple(_column(part, mode) for part in inner_fields(stored.type)),
        None if number is None else int(number),
        (notes.get(b"delta.columnMapping.physicalName", b"").decode() or stored.name,),
        ignores_case=True,
    )


def _deleted(table: deltalake.DeltaTable) -> dict[str, np.ndarray]:
    return {
        _plain(uri.as_py()): np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False))
        for batch in map(pa.record_batch, table.deletion_vectors())
        for uri, kept in zip(batch["filepath"], batch["selection_vector"], strict=True)
    }


def _statistics(added: pa.Table, declared: pa.Field, column: Column) -> Statistics | None:
    kind, (name,), keys = column.field.type, column.stored_names, ("min", "max", "null_count")
    # The log holds numbers as JSON, which rounds decimals, and floats that were widened later.
    if column.parts or pa.types.is_decimal(kind) or b"delta.typeChanges" in (declared.metadata or {}):
        return None
    if not all(key in added.column_names and added[key].type.get_field_index(name) >= 0 for key in keys):
        return None
    least, greatest, nulls = (pc.struct_field(added[key], [name]).combine_chunks() for key in keys)
    least, greatest = least.cast(kind), greatest.cast(kind)
    # Writers cut times to milliseconds, and text to a prefix.
    if pa.types.is_timestamp(kind):
        greatest = pc.add(greatest, pa.scalar(1, pa.duration("ms")))
    elif kind == pa.large_string():
        greatest = pc.binary_join_element_wise(greatest, pa.scalar("\U0010ffff", kind), pa.scalar("", kind))
    return Statistics(least, greatest, nulls)
