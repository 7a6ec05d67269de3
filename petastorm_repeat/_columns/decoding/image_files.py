"""Image files of any format and size, as `decode_images` delivers them: RGB, upright and resized."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._columns.blocks.block import CellError, Column, contiguous, object_column
from petastorm_repeat._columns.blocks.buffers import aligned_empty, byte_parts, is_bytes, pieces
from petastorm_repeat._schema.codecs import CompressedImageCodec, DataframeColumnCodec
from petastorm_repeat._schema.image_headers import check_file_size
from petastorm_repeat._schema.rgb_images import decode_rgb
from petastorm_repeat._schema.unischema import UnischemaField
from petastorm_repeat.errors import DecodeFieldError

REMEDY = "Rewrite the row, or pass on_bad_row."


class ImageFiles(DataframeColumnCodec):
    """The codec of a field that `decode_images` names. No schema stores it, so it only decodes."""

    def __init__(self, max_pixels: int):
        self.max_pixels = max_pixels

    def decode(self, unischema_field: UnischemaField, value: Any) -> np.ndarray:
        return decode_image_files(pa.array([value]), unischema_field)[0]


def image_field(stored: pa.Field, size: tuple[int, int] | None, max_pixels: int) -> UnischemaField:
    kind = stored.type
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    if not is_bytes(kind.value_type if pa.types.is_dictionary(kind) else kind):
        raise ValueError(
            f"decode_images must name columns of bytes, or of structs with the member 'bytes', but "
            f"{stored.name!r} is {stored.type}. Read files that a column names in a TransformSpec."
        )
    return UnischemaField(stored.name, np.uint8, (*(size or (None, None)), 3), ImageFiles(max_pixels), False)


def decode_image_files(array: pa.Array, field: UnischemaField) -> np.ndarray:
    files = pc.struct_field(array, "bytes") if pa.types.is_struct(array.type) else array
    shape: Any = field.shape
    codec: Any = field.codec
    images = (
        object_column([None] * len(files))
        if None in shape
        else aligned_empty((len(files), *shape), np.dtype("u1"))
    )
    for row, file in enumerate(files):
        try:
            if not file.is_valid:
                raise ValueError(f"It holds no file's bytes, but {array[row].as_py()!r:.200}.")
            if None in shape:
                images[row] = decode_rgb(file.as_buffer(), codec.max_pixels)
            else:
                decode_rgb(file.as_buffer(), codec.max_pixels, images[row])
        except ValueError as error:
            raise _bad_image(field, row, error) from error
    return images


def check_image_sizes(column: Column, field: UnischemaField, max_pixels: int) -> None:
    """Refuse a stored schema's images that are too large, since their codec does not know the limit."""
    if not isinstance(field.codec, CompressedImageCodec) or isinstance(column, np.ndarray):
        return
    if is_bytes(column.type) and len(column) > column.null_count:
        offsets, data = byte_parts(contiguous(column))
        for row, file in enumerate(pieces(data.data, offsets)):
            try:
                check_file_size(file, max_pixels)
            except ValueError as error:
                raise _bad_image(field, row, error) from error


def _bad_image(field: UnischemaField, row: int, error: ValueError) -> CellError:
    return CellError(field.name, row, f"cannot decode the image. {error} {REMEDY}", DecodeFieldError)
