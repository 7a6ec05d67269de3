"""Files that their writer never committed, or has taken back.

Three writers leave a record beside the data: `write_dataset`, Spark's streaming sink, and Databricks.
"""

from __future__ import annotations

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

import pyarrow.fs as pafs

from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.fsspec_stores import relative_to
from petastorm_repeat._sources.stores.retries import in_parallel
from petastorm_repeat.errors import DataReadError

MARKER = "INCOMPLETE-WRITE.txt"
SINK_LOG = "_spark_metadata"

_SINK_LOG_PATH = re.compile(rf"(.*/)?{SINK_LOG}(?=/|$)")
_BATCH = re.compile(r"(\d+)(\.compact)?")
_TRANSACTION = re.compile(r"-tid-(\d+)")


def uncommitted(store: Store, entries: Sequence[pafs.FileInfo], data: Sequence[pafs.FileInfo]) -> list[str]:
    """The paths among `data` that a record among `entries` disowns. Raises if a write is unfinished."""
    disowned = set(_outside_transactions(store, entries, data))
    for marker in (entry.path for entry in entries if entry.base_name == MARKER):
        if _inside(folder := posixpath.dirname(marker), data):
            raise DataReadError(
                f"A write to {folder} is under way or was killed, so its files may be a part of two "
                f"datasets: {marker} is there. Wait for it, or write again with overwrite=True."
            )
    for log in sink_logs(entries):
        if paths := _inside(posixpath.dirname(log), data):
            disowned.update(_outside_sink_log(store, log, paths))
    return sorted(disowned.intersection(file.path for file in data if file.size))


def sink_logs(entries: Sequence[pafs.FileInfo]) -> list[str]:
    """A listing may show a log's files and not its folder."""
    paths = (entry.path for entry in entries if SINK_LOG in entry.path)
    return sorted({match[0] for path in paths if (match := _SINK_LOG_PATH.match(path))})


def _inside(folder: str, data: Sequence[pafs.FileInfo]) -> list[str]:
    prefix = f"{folder}/".lstrip("/")
    return [file.path for file in data if file.path.lstrip("/").startswith(prefix)]


def _outside_sink_log(store: Store, log: str, paths: Sequence[str]) -> Iterator[str]:
    """The log has a file for each batch. Now and then one, `N.compact`, sums up all before it."""
    batches = sorted(
        (int(match[1]), bool(match[2]), entry.path, entry.size)
        for entry in store.entries(log, recursive=False) or []
        if (match := _BATCH.fullmatch(entry.base_name))
    )
    start = max((place for place, batch in enumerate(batches) if batch[1]), default=0)
    logged: dict[str, dict[str, bool]] = defaultdict(dict)  # by file name, then by URL
    for _, _, path, size in batches[start:]:
        try:
            version, *lines = _text(store, path, size).splitlines()
            if version != "v1":
                raise ValueError(f"its version is {version[:20]!r}, not 'v1'")
            for record in map(json.loads, filter(None, lines)):
                url = unquote(record["path"])
                logged[posixpath.basename(url)][url] = record.get("action") != "delete"
        except (ValueError, LookupError, TypeError) as error:
            raise _damaged(path, error) from error
    for path in paths:
        # The log has whole URLs, and the folder may have been copied since.
        ending = "/" + relative_to(posixpath.dirname(log), path)
        if not any(kept and url.endswith(ending) for url, kept in logged[posixpath.basename(path)].items()):
            yield path


def _outside_transactions(
    store: Store, entries: Sequence[pafs.FileInfo], data: Sequence[pafs.FileInfo]
) -> Iterator[str]:
    """Databricks puts `_started_N` in each folder, then `_committed_N` with the names added and removed."""
    numbers = {file.path: match[1] for file in data if (match := _TRANSACTION.search(file.base_name))}
    folders = set(map(posixpath.dirname, numbers))
    marks = [entry for entry in entries if posixpath.dirname(entry.path) in folders] if folders else []
    present = {entry.path for entry in marks}
    commits = [entry for entry in marks if entry.base_name.startswith("_committed_") and entry.size]
    changes = in_parallel(lambda commit: _changes(store, commit), commits, store.threads)
    added_by = {}
    for commit, (added, removed) in zip(commits, changes, strict=True):
        added_by[commit.path] = added
        yield from (posixpath.join(posixpath.dirname(commit.path), name) for name in removed)
    for path, number in numbers.items():
        folder, name = posixpath.split(path)
        started, committed = (posixpath.join(folder, f"_{s}_{number}") for s in ("started", "committed"))
        is_open = started in present and committed not in present
        if is_open or (committed in added_by and name not in added_by[committed]):
            yield path


def _changes(store: Store, commit: pafs.FileInfo) -> tuple[set[str], set[str]]:
    try:
        record = json.loads(_text(store, commit.path, commit.size))
        return set(record["added"]), set(record.get("removed", ()))
    except (ValueError, LookupError, TypeError) as error:
        raise _damaged(commit.path, error) from error


def _text(store: Store, path: str, size: int) -> str:
    return store.read(path, 0, size).to_pybytes().decode() if size else ""


def _damaged(path: str, error: Exception) -> DataReadError:
    return DataReadError(
        f"Cannot tell which files were committed, because {path} is damaged ({error!r}). Restore it, or "
        "pass the list of files to read, such as Spark's df.inputFiles()."
    )
