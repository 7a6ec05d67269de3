"""A dataset's files, partitions and stored schema, from one listing. No data file is opened."""

from __future__ import annotations

import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import takewhile
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from petastorm_repeat._checks import warn_caller
from petastorm_repeat._schema.stored import UNISCHEMA_KEY, load_schema
from petastorm_repeat._schema.unischema import Unischema
from petastorm_repeat._sources.layouts import partitions
from petastorm_repeat._sources.layouts.discovery import Found, discover, relative_to
from petastorm_repeat._sources.layouts.hugging_face import HubPart
from petastorm_repeat._sources.layouts.sidecar import (
    REGENERATE,
    counts_in_key,
    counts_in_summary,
    read_sidecar,
)
from petastorm_repeat._sources.layouts.table_formats import above_partitions
from petastorm_repeat._sources.parquet.statistics import Bounds
from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.file_bytes import DataFile
from petastorm_repeat._sources.stores.urls import resolve_all
from petastorm_repeat.errors import DataReadError, PetastormMetadataError


@dataclass(frozen=True, eq=False, repr=False)
class Listing:
    store: Store
    root: str | None  # the dataset's folder; None for a file, a list or a glob
    paths: str | list[str]
    files: tuple[DataFile, ...]
    sidecar: Mapping[bytes, bytes]
    sidecar_files: Mapping[str, DataFile]
    # The next two are learnt from footers. Some writers note a partition's type, or store its column too.
    types_in_files: Mapping[str, pa.DataType] = field(default_factory=dict)
    # Folders of these names are no partitions, since the files hold the column with other values.
    stored_columns: Mapping[str, pa.Field] = field(default_factory=dict)
    int96_unit: str = "ns"
    table_version: int | None = None

    @property
    def filesystem(self) -> pafs.FileSystem:
        return self.store.filesystem

    @property
    def is_local(self) -> bool:
        return self.store.is_local

    @cached_property
    def stored_schema(self) -> Unischema | None:
        """Loaded on use, so that a dataset whose schema is damaged can still be given a new one."""
        if UNISCHEMA_KEY not in self.sidecar:
            return None
        try:
            return load_schema(self.sidecar[UNISCHEMA_KEY])
        except PetastormMetadataError as error:
            error.args = (f"In the _common_metadata of {self.root or self.paths}: {error}",)
            raise

    @cached_property
    def partition_schema(self) -> pa.Schema:
        mark = {partitions.PARTITION_MARK: b"1"}
        return pa.schema(
            pa.field(name, next(iter(values.values())).type, nullable=None in values, metadata=mark)
            for name, values in self._partition_scalars.items()
        )

    def partition_values(self, file: DataFile) -> dict[str, Any]:
        return {name: self.partition_scalar(file, name).as_py() for name in self.partition_schema.names}

    def partition_scalar(self, file: DataFile, name: str) -> pa.Scalar:
        return self._partition_scalars[name][file.partition.get(name)]

    def bounds(self, file: DataFile, name: str) -> Bounds | None:
        """What is known of a column's values before the file is opened. Only a table's log knows any."""
        return None

    def describe_table(self, columns: Sequence[str]) -> dict[str, Any]:
        """What a state must record of a table, to go on with these columns."""
        return {}

    def with_int96_unit(self, unit: str) -> Listing:
        return self if unit == self.int96_unit else replace(self, int96_unit=unit)

    def typed_by(self, types: Mapping[str, pa.DataType]) -> Listing:
        """This listing, with the types that files give to partition columns. The first to be given stays."""
        new = {
            column.name: types[column.name]
            for column in self.partition_schema
            if column.name in types and column.name not in self.types_in_files
        }
        if all(kind == self.partition_schema.field(name).type for name, kind in new.items()):
            return self
        return replace(self, types_in_files={**self.types_in_files, **new})

    def with_stored_columns(self, fields: Iterable[pa.Field]) -> Listing:
        new = {each.name: each.with_nullable(True) for each in fields if each.name not in self.stored_columns}
        return replace(self, stored_columns={**self.stored_columns, **new}) if new else self

    def folder_value(self, file: DataFile, name: str, kind: pa.DataType) -> pa.Scalar:
        """The value that its folder gives to a file that lacks one of the `stored_columns`."""
        try:
            return partitions.parse_values([file.partition.get(name)], kind)[0]
        except (ValueError, NotImplementedError) as error:
            raise DataReadError(
                f"Column {name!r} is {kind} in other files, but the folder of {file.path} gives it "
                f"{file.partition[name]!r}. Rename the folder, or leave the column out with schema_fields."
            ) from error

    def read_sidecar(self, name: str) -> pq.FileMetaData | None:
        return read_sidecar(self.store, self.sidecar_files[name]) if name in self.sidecar_files else None

    def recorded_group_counts(self) -> dict[str, int] | None:
        """Each file's row groups when the metadata was written, by relative path; None if not recorded."""
        counts = counts_in_key(self.sidecar, self.root)
        if counts is None and (summary := self.read_sidecar("_metadata")) is not None:
            return counts_in_summary(summary)
        return counts

    @cached_property
    def _partition_scalars(self) -> dict[str, dict[str | None, pa.Scalar]]:
        scalars = {}
        names = dict.fromkeys(name for file in self.files for name in file.partition)
        for name in (name for name in names if name not in self.stored_columns):
            texts = list(dict.fromkeys(file.partition.get(name) for file in self.files))
            scalars[name] = dict(zip(texts, self._parse_partition(name, texts), strict=True))
        return scalars

    def _parse_partition(self, name: str, texts: list[str | None]) -> pa.Array:
        present = [text for text in texts if text is not None]
        declared = None if self.stored_schema is None else self.stored_schema.fields.get(name)
        try:
            if declared is not None:
                return partitions.parse_values(texts, partitions.declared_type(declared.numpy_dtype, present))
            if name in self.types_in_files:
                return partitions.parse_values(texts, self.types_in_files[name])
        except (ValueError, TypeError, ArithmeticError, NotImplementedError) as error:
            if declared is not None:
                raise PetastormMetadataError(
                    f"A folder {name}=... of {self.root or self.paths} does not fit the type that the stored "
                    f"schema gives {name!r}: {error}. Rename the folder, or correct the schema."
                ) from error
        return partitions.inferred_values(texts)


