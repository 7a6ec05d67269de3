"""A dataset's row groups, numbered in storage order, and the reading of each."""

from __future__ import annotations

import copy
import hashlib
import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, singledispatch
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from petastorm_repeat._columns.types.problems import check_readable, with_problems, with_refusal
from petastorm_repeat._sources.layouts.listing import Listing
from petastorm_repeat._sources.layouts.sidecar import check_counts
from petastorm_repeat._sources.limits import GroupSize, Pace, TooLarge
from petastorm_repeat._sources.parquet.chunks import chunk_statistics
from petastorm_repeat._sources.parquet.faults import explain
from petastorm_repeat._sources.parquet.folder_columns import folders_agree
from petastorm_repeat._sources.parquet.footer import Footer, Layout, Layouts, read_footer
from petastorm_repeat._sources.parquet.groups import GroupReader, Projection, UnfitValueError
from petastorm_repeat._sources.parquet.members import (
    Path,
    members_of,
    narrowed_field,
    picked,
    stored_leaves,
    with_member_fields,
)
from petastorm_repeat._sources.parquet.old_calendar import UnknownZoneError, rebased
from petastorm_repeat._sources.parquet.schemas import Described, meant_columns, unify, widened
from petastorm_repeat._sources.parquet.sizes import group_size
from petastorm_repeat._sources.parquet.spellings import case_conflicts
from petastorm_repeat._sources.parquet.writers import pandas_types
from petastorm_repeat._sources.stores.file_bytes import DataFile, changed, reopen
from petastorm_repeat._sources.stores.retries import in_parallel, in_parallel_if_waiting
from petastorm_repeat.errors import DataReadError

_Loaded: TypeAlias = tuple[Footer, pq.FileMetaData]
_COUNTS_EMPTY_LISTS = re.compile(r"parquet-mr |parquet-cpp-arrow ")  # These writers do so, as nulls.


@singledispatch
def load_manifest(listing: Listing, files: Sequence[DataFile] | None = None) -> Manifest:
    """Read the footers of `files` (by default all), each once. With no files, the first gives the schema."""
    files = listing.files if files is None else tuple(files)
    opened = files or listing.files[:1]
    loaded = for_each_footer(listing, opened, read_footer)
    schema = unify(_with_rows(opened, loaded))
    return Manifest(_corrected(listing, opened, loaded, schema), files, schema, loaded[: len(files)])


def stored_columns_of(listing: Listing, files: Sequence[DataFile]) -> Iterable[pa.Field]:
    """The listing's `stored_columns`, by these files. They are not read, so a damaged one is no error."""

    def attempt(*arguments: Any) -> _Loaded | None:
        with suppress(DataReadError):
            return read_footer(*arguments)
        return None

    found = zip(files, for_each_footer(listing, files, attempt), strict=True)
    sound = {file: loaded for file, loaded in found if loaded is not None}
    if not sound:
        return listing.stored_columns.values()
    opened, loaded = tuple(sound), list(sound.values())
    return _corrected(listing, opened, loaded, unify(_with_rows(opened, loaded))).stored_columns.values()


def for_each_footer(listing: Listing, files: Sequence[DataFile], read: Callable[..., Any]) -> list[Any]:
    layouts = Layouts(listing.int96_unit)
    each = in_parallel_if_waiting if listing.is_local else in_parallel
    return each(lambda file: read(listing.store, file, layouts), files, listing.store.threads)


def _with_rows(files: Sequence[DataFile], loaded: Sequence[_Loaded]) -> list[Described]:
    """A file without rows often has types that were guessed from no values."""
    pairs = list(zip(files, loaded, strict=True))
    chosen = [(file, each) for file, each in pairs if any(each[0].group_rows)] or pairs[:1]
    return [Described(file.path, footer.layout, metadata) for file, (footer, metadata) in chosen]


