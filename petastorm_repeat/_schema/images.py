"""Image files, through OpenCV. Arrays are grey, RGB or RGBA; OpenCV's own order is BGR."""

import contextlib
import functools
import struct
from typing import Any

import numpy as np

MAX_IMAGE_PIXELS = 150_000_000
_JPEG = (".jpg", ".jpeg", ".jpe")
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MARKERS_WITHOUT_LENGTH = {0x00, 0x01, 0xFF, *range(0xD0, 0xDA)}
_MOST_JPEG_PIXELS_PER_BYTE = 1024  # Each block of 64 pixels takes a bit at least.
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
    if encoded.data[:2] == b"\xff\xd8":
        _check_jpeg(encoded.data)
        if (image := _sound_colour_jpeg(encoded, out)) is not None:
            return image
    image = _decoded(encoded, cv2.IMREAD_UNCHANGED)
    if out is None:
        return _swap_red_and_blue(image, image)
    if image.ndim == 2 and out.ndim == 3:
        image = image[..., np.newaxis]
    if image.shape != out.shape or image.dtype != out.dtype:
        raise ValueError(
            f"The image is {image.dtype} of shape {image.shape}, "
            f"but the field declares {out.dtype} of shape {out.shape}."
        )
    return _swap_red_and_blue(image, out)


def decode_rgb(data: Any, out: np.ndarray | None = None) -> np.ndarray:
    """Upright, with three channels of eight bits. With `out`, it is resized to fill that."""
    import cv2

    encoded, flag = np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR
    if encoded.data[:2] == b"\xff\xd8":
        # A JPEG decodes faster at a part of its size. Either side may turn out to be the height.
        shorter_side = _check_jpeg(encoded.data)
        room = 0 if out is None else shorter_side // max(out.shape[:2])
        flag = next((getattr(cv2, f"IMREAD_REDUCED_COLOR_{n}") for n in (8, 4, 2) if room >= n), flag)
    image = _decoded(encoded, flag)
    if out is not None:
        height, width = out.shape[:2]
        shrinks = image.shape[0] > height or image.shape[1] > width
        image = cv2.resize(
            image, (width, height), out, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
        )
    return _swap_red_and_blue(image, image)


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
    is_done, encoded = cv2.imencode(extension, _swap_red_and_blue(native, np.empty_like(native)), options)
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


def _decoded(encoded: np.ndarray, flag: int) -> np.ndarray:
    import cv2

    try:
        image = cv2.imdecode(encoded, flag)
    except cv2.error:
        image = None
    if image is None:
        raise ValueError(f"The cell's {len(encoded)} bytes are not an image that OpenCV can decode.")
    return image


def _check_jpeg(data: memoryview) -> int:
    """The decoder fills what a JPEG file lacks with grey, and reports success. Gives the shorter side."""
    at, height, width = 2, 0, 0
    while at + 9 <= len(data) and data[at : at + 2] != _START_OF_SCAN:
        marker = data[at + 1]
        if data[at] != 0xFF or marker in _MARKERS_WITHOUT_LENGTH:
            at += 1  # The decoder skips stray bytes too.
            continue
        if marker in _FRAME_MARKERS:
            height, width = struct.unpack_from(">HH", data, at + 5)
            if height * width > _MOST_JPEG_PIXELS_PER_BYTE * len(data):
                raise ValueError(
                    f"The JPEG image claims {height}x{width} pixels, but has only {len(data)} bytes."
                )
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    if data[-2:] != _END_OF_IMAGE and _END_OF_IMAGE not in bytes(data[at:]):
        raise ValueError(f"The JPEG image is cut short: its {len(data)} bytes have no end marker.")
    return min(height, width)


def _swap_red_and_blue(image: np.ndarray, out: np.ndarray) -> np.ndarray:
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
