"""Lists and structs around new elements."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.buffers import list_parts, null_mask


def with_children(array: pa.Array, convert: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """The same lists or structs, with `convert` applied to the elements or to each part."""
    kind, nulls = array.type, null_mask(array)
    if pa.types.is_struct(kind):
        return rebuild_struct(kind, [convert(array.field(index)) for index in range(kind.num_fields)], nulls)
    offsets, elements = list_parts(array)
    return rebuild_lists(kind, offsets, convert(elements), nulls)


def type_around(like: pa.DataType, children: list[pa.DataType]) -> pa.DataType:
    """A struct, a map, a fixed list or a large list, whichever `like` is, with other types inside."""
    if pa.types.is_struct(like):
        return pa.struct([(part.name, child) for part, child in zip(like, children, strict=True)])
    if pa.types.is_map(like):
        return pa.map_(children[0].field(0).type, children[0].field(1).type)
    if pa.types.is_fixed_size_list(like):
        return pa.list_(children[0], like.list_size)
    return pa.large_list(children[0])


def rebuild_lists(
    like: pa.DataType, offsets: np.ndarray, elements: pa.Array, nulls: np.ndarray | None
) -> pa.Array:
    """Lists of the same sort as `like` (fixed, map or other) around new elements."""
    kind = type_around(like, [elements.type])
    if pa.types.is_map(like):
        elements = pa.StructArray.from_arrays(elements.flatten(), fields=list(kind.field(0).type))
        offsets = offsets.astype(np.int32)
    buffers = [] if pa.types.is_fixed_size_list(like) else [pa.py_buffer(offsets)]
    valid = None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))
    return pa.Array.from_buffers(kind, len(offsets) - 1, [valid, *buffers], children=[elements])


def rebuild_struct(like: pa.DataType, children: list[pa.Array], nulls: np.ndarray | None) -> pa.Array:
    mask = None if nulls is None else pa.array(nulls)
    return pa.StructArray.from_arrays(children, names=[field.name for field in like], mask=mask)
