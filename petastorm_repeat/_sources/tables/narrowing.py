"""A scan's own filter. The rows that fail it count as deleted, so that every length stays known."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from petastorm_repeat._sources.parquet.filters import Filters
from petastorm_repeat._sources.stores.retries import in_parallel
from petastorm_repeat._sources.tables.manifest import TableManifest
from petastorm_repeat._sources.tables.snapshot import NONE_DELETED, Snapshot, TableFile

_ROWS_AT_ONCE = 1 << 16


def narrowed(snapshot: Snapshot, test: pc.Expression) -> list[TableFile]:
    """Reads the test's columns, where partitions and footers do not decide."""
    manifest = TableManifest(snapshot, [replace(file, deleted=NONE_DELETED) for file in snapshot.files])
    filters = Filters(test)
    filters.check(manifest.arrow_schema)

    def passing(group: int) -> Iterator[np.ndarray]:
        if (verdict := filters.verdict(manifest, group)) is not None:
            yield np.full(manifest.group_rows[group], verdict)
        else:
            yield from map(filters.mask, manifest.stream(group, filters.columns, _ROWS_AT_ONCE))

    def narrow(file: TableFile) -> TableFile:
        groups = range(*manifest.group_file.searchsorted([file.number, file.number + 1]))
        passes = np.concatenate([np.zeros(0, bool), *(mask for group in groups for mask in passing(group))])
        return replace(
            file, deleted=np.union1d(file.deleted_positions(snapshot.store), np.flatnonzero(~passes))
        )

    return in_parallel(narrow, snapshot.files, snapshot.store.threads)
