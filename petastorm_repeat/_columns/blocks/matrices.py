"""Columns of arrays, lists or bytes of one size, seen as matrices so that rows can be moved in place."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import Column
from petastorm_repeat._columns.blocks.buffers import NUMBER_DTYPES, byte_parts, list_parts, native_values


def as_matrix(column: Column) -> np.ndarray | None:
    """A view whose first axis is the rows; None for scalars, nulls, objects or cells of unequal size."""
    if isinstance(column, np.ndarray):
        return column if column.dtype.kind in "biuf" and column.ndim > 1 else None
    kind = column.type
    if column.null_count or not len(column):
        return None
    values: np.ndarray | None = None
    if pa.types.is_large_binary(kind):
        offsets, values = byte_parts(column)
    elif pa.types.is_large_list(kind) and kind.value_type.id in NUMBER_DTYPES:
        offsets, elements = list_parts(column)
        values = None if elements.null_count else native_values(elements)
    if values is None or not offsets[1] or (np.diff(offsets) != offsets[1]).any():
        return None
    return values.reshape(len(column), -1)


def from_matrix(matrix: np.ndarray, kind: pa.DataType | None) -> Column:
    """The reverse, with no copy. `kind` is None for a NumPy column."""
    if kind is None:
        return matrix
    rows, data = len(matrix), pa.py_buffer(matrix)
    offsets = pa.py_buffer(np.arange(rows + 1, dtype=np.int64) * matrix.shape[1])
    if pa.types.is_large_binary(kind):
        return pa.Array.from_buffers(kind, rows, [None, offsets, data], 0)
    elements = pa.Array.from_buffers(kind.value_type, matrix.size, [None, data], 0)
    return pa.Array.from_buffers(kind, rows, [None, offsets], 0, children=[elements])
