"""A snapshot's row groups: their live rows alone, with the table's names and types."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from petastorm_repeat._sources.parquet.footer import Footer, Layout, Layouts, read_footer
from petastorm_repeat._sources.parquet.groups import Projection
from petastorm_repeat._sources.parquet.manifest import Manifest, for_each_footer, load_manifest
from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.file_bytes import ResizedError
from petastorm_repeat._sources.tables.columns import FIELD_ID, Column
from petastorm_repeat._sources.tables.snapshot import Snapshot, TableFile
from petastorm_repeat.errors import DataReadError


class TableManifest(Manifest):
    listing: Snapshot
    files: tuple[TableFile, ...]

    def __init__(self, snapshot: Snapshot, files: Sequence[TableFile] | None = None):
        opened = for_each_footer(snapshot, snapshot.files if files is None else tuple(files), _opened)
        files, loaded = tuple(each.file for each in opened), [(each.footer, each.metadata) for each in opened]
        super().__init__(snapshot, files, pa.schema([]), loaded)
        self.arrow_schema = pa.schema(column.field for column in snapshot.columns.values())
        layouts = {footer.layout: file for file, (footer, _) in zip(files, loaded, strict=True)}
        self._stored_names = {layout: self._match(layout, file) for layout, file in layouts.items()}
        self._renamed = {layout: self._rename(layout) for layout in layouts}
        self._stored_rows = self.group_rows
        self._deleted = [positions for each in opened for positions in each.deleted]
        self.group_rows = self._stored_rows - np.fromiter(map(len, self._deleted), np.int64)

    @cached_property
    def fingerprint(self) -> str:
        digest, deleted = hashlib.sha256(), iter(self._deleted)
        for file, footer in zip(self.files, self._footers, strict=True):
            digest.update(footer.digest + file.relative_path.encode())
            for first_row in np.cumsum([0, *footer.group_rows])[:-1]:
                digest.update((next(deleted).astype("<i8") + first_row).tobytes())
        return digest.hexdigest()[:32]

    def stored_positions(self, group: int, rows: np.ndarray) -> np.ndarray:
        return np.delete(np.arange(self._stored_rows[group]), self._deleted[group])[rows]

    def cache_key(self, group: int, columns: Sequence[str]) -> str:
        """It leaves the version out, so that an entry outlives commits that do not touch its rows."""
        names = self._projection(group, columns).schema.names
        meaning = [self.files[self.group_file[group]].partition, *map(self.listing.columns.get, names)]
        identity = ascii((super().cache_key(group, columns), meaning))
        return hashlib.sha256(identity.encode() + self._deleted[group].tobytes()).hexdigest()

    def layout(self, file_number: int) -> Layout:
        """By the table's names. What the log gives for a column that the file lacks may not be null."""
        layout, given = self._renamed[self._footers[file_number].layout], self.files[file_number].partition
        unstored = [
            column.field
            for name, column in self.listing.columns.items()
            if name not in (*layout.leaves_of, *self._partition_names)
            and given.get(name, column.default) is not None
        ]
        return layout.with_unstored(unstored) if unstored else layout

    def lost_indexes(self) -> dict[str, str]:
        return {}

    def _match(self, layout: Layout, file: TableFile) -> dict[str, str]:
        """For each column that is read from files of this layout, its name there."""
        stored = [field for field in layout.schema if layout.leaves_of[field.name]]
        columns = self.listing.columns
        if not any(each.stored_names for each in columns.values()) and not any(
            FIELD_ID in (field.metadata or {}) for field in stored
        ):
            raise DataReadError(
                f"{file.path} has no field ids, and the table has no name mapping, so its columns are "
                "unknown. Set the table's property schema.name-mapping.default."
            )
        places = {name: each.place_among(stored) for name, each in columns.items()}
        return {
            name: stored[place].name
            for name, place in places.items()
            if place is not None and name not in self._partition_names
        }

    def _rename(self, layout: Layout) -> Layout:
        names = self._stored_names[layout]
        return replace(
            layout,
            schema=pa.schema(layout.schema.field(old).with_name(new) for new, old in names.items()),
            leaves_of={new: layout.leaves_of[old] for new, old in names.items()},
        )

    def _layout_to_read(self, group: int, columns: Sequence[str]) -> Layout:
        layout = self._footers[self.group_file[group]].layout
        for name in columns:
            if reason := layout.unreadable.get(self._stored_names[layout].get(name, "")):
                raise DataReadError(
                    f"Cannot read {self.describe(group)}: {reason}. Leave {name!r} out with schema_fields."
                )
        return self._renamed[layout]

    def _place_of(self, path: tuple[str, ...], stored: Sequence[pa.Field]) -> int | None:
        return reduce(Column.part, path[1:], self.listing.columns[path[0]]).place_among(stored)

    def _complete(
        self, group: int, projection: Projection, table: pa.Table | None, rows: int, start: int = 0
    ) -> pa.Table:
        if not projection.schema.names:
            return super()._complete(group, projection, None, rows)
        number, stored = self.group_file[group], {}
        if table is not None:
            names = self._stored_names[self._footers[number].layout]
            table = _without(table, self._deleted[group], start)
            stored, rows = {name: table[names[name]] for name in projection.leaves_of}, table.num_rows
        columns = []
        for name, kind in zip(projection.schema.names, projection.schema.types, strict=True):
            column = self.listing.columns[name].narrowed(kind)
            if name in stored:
                columns.append(
                    pa.chunked_array(map(column.converted, stored[name].chunks), column.field.type)
                )
            else:
                columns.append(column.repeated(self.files[number].partition.get(name, column.default), rows))
        return pa.Table.from_arrays(columns, schema=projection.schema)


