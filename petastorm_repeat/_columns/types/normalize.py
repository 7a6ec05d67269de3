"""Rewrites Arrow's rarer layouts as ordinary ones, so that nothing later has to know them."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._columns.blocks.block import CellError, Column, contiguous
from petastorm_repeat._columns.blocks.buffers import NUMBER_DTYPES, is_list, null_mask, offsets_of
from petastorm_repeat._columns.blocks.rebuilding import rebuild_lists, type_around, with_children
from petastorm_repeat._columns.types.extensions import as_meant, meant_field
from petastorm_repeat._columns.types.vectors import DENSE_VECTOR, dense_vectors, is_spark_vector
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
        return normalized_type(meant_field(pa.field("", kind)).type)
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
    is_changed = any(new is not old for new, old in zip(children, stored, strict=True))
    return type_around(kind, children) if is_changed and (is_list(kind) or pa.types.is_struct(kind)) else kind


def _normalize(array: pa.Array) -> pa.Array:
    kind = array.type
    wanted = normalized_type(kind)
    if wanted is kind:
        return array
    if isinstance(kind, pa.BaseExtensionType):
        return _normalize(as_meant(array, pa.field("", kind)))
    if pa.types.is_dictionary(kind):
        return pc.take(_normalize(array.dictionary).cast(wanted), array.indices)
    if type(kind).__name__ in _LIST_VIEWS:
        offsets = offsets_of(pc.fill_null(pc.list_value_length(array), 0).to_numpy())
        return rebuild_lists(wanted, offsets, _normalize(array.flatten()), null_mask(array))
    if is_spark_vector(kind):
        return dense_vectors(array)
    return with_children(array, _normalize) if kind.num_fields else array.cast(wanted)


def _widened(kind: pa.DataType) -> pa.DataType:
    """A decoded dictionary can outgrow 32-bit offsets."""
    if pa.types.is_string(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary(kind) else kind
