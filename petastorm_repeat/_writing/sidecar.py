"""Writes `_common_metadata`, always whole and in one step."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from petastorm_repeat._checks import warn_caller
from petastorm_repeat._schema.stored import (
    ROW_GROUPS_PER_FILE_KEY,
    ROWGROUPS_INDEX_KEY,
    UNISCHEMA_KEY,
    dump_schema,
)
from petastorm_repeat._schema.unischema import Unischema
from petastorm_repeat._sources.layouts.discovery import discover, relative_to
from petastorm_repeat._sources.layouts.listing import Listing, list_dataset
from petastorm_repeat._sources.parquet.manifest import Manifest, load_manifest
from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.urls import resolve
from petastorm_repeat._writing.files import replace_file
from petastorm_repeat.errors import PetastormMetadataError, PetastormMetadataGenerationError

COMMON_METADATA = "_common_metadata"
SUMMARY_METADATA = "_metadata"


def sidecar_bytes(file_schema: pa.Schema, entries: Mapping[bytes, bytes]) -> bytes:
    sink = pa.BufferOutputStream()
    kept = {key: value for key, value in entries.items() if key != b"ARROW:schema"}  # Arrow writes its own.
    pq.write_metadata(file_schema.with_metadata(kept), sink)
    return sink.getvalue().to_pybytes()


def encode_counts(counts: Mapping[str, int]) -> bytes:
    return json.dumps(counts, sort_keys=True).encode()


def stamp(url: Any, schema: Unischema, *, with_summary: bool = False, filesystem: Any = None) -> None:
    """Record the schema, and the files as they are now, in the dataset at `url`."""
    stored = dump_schema(schema)
    listing = _list_despite_damage(*resolve(url, filesystem=filesystem))
    # Loading the footers under the new schema shows that it will open, before anything is replaced.
    manifest = load_manifest(replace(listing, sidecar={**listing.sidecar, UNISCHEMA_KEY: stored}))
    if absent := [name for name in schema.fields if name not in manifest.arrow_schema.names]:
        warn_caller(
            f"The schema has the fields {absent}, but the files of {listing.root} do not, so readers cannot "
            "deliver them. Write those columns, or take them out of the schema."
        )
    record_files(manifest, {}, with_summary=with_summary)


def record_files(manifest: Manifest, entries: Mapping[bytes, bytes], *, with_summary: bool = False) -> None:
    """Add `entries`, and bring all that the metadata says about the files up to date."""
    listing = manifest.listing
    root = folder_of(listing)
    names = [relative_to(root, file.path) for file in manifest.files]
    footers = [manifest.file_metadata(number) for number in range(len(names))]
    counts = {name: footer.num_row_groups for name, footer in zip(names, footers, strict=True)}
    typical = next((footer for footer in footers if footer.num_rows), footers[0])

    # Spark takes a dataset's columns from this file, so it has to carry what the data files carry.
    merged = {**(typical.metadata or {}), **listing.sidecar}
    merged.update((k, v) for k, v in (typical.metadata or {}).items() if k.startswith(b"org.apache.spark."))
    is_index_stale = ROWGROUPS_INDEX_KEY in listing.sidecar and not has_current_indexes(manifest)
    if is_index_stale or ROWGROUPS_INDEX_KEY not in listing.sidecar:
        merged.pop(ROWGROUPS_INDEX_KEY, None)
    merged.update({**entries, ROW_GROUPS_PER_FILE_KEY: encode_counts(counts)})

    # Petastorm would skip the files that an outdated summary does not list.
    if with_summary or SUMMARY_METADATA in listing.sidecar_files:
        summary = _summary_bytes(root, dict(zip(names, footers, strict=True)), typical)
        replace_file(listing.filesystem, posixpath.join(root, SUMMARY_METADATA), summary)
    data = sidecar_bytes(typical.schema.to_arrow_schema(), merged)
    replace_file(listing.filesystem, posixpath.join(root, COMMON_METADATA), data)
    if is_index_stale:
        warn_caller(
            f"The files of {root} have changed, so its earlier row-group indexes were dropped. "
            "Build those that you need with build_rowgroup_index."
        )


def add_entries(listing: Listing, entries: Mapping[bytes, bytes]) -> None:
    """Add `entries` to what the file holds now, which may be more than when it was listed."""
    root = folder_of(listing)
    listing = list_dataset(root, filesystem=listing.filesystem)
    footer = listing.read_sidecar(COMMON_METADATA) or listing.read_sidecar(SUMMARY_METADATA)
    footer = footer or load_manifest(listing, listing.files[:1]).file_metadata(0)
    data = sidecar_bytes(footer.schema.to_arrow_schema(), {**(footer.metadata or {}), **entries})
    replace_file(listing.filesystem, posixpath.join(root, COMMON_METADATA), data)


def has_current_indexes(manifest: Manifest) -> bool:
    try:
        manifest.check_index_is_current()
    except PetastormMetadataError:
        return False
    return ROWGROUPS_INDEX_KEY in manifest.listing.sidecar


def folder_of(listing: Listing) -> str:
    if listing.root is None:
        raise ValueError(
            f"Metadata belongs to a dataset's folder, but got {listing.paths!r:.200}. Pass the folder itself."
        )
    return listing.root


def _list_despite_damage(filesystem: pafs.FileSystem, path: str) -> Listing:
    try:
        return list_dataset(path, filesystem=filesystem)
    except PetastormMetadataError:
        # Listing the data files by name leaves the damaged sidecar unread.
        (found,) = discover(Store(filesystem), [path])
        listing = list_dataset([info.path for info in found.data], filesystem=filesystem)
        sidecars: dict[str, Any] = dict.fromkeys(found.sidecars)
        return replace(listing, root=found.folder, sidecar_files=sidecars)


def _summary_bytes(root: str, footers: Mapping[str, pq.FileMetaData], typical: pq.FileMetaData) -> bytes:
    summary = None
    for name, footer in footers.items():
        if not footer.num_row_groups and footer is not typical:
            continue
        if not footer.schema.equals(typical.schema):
            raise PetastormMetadataGenerationError(
                f"A summary needs files of one schema, but {name} differs from others in {root}. "
                "Pass use_summary_metadata=False, and delete any _metadata file."
            )
        own_copy = pq.read_metadata(pa.BufferReader(_footer_bytes(footer)))
        own_copy.set_file_path(name)
        if summary is None:
            summary = own_copy
        else:
            summary.append_row_groups(own_copy)
    return _footer_bytes(summary)


def _footer_bytes(footer: pq.FileMetaData) -> bytes:
    sink = pa.BufferOutputStream()
    footer.write_metadata_file(sink)
    return sink.getvalue().to_pybytes()
