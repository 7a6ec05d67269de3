"""Which files a folder, a file or a glob stands for."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

import pyarrow.fs as pafs

from petastorm_repeat._sources.layouts.commits import MARKER, SINK_LOG, uncommitted
from petastorm_repeat._sources.layouts.found import Found
from petastorm_repeat._sources.layouts.hugging_face import HubPart, keep_part
from petastorm_repeat._sources.layouts.side_files import side_files
from petastorm_repeat._sources.layouts.table_formats import (
    above_partitions,
    if_allowed,
    refuse_enclosing_table,
    refuse_table,
)
from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.fsspec_stores import is_hidden_folder, relative_to
from petastorm_repeat.errors import DataReadError

_WILDCARD = re.compile(r"[*?\[]")
# Named or placed as writers do with rows, unlike a labels.csv beside the data.
_ROWS_AS_TEXT = re.compile(
    r"/(part-|[^/]*-\d{5}-of-\d{5})[^/]*\.([ct]sv|jsonl?)$|=[^/]*/[^/]*\.([ct]sv|jsonl)$", re.IGNORECASE
)


def discover(store: Store, paths: Sequence[str], part: HubPart | None = None) -> list[Found]:
    """One result for each path. A lone folder, the usual case, costs one listing and no other request.

    Only a reader gives a `part`. Tools that look after a folder get all of its Parquet files.
    """
    store.forget_listings()
    infos = store.infos(paths) if len(paths) > 1 else [None]
    found = [
        Found(None, [info]) if info is not None and info.is_file else _discover_one(store, path)
        for path, info in zip(paths, infos, strict=True)
    ]
    folders = [each.folder for each in found if each.folder is not None]
    _refuse_enclosing_tables(store, folders)
    if part is not None:
        keep_part(store, found, part)
    others = _leave_out_strays(
        store, [each for each in found if each.folder is not None], _records_above(store, folders)
    )
    if part is not None and (tables := list(filter(_ROWS_AS_TEXT.search, others))):
        raise DataReadError(
            f"{tables[0]} looks like a part of the dataset, but is not Parquet. Convert it. Or, to "
            "leave such files out, start their names with '_', or pass a glob such as 'folder/**/*.parquet'."
        )
    return found


def files_in(store: Store, folder: str) -> Found | None:
    """For a writer: every visible file, whether or not it is data. None if there is no such folder."""
    store.forget_listings()
    entries = store.entries(folder, recursive=True)
    if entries is None:
        return None
    _refuse_enclosing_tables(store, [folder])
    return _sort_out(folder, entries)


def _refuse_enclosing_tables(store: Store, folders: Sequence[str]) -> None:
    for top, is_partition in sorted({(top := above_partitions(each), top != each) for each in folders}):
        refuse_enclosing_table(store, top, is_partition)


def _records_above(store: Store, folders: Sequence[str]) -> list[pafs.FileInfo]:
    """What writers have recorded in the folders of which these are partitions."""
    parents = set()
    for folder in folders:
        while "=" in posixpath.basename(folder) and (folder := posixpath.dirname(folder)):
            parents.add(folder)
    records = []
    for parent in sorted(parents):
        with if_allowed():
            records += store.infos([posixpath.join(parent, name) for name in (MARKER, SINK_LOG)])
    return [record for record in records if record.type != pafs.FileType.NotFound]


def _leave_out_strays(store: Store, found: Sequence[Found], records: Sequence[pafs.FileInfo]) -> list[str]:
    """Drops what was never committed, as Spark does, and what is not Parquet. Returns the latter."""
    data = [file for each in found for file in each.data]
    disowned = uncommitted(store, [*records, *(entry for each in found for entry in each.entries)], data)
    others = side_files(store, data)
    if len(others) == sum(file.size != 0 for file in data):
        others = []  # They are beside nothing, so the error for a file that is not Parquet says more.
    skipped = {*disowned, *others}
    for each in found:
        each.data = [file for file in each.data if file.path not in skipped]
    return others


def _discover_one(store: Store, path: str) -> Found:
    entries = store.entries(path, recursive=True)
    if entries is not None:
        return _sort_out(path, entries)
    (info,) = store.infos([path])
    if info.is_file:
        return Found(None, [info])
    if _WILDCARD.search(path):
        return _expand_glob(store, path)
    raise FileNotFoundError(
        f"There is no file or folder at {path}. Check the spelling, and pass the folder that holds the "
        "Parquet files, one such file, a list of them or a glob."
    )


def _sort_out(folder: str, entries: list[pafs.FileInfo], glob: Sequence[str] = ()) -> Found:
    found = Found(folder, [], is_glob=bool(glob), entries=entries)
    named = [(relative_to(folder, entry.path), entry) for entry in entries]
    for name, entry in named:
        parts = name.split("/")
        if name in ("_common_metadata", "_metadata") and entry.is_file:
            found.sidecars[name] = entry
        elif entry.type == pafs.FileType.Directory or _is_ignored(parts):
            continue
        elif not glob or _matches(parts, glob):
            if not entry.is_file:
                raise DataReadError(
                    f"{entry.path} is a broken link or no regular file. Restore or remove it."
                )
            found.data.append(entry)
    found.data.sort(key=lambda entry: entry.path)
    refuse_table(folder, [name for name, _ in named], found.data)
    return found


def _is_ignored(parts: list[str]) -> bool:
    *folders, name = parts
    if not name or name.startswith((".", "_")) or name.endswith((".crc", "_$folder$")):
        return True
    return any(map(is_hidden_folder, folders))


def _expand_glob(store: Store, path: str) -> Found:
    parts = path.split("/")
    fixed = next(index for index, part in enumerate(parts) if _WILDCARD.search(part))
    folder, glob = "/".join(parts[:fixed]) or ("/" if path.startswith("/") else ""), parts[fixed:]
    is_deep = len(glob) > 1 or glob == ["**"] or not store.lists_folders
    entries = store.entries(folder, recursive=is_deep) or []
    if not is_deep:
        for entry in list(entries):
            is_wanted = fnmatchcase(entry.base_name, glob[0]) or entry.base_name == "metadata"
            if entry.type == pafs.FileType.Directory and is_wanted:
                inside = store.entries(entry.path, recursive=True)
                if inside is None and not is_hidden_folder(entry.base_name):
                    raise DataReadError(f"{entry.path} was removed while it was listed. Make a new reader.")
                entries += inside or []
    found = _sort_out(folder, entries, glob)
    if not found.data:
        raise FileNotFoundError(
            f"No data file matches {path}. In a glob, * stays inside one folder and ** crosses folders."
        )
    return found


def _matches(parts: Sequence[str], glob: Sequence[str]) -> bool:
    """Whether the glob names this file, or a folder above it."""
    if not glob:
        return True
    if glob[0] == "**":
        return any(_matches(parts[skipped:], glob[1:]) for skipped in range(len(parts)))
    return bool(parts) and fnmatchcase(parts[0], glob[0]) and _matches(parts[1:], glob[1:])
