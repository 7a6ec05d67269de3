"""Image files, through OpenCV. Arrays are grey, RGB or RGBA; OpenCV's own order is BGR."""

import contextlib
import functools
from typing import Any

import numpy as np

from petastorm_repeat._schema.image_headers import JPEG_START, jpeg_header, not_an_image

MAX_IMAGE_PIXELS = 150_000_000
_JPEG = (".jpg", ".jpeg", ".jpe")
# Given any other type, OpenCV silently clips the values to eight bits.
_WIDER_TYPES = {
    **dict.fromkeys((".png", ".jp2", ".pgm", ".ppm", ".pnm"), ("uint16",)),
    **dict.fromkeys((".tif", ".tiff"), ("int8", "uint16", "int16", "int32", "float32", "float64")),
    **dict.fromkeys((".exr", ".pfm", ".hdr"), ("float32",)),
}


def decode_image(data: Any, out: np.ndarray | None = None) -> np.ndarray:
    """A C-contiguous image. With `out`, which must have its shape and type, the image is written there."""
    import cv2

    encoded = np.frombuffer(data, np.uint8)
    if encoded.data[:2] == JPEG_START:
        jpeg_header(encoded.data)
        if (image := _sound_colour_jpeg(encoded, out)) is not None:
            return image
    image = opencv_image(encoded, cv2.IMREAD_UNCHANGED)
    if out is None:
        return swap_red_and_blue(image, image)
    if image.ndim == 2 and out.ndim == 3:
        image = image[..., np.newaxis]
    if image.shape != out.shape or image.dtype != out.dtype:
        raise ValueError(
            f"The image is {image.dtype} of shape {image.shape}, "
            f"but the field declares {out.dtype} of shape {out.shape}."
        )
    return swap_red_and_blue(image, out)


def encode_image(image: np.ndarray, extension: str, quality: int) -> bytearray:
    import cv2

    extension = extension.lower()
    channels = image.shape[2] if image.ndim == 3 else 1
    if image.ndim not in (2, 3) or channels not in (1, 3, 4) or image.size == 0:
        raise ValueError(f"an image has the shape (H, W), (H, W, 3) or (H, W, 4), but got {image.shape}")
    if not cv2.haveImageWriter(f"image{extension}"):
        raise ValueError(f"OpenCV cannot write {extension} files; use 'png' or 'jpeg'")
    if image.dtype.name not in ("uint8", *_WIDER_TYPES.get(extension, ())):
        raise ValueError(f"{extension} cannot hold {image.dtype}; use 'png' for uint16, or NdarrayCodec()")
    if not _keeps_channels(extension, image.dtype.name, channels):
        raise ValueError(f"{extension} cannot hold {channels} channels; use 'png'")
    native = np.ascontiguousarray(image, image.dtype.name)
    options = [cv2.IMWRITE_JPEG_QUALITY, int(quality)] if extension in _JPEG else []
    if extension == ".jp2":
        options = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000]  # lossless
    is_done, encoded = cv2.imencode(extension, swap_red_and_blue(native, np.empty_like(native)), options)
    if not is_done:
        raise ValueError(f"OpenCV could not write an image of shape {image.shape} as {extension}")
    return bytearray(encoded)


def _sound_colour_jpeg(encoded: np.ndarray, out: np.ndarray | None) -> np.ndarray | None:
    """simplejpeg gives OpenCV's pixels in less time, as RGB and in place. None for any other JPEG."""
    import simplejpeg

    with contextlib.suppress(ValueError, KeyError):  # KeyError is its answer to a rare subsampling.
        height, width, colours, _ = simplejpeg.decode_jpeg_header(encoded)
        shape = height, width, 3
        out = np.empty(shape, np.uint8) if out is None else out
        if colours == "YCbCr" and (out.shape, out.dtype, out.flags.c_contiguous) == (shape, np.uint8, True):
            simplejpeg.decode_jpeg(encoded, "RGB", buffer=out)
            return out
    return None


def opencv_image(encoded: np.ndarray, flag: int) -> np.ndarray:
    import cv2

    try:
        image = cv2.imdecode(encoded, flag)
    except cv2.error:
        image = None
    if image is None:
        raise not_an_image(encoded)
    return image


def swap_red_and_blue(image: np.ndarray, out: np.ndarray) -> np.ndarray:
    import cv2

    channels = image.shape[2] if image.ndim == 3 else 1
    if channels < 3:
        if out is not image:
            out[...] = image
    elif out.flags.c_contiguous and image.dtype.char in "BHf":
        cv2.cvtColor(image, cv2.COLOR_BGR2RGB if channels == 3 else cv2.COLOR_BGRA2RGBA, dst=out)
    else:
        out[...] = image[..., [2, 1, 0, 3][:channels]]
    return out


@functools.cache
def _keeps_channels(extension: str, dtype: str, channels: int) -> bool:
    import cv2

    probe = np.ones((64, 64, channels), dtype)
    try:
        is_done, encoded = cv2.imencode(extension, probe)
        return bool(is_done) and decode_image(encoded).size == probe.size
    except (cv2.error, ValueError):
        return False
