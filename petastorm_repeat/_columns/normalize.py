"""Rewrites Arrow's rarer layouts as ordinary ones, so that nothing later has to know them."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._columns.block import CellError, Column, contiguous
from petastorm_repeat._columns.buffers import NUMBER_DTYPES, is_list, list_parts, null_mask
from petastorm_repeat._columns.vectors import DENSE_VECTOR, dense_vectors, is_spark_vector
from petastorm_repeat.errors import DecodeFieldError

# By name, since older releases of pyarrow lack these types.
_VIEWS = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
_LIST_VIEWS = ("ListViewType", "LargeListViewType")


def normalize_column(column: Column, arrow_field: pa.Field) -> Column:
    """The column with no dictionary, view, extension type or Spark ML vector in it, at any depth."""
    kind = column.type
    if kind.id in NUMBER_DTYPES:
        return column
    wanted = normalized_type(kind)
    if wanted is kind:
        return column
    chunks, start = [], 0
    for chunk in getattr(column, "chunks", [column]):
        try:
            chunks.append(_normalize(chunk))
        except CellError as error:
            row = start + error.row if error.row is not None and is_spark_vector(kind) else None
            raise CellError(arrow_field.name, row, error.problem, DecodeFieldError) from None
        start += len(chunk)
    return contiguous(pa.chunked_array(chunks, wanted))


def normalized_type(kind: pa.DataType) -> pa.DataType:
    """The type that `normalize_column` returns: the same object if it has nothing to do."""
    if isinstance(kind, pa.BaseExtensionType):
        axes = _tensor_axes(kind)
        if not axes:
            return normalized_type(kind.storage_type)
        element = normalized_type(kind.storage_type.value_type)
        for size in reversed(axes):
            element = pa.list_(element, size)
        return element
    if pa.types.is_dictionary(kind):
        return _widened(normalized_type(kind.value_type))
    if type(kind).__name__ in _LIST_VIEWS:
        return pa.large_list(normalized_type(kind.value_type))
    if not kind.num_fields:
        return _VIEWS.get(str(kind), kind)
    if is_spark_vector(kind):
        return DENSE_VECTOR
    stored = [kind.field(index).type for index in range(kind.num_fields)]
    children = [normalized_type(child) for child in stored]
    if all(new is old for new, old in zip(children, stored, strict=True)):
        return kind
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, child) for field, child in zip(kind, children, strict=True)])
    if pa.types.is_map(kind):
        return pa.map_(children[0].field(0).type, children[0].field(1).type)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(children[0], kind.list_size)
    return pa.large_list(children[0]) if is_list(kind) else kind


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


def _normalize(array: pa.Array) -> pa.Array:
    kind = array.type
    wanted = normalized_type(kind)
    if wanted is kind:
        return array
    if isinstance(kind, pa.BaseExtensionType):
        axes = _tensor_axes(kind)
        return _nest(array.storage, axes) if axes else _normalize(array.storage)
    if pa.types.is_dictionary(kind):
        return pc.take(_normalize(array.dictionary).cast(wanted), array.indices)
    if type(kind).__name__ in _LIST_VIEWS:
        lengths = pc.fill_null(pc.list_value_length(array), 0).to_numpy()
        offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        return rebuild_lists(wanted, offsets, _normalize(array.flatten()), null_mask(array))
    if is_spark_vector(kind):
        return dense_vectors(array)
    if pa.types.is_struct(kind):
        children = [_normalize(array.field(index)) for index in range(kind.num_fields)]
        return rebuild_struct(kind, children, null_mask(array))
    if is_list(kind):
        offsets, elements = list_parts(array)
        return rebuild_lists(kind, offsets, _normalize(elements), null_mask(array))
    return array.cast(wanted)


def _widened(kind: pa.DataType) -> pa.DataType:
    """A decoded dictionary can outgrow 32-bit offsets."""
    if pa.types.is_string(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary(kind) else kind


def _tensor_axes(kind: pa.BaseExtensionType) -> list[int]:
    """The axes of Arrow's tensor type, in the order in which they are stored."""
    return list(kind.shape) if kind.extension_name == "arrow.fixed_shape_tensor" else []


def _nest(storage: pa.Array, axes: list[int]) -> pa.Array:
    elements = _normalize(list_parts(storage)[1])
    for axis in reversed(range(len(axes))):
        count = len(storage) * int(np.prod(axes[:axis]))
        like = pa.list_(elements.type, axes[axis])
        elements = rebuild_lists(like, np.empty(count + 1), elements, None if axis else null_mask(storage))
    return elements