load_manifest.register(Snapshot, TableManifest)


class _Opened(NamedTuple):
    file: TableFile  # with its size and time as they are now, so that a later change is noticed
    footer: Footer
    metadata: pq.FileMetaData
    deleted: list[np.ndarray]  # in each group, counted from its own first row


def _opened(store: Store, file: TableFile, layouts: Layouts) -> _Opened:
    if store.is_local:
        with contextlib.suppress(OSError):  # Reading the footer says what is wrong.
            file = replace(file, mtime_ns=os.stat(file.path).st_mtime_ns)
    try:
        footer, metadata = read_footer(store, file, layouts)
    except ResizedError as error:
        file = replace(file, size=error.size)
        footer, metadata = read_footer(store, file, layouts)
        if not file.may_be_resized(sum(footer.group_rows)):
            raise
    return _Opened(file, footer, metadata, _deleted_by_group(store, file, footer.group_rows))


def _deleted_by_group(store: Store, file: TableFile, group_rows: Sequence[int]) -> list[np.ndarray]:
    edges = np.cumsum([0, *group_rows])
    deleted = file.deleted_positions(store) if len(file.deleted) <= edges[-1] else None
    if deleted is None or not ((deleted >= 0) & (deleted < edges[-1])).all():
        raise DataReadError(
            f"The table deletes rows past the end of {file.path}, which has {edges[-1]} rows. The table is "
            "damaged: restore it, or open another table_version."
        )
    cuts = np.searchsorted(deleted, edges)
    return [
        (deleted[cuts[group] : cuts[group + 1]] - edges[group]).astype(np.uint32)
        for group in range(len(group_rows))
    ]


def _without(table: pa.Table, deleted: np.ndarray, start: int) -> pa.Table:
    """`start` is the position of the table's first row."""
    first, stop = np.searchsorted(deleted, np.array([start, start + table.num_rows], deleted.dtype))
    if first == stop:
        return table
    is_live = np.ones(table.num_rows, bool)
    is_live[deleted[first:stop] - start] = False
    return table.filter(is_live)
