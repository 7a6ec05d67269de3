"""Arrow columns of numbers, moved many at a time. Each call into Arrow hands over the GIL, which is slow."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._columns.blocks.buffers import NUMBER_DTYPES

BUNDLE_BYTES = 8 << 20  # A job of a few milliseconds.


def number_bytes(column: Any) -> int:
    """The size of an Arrow column of numbers. For any other column it is 0."""
    dtype = None if isinstance(column, np.ndarray) else NUMBER_DTYPES.get(column.type.id)
    return 0 if dtype is None else dtype.itemsize * len(column)


def bundles(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each column that does not hold numbers comes alone."""
    bundle, nbytes = {}, 0
    for name, column in columns.items():
        if not (size := number_bytes(column)):
            yield {name: column}
            continue
        bundle[name], nbytes = column, nbytes + size
        if nbytes >= BUNDLE_BYTES:
            yield bundle
            bundle, nbytes = {}, 0
    if bundle:
        yield bundle


def take_bundle(bundle: Mapping[str, Any], selections: Sequence[np.ndarray]) -> list[dict[str, pa.Array]]:
    """Arrow joins one column at a time, and gathers from it while it is in the processor's cache."""
    rows = selections[0] if len(selections) == 1 else np.concatenate(selections)
    taken = _batch(pc.take(_table(bundle), pa.array(rows), boundscheck=False))
    edges = itertools.pairwise(itertools.accumulate(map(len, selections), initial=0))
    return [dict(zip(bundle, taken[start:stop].columns, strict=True)) for start, stop in edges]


def join_bundle(bundle: Mapping[str, Any]) -> dict[str, pa.Array]:
    return dict(zip(bundle, _batch(_table(bundle).combine_chunks()).columns, strict=True))


def _table(bundle: Mapping[str, Any]) -> pa.Table:
    return pa.Table.from_arrays(list(bundle.values()), list(bundle))


def _batch(table: pa.Table) -> pa.RecordBatch:
    (batch,) = table.to_batches()
    return batch
