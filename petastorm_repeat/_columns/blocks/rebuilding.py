"""Lists and structs around new elements."""

from __future__ import annotations

import numpy as np
import pyarrow as pa


def rebuild_lists(
    like: pa.DataType, offsets: np.ndarray, elements: pa.Array, nulls: np.ndarray | None
) -> pa.Array:
    """Lists of the same sort as `like` (fixed, map or other) around new elements."""
    if pa.types.is_fixed_size_list(like):
        kind, buffers = pa.list_(elements.type, like.list_size), []
    elif pa.types.is_map(like):
        kind = pa.map_(elements.type.field(0).type, elements.type.field(1).type)
        elements = pa.StructArray.from_arrays(elements.flatten(), fields=list(kind.field(0).type))
        buffers = [pa.py_buffer(offsets.astype(np.int32))]
    else:
        kind, buffers = pa.large_list(elements.type), [pa.py_buffer(offsets)]
    valid = None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))
    return pa.Array.from_buffers(kind, len(offsets) - 1, [valid, *buffers], children=[elements])


def rebuild_struct(like: pa.DataType, children: list[pa.Array], nulls: np.ndarray | None) -> pa.Array:
    mask = None if nulls is None else pa.array(nulls)
    return pa.StructArray.from_arrays(children, names=[field.name for field in like], mask=mask)
