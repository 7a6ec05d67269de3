"""Tells a table from plain Parquet, and opens either."""

from __future__ import annotations

import datetime
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

from petastorm_repeat._checks import optional_whole_number
from petastorm_repeat._sources.layouts.hugging_face import HubPart
from petastorm_repeat._sources.layouts.listing import Listing, list_dataset
from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.urls import StorageOptions, renewal, resolve_all
from petastorm_repeat._sources.tables import manifest  # noqa: F401  It teaches load_manifest about snapshots.
from petastorm_repeat._sources.tables.file_lists import has_delta_log, refuse_misread_files
from petastorm_repeat._sources.tables.libraries import DELTA, ICEBERG, module_for


class _Table(Protocol):
    def history(self) -> Any: ...


class _Scan(Protocol):
    def plan_files(self) -> Any: ...


TableObject: TypeAlias = _Table | _Scan
TableVersion: TypeAlias = int | datetime.datetime


def open_dataset(
    location: Any,
    filesystem: Any = None,
    storage_options: StorageOptions | None = None,
    *,
    table_version: TableVersion | None = None,
    split: str | None = None,
    subset: str | None = None,
    since_version: int | None = None,
) -> Listing:
    """A table's snapshot, or else the listing of plain Parquet."""
    version = _checked_version(table_version)
    since = optional_whole_number(
        "since_version", since_version, minimum=0, remedy="Pass the table_version of an earlier reader."
    )
    is_list = isinstance(location, Sequence) and not isinstance(location, str | bytes)
    urls, given = list(location) if is_list else [location], filesystem

    def table(kind: str) -> Listing:
        if split not in (None, "all") or subset is not None:
            raise ValueError(
                f"A table has no splits or subsets, but got split={split!r} and subset={subset!r}. Choose "
                "rows with filters."
            )
        return module_for(kind).open_table(urls[0], version, given, storage_options, since)

    if len(urls) == 1 and (kind := _kind_of_object(urls[0])):
        return table(kind)
    filesystem, paths = resolve_all(urls, filesystem=filesystem, storage_options=storage_options)
    urls = list(map(os.fspath, urls))
    if len(paths) == 1 and paths[0].endswith(".metadata.json"):
        return table(ICEBERG)
    try:
        listing = list_dataset(location, filesystem=filesystem, part=HubPart(split, subset))
    except (ValueError, FileNotFoundError):
        # A listing refuses a table. Asking only then spares plain Parquet a request.
        if len(paths) > 1 or not has_delta_log(Store(filesystem), paths[0]):
            raise
        listing = None
    if listing is None:  # Outside the handler, so that an error does not show the refusal as its cause.
        return table(DELTA)
    for name, value in (("table_version", version), ("since_version", since)):
        if value is not None:
            raise ValueError(
                f"{name}={value} needs a Delta or Iceberg table, but {urls[0]} is plain Parquet. "
                "Leave it out."
            )
    refuse_misread_files(listing, urls[0])
    renew = renewal(urls[0], given, storage_options)
    return listing if renew is None else replace(listing, store=Store(filesystem, renew))


def is_table_object(value: Any) -> bool:
    return _kind_of_object(value) is not None


def _kind_of_object(value: Any) -> str | None:
    """The format of a table's object, told by the modules of its classes, so that nothing is imported."""
    for kind in type(value).__mro__:
        if kind.__module__ in ("deltalake.table", f"{__package__}.delta_stores"):
            return DELTA
        if kind.__module__.startswith("pyiceberg."):
            return ICEBERG
    return None


def _checked_version(version: Any) -> TableVersion | None:
    if isinstance(version, datetime.datetime):
        return version if version.tzinfo else version.replace(tzinfo=datetime.timezone.utc)
    return optional_whole_number("table_version", version, remedy="A datetime will do too.")
