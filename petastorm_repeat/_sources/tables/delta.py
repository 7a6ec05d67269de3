"""A snapshot from a Delta table's log."""

from __future__ import annotations

import contextlib
import datetime
import json
import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.file_bytes import in_words
from petastorm_repeat._sources.stores.urls import StorageOptions, parse_url, renewal, resolve
from petastorm_repeat._sources.tables.appends import appended_to_delta, check_not_vacuumed
from petastorm_repeat._sources.tables.delta_log import Log, TableState
from petastorm_repeat._sources.tables.delta_stores import DeltaVersion, our_options
from petastorm_repeat._sources.tables.delta_types import (
    UnknownTypeError,
    column_of,
    partition_value,
    trusted_bounds,
)
from petastorm_repeat._sources.tables.delta_vectors import Vector
from petastorm_repeat._sources.tables.snapshot import NONE_DELETED, Snapshot, TableFile
from petastorm_repeat.errors import DataReadError

_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}
_CATALOG_FEATURES = {"catalogManaged", "catalogOwned-preview"}
_MOST_VECTORS_FOR_DELTALAKE = 256  # Its version 1.7 reads 600, and hangs for ever on 1,000.


@dataclass(frozen=True)
class DeltaFile(TableFile):
    statistics: str | None = field(default=None, compare=False, repr=False)  # JSON

    def deleted_positions(self, store: Store) -> np.ndarray:
        return self.deleted.read(store, self.path) if isinstance(self.deleted, Vector) else NONE_DELETED


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DeltaSnapshot(Snapshot):
    files: tuple[DeltaFile, ...]
    widened: frozenset[str]  # The bounds of these columns may be of an earlier type.

    def logged_bounds(self, number: int, name: str) -> tuple[pa.Array | None, Any]:
        column = self.columns[name]
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if name not in self.widened:
                known, (key,) = json.loads(self.files[number].statistics or ""), column.stored_names
                values = trusted_bounds(known["minValues"][key], known["maxValues"][key], column.field.type)
                return values, (known.get("nullCount") or {}).get(key)
        return None, None


def open_table(
    table: Any,
    version: int | datetime.datetime | None,
    filesystem: Any,
    storage_options: StorageOptions | None,
    since: int | None,
) -> Snapshot:
    """`table` is a DeltaTable, a DeltaVersion, or a folder's URL."""
    if isinstance(table, str):
        url, options = table, None
    else:
        table = table if isinstance(table, DeltaVersion) else DeltaVersion.of(table)
        url, options, version = table.url, table.options, table.number if version is None else version
        since = table.since if since is None else since
    if isinstance(table, DeltaVersion) and table.store and filesystem is None and storage_options is None:
        store = table.store
    else:
        storage_options = our_options(url, options or {}) if storage_options is None else storage_options
        found, _ = resolve(url, filesystem=filesystem, storage_options=storage_options)
        store = Store(found, renewal(url, filesystem, storage_options))
    return snapshot_in(store, url, version, options, since)


def snapshot_in(
    store: Store,
    url: str,
    version: int | datetime.datetime | None = None,
    options: Any = None,
    since: int | None = None,
) -> Snapshot:
    root = resolve(url, filesystem=store.filesystem)[1]
    log = Log(store, root)
    number = log.version_at(version) if isinstance(version, datetime.datetime) else version
    origin = DeltaVersion(
        root if store.is_local else url, options, log.newest if number is None else number, store, since=since
    )
    state = log.state_at(origin.number)
    _check_protocol(state, origin.url)
    if since is not None:
        state.files, commits = appended_to_delta(log, origin.url, since, origin.number)
        by_path = {_located(store, root, uri): commit for uri, commit in commits.items()}
        check_not_vacuumed(store, f"the Delta table {origin.url}", since, by_path)
    try:
        return _snapshot(state, origin, store, root)
    except UnknownTypeError as error:
        raise _unsupported(origin.url, f"the type {str(error)!r}") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, pa.ArrowException) as error:
        raise DataReadError(
            f"Cannot open version {origin.number} of the Delta table {origin.url}: {type(error).__name__}: "
            f"{in_words(error)}. Restore its log if it is damaged, or open another table_version."
        ) from error


