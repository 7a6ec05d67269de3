"""Warns of files that were picked out of a table, since they are read without its log."""

from __future__ import annotations

import contextlib
import posixpath
import re

import pyarrow.fs as pafs

from petastorm_repeat._checks import warn_caller
from petastorm_repeat._sources.parquet import Listing
from petastorm_repeat._sources.parquet.access import Store
from petastorm_repeat._sources.parquet.file_bytes import in_words
from petastorm_repeat._sources.parquet.table_formats import (
    HOW_TO_READ,
    above_partitions,
    iceberg_metadata_beside,
)
from petastorm_repeat._sources.parquet.urls import parse_url
from petastorm_repeat._sources.tables.libraries import DELTA, ICEBERG, module_for


def has_delta_log(store: Store, folder: str) -> bool:
    """False too if that cannot be found out."""
    with contextlib.suppress(Exception):  # Each client has errors of its own.
        return store.infos([f"{folder}/_delta_log"])[0].type == pafs.FileType.Directory
    return False


def warn_if_inside_table(listing: Listing, url: str) -> None:
    """`url` is one of those that were listed. Looking above every file would cost too many requests."""
    tables = {_table_above(listing.store, path) for path in {listing.files[0].path, listing.files[-1].path}}
    for kind, path in sorted(filter(None, tables)):
        try:
            if not module_for(kind).misreads_as_files(_url_of(path, url), listing.filesystem):
                continue
            finding = "It has deletes or mapped columns, so"
        except Exception as error:  # The files can be read without the log, as they always could.
            finding = f"Its log cannot be checked ({in_words(error)}). If it has deletes or mapped columns,"
        warn_caller(
            f"These files lie in the {kind} table of {path}. {finding} reading them as plain Parquet "
            f"delivers deleted rows or wrong columns. {HOW_TO_READ[kind]}"
        )


def _table_above(store: Store, path: str) -> tuple[str, str] | None:
    """Its kind, and its folder or latest metadata file."""
    top = above_partitions(posixpath.dirname(path))
    for folder in (top, posixpath.dirname(top)):  # Delta may put its files in folders of random names.
        if folder and has_delta_log(store, folder):
            return DELTA, folder
    while (path := posixpath.dirname(path)).strip("/"):
        with contextlib.suppress(OSError):
            if files := iceberg_metadata_beside(store, path):
                return ICEBERG, max(files, key=lambda file: int(re.findall(r"\d+", file.base_name)[0])).path
    return None


def _url_of(path: str, neighbor: str) -> str:
    """A store's paths may start with a bucket or a container, which a URL has in its host."""
    url = parse_url(neighbor)
    if url.store[0] == "file":
        return path
    return f"{url.scheme}://{url.host}{path[len(url.store_path) - len(url.path) :]}"
