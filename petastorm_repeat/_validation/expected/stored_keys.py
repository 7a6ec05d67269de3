"""Reads the keys of a dataset's selected rows, with plain pyarrow or the table's own library."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._schema.stored import ROWGROUPS_INDEX_KEY, load_indexes
from petastorm_repeat._sources.parquet.filters import Filters
from petastorm_repeat._sources.parquet.manifest import Manifest
from petastorm_repeat._sources.tables import Snapshot
from petastorm_repeat._validation import keys
from petastorm_repeat._validation.expected import user_code
from petastorm_repeat._validation.expected.assignment import Assignment, Request
from petastorm_repeat._validation.expected.stored import (
    OpenFile,
    StoredRows,
    TableBatch,
    for_each_file,
    path_of,
)
from petastorm_repeat._validation.expected.table_rows import table_batches
from petastorm_repeat._validation.fields import PADDING
from petastorm_repeat._validation.log import ExpectedKeys, Kept


class StoredKeys:
    """Reads the key of every row that a reader selects; with no reader, of every row."""

    _reads_in_order = False

    def __init__(self, manifest: Manifest, request: Request, reader: Any = None):
        self._listing = listing = manifest.listing
        self._request, self._key = request, request.key
        self._columns = request.key.names  # that the keys are made of
        self._types = {field.name: field.type for field in manifest.arrow_schema}
        self._options = options = getattr(reader, "_options", None)
        self._ngram: Any = getattr(reader, "ngram", None)
        self._filters = Filters(options.filters) if options and options.has_filters else None
        if self._filters is not None:
            self._filters.check(reader.dataset.manifest.arrow_schema)
        self._row_id = options and options.row_id_field
        # For windows that may span row groups: each group's place, and what decides on its windows.
        self._places: dict[int, np.ndarray] | None = {} if options and options.on_bad_row == "pad" else None
        may_span = self._ngram and (
            self._ngram.span_row_groups is not False or self._ngram.group_by or self._places is not None
        )
        self._series: list[tuple[Any, ...]] | None = [] if may_span else None
        self._groups: set[int] | None = None
        self._firsts: dict[
            int, tuple[int, int]
        ] = {}  # Each file's first row and row group, where they matter.
        if options and options.rowgroup_selector is not None:
            indexes = load_indexes(listing.sidecar[ROWGROUPS_INDEX_KEY])
            self._groups = set(options.rowgroup_selector.select_row_groups(indexes))

    def read(self) -> Assignment:
        listing, filters = self._listing, self._filters
        if isinstance(listing, Snapshot):
            return self._read_table(listing)
        if self._row_id or self._groups is not None or self._request.share or self._series is not None:
            footers = for_each_file(
                listing, listing.files, lambda f: (f.parquet.metadata.num_rows, f.parquet.num_row_groups)
            )
            rows, groups = (accumulate(counts, initial=0) for counts in zip(*footers, strict=True))
            self._firsts = dict(zip(map(id, listing.files), zip(rows, groups, strict=True), strict=False))
        files = [file for file in listing.files if filters is None or filters.keeps_file(listing, file)]
        names: dict[str, None] = {}
        marks, counts = [], []

        def each_file() -> Iterator[Kept]:
            for kept, count, mark, own in for_each_file(
                listing, files or listing.files[:1], self._read_file, in_turn=self._reads_in_order
            ):
                names.update(dict.fromkeys(own))
                marks.append(mark)
                counts.append(count)
                yield kept

        kept = self._request.keep.joined(each_file())
        if self._series is not None:
            table = user_code.series_keys(
                self._ngram, self._key_steps(), sorted(self._series, key=itemgetter(0))
            )
            kept, counts = (
                self._request.keep.of(table if self._request.includes(0) else table[:0]),
                [len(table)],
            )
        self._check_key(list(names))
        dataset = hashlib.sha256(b"".join(sorted(marks))).hexdigest()[:32]
        whole = ExpectedKeys(kept, dataset, share=self._request.share)
        return Assignment(whole, rows=sum(counts), skips_padding=PADDING not in names)

    def windows_with(self, bad_rows: Sequence[Any]) -> pa.Table:
        """After `read`, the keys of the windows that hold one of these rows."""
        assert self._series is not None and self._places is not None
        groups = sorted(self._series, key=itemgetter(0))
        is_bad = [
            np.isin(self._places[n], [bad.row for bad in bad_rows if bad.file == path])
            for n, path, *_ in groups
        ]
        return user_code.series_keys(self._ngram, self._key_steps(), groups, np.concatenate(is_bad))

    def _check_key(self, names: list[str]) -> None:
        listing = self._listing
        if unknown := [
            n for n in self._key.names if path_of(n, self._types)[0] not in names and n != self._row_id
        ]:
            raise ValueError(
                f"The key field {unknown[0]!r} is not a column of {listing.root or listing.paths}, which has "
                f"{names}. For a key made by row_id_field, pass the reader as `expected`."
            )

    def _read_table(self, snapshot: Snapshot) -> Assignment:
        """The library gives the rows in any order, so they count as one piece, and have no numbers."""
        names, predicate = list(snapshot.columns), self._options and self._options.predicate
        self._check_key(names)
        needed = {path_of(name, self._types)[0] for name in self._columns}
        needed.update(getattr(self._filters, "columns", ()))
        needed.update(predicate.get_fields() if predicate else ())
        is_numbered = self._row_id in self._key.names
        if self._ngram is not None or (is_numbered and len(needed) > 1):
            raise ValueError(
                "A table's own reader gives no row groups and no row numbers. So the key can be row_id_field "
                "only alone, with no filters or predicate, and an NGram cannot be checked. Use a stored "
                "column as the key (audit's --key), or pass the expected keys."
            )
        columns = names if self._key.function else [name for name in names if name in needed] or names[:1]
        counts, first = [], 0

        def each_batch() -> Iterator[Kept]:
            nonlocal first
            for batch in table_batches(snapshot.origin, columns, in_order=self._reads_in_order):
                row_ids = (self._key.names[0], first) if is_numbered else None
                rows = StoredRows(TableBatch(snapshot, batch), 0, self._types, decode=False, row_ids=row_ids)
                first += len(rows)
                self._select(rows)
                counts.append(len(rows))
                if len(rows) and self._request.includes(0):
                    yield self._request.keep.of(self._keys(rows))

        kept = self._request.keep.joined(each_batch())
        mark = ascii([(file.relative_path, len(file.deleted)) for file in snapshot.files])
        whole = ExpectedKeys(kept, hashlib.sha256(mark.encode()).hexdigest()[:32], share=self._request.share)
        return Assignment(whole, rows=sum(counts), skips_padding=PADDING not in names)

    def _read_file(self, file: OpenFile) -> tuple[Kept, int, bytes, list[str]]:
        """The keys of this worker's share, and the number of samples in all shares."""
        counts = []

        def each_group() -> Iterator[Kept]:
            for number, rows in self._selected_rows(file):
                if self._series is not None:
                    series = [rows.stored(name).to_pylist() for name in self._ngram.group_by]
                    times, parts = (
                        rows.cells(self._ngram.timestamp_field.name),
                        map(rows.stored, self._key_steps()),
                    )
                    self._series.append((number, file.file.path, series, times, keys.key_table(list(parts))))
                    if self._places is not None:
                        self._places[number] = rows.places
                elif self._request.includes(number):
                    table = self._keys(rows)
                    counts.append(table.num_rows)
                    yield self._request.keep.of(table)
                else:
                    counts.append(len(rows if self._ngram is None else self._keys(rows)))

        return self._request.keep.joined(each_group()), sum(counts), file.mark(), file.names

    def _selected_rows(self, file: OpenFile) -> Iterator[tuple[int, StoredRows]]:
        """Each row group's number and rows. All stored keys come through here."""
        first_row, first_group = self._firsts.get(id(file.file), (0, 0))
        decode = self._options is None or self._options.decode_codecs
        for group in range(file.parquet.num_row_groups):
            rows = StoredRows(
                file,
                group,
                self._types,
                decode=decode,
                row_ids=(self._row_id, first_row) if self._row_id else None,
            )
            first_row += len(rows)
            if self._groups is None or first_group + group in self._groups:
                self._select(rows)
                if len(rows):
                    yield first_group + group, rows

    def _select(self, rows: StoredRows) -> None:
        options = self._options
        if options is None:
            return
        if self._filters is not None and len(rows):
            columns = {name: rows.stored(name) for name in self._filters.columns}
            rows.keep(self._filters.mask(pa.table(columns or {"rows": pa.nulls(len(rows))})))
        if options.predicate is not None and len(rows):
            rows.keep(user_code.predicate_mask(options.predicate, rows, batched=options.batched))
        rows.fill_nulls(options.fill_nulls)

    def _keys(self, rows: StoredRows) -> pa.Table:
        if self._ngram is not None:
            return self._window_keys(rows)
        return self.keys_of_rows(rows)

    def keys_of_rows(self, rows: StoredRows) -> pa.Table:
        if self._key.function is not None:
            return user_code.function_keys(self._key, rows)
        return keys.key_table([rows.stored(name) for name in self._key.names])

    def _window_keys(self, rows: StoredRows) -> pa.Table:
        starts = user_code.window_starts(self._ngram, rows.cells(self._ngram.timestamp_field.name))
        return keys.key_table([rows.stored(name).take(starts + at) for name, at in self._key_steps().items()])

    def _key_steps(self) -> dict[str, int]:
        """A window's key is that of its first step that has the field."""
        ngram, offsets = self._ngram, {}
        steps = range(min(ngram.fields), max(ngram.fields) + 1)
        step_names = [ngram.get_field_names_at_timestep(step) for step in steps]
        for name in self._key.names or ["a function"]:
            offset = next((place for place, names in enumerate(step_names) if name in names), None)
            if offset is None:
                raise ValueError(
                    f"With an NGram, the key must name a field of one of its steps, but got {name}. "
                    "Give its name without the step, add it to a step, or pass the expected keys as a "
                    "collection."
                )
            offsets[name] = offset
        return offsets
