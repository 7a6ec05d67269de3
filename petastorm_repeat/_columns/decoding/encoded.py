"""Cells that a codec stores as bytes: arrays and images."""

from __future__ import annotations

import contextlib
import io
import math
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import CellError, object_column
from petastorm_repeat._columns.blocks.buffers import aligned_empty, byte_parts, is_bytes, null_mask, pieces
from petastorm_repeat._columns.conversion.cells import naming_bad_text
from petastorm_repeat._columns.types.casts import UnfitValue, cast_numbers
from petastorm_repeat._columns.types.fields import (
    NUMBER_KINDS,
    TEXT_KINDS,
    declared_dtype,
    declared_shape,
    fits,
)
from petastorm_repeat._schema.codecs import decode_image
from petastorm_repeat._schema.unischema import UnischemaField
from petastorm_repeat.errors import DecodeFieldError

# An array with an axis of 0 takes no bytes, so nothing else bounds its other axes.
MAX_EMPTY_ARRAY_EXTENT = 2**20
# Deflate grows data a thousandfold at most.
_HARMLESS_ARCHIVE_BYTES = 2**14
_WIDEST_NUMBER_BYTES = 16


def decode_arrays(array: pa.Array, field: UnischemaField, *, is_npy: bool) -> np.ndarray:
    if is_npy and is_bytes(array.type) and len(array) and not array.null_count:
        view = _npy_view(*byte_parts(array), field)
        if view is not None:
            return view
    decode = _decode_array if is_npy else _inflate_array
    return object_column(_decode_each(_byte_cells(array, field), field, decode))


def decode_images(array: pa.Array, field: UnischemaField) -> np.ndarray:
    cells, shape = _byte_cells(array, field), declared_shape(field)
    if cells and not array.null_count and None not in shape:
        # The first image sizes the array: a schema's word is no reason to allocate.
        first = _decode_each(cells[:1], field, field.codec.decode)[0]
        if fits(first.shape, shape):
            images = aligned_empty((len(cells), *first.shape), first.dtype)
            images[0] = first
            # On a damaged image, or one of another shape, going one by one tells which.
            with contextlib.suppress(ValueError):
                for row in range(1, len(cells)):
                    decode_image(cells[row], images[row])
                return images
    return object_column(_decode_each(cells, field, field.codec.decode))


def _byte_cells(array: pa.Array, field: UnischemaField) -> list[Any]:
    if array.null_count == len(array):
        return [None] * len(array)
    if not is_bytes(array.type):
        problem = (
            f"{field.codec} needs a binary column, but it is stored as {array.type}. Correct the schema."
        )
        raise CellError(field.name, None, problem, DecodeFieldError)
    offsets, data = byte_parts(array)
    cells, nulls = pieces(data.data, offsets), null_mask(array)
    return cells if nulls is None else [None if null else x for x, null in zip(cells, nulls, strict=True)]


def _inflate_array(field: UnischemaField, cell: Any) -> np.ndarray:
    """Refuses, before inflating it, an archive that holds far more than the field's shape has room for."""
    shape = declared_shape(field)
    has_known_size = None not in shape and declared_dtype(field).kind in NUMBER_KINDS
    if len(cell) > _HARMLESS_ARCHIVE_BYTES and has_known_size:
        with zipfile.ZipFile(io.BytesIO(cell)) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > _HARMLESS_ARCHIVE_BYTES + _WIDEST_NUMBER_BYTES * math.prod(filter(None, shape)):
            raise ValueError(f"It inflates to {size:,} bytes, far more than the shape {shape} holds")
    return _decode_array(field, cell)


def _decode_array(field: UnischemaField, cell: Any) -> np.ndarray:
    values, wanted = field.codec.decode(field, cell), declared_dtype(field)
    if not values.size and math.prod(filter(None, values.shape)) > MAX_EMPTY_ARRAY_EXTENT:
        raise ValueError(f"An empty array's axes may span {MAX_EMPTY_ARRAY_EXTENT}, but got {values.shape}")
    kinds = {values.dtype.kind, wanted.kind}
    if kinds <= set(NUMBER_KINDS):
        try:
            return cast_numbers(values, wanted)
        except UnfitValue as error:
            raise ValueError(error.problem) from None
    if len(kinds) > 1 and kinds != set(TEXT_KINDS) and wanted.kind != "O":
        raise ValueError(f"It holds {values.dtype}, but the field declares {wanted.type.__name__}")
    return values


def _npy_view(offsets: np.ndarray, data: np.ndarray, field: UnischemaField) -> np.ndarray | None:
    """All cells as one strided view, if they share their header. The codec checks the first cell."""
    rows, size = len(offsets) - 1, int(offsets[1])
    if (offsets[1:] - offsets[:-1] != size).any():
        return None
    cells = data.reshape(rows, size)
    first = _decode_each([cells[0].data], field, field.codec.decode)[0]
    if _decode_each([cells[0].data], field, _decode_array)[0].dtype != first.dtype:
        return None
    start = size - first.nbytes
    headers = cells[:, :start]
    if not first.nbytes or b"'fortran_order': False" not in headers[0].tobytes():
        return None
    if size % 8 == 0 and start % 8 == 0:
        headers = cells.view(np.uint64)[:, : start // 8]
    if (headers != headers[0]).any():
        return None
    return np.ndarray((rows, *first.shape), first.dtype, data, start, (size, *first.strides))


def decode_objects(array: pa.Array, field: UnischemaField, codec: Any) -> np.ndarray:
    with naming_bad_text(array, field.name):
        cells = array.to_pylist()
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
