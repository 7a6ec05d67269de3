"""Image files of any format and size, as `decode_images` delivers them: RGB, upright and resized."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._columns.block import CellError, object_column
from petastorm_repeat._columns.buffers import aligned_empty, is_bytes
from petastorm_repeat._schema.codecs import DataframeColumnCodec
from petastorm_repeat._schema.images import decode_rgb
from petastorm_repeat._schema.unischema import UnischemaField
from petastorm_repeat.errors import DecodeFieldError

REMEDY = "Rewrite the row, or pass on_bad_row."


class ImageFiles(DataframeColumnCodec):
    """No schema stores it, so it only decodes."""

    def decode(self, unischema_field: UnischemaField, value: Any) -> np.ndarray:
        return decode_image_files(pa.array([value]), unischema_field)[0]


def image_field(stored: pa.Field, size: tuple[int, int] | None) -> UnischemaField:
    kind = stored.type
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    if not is_bytes(kind.value_type if pa.types.is_dictionary(kind) else kind):
        raise ValueError(
            f"decode_images must name columns of bytes, or of structs with the member 'bytes', but "
            f"{stored.name!r} is {stored.type}. Read files that a column names in a TransformSpec."
        )
    return UnischemaField(stored.name, np.uint8, (*(size or (None, None)), 3), ImageFiles(), False)


def decode_image_files(array: pa.Array, field: UnischemaField) -> np.ndarray:
    files = pc.struct_field(array, "bytes") if pa.types.is_struct(array.type) else array
    shape: Any = field.shape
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
                images[row] = decode_rgb(file.as_buffer())
            else:
                decode_rgb(file.as_buffer(), images[row])
        except ValueError as error:
            problem = f"cannot decode the image. {error} {REMEDY}"
            raise CellError(field.name, row, problem, DecodeFieldError) from error
    return images
