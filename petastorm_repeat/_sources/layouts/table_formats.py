"""Folders of table formats keep deleted and replaced rows on disk, so they are refused as plain Parquet."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow.fs as pafs

from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.retries import is_refusal

_LOG_FOLDERS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
_LOG = re.compile(
    r"(?:^|/)(?:(_delta_log|\.hoodie)(?:/|$)"
    r"|metadata/(?:v\d+|\d+-[^/]+)(?:\.gz)?\.metadata\.json(?:\.gz)?$)"
)
HOW_TO_READ = {
    "Delta Lake": "Give a reader the table's own folder or a DeltaTable, and choose rows with filters.",
    "Iceberg": "Give a reader a pyiceberg Table, a scan of it, or its current file metadata/*.metadata.json.",
    "Hudi": (
        "Pass the list of its current files instead: spark.read.format('hudi').load(path).inputFiles(). If "
        "the table has log files or renamed columns, export it to plain Parquet first."
    ),
}


def refuse_table(folder: str, names: Sequence[str], data: Sequence[pafs.FileInfo]) -> None:
    """Raise if the listing of `folder` shows that some of the data lies in a table."""
    logs = {(name[: match.start()], match[1]) for name in names if (match := _LOG.search(name))}
    for subfolder, log in sorted(logs, key=str):
        table = posixpath.join(folder, subfolder).rstrip("/")
        if not subfolder or any(file.path.lstrip("/").startswith(table.lstrip("/") + "/") for file in data):
            raise _refusal(table, _LOG_FOLDERS.get(log, "Iceberg"))


@contextmanager
def if_allowed() -> Iterator[None]:
    """Credentials may reach no higher than the folder that was asked for."""
    try:
        yield
    except OSError as error:
        if not is_refusal(error):
            raise


def refuse_enclosing_table(store: Store, top: str, is_partition: bool) -> None:
    """Raise for a partition of a table at `top`, or Iceberg's `data` folder. Others cost no request."""
    with if_allowed():
        if is_partition and top:
            logs = store.infos([posixpath.join(top, name) for name in _LOG_FOLDERS])
            for log, kind in zip(logs, _LOG_FOLDERS.values(), strict=True):
                if log.type == pafs.FileType.Directory:
                    raise _refusal(top, kind)
        if iceberg_metadata_beside(store, top):
            raise _refusal(posixpath.dirname(top), "Iceberg")


def iceberg_metadata_beside(store: Store, folder: str) -> list[pafs.FileInfo]:
    """The metadata files of the table, if this is the `data` folder of one."""
    parent, name = posixpath.split(folder)
    if name != "data" or not parent:
        return []
    entries = store.entries(posixpath.join(parent, "metadata"), recursive=False) or []
    return [entry for entry in entries if _LOG.search(f"metadata/{entry.base_name}")]


def above_partitions(folder: str) -> str:
    while "=" in posixpath.basename(folder):
        folder = posixpath.dirname(folder)
    return folder


def _refusal(table: str, kind: str) -> ValueError:
    return ValueError(
        f"{table} is a table in {kind} format. Its folder keeps files that are no longer part of the table, "
        "so reading it as plain Parquet would deliver deleted and outdated rows. " + HOW_TO_READ[kind]
    )
