"""Refuses files that were picked out of a table, if they mislead without its log."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import pyarrow.fs as pafs

from petastorm_repeat._sources.layouts.listing import Listing
from petastorm_repeat._sources.layouts.table_formats import (
    HOW_TO_READ,
    above_partitions,
    iceberg_metadata_beside,
)
from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.file_bytes import in_words
from petastorm_repeat._sources.stores.fsspec_stores import is_hidden_folder, relative_to
from petastorm_repeat._sources.stores.retries import in_parallel
from petastorm_repeat._sources.stores.urls import parse_url
from petastorm_repeat._sources.tables.libraries import DELTA, ICEBERG, module_for
from petastorm_repeat._sources.tables.snapshot import Snapshot


def has_delta_log(store: Store, folder: str) -> bool:
    """Whether the folder holds a Delta log. It is False too if that cannot be found out."""
    with contextlib.suppress(Exception):  # Each client has errors of its own.
        return store.infos([f"{folder}/_delta_log"])[0].type == pafs.FileType.Directory
    return False


def refuse_misread_files(listing: Listing, url: str) -> None:
    """Raises if the files mean something else in their table. `url` is any of those that were listed."""
    store, by_folder = listing.store, defaultdict(list)
    # The listing of a folder has shown any table in it, but not one that its links lead into.
    picked = [file.path for file in listing.files if listing.root is None]
    for path in [*picked, *(_targets_of_links(listing) if store.is_local else ())]:
        by_folder[above_partitions(posixpath.dirname(path))].append(path)
    for (kind, folder, location), paths in _tables_above(store, by_folder).items():
        names = [relative_to(folder, path) for path in paths]
        # Delta keeps no rows of the table in such folders, but it does keep its change feed there.
        if not (names := [name for name in names if not any(map(is_hidden_folder, name.split("/")[:-1]))]):
            continue
        try:
            finding = _finding(module_for(kind).snapshot_in(store, _url_of(location, url)), folder, names)
        except (OSError, ValueError) as error:
            finding = (
                f"Its log, which tells whether they have deleted rows, cannot be read ({in_words(error)})"
            )
        if finding:
            raise ValueError(
                f"These files lie in the {kind} table {folder}, and cannot be read as plain Parquet. "
                f"{finding}. {HOW_TO_READ[kind]} For an earlier version, pass table_version."
            )


def _targets_of_links(listing: Listing) -> Iterator[str]:
    real_folder = cache(os.path.realpath)
    for file in listing.files:
        folder, name = posixpath.split(file.path)
        if os.path.islink(file.path):
            yield os.path.realpath(file.path)
        elif real_folder(folder) != folder:
            yield posixpath.join(real_folder(folder), name)


def _finding(snapshot: Snapshot, folder: str, names: Iterable[str]) -> str | None:
    if snapshot.has_mapped_columns:
        return "It has renamed, dropped or mapped columns"
    # A log may name a file by an absolute path, and the user may reach the folder through a link.
    live = {key: file for file in snapshot.files for key in (file.relative_path, file.path)}
    for name in names:
        if (file := live.get(name) or live.get(f"{folder}/{name}")) is None:
            return f"{name} is no part of its latest version, so it may hold deleted or repeated rows"
        if len(file.deleted):
            return f"It deletes {len(file.deleted)} of the rows in {name}"
    return None


def _tables_above(store: Store, by_folder: dict[str, list[str]]) -> dict[tuple[str, str, str], list[str]]:
    """The paths, by their table's kind, its folder, and what opens it. No folder is looked into twice."""

    def ask_once(ask: Callable[[Store, str], Any], folders: set[str]) -> dict[str, Any]:
        return dict(in_parallel(lambda each: (each, ask(store, each)), list(folders), store.threads))

    tables: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    places = {folder: _ancestors(folder) for folder in by_folder}
    # Delta may put its files in folders of random names, and Iceberg anywhere below `data`.
    has_log = ask_once(has_delta_log, {place for each in places.values() for place in each[:2]})
    latest = ask_once(_latest_metadata, {p for each in places.values() for p in each if p.endswith("/data")})
    for folder, paths in by_folder.items():
        for place in places[folder]:
            if has_log.get(place) and place in places[folder][:2]:
                tables[DELTA, place, place] += paths
                break
            if metadata := latest.get(place):
                tables[ICEBERG, posixpath.dirname(place), metadata] += paths
                break
    return tables


def _ancestors(folder: str) -> Sequence[str]:
    """The folder, and then each folder above it."""
    return [folder, *_ancestors(posixpath.dirname(folder))] if folder.strip("/") else []


def _latest_metadata(store: Store, data_folder: str) -> str | None:
    with contextlib.suppress(OSError):
        if files := iceberg_metadata_beside(store, data_folder):
            return max(files, key=lambda file: int(re.findall(r"\d+", file.base_name)[0])).path
    return None


def _url_of(path: str, neighbor: str) -> str:
    """A store's paths may start with a bucket or a container, which a URL has in its host."""
    url = parse_url(neighbor)
    if url.store[0] == "file":
        return path
    return f"{url.scheme}://{url.host}{path[len(url.store_path) - len(url.path) :]}"
