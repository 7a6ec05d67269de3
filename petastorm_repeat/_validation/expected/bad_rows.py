"""The keys of the rows that a reader has skipped or padded, so that they are not taken for lost ones."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._validation.expected.stored import StoredRows, TableBatch, path_of


class BadWindows:
    """A window is padding if any of its rows is bad."""

    def __init__(self, reader: Any, keys_of: Callable[[list[Any]], pa.Table]):
        self._reader, self._keys_of, self._count, self._found = reader, keys_of, 0, list[pa.Table]()

    def __call__(self) -> list[pa.Table]:
        if len(bad_rows := self._reader.bad_rows) != self._count:
            self._count, self._found = len(bad_rows), [self._keys_of(bad_rows)]
        return self._found


class BadKeys:
    def __init__(
        self,
        reader: Any,
        options: Any,
        columns: Collection[str] | None,
        keys_of: Callable[[StoredRows], pa.Table],
    ):
        """`keys_of` needs those columns. None is all."""
        self._reader, self._options, self._columns, self._keys_of = reader, options, columns, keys_of
        self._found: dict[int, pa.Table] = {}

    def __call__(self) -> list[pa.Table]:
        for bad in self._reader.bad_rows:
            if bad.row_id not in self._found:
                self._found[bad.row_id] = self._key_of(bad.row_id)
        return list(self._found.values())

    def _key_of(self, row_id: int) -> pa.Table:
        manifest, wanted, options = self._reader.dataset.manifest, self._columns, self._options
        ends, names = np.cumsum(manifest.group_rows), manifest.arrow_schema.names
        types = dict(zip(names, manifest.arrow_schema.types, strict=True))
        wanted = wanted and [path_of(name, types)[0] for name in wanted]
        group = int(np.searchsorted(ends, row_id, "right"))
        stored = manifest.read(
            group, [name for name in names if wanted is None or name in wanted] or names[:1]
        )
        (batch,) = stored.slice(len(stored) - (ends[group] - row_id), 1).combine_chunks().to_batches()
        row_ids = options.row_id_field and (options.row_id_field, row_id)
        rows = StoredRows(
            TableBatch(manifest.listing, batch), 0, types, decode=options.decode_codecs, row_ids=row_ids
        )
        rows.fill_nulls(options.fill_nulls)
        return self._keys_of(rows)
