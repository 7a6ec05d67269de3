"""An image file of any format as RGB, upright and resized.

Pillow says what is right. OpenCV decodes JPEG and plain PNG files, since it is faster and holds no lock.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from petastorm_repeat._schema import image_headers as headers
from petastorm_repeat._schema.images import opencv_image, swap_red_and_blue

_ORIENTATION = 0x0112  # EXIF's tag


def decode_rgb(file: Any, max_pixels: int, out: np.ndarray | None = None) -> np.ndarray:
    """Three channels of eight bits. With `out`, the image is resized to fill that."""
    import cv2

    encoded = np.frombuffer(file, np.uint8)
    data, flag = encoded.data, cv2.IMREAD_COLOR
    if data[:2] == headers.JPEG_START:
        header = _checked(headers.jpeg_header(data), max_pixels)
        # A JPEG decodes faster at a part of its size. Either side may turn out to be the height.
        room = 0 if out is None else min(header.height, header.width) // max(out.shape[:2])
        flag = next((getattr(cv2, f"IMREAD_REDUCED_COLOR_{n}") for n in (8, 4, 2) if room >= n), flag)
    else:
        is_png = data[:8] == headers.PNG_START
        if not is_png or (header := _checked(headers.png_header(data), max_pixels)).has_notes:
            return _resized(_by_pillow(data, max_pixels), out)
    image = opencv_image(encoded, flag | cv2.IMREAD_IGNORE_ORIENTATION)
    image = _resized(_upright(image, _orientation(data)) if header.has_notes else image, out)
    return swap_red_and_blue(image, image)


def _checked(header: headers.Header, max_pixels: int) -> headers.Header:
    headers.check_size(header, max_pixels)
    if header.bits > 8:
        raise ValueError(
            f"The image has {header.bits} bits for each channel, but decode_images gives 8. To get them all, "
            "leave the column out of decode_images, and call cv2.imdecode with IMREAD_UNCHANGED in a "
            "TransformSpec."
        )
    return header


def _by_pillow(data: memoryview, max_pixels: int) -> np.ndarray:
    image = headers.opened(data)
    with headers.pillow_errors(data):
        header = headers.header_of(image, data)
    _checked(header, max_pixels)
    with headers.pillow_errors(data):
        if image.format == "PNG":
            headers.opened(data).verify()  # its checksums
        image.load()  # This turns a TIFF upright, and forgets its orientation.
        image.info.pop("transparency", None)
        pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
    return _upright(pixels, _orientation(data, image))


def _orientation(data: memoryview, image: Any = None) -> Any:
    """Damaged metadata is common, and leaves the pixels as they are stored."""
    try:
        with headers.pillow_errors(data):
            return (image or headers.opened(data)).getexif().get(_ORIENTATION)
    except ValueError:
        return None


def _upright(image: np.ndarray, orientation: Any) -> np.ndarray:
    import cv2

    if orientation in (5, 6, 7, 8):
        image = cv2.transpose(image)
    for flip, orientations in ((1, (2, 6)), (-1, (3, 7)), (0, (4, 8))):
        if orientation in orientations:
            return cv2.flip(image, flip)
    return image


def _resized(image: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    """A side that shrinks is averaged, and one that grows is interpolated. One call does not do both."""
    import cv2

    if out is None:
        return image
    height, width = out.shape[:2]
    shrunk = min(width, image.shape[1]), min(height, image.shape[0])
    if shrunk == (width, height):
        return cv2.resize(image, shrunk, out, interpolation=cv2.INTER_AREA)
    if shrunk != image.shape[1::-1]:
        image = cv2.resize(image, shrunk, interpolation=cv2.INTER_AREA)
    return cv2.resize(image, (width, height), out, interpolation=cv2.INTER_LINEAR)
