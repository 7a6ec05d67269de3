"""Codecs: how a field's values become cells of a Parquet column, and back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from petastorm_repeat._schema.arrays import decode_npy, decode_npz, encode_npy, encode_npz
from petastorm_repeat._schema.field import DataframeColumnCodec, UnischemaField
from petastorm_repeat._schema.images import decode_image, encode_image
from petastorm_repeat._schema.scalars import decode_scalar, encode_scalar
from petastorm_repeat._schema.spark_types import SparkType

if TYPE_CHECKING:
    from pyspark.sql.types import DataType


_LOSSY_FORMATS = ("jpg", "jpeg", "jpe", "avif")


class _BuiltInCodec(DataframeColumnCodec):
    _type = SparkType("BinaryType")

    def spark_dtype(self) -> DataType:
        """The cells' pyspark type. Calling this needs pyspark."""
        return self._type.to_pyspark()


class NdarrayCodec(_BuiltInCodec):
    """Stores an array exactly, as `.npy` bytes. Arrays of Python objects are refused."""

    def encode(self, unischema_field: UnischemaField, value: np.ndarray) -> bytearray:
        return encode_npy(_checked_array(unischema_field, value))

    def decode(self, unischema_field: UnischemaField, value: bytes | bytearray | memoryview) -> np.ndarray:
        return decode_npy(value)


class CompressedNdarrayCodec(_BuiltInCodec):
    """Stores an array exactly, as a compressed `.npz` archive."""

    def encode(self, unischema_field: UnischemaField, value: np.ndarray) -> bytearray:
        return encode_npz(_checked_array(unischema_field, value))

    def decode(self, unischema_field: UnischemaField, value: bytes | bytearray | memoryview) -> np.ndarray:
        return decode_npz(value)


class CompressedImageCodec(_BuiltInCodec):
    """Stores a grey `(H, W)`, RGB `(H, W, 3)` or RGBA `(H, W, 4)` array as an image file.

    JPEG and AVIF are lossy. With any other format, `encode` refuses an image that would not be read back
    exactly. A type or a channel that the format cannot hold is refused too, never clipped.

    Args:
        image_codec: The extension of a format that OpenCV writes, such as "png" or "jpeg".
        quality: For JPEG, from 0 to 100.
    """

    def __init__(self, image_codec: str = "png", quality: int = 80):
        self._image_codec = "." + image_codec.removeprefix(".")
        self._quality = quality

    @property
    def image_codec(self) -> str:
        """The format's extension, without a dot."""
        return self._image_codec[1:]

    def encode(self, unischema_field: UnischemaField, value: np.ndarray) -> bytearray:
        image = _checked_array(unischema_field, value)
        try:
            encoded = encode_image(image, self._image_codec, self._quality)
            _check_is_exact(image, encoded, self.image_codec.lower())
            return encoded
        except ValueError as error:
            raise ValueError(f"Field {unischema_field.name!r}: {error}.") from None

    def decode(self, unischema_field: UnischemaField, value: bytes | bytearray | memoryview) -> np.ndarray:
        image = decode_image(value)
        has_channel_axis = getattr(unischema_field, "shape", ())[2:] == (1,)
        return image[..., np.newaxis] if has_channel_axis and image.ndim == 2 else image

    def __str__(self) -> str:
        return f"{type(self).__name__}({self.image_codec!r}, {self._quality})"


class ScalarCodec(_BuiltInCodec):
    """Stores single values in a column of a Spark type. An integer column refuses what it cannot hold.

    Args:
        spark_type: A pyspark type such as `IntegerType()`, or its name in Spark SQL, which needs no pyspark:
            'tinyint', 'smallint', 'int', 'bigint', 'float', 'double', 'boolean', 'string', 'binary', 'date',
            'timestamp', 'timestamp_ntz' or 'decimal(10,2)'.

    Raises:
        ValueError: `spark_type` is neither.
    """

    def __init__(self, spark_type: DataType | str):
        self._type = SparkType.of(spark_type)

    @property
    def _spark_type(self) -> Any:
        return self._type.to_pyspark()

    def encode(self, unischema_field: UnischemaField, value: Any) -> Any:
        cell = encode_scalar(unischema_field.name, self._type.to_arrow(), value)
        if unischema_field.shape:
            raise ValueError(
                f"ScalarCodec needs the shape (), but field {unischema_field.name!r} has "
                f"{unischema_field.shape}. Use NdarrayCodec() for arrays."
            )
        return cell

    def decode(self, unischema_field: UnischemaField, value: Any) -> Any:
        return decode_scalar(unischema_field.numpy_dtype, value)

    def __str__(self) -> str:
        return f"{type(self).__name__}({self._type.name}())"


def stored_type_of(codec: DataframeColumnCodec) -> SparkType:
    """The type of a codec's cells. For a built-in codec it is found without pyspark."""
    if isinstance(codec, _BuiltInCodec) and type(codec).spark_dtype is _BuiltInCodec.spark_dtype:
        return codec._type  # noqa: SLF001  A property could collide with a subclass's attribute.
    return SparkType.of(codec.spark_dtype())


def check_shape(field: UnischemaField, shape: tuple[int, ...]) -> None:
    pairs = zip(field.shape, shape, strict=False)
    if len(shape) != len(field.shape) or any(wanted not in (None, size) for wanted, size in pairs):
        raise ValueError(
            f"Field {field.name!r} has the shape {field.shape}, but got {shape}. "
            "Declare a size that varies as None."
        )


def _check_is_exact(image: np.ndarray, encoded: bytearray, extension: str) -> None:
    # What OpenCV's other formats lose depends on its build and on the image, as with WebP's clear pixels.
    if extension in (*_LOSSY_FORMATS, "png"):
        return
    read = decode_image(encoded)
    is_alike = (read.dtype.name, read.size) == (image.dtype.name, image.size)
    if not (is_alike and np.array_equal(read.reshape(image.shape), image, equal_nan=True)):
        raise ValueError(
            f"{extension} would not give this {image.dtype} image of shape {image.shape} back exactly; use "
            "'png' or NdarrayCodec(), or 'jpeg' if some loss is acceptable"
        )


def _checked_array(field: UnischemaField, value: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray):
        raise ValueError(f"Field {field.name!r} needs a NumPy array, but got a {type(value).__name__}.")
    if value.dtype.hasobject:
        raise ValueError(f"Field {field.name!r} cannot store Python objects. Use a numeric or string array.")
    # Comparing dtypes too lets C's `long long` pass as int64.
    if value.dtype.type is not field.numpy_dtype and value.dtype != field.numpy_dtype:
        raise ValueError(
            f"Field {field.name!r} has the type {np.dtype(field.numpy_dtype).name}, but got {value.dtype}. "
            "Convert the array with astype()."
        )
    check_shape(field, value.shape)
    return value
