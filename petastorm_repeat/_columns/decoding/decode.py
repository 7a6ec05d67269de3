"""Applies a field's codec, or a stored schema's dtype, to a whole column."""

from __future__ import annotations

import math
from decimal import Decimal

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import CellError, Column, contiguous
from petastorm_repeat._columns.blocks.buffers import (
    NUMBER_DTYPES,
    is_plain_list,
    is_text,
    lengths_of,
    list_parts,
    native_values,
    null_mask,
    offsets_of,
    owner_of,
)
from petastorm_repeat._columns.blocks.rebuilding import rebuild_lists
from petastorm_repeat._columns.decoding.encoded import decode_arrays, decode_images, decode_objects
from petastorm_repeat._columns.decoding.image_files import ImageFiles, decode_image_files
from petastorm_repeat._columns.types.casts import UnfitValue, cast_numbers
from petastorm_repeat._columns.types.fields import (
    as_dtype,
    declared_dtype,
    declared_shape,
    scalar_class,
    split_lists,
)
from petastorm_repeat._schema.codecs import (
    CompressedImageCodec,
    CompressedNdarrayCodec,
    NdarrayCodec,
    ScalarCodec,
)
from petastorm_repeat._schema.unischema import UnischemaField
from petastorm_repeat.errors import DecodeFieldError

# How much a compressed cell of unknown shape is taken to grow. JPEG photographs grow about tenfold.
_ASSUMED_EXPANSION = 12
_SCALAR_CODEC = ScalarCodec("binary")  # Decoding looks only at the field.


def decode_column(column: Column, field: UnischemaField) -> Column:
    """The stored column as the field's values. Decoded arrays may be read-only views of the stored bytes."""
    if isinstance(column, np.ndarray):
        return column
    # A subclass that overrides `decode` is run cell by cell, like any other codec.
    method = ScalarCodec.decode if field.codec is None else type(field.codec).decode
    if method is ScalarCodec.decode:
        return _as_declared(column, field)
    array = contiguous(column)
    if method in (NdarrayCodec.decode, CompressedNdarrayCodec.decode):
        return decode_arrays(array, field, is_npy=method is NdarrayCodec.decode)
    if method is CompressedImageCodec.decode:
        return decode_images(array, field)
    if method is ImageFiles.decode:
        return decode_image_files(array, field)
    return decode_objects(array, field, field.codec)


def decoded_row_bytes(field: UnischemaField, stored_bytes_per_row: float) -> float:
    """An estimate of one decoded cell's size, never below its stored size."""
    if field.codec is None or isinstance(field.codec, ScalarCodec | NdarrayCodec):
        return stored_bytes_per_row
    shape, itemsize = declared_shape(field), declared_dtype(field).itemsize
    if None in shape or not itemsize:
        return stored_bytes_per_row * _ASSUMED_EXPANSION
    return max(stored_bytes_per_row, float(itemsize * math.prod(size or 0 for size in shape)))


def _as_declared(column: Column, field: UnischemaField) -> Column:
    stored = NUMBER_DTYPES.get(column.type.id)
    if stored is not None and stored.type is field.numpy_dtype:
        return column
    axes, element = split_lists(column.type)
    if len(axes) == 1 and len(field.shape) > 1 and all(declared_shape(field)):
        column = _reshaped(contiguous(column), field)
    wanted, stored = declared_dtype(field), as_dtype(scalar_class(element))
    is_untyped = wanted.kind == "O" and field.numpy_dtype is not Decimal
    if is_untyped or scalar_class(element) is field.numpy_dtype:
        return column
    array = contiguous(column)
    if {wanted.kind, stored.kind} <= set("biuf") or {wanted.kind, stored.kind} == set("US"):
        try:
            return _cast(array, wanted)
        except UnfitValue as error:
            problem = f"{error.problem}, which the stored schema declares. Correct the schema."
            raise CellError(field.name, error.index, problem, DecodeFieldError) from None
    return array if axes else decode_objects(array, field, _SCALAR_CODEC)


def _cast(array: pa.Array, dtype: np.dtype) -> pa.Array:
    nulls = null_mask(array)
    if is_plain_list(array.type):
        offsets, elements = list_parts(array)
        try:
            return rebuild_lists(array.type, offsets, _cast(elements, dtype), nulls)
        except UnfitValue as error:
            raise UnfitValue(owner_of(error.index, offsets), error.problem) from None
    if is_text(array.type):
        return array.cast(pa.large_binary())
    values = native_values(array)
    if values is None:
        # Strings are checked when they become `str`, where the row can be named.
        return array.cast(pa.large_binary()).view(pa.large_string())
    if nulls is not None:
        values = np.where(nulls, np.zeros(1, values.dtype), values)
    return pa.array(cast_numbers(values, dtype), mask=nulls)


def _reshaped(array: pa.Array, field: UnischemaField) -> pa.Array:
    """Lists of one axis under a field of higher rank, which Petastorm's batch reader reshapes too."""
    shape = [size or 0 for size in field.shape]
    size, lengths, nulls = math.prod(shape), lengths_of(array), null_mask(array)
    if (wrong := (lengths != size) if nulls is None else (lengths != size) & ~nulls).any():
        row = int(wrong.argmax())
        problem = f"a list of {lengths[row]} values cannot have the shape {field.shape}. Correct the schema."
        raise CellError(field.name, row, problem, DecodeFieldError)
    elements = array.flatten()
    for axis in reversed(shape[1:]):
        elements = pa.FixedSizeListArray.from_arrays(elements, axis)
    return rebuild_lists(
        pa.large_list(elements.type), offsets_of(lengths * shape[0] // size), elements, nulls
    )