def list_dataset(
    url_or_urls: Any,
    *,
    filesystem: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    part: HubPart | None = None,
) -> Listing:
    """List a folder, a file or a glob in order of path, or a list of them in the order given."""
    is_list = isinstance(url_or_urls, Sequence) and not isinstance(url_or_urls, str | bytes)
    urls = list(url_or_urls) if is_list else [url_or_urls]
    found_filesystem, paths = resolve_all(urls, filesystem=filesystem, storage_options=storage_options)
    store = Store(found_filesystem)
    try:
        found = discover(store, paths, part)
    except OSError as error:
        if isinstance(error, FileNotFoundError | DataReadError):
            raise
        raise DataReadError(
            f"Cannot list {paths[0]}: {error}. Check the permissions and, for a remote store, the endpoint "
            "and the credentials in storage_options."
        ) from error

    folder = found[0].folder if len(found) == 1 else None
    if folder is None:
        kept = (each for each in found if each.folder or each.data)  # A split may have left a file out.
        folder = _common_folder(each.folder or posixpath.dirname(each.data[0].path) for each in kept)
        folder = above_partitions(folder) if is_list else folder
    parts = [_list_part(store, each, path, folder) for each, path in zip(found, paths, strict=True)]
    if len(parts) == 1 and parts[0].files:
        return parts[0]
    files = _without_overlaps(parts, store.is_local)
    if not files:
        raise FileNotFoundError(
            f"There are no data files in {', '.join(paths[:3])}. Zero-byte files and names that start with "
            "'.' or '_' do not count. Check the path, and that the job that writes it has finished."
        )
    _warn_of_repeats(files, store.is_local)
    return Listing(store, None, paths, files, _shared_schema(parts), {})


def _without_overlaps(parts: Sequence[Listing], is_local: bool) -> tuple[DataFile, ...]:
    """A file belongs to the first location that covers it. Only that very location can list it again."""
    real_folder = cache(os.path.realpath if is_local else lambda folder: folder.lstrip("/"))
    owners: dict[tuple[str, str], Any] = {}

    def is_owned(file: DataFile, part: Listing) -> bool:
        folder, name = posixpath.split(file.path)
        return owners.setdefault((real_folder(folder), name), part.paths) == part.paths

    return tuple(file for part in parts for file in part.files if is_owned(file, part))


def _warn_of_repeats(files: Sequence[DataFile], is_local: bool) -> None:
    counts = Counter(os.path.realpath(file.path) if is_local else file.path.lstrip("/") for file in files)
    if repeated := [path for path, count in counts.items() if count > 1]:
        others = f", as are {len(repeated) - 1} other files" if len(repeated) > 1 else ""
        warn_caller(
            f"{repeated[0]} is listed {counts[repeated[0]]} times{others}, so its rows repeat in each epoch. "
            "If you do not mean that, name it once."
        )


def _list_part(store: Store, found: Found, path: str, folder: str) -> Listing:
    parse_folders = cache(partitions.parse_folders)

    def describe(info: pafs.FileInfo) -> DataFile:
        name = relative_to(folder, info.path)
        return DataFile(info.path, name, info.size, info.mtime_ns, parse_folders(name.rpartition("/")[0]))

    sidecar_files = {name: describe(info) for name, info in found.sidecars.items()}
    sidecar_file = sidecar_files.get("_common_metadata") or sidecar_files.get("_metadata")
    sidecar = {} if sidecar_file is None else read_sidecar(store, sidecar_file).metadata or {}
    files = tuple(describe(info) for info in found.data if info.size != 0)
    listing = Listing(store, None if found.is_glob else found.folder, path, files, sidecar, sidecar_files)
    if len(files) < len(found.data) and found.folder is not None:
        counts = listing.recorded_group_counts() or {}
        for info in found.data:
            if info.size == 0 and (count := counts.get(relative_to(found.folder, info.path))):
                raise DataReadError(
                    f"{info.path} has no bytes, but the dataset's metadata lists {count} row groups in it. "
                    "Restore the file, or delete it to go on without its rows."
                )
    return listing


def _common_folder(folders: Iterable[str]) -> str:
    levels = zip(*(folder.split("/") for folder in set(folders)), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _shared_schema(parts: Sequence[Listing]) -> dict[bytes, bytes]:
    """Several Petastorm datasets read as one keep their schema, but not their indexes."""
    with_schema = [part for part in parts if UNISCHEMA_KEY in part.sidecar]
    if not with_schema:
        return {}
    first, *others = with_schema
    for other in others:
        if _fields(other) != _fields(first):
            raise PetastormMetadataError(
                f"{first.paths} and {other.paths} have different stored schemas. Make a reader for each, or "
                f"give them one schema. {REGENERATE}."
            )
    return {UNISCHEMA_KEY: first.sidecar[UNISCHEMA_KEY]}


def _fields(listing: Listing) -> dict[str, Any]:
    assert listing.stored_schema is not None
    return {name: (each, type(each.codec)) for name, each in listing.stored_schema.fields.items()}