def _check_protocol(state: TableState, url: str) -> None:
    if not state.protocol or not state.metadata:
        raise DataReadError(f"The log of the Delta table {url} has no protocol or no schema. Restore it.")
    features = set(state.protocol.get("readerFeatures") or ())
    if managed := features & _CATALOG_FEATURES:
        raise ValueError(
            f"The Delta table {url} has the feature {min(managed)}: only its catalog knows its commits, so "
            "its folder may be out of date. Export it to plain Parquet, or clone it without that feature."
        )
    if unknown := sorted(features - _FEATURES):
        raise _unsupported(url, f"the reader features {unknown}")
    if (number := state.protocol.get("minReaderVersion")) not in (1, 2, 3):
        raise _unsupported(url, f"the reader version {number}")
    if (provider := (state.metadata.get("format") or {}).get("provider", "parquet")) != "parquet":
        raise _unsupported(url, f"the file format {provider!r}")


def _unsupported(url: str, what: str) -> ValueError:
    return ValueError(
        f"The Delta table {url} needs what this reader lacks: {what}. Upgrade petastorm_repeat, or export "
        "the table to plain Parquet."
    )


def _snapshot(state: TableState, origin: DeltaVersion, store: Store, root: str) -> Snapshot:
    declared, mode = json.loads(state.metadata["schemaString"])["fields"], _mapping_mode(state)
    columns = {each["name"]: column_of(each, mode) for each in declared}
    partitioning = {name.casefold() for name in state.metadata["partitionColumns"]}
    partitions = {name: each for name, each in columns.items() if name.casefold() in partitioning}
    locate, value_of = partial(_located, store, root), cache(partition_value)

    def partition(texts: Mapping[str, str | None]) -> dict[str, Any]:
        texts = {key.casefold(): text for key, text in texts.items()}
        return {
            name: value_of(texts.get(each.stored_names[0].casefold()), each.field.type)
            for name, each in partitions.items()
        }

    # The log's own order changes when a checkpoint is written.
    added = sorted(state.files.values(), key=lambda add: (add.modified, add.uri))
    files = tuple(
        DeltaFile(
            *(locate(add.uri), unquote(add.uri), add.size, None, partition(add.partition), number),
            deleted=Vector.of(add.vector, root, locate) if add.vector else NONE_DELETED,
            statistics=add.statistics,
        )
        for number, add in enumerate(added)
    )
    for path, count in Counter(file.path for file in files).most_common(1):
        if count > 1:
            raise ValueError(f"it lists {path} {count} times")
    return DeltaSnapshot(
        store=store,
        paths=origin.url,
        files=files,
        table_version=origin.number,
        since_version=origin.since,
        columns=columns,
        widened=frozenset(
            each["name"] for each in declared if "delta.typeChanges" in (each.get("metadata") or ())
        ),
        has_mapped_columns=mode != "none",
        origin=replace(origin, beyond_deltalake=_beyond_deltalake(state, origin.url, files)),
    )


def _beyond_deltalake(state: TableState, url: str, files: Sequence[DeltaFile]) -> str | None:
    if unquote(url) != url:
        return "an escape in its folder's name"
    is_binary = any(isinstance(value, bytes) for file in files for value in file.partition.values())
    if is_binary or any("" in add.partition.values() for add in state.files.values()):
        return "an empty or binary partition value"
    if re.search(r'"type": *"udt"', state.metadata["schemaString"]):
        return "a user-defined type"
    if any(name.startswith("typeWidening") for name in state.protocol.get("readerFeatures") or ()):
        return "the feature typeWidening"
    if sum(add.vector is not None for add in state.files.values()) > _MOST_VECTORS_FOR_DELTALAKE:
        return f"over {_MOST_VECTORS_FOR_DELTALAKE} deletion vectors"
    return None


def _mapping_mode(state: TableState) -> str:
    mode = dict(state.metadata.get("configuration") or ()).get("delta.columnMapping.mode", "none").lower()
    features = state.protocol.get("readerFeatures") or ()
    if mode == "none" or state.protocol["minReaderVersion"] == 2 or "columnMapping" in features:
        return mode
    if "delta.columnMapping.physicalName" in state.metadata["schemaString"]:
        raise ValueError("it maps its columns, but lacks the feature columnMapping")
    return "none"  # Older versions of deltalake store the mode, and then ignore it.


def _located(store: Store, root: str, uri: str) -> str:
    """The path for a URI in the log. A shallow clone has absolute ones."""
    url, name = parse_url(uri), unquote(uri)
    if not url.scheme and not uri.startswith("/"):
        return posixpath.normpath(f"{root}/{name}") if "./" in name else f"{root}/{name}"
    if not url.scheme:  # It starts at the top of the table's own disk or bucket.
        return name if store.is_local else root.partition("/")[0] + name
    if (url.store[0] == "file") != store.is_local:
        raise DataReadError(
            f"The Delta table {root} has a file on another store, {name}. Make a deep clone of the table."
        )
    return resolve(parse_url(name).path if store.is_local else name, filesystem=store.filesystem)[1]
