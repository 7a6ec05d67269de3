"""Applies a field's codec, or a stored schema's dtype, to a whole column."""

from __future__ import annotations

import math
from collections.abc import Callable
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.block import CellError, Column, contiguous, object_column
from petastorm_repeat._columns.buffers import (
    NUMBER_DTYPES,
    byte_parts,
    is_bytes,
    is_plain_list,
    is_text,
    list_parts,
    native_values,
    null_mask,
    owner_of,
)
from petastorm_repeat._columns.casts import UnfitValue, cast_numbers
from petastorm_repeat._columns.cells import undecodable
from petastorm_repeat._columns.fields import as_dtype, declared_dtype, declared_shape, fits, scalar_class
from petastorm_repeat._columns.normalize import rebuild_lists
from petastorm_repeat._schema.codecs import (
    CompressedImageCodec,
    CompressedNdarrayCodec,
    NdarrayCodec,
    ScalarCodec,
    decode_image,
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
    if method not in (NdarrayCodec.decode, CompressedNdarrayCodec.decode, CompressedImageCodec.decode):
        return _decode_objects(array, field, field.codec)
    if not is_bytes(array.type):
        if array.null_count == len(array):
            return np.full(len(array), None)
        problem = (
            f"{field.codec} needs a binary column, but it is stored as {array.type}. Correct the schema."
        )
        raise CellError(field.name, None, problem, DecodeFieldError)
    offsets, data = byte_parts(array)
    if method is NdarrayCodec.decode and len(array) and not array.null_count:
        view = _npy_view(offsets, data, field)
        if view is not None:
            return view
    whole = data.data
    cells: list[Any] = [whole[start:stop] for start, stop in pairwise(offsets.tolist())]
    nulls = null_mask(array)
    if nulls is not None:
        cells = [None if is_null else cell for cell, is_null in zip(cells, nulls, strict=True)]
    elif method is CompressedImageCodec.decode and cells and None not in declared_shape(field):
        return _decode_equal_images(cells, field)
    return object_column(_decode_each(cells, field, field.codec.decode))


def decoded_row_bytes(field: UnischemaField, stored_bytes_per_row: float) -> float:
    """An estimate of one decoded cell's size, never below its stored size."""
    if field.codec is None or isinstance(field.codec, ScalarCodec | NdarrayCodec):
        return stored_bytes_per_row
    shape, itemsize = declared_shape(field), declared_dtype(field).itemsize
    if None in shape or not itemsize:
        return stored_bytes_per_row * _ASSUMED_EXPANSION
    return max(stored_bytes_per_row, float(itemsize * math.prod(size or 0 for size in shape)))


def _npy_view(offsets: np.ndarray, data: np.ndarray, field: UnischemaField) -> np.ndarray | None:
    """All cells as one strided view, if they share their header. The codec vouches for the first."""
    rows, size = len(offsets) - 1, int(offsets[1])
    if (offsets[1:] - offsets[:-1] != size).any():
        return None
    cells = data.reshape(rows, size)
    first = _decode_each([cells[0].data], field, field.codec.decode)[0]
    start = size - first.nbytes
    headers = cells[:, :start]
    if not first.nbytes or b"'fortran_order': False" not in headers[0].tobytes():
        return None
    if size % 8 == 0 and start % 8 == 0:
        headers = cells.view(np.uint64)[:, : start // 8]
    if (headers != headers[0]).any():
        return None
    return np.ndarray((rows, *first.shape), first.dtype, data, start, (size, *first.strides))


def _decode_equal_images(cells: list[Any], field: UnischemaField) -> np.ndarray:
    # The first image sizes the array: a schema's word is no reason to allocate.
    first = _decode_each(cells[:1], field, field.codec.decode)[0]
    if fits(first.shape, declared_shape(field)):
        images = np.empty((len(cells), *first.shape), first.dtype)
        images[0] = first
        try:
            for row in range(1, len(cells)):
                decode_image(cells[row], images[row])
            return images
        except ValueError:
            pass  # Damaged, or of another shape. One by one tells which.
    return object_column(_decode_each(cells, field, field.codec.decode))


def _decode_objects(array: pa.Array, field: UnischemaField, codec: Any) -> np.ndarray:
    try:
        cells = array.to_pylist()
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise undecodable(array, field.name, error) from error
    return object_column(_decode_each(cells, field, codec.decode))


def _decode_each(cells: list[Any], field: UnischemaField, decode: Callable[[Any, Any], Any]) -> list[Any]:
    decoded: list[Any] = []
    try:
        for cell in cells:
            decoded.append(None if cell is None else decode(field, cell))
    except Exception as error:  # A user's codec may raise anything.
        problem = (
            f"{field.codec or 'the stored schema'} cannot decode the value. {str(error).rstrip('.')}. "
            "Rewrite the row, or leave it out with a predicate on another column."
        )
        raise CellError(field.name, len(decoded), problem, DecodeFieldError) from error
    return decoded


def _as_declared(column: Column, field: UnischemaField) -> Column:
    stored = NUMBER_DTYPES.get(column.type.id)
    if stored is not None and stored.type is field.numpy_dtype:
        return column
    element, depth = column.type, 0
    while is_plain_list(element):
        element, depth = element.value_type, depth + 1
    if depth == 1 and len(field.shape) > 1 and all(declared_shape(field)):
        column = _unflatten(contiguous(column), field)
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
    return array if depth else _decode_objects(array, field, _SCALAR_CODEC)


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


def _unflatten(array: pa.Array, field: UnischemaField) -> pa.Array:
    """Flat lists under a field of higher rank, which Petastorm's batch reader reshapes too."""
    size, nulls = math.prod(field.shape), null_mask(array)
    offsets, elements = list_parts(array)
    lengths = np.diff(offsets)
    wrong = (lengths != size) if nulls is None else (lengths != size) & ~nulls
    if wrong.any():
        row = int(wrong.argmax())
        problem = f"a list of {lengths[row]} values cannot have the shape {field.shape}. Correct the schema."
        raise CellError(field.name, row, problem, DecodeFieldError)
    if nulls is not None:
        elements, lengths = array.flatten(), np.where(nulls, 0, lengths)
    for axis in reversed(field.shape[1:]):
        elements = pa.FixedSizeListArray.from_arrays(elements, axis)
    starts = np.concatenate([[0], np.cumsum(lengths // (size // field.shape[0]))])
    return rebuild_lists(pa.large_list(elements.type), starts, elements, nulls)