def _corrected(
    listing: Listing, files: tuple[DataFile, ...], loaded: Sequence[_Loaded], schema: pa.Schema
) -> Listing:
    """The listing, with what these files say about its partition columns."""
    if not (partitions := listing.partition_schema.names):
        return listing
    held = {field.name: field.type for field in schema if field.name in partitions}
    listing = listing.typed_by(pandas_types(loaded[0][1].metadata or {}) | held)
    if not held:
        return listing
    fields = [schema.field(name) for name in held]
    stored = Manifest(listing.with_stored_columns(fields), files, schema, loaded)
    return listing.with_stored_columns(
        each for each in fields if not folders_agree(listing, stored, each.name)
    )


class Manifest:
    """Safe in threads, after a fork and in a pickle. It keeps no file open."""

    def __init__(
        self,
        listing: Listing,
        files: tuple[DataFile, ...],
        file_schema: pa.Schema,
        loaded: Sequence[_Loaded],
    ):
        self.listing, self.files = listing, files
        self._footers = footers = [footer for footer, _ in loaded]
        self._metadata = {number: metadata for number, (_, metadata) in enumerate(loaded)}
        self._projections: dict[tuple[Layout, tuple[str, ...]], Projection] = {}
        self.members: dict[str, Path] = {}  # of structs, which are in `arrow_schema` as columns
        self._partition_names = listing.partition_schema.names
        stored = [field for field in file_schema if field.name not in self._partition_names]
        # Only files that were left out hold these, so here they come from folders alone.
        stored += [field for name, field in listing.stored_columns.items() if name not in file_schema.names]
        conflicts = case_conflicts((file, None) for file in listing.files)
        conflicts |= case_conflicts(zip(files, (footer.layout for footer in footers), strict=True))
        self.arrow_schema = pa.schema(
            [
                with_refusal(field, conflicts.get(field.name))
                for field in (*listing.partition_schema, *stored)
            ],
            file_schema.metadata,
        )

        counts = np.array([len(footer.group_rows) for footer in footers], np.int64)
        self.group_file = np.repeat(np.arange(len(files), dtype=np.int64), counts)
        self.group_index = np.arange(counts.sum(), dtype=np.int64) - np.repeat(
            counts.cumsum() - counts, counts
        )
        self.group_rows = np.fromiter(chain.from_iterable(footer.group_rows for footer in footers), np.int64)
        self.group_bytes = np.fromiter(
            chain.from_iterable(footer.group_bytes for footer in footers), np.int64
        )

    def __getstate__(self) -> dict[str, Any]:
        # Reading a local footer again is cheaper than sending them all to every worker.
        metadata = {} if self.listing.is_local else dict(self._metadata)
        return {**self.__dict__, "_metadata": metadata, "_projections": {}}

    @cached_property
    def fingerprint(self) -> str:
        """Of the footers (sizes, offsets and statistics of every column chunk) and the partition values."""
        digest = hashlib.sha256()
        for file, footer in zip(self.files, self._footers, strict=True):
            digest.update(footer.digest + ascii(file.partition).encode())
        return digest.hexdigest()[:32]

    def with_members(self, names: Collection[str]) -> Manifest:
        """The same rows, with a column for each of these names that is a member of a struct."""
        if not names or not (members := members_of(self.arrow_schema, names)):
            return self
        manifest, schema = copy.copy(self), with_member_fields(self.arrow_schema, members)
        vars(manifest).update(members=members, arrow_schema=schema, _metadata=self._metadata)
        return manifest

    def list_counts(self, group: int, name: str) -> tuple[int, int] | None:
        """The elements in a column of lists, and the lists that have any. None unless the footer tells.

        A null or empty list counts as one value and one null there. A null element would too.
        """
        number = int(self.group_file[group])
        leaves, metadata = self._projection(group, [name]).leaves, self.file_metadata(number)
        if (
            len(leaves) != 1
            or self.has_deletes(group)
            or not _COUNTS_EMPTY_LISTS.match(metadata.created_by or "")
        ):
            return None
        known = chunk_statistics(metadata, int(self.group_index[group]), leaves[0])
        if (
            known is None
            or not known.has_null_count
            or metadata.schema.column(leaves[0]).max_repetition_level != 1
        ):
            return None
        values = metadata.row_group(int(self.group_index[group])).column(leaves[0]).num_values
        return values - known.null_count, max(int(self.group_rows[group]) - known.null_count, 0)

    def shows_zeros(self, group: int, name: str) -> bool:
        """Whether its footer gives 0 as the least value in a column."""
        metadata, index = self.file_metadata(int(self.group_file[group])), int(self.group_index[group])
        known = (chunk_statistics(metadata, index, leaf) for leaf in self._projection(group, [name]).leaves)
        return any(each is not None and each.has_min_max and each.min_raw == 0 for each in known)

    def shows_nulls(self, group: int, name: str) -> bool:
        """By its footer, which counts an empty list as a null. A column that the file lacks is null too."""
        number, index = int(self.group_file[group]), int(self.group_index[group])
        if name in self._partition_names:
            return not self.listing.partition_scalar(self.files[number], name).is_valid
        leaves, is_held = stored_leaves(self.layout(number), self.members.get(name, (name,)), self._place_of)
        if not is_held or pa.types.is_null(self.arrow_schema.field(name).type):
            return True
        known = (chunk_statistics(self.file_metadata(number), index, leaf) for leaf in leaves)
        return any(each is not None and each.has_null_count and each.null_count for each in known)

    def describe(self, group: int) -> str:
        return f"row group {self.group_index[group]} of {self.files[self.group_file[group]].path}"

    def stored_positions(self, group: int, rows: np.ndarray) -> np.ndarray:
        """Where these rows of what `read` gives stand in the stored group."""
        return rows

    def has_deletes(self, group: int) -> bool:
        return (
            self._footers[self.group_file[group]].group_rows[self.group_index[group]] > self.group_rows[group]
        )

    def address(self, group: int, row: int) -> tuple[str, int]:
        """The file of a row of what `read` gives, and its place there."""
        number = self.group_file[group]
        before = sum(self._footers[number].group_rows[: self.group_index[group]])
        return self.files[number].path, int(before + self.stored_positions(group, np.array([row]))[0])

    def cache_key(self, group: int, columns: Sequence[str]) -> str:
        file, footer = self.files[self.group_file[group]], self._footers[self.group_file[group]]
        projection = self._projection(group, columns)
        types = [(field.name, str(field.type)) for field in projection.schema]
        types += [(name, "rebased") for name in projection.old_calendar]
        if projection.with_members is not None:
            types += [(name, ascii(self.members.get(name))) for name in columns]
        identity = (file.path, file.size, file.mtime_ns, footer.stamp, footer.digest)
        return hashlib.sha256(ascii((identity, int(self.group_index[group]), types)).encode()).hexdigest()

    def read(self, group: int, columns: Sequence[str], most_bytes: int | None = None) -> pa.Table:
        """All the group's rows, with these columns in this order, typed as in `arrow_schema`.

        Raises TooLarge if text that is stored compactly would take more than `most_bytes`.
        """
        projection, rows = self._projection(group, columns), int(self.group_rows[group])
        if not projection.leaves or not rows:
            return self._finished(group, projection, None, rows)
        with self._open(group, projection) as reader:
            table = self._in_todays_calendar(group, projection, reader.read(most_bytes))
            reader.source.check_unchanged()
            return self._finished(group, projection, table, rows)

    def stream(
        self,
        group: int,
        columns: Sequence[str],
        pace: Pace | int,
        buffer_bytes: int = 32 << 20,
        streams: int = 1,
    ) -> Generator[pa.Table, None, None]:
        """What `read` gives, in tables of at most that many stored rows. It never holds the whole group."""
        projection, rows, start = self._projection(group, columns), int(self.group_rows[group]), 0
        pace = pace if isinstance(pace, Pace) else Pace(pace)
        if not projection.leaves or not rows:
            while step := min(pace.rows, rows - start):
                yield self._finished(group, projection, None, step, start)
                start += step
            return
        with self._open(group, projection) as reader:
            # A local file is read fastest with no buffer, and a store with few requests.
            for table in reader.stream(pace, 0 if self.listing.is_local else buffer_bytes, streams):
                reader.source.check_unchanged()
                table = self._in_todays_calendar(group, projection, table)
                made = [self._finished(group, projection, table, table.num_rows, start)]
                start += table.num_rows
                del table
                yield made.pop()  # So that nothing here keeps it alive.

    def size_of(self, group: int, columns: Sequence[str]) -> GroupSize:
        projection, number = self._projection(group, columns), int(self.group_file[group])
        leaves = {leaf: self._footers[number].layout.leaves[leaf] for leaf in projection.leaves}
        size = group_size(self.file_metadata(number), int(self.group_index[group]), leaves)
        unstored = len(columns) - len(projection.leaves_of) + 1  # with each row's number
        return size._replace(decoded=size.decoded + 8 * unstored * int(self.group_rows[group]))

    def lost_indexes(self) -> dict[str, str]:
        """The names of pandas indexes whose values no footer can give, each with such a file."""
        return {
            footer.pandas_index.name: file.path
            for file, footer in zip(self.files, self._footers, strict=True)
            if footer.pandas_index is not None
            and footer.pandas_index.values is None
            and any(footer.group_rows)
        }

    def layout(self, file_number: int) -> Layout:
        """With any of the `stored_columns` that this file has only from its folder."""
        layout, folders = self._footers[file_number].layout, self.files[file_number].partition
        names = [
            name for name in self.listing.stored_columns if name in folders and name not in layout.leaves_of
        ]
        return layout.with_unstored([self.arrow_schema.field(name) for name in names]) if names else layout

    def file_metadata(self, file_number: int) -> pq.FileMetaData:
        metadata = self._metadata.get(file_number)
        if metadata is None:
            file, known = self.files[file_number], self._footers[file_number]
            footer, metadata = read_footer(self.listing.store, file, Layouts(self.listing.int96_unit))
            if (footer.digest, footer.stamp) != (known.digest, known.stamp):
                raise changed(file, "rewritten")
            self._metadata[file_number] = metadata
        return metadata

    def check_index_is_current(self) -> None:
        """Raise unless the files are those that stored row-group numbers were counted over.

        Files that the manifest was loaded without are checked by name; their footers stay unread.
        """
        loaded = zip(self.files, self._footers, strict=True)
        counts: dict[str, int | None] = {file.relative_path: None for file in self.listing.files}
        counts.update((file.relative_path, len(footer.group_rows)) for file, footer in loaded)
        check_counts(self.listing.recorded_group_counts(), counts, self.listing.paths)

    def release(self) -> None:
        """Free the footers. A later read fetches the one that it needs."""
        self._metadata = {}
        self.listing.store.release()

    def _layout_to_read(self, group: int, columns: Sequence[str]) -> Layout:
        return self._footers[self.group_file[group]].layout

    def _projection(self, group: int, columns: Sequence[str]) -> Projection:
        stored = [self.members.get(name, (name,))[0] for name in columns] if self.members else columns
        key = (self._layout_to_read(group, stored), tuple(columns))
        if key not in self._projections:
            if unknown := [name for name in columns if self.arrow_schema.get_field_index(name) < 0]:
                raise ValueError(
                    f"No file of the dataset has the columns {unknown}; there are {self.arrow_schema.names}. "
                    "Leave them out with schema_fields."
                )
            check_readable(self.arrow_schema, columns)
            fields = [with_problems(self.arrow_schema.field(name)) for name in columns]
            schema = pa.schema(fields, self.arrow_schema.metadata)
            self._projections[key] = self._projected(key[0], schema)
        return self._projections[key]

    def _projected(self, layout: Layout, schema: pa.Schema) -> Projection:
        """For members, it reads their structs with no other leaves in them."""
        if self.members.keys().isdisjoint(schema.names):
            return Projection.of(layout, schema, self._partition_names, self.listing.int96_unit)
        paths: dict[str, list[Path]] = {}
        for path in (self.members.get(name, (name,)) for name in schema.names):
            paths.setdefault(path[0], []).append(path)
        leaves_of = {
            name: sorted({leaf for path in own for leaf in stored_leaves(layout, path, self._place_of)[0]})
            for name, own in paths.items()
        }
        fields = [narrowed_field(self.arrow_schema.field(name), own) for name, own in paths.items()]
        narrow = self._projected(replace(layout, leaves_of=leaves_of), pa.schema(fields))
        return replace(narrow, is_as_stored=False, with_members=schema)

    def _place_of(self, path: Path, stored: Sequence[pa.Field]) -> int | None:
        """Where a member stands among those that a file has in its struct."""
        return next((place for place, field in enumerate(stored) if field.name == path[-1]), None)

    @contextmanager
    def _open(self, group: int, projection: Projection) -> Iterator[GroupReader]:
        number = int(self.group_file[group])
        file, metadata = self.files[number], self.file_metadata(number)
        try:
            source = reopen(self.listing.store, file, self._footers[number].stamp)
        except OSError as error:
            raise explain(error, file, self.describe(group), None) from error
        with closing(source):
            reader = GroupReader(source, metadata, int(self.group_index[group]), projection)
            try:
                yield reader
            except (TooLarge, Warning):
                raise
            except Exception as error:
                explained = explain(error, file, self.describe(group), reader)
                if explained is error:
                    raise
                raise explained from error

    def _finished(
        self, group: int, projection: Projection, table: pa.Table | None, rows: int, start: int = 0
    ) -> pa.Table:
        table, asked = self._complete(group, projection, table, rows, start), projection.with_members
        return table if asked is None else picked(table, asked, self.members)

    def _complete(
        self, group: int, projection: Projection, table: pa.Table | None, rows: int, start: int = 0
    ) -> pa.Table:
        """Add the columns that the file does not store, and widen what it stores narrower.

        `start` is the first row's number in its group.
        """
        schema = projection.schema
        if table is not None and projection.is_as_stored:
            return table.replace_schema_metadata(schema.metadata)
        if not schema.names:
            return pa.table([pa.nulls(rows)], names=["rows"]).select([])
        file, footer = self.files[self.group_file[group]], self._footers[self.group_file[group]]
        stored = {} if table is None else meant_columns(table, footer.layout)
        columns = []
        for name, kind in zip(schema.names, schema.types, strict=True):
            if name in stored:
                columns.append(widened(stored[name], name, kind))
            elif name in self._partition_names:
                columns.append(pa.repeat(self.listing.partition_scalar(file, name), rows))
            elif name == footer.layout.notes.index_name and footer.pandas_index is not None:
                first = sum(footer.group_rows[: self.group_index[group]]) + start
                columns.append(
                    widened(pa.chunked_array([footer.pandas_index.column(first, rows)]), name, kind)
                )
            elif name in file.partition and rows:
                columns.append(pa.repeat(self.listing.folder_value(file, name, kind), rows))
            else:
                columns.append(pa.nulls(rows, kind))
        return pa.Table.from_arrays(columns, schema=schema)

    def _in_todays_calendar(self, group: int, projection: Projection, table: pa.Table) -> pa.Table:
        layout = self._footers[self.group_file[group]].layout
        for place, field in enumerate(table.schema if projection.old_calendar else ()):
            leaves = sorted(set(layout.leaves_of[field.name]).intersection(projection.leaves))
            stored = [layout.leaves[leaf].physical_type for leaf in leaves]
            try:
                chunks = [rebased(chunk, stored, layout.notes.old_calendar) for chunk in table[place].chunks]
            except UnknownZoneError as error:
                raise UnfitValueError(f"column {field.name!r} {error}") from None
            table = table.set_column(place, field, pa.chunked_array(chunks, field.type))
        return table
