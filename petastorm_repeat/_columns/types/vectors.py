"""Spark ML vectors, which Parquet holds as a struct that is either dense or sparse."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import CellError
from petastorm_repeat._columns.blocks.buffers import (
    is_plain_list,
    lengths_of,
    null_mask,
    offsets_of,
    owner_of,
)

DENSE_VECTOR = pa.large_list(pa.float64())
# A few stored bytes can claim any size. This is 4 GiB of float64 for one row group.
MAX_DENSE_VALUES = 2**29

_SPARSE, _DENSE = 0, 1


def is_spark_vector(kind: pa.DataType) -> bool:
    if not pa.types.is_struct(kind) or [part.name for part in kind] != ["type", "size", "indices", "values"]:
        return False
    form, size, indices, values = (part.type for part in kind)
    return (
        (form, size) == (pa.int8(), pa.int32())
        and is_plain_list(indices)
        and is_plain_list(values)
        and (indices.value_type, values.value_type) == (pa.int32(), pa.float64())
    )


def dense_vectors(array: pa.StructArray) -> pa.Array:
    """Every vector as a list of all its values. The caller names the column in a CellError."""
    forms, sizes, indices, values = array.flatten()
    nulls = null_mask(array)
    form = forms.fill_null(-1).to_numpy()
    is_sparse = form == _SPARSE
    unknown = ~is_sparse & (form != _DENSE)
    _refuse(unknown if nulls is None else unknown & ~nulls, "is neither dense nor sparse")

    counts, stored = lengths_of(values), values.flatten()
    lengths = np.where(is_sparse, sizes.fill_null(-1).to_numpy(), counts)
    _refuse(lengths < 0, "is sparse but has no size")
    offsets = offsets_of(lengths)
    if is_sparse.any():
        if offsets[-1] > MAX_DENSE_VALUES:
            raise CellError(
                "",
                int(lengths.argmax()),
                f"its Spark vectors hold {offsets[-1]:,} values once dense, and the limit for rows read "
                f"together is {MAX_DENSE_VALUES:,}. Write smaller row groups, or store the indices and "
                "the values as two list columns.",
            )
        stored = _scatter(stored, counts, indices, is_sparse, offsets)
    return pa.LargeListArray.from_arrays(offsets, stored, mask=None if nulls is None else pa.array(nulls))


def _scatter(
    stored: pa.Array, counts: np.ndarray, indices: pa.Array, is_sparse: np.ndarray, offsets: np.ndarray
) -> pa.Array:
    index_counts, listed = lengths_of(indices), indices.flatten()
    _refuse(index_counts != np.where(is_sparse, counts, 0), "has not as many indices as values")
    starts = offsets_of(counts)
    places = np.arange(len(stored)) - np.repeat(starts[:-1], counts)
    places[np.repeat(is_sparse, counts)] = listed.fill_null(-1).to_numpy()
    outside = (places < 0) | (places >= np.repeat(np.diff(offsets), counts))
    if outside.any():
        raise _damaged(owner_of(int(outside.argmax()), starts), "has an index outside its size")
    missing = null_mask(stored)
    if missing is not None:
        raise _damaged(owner_of(int(missing.argmax()), starts), "has a null value")
    dense = np.zeros(offsets[-1])
    dense[places + np.repeat(offsets[:-1], counts)] = stored.to_numpy()
    return pa.array(dense)


def _refuse(rows: np.ndarray, fault: str) -> None:
    if rows.any():
        raise _damaged(int(rows.argmax()), fault)


def _damaged(row: int, fault: str) -> CellError:
    return CellError("", row, f"a Spark vector {fault}. Rewrite the file, or leave the column out.")
