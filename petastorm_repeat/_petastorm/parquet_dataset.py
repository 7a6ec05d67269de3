"""What callers use of pyarrow's removed legacy `ParquetDataset`, which Petastorm exposes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from petastorm_repeat._sources.layouts.listing import Listing
from petastorm_repeat._sources.parquet.manifest import Manifest, load_manifest


@dataclass(frozen=True)
class PartitionLevel:
    name: str
    keys: list[str | None]


class Partitions(list[PartitionLevel]):
    @property
    def levels(self) -> list[PartitionLevel]:
        return list(self)

    @property
    def partition_names(self) -> set[str]:
        return {level.name for level in self}


@dataclass(frozen=True)
class Piece:
    """A file, or one of its row groups."""

    path: str
    row_group: int | None
    partition_keys: list[tuple[str, int]] = field(hash=False)  # each level's name, and an index into its keys
    _manifest: Manifest = field(repr=False, compare=False)
    _file_number: int = field(repr=False, compare=False)

    def get_metadata(self) -> pq.FileMetaData:
        """The footer of the whole file."""
        return self._manifest.file_metadata(self._file_number)

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        first, stop = self._manifest.group_file.searchsorted([self._file_number, self._file_number + 1])
        groups = range(first, stop) if self.row_group is None else [first + self.row_group]
        return _read(self._manifest, groups, columns)


class ParquetDataset:
    def __init__(self, listing: Listing, manifest: Manifest | None = None):
        self.listing = listing
        self._manifest = manifest

    @property
    def manifest(self) -> Manifest:
        if self._manifest is None:
            self._manifest = load_manifest(self.listing)
        return self._manifest

    @property
    def paths(self) -> str | list[str]:
        return self.listing.paths

    @property
    def fs(self) -> pafs.FileSystem:
        return self.listing.filesystem

    @property
    def schema(self) -> pq.ParquetSchema:
        """The first file's. `manifest.arrow_schema` covers all files, and the partition columns."""
        manifest = (
            self.manifest if self.manifest.files else load_manifest(self.listing, self.listing.files[:1])
        )
        return manifest.file_metadata(0).schema

    @cached_property
    def partitions(self) -> Partitions:
        return Partitions(
            PartitionLevel(name, list(dict.fromkeys(file.partition.get(name) for file in self.listing.files)))
            for name in self.listing.partition_schema.names
        )

    @cached_property
    def pieces(self) -> list[Piece]:
        """One for each file."""
        places = {level.name: {key: i for i, key in enumerate(level.keys)} for level in self.partitions}
        return [
            Piece(
                file.path,
                None,
                [(n, at[file.partition.get(n)]) for n, at in places.items()],
                self.manifest,
                i,
            )
            for i, file in enumerate(self.manifest.files)
        ]

    def row_group_pieces(self) -> list[Piece]:
        """One for each row group, in the order that stored indexes number them."""
        groups = zip(self.manifest.group_file.tolist(), self.manifest.group_index.tolist(), strict=True)
        return [replace(self.pieces[number], row_group=index) for number, index in groups]

    @property
    def common_metadata(self) -> pq.FileMetaData | None:
        return self.listing.read_sidecar("_common_metadata") or self.metadata

    @property
    def metadata(self) -> pq.FileMetaData | None:
        return self.listing.read_sidecar("_metadata")

    @property
    def common_metadata_path(self) -> str | None:
        return getattr(self.listing.sidecar_files.get("_common_metadata"), "path", None)

    @property
    def metadata_path(self) -> str | None:
        return getattr(self.listing.sidecar_files.get("_metadata"), "path", None)

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        return _read(self.manifest, range(len(self.manifest.group_rows)), columns)


def _read(manifest: Manifest, groups: Sequence[int], columns: Sequence[str] | None) -> pa.Table:
    names = manifest.arrow_schema.names if columns is None else list(columns)
    tables = [manifest.read(group, names) for group in groups]
    return pa.concat_tables(tables) if tables else manifest.arrow_schema.empty_table().select(names)
