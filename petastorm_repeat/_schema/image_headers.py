"""What an image file says of itself before it is decoded. Pillow reads all but the two usual formats."""

from __future__ import annotations

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

JPEG_START, PNG_START = b"\xff\xd8", b"\x89PNG\r\n\x1a\n"
# Not all of Pillow's: some of its other formats start a program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "SUN")

_START_OF_SCAN, _END_OF_IMAGE, _EXIF_OR_XMP = b"\xff\xda", b"\xff\xd9", 0xE1
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MARKERS_WITHOUT_LENGTH = {0x00, 0x01, 0xFF, *range(0xD0, 0xDA)}
_MOST_JPEG_PIXELS_PER_BYTE = 1024  # Each block of 64 pixels takes a bit at least.
_PNG_NOTES = (b"eXIf", b"tEXt", b"zTXt", b"iTXt", b"acTL")
_BITS_PER_SAMPLE = 258  # TIFF's tag


class Header(NamedTuple):
    height: int
    width: int
    bits: int  # of one channel
    has_notes: bool = False  # metadata that may hold an orientation, or an animation


def jpeg_header(data: memoryview) -> Header:
    """Reads the header, and refuses a file that is cut short, which the decoder would fill with grey."""
    at, bits, height, width, has_notes = 2, 0, 0, 0, False
    while at + 9 <= len(data) and data[at : at + 2] != _START_OF_SCAN:
        marker = data[at + 1]
        if data[at] != 0xFF or marker in _MARKERS_WITHOUT_LENGTH:
            at += 1  # The decoder skips stray bytes too.
            continue
        if marker in _FRAME_MARKERS and not height:
            bits, height, width = struct.unpack_from(">BHH", data, at + 4)
            if height * width > _MOST_JPEG_PIXELS_PER_BYTE * len(data):
                raise ValueError(
                    f"The JPEG image claims {height}x{width} pixels, but has only {len(data)} bytes."
                )
        has_notes = has_notes or marker == _EXIF_OR_XMP
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    if data[-2:] != _END_OF_IMAGE and _END_OF_IMAGE not in bytes(data[at:]):
        raise ValueError(f"The JPEG image is cut short: its {len(data)} bytes have no end marker.")
    return Header(height, width, bits, has_notes)


def png_header(data: memoryview) -> Header:
    if len(data) < 25 or data[12:16] != b"IHDR":
        raise not_an_image(data)
    width, height, bits = struct.unpack_from(">IIB", data, 16)
    at, name = len(PNG_START), b""
    while at + 8 <= len(data) and name != b"IEND" and name not in _PNG_NOTES:
        size, name = struct.unpack_from(">I4s", data, at)
        at += 12 + size
    return Header(height, width, bits, name in _PNG_NOTES)


def opened(data: memoryview) -> Any:
    """Pillow's image, not yet decoded. `Image.open` would hold it to a limit of its own."""
    from PIL import Image

    Image.init()
    for factory, accepts in (Image.OPEN[name] for name in FORMATS if name in Image.OPEN):
        if accepts is not None and accepts(bytes(data[:16])) is True:
            with pillow_errors(data):
                return factory(io.BytesIO(data), "")
    raise not_an_image(data)


def header_of(image: Any, data: memoryview) -> Header:
    """Pillow's mode does not show that a colour image has more than eight bits."""
    bits = 16 if image.mode.startswith("I;16") else 32 if image.mode in ("I", "F") else 8
    if image.format == "TIFF":
        bits = max(image.tag_v2.get(_BITS_PER_SAMPLE, (1,)))
    elif image.format == "PPM" and image.mode in ("I", "RGB"):
        most = image.tile[0][3][-1]  # The greatest value, if it is unusual.
        bits = most.bit_length() if isinstance(most, int) else min(bits, 16)
    elif image.format == "JPEG2000" and (at := bytes(data).find(b"\xff\x4f\xff\x51")) >= 0:
        bits = (data[at + 42] & 0x7F) + 1  # the first channel's, in the segment SIZ
    return Header(image.height, image.width, bits)


def check_size(header: Header, max_pixels: int) -> None:
    if header.height * header.width > max_pixels:
        raise ValueError(
            f"The image has {header.height}x{header.width} pixels, which is more than "
            f"max_image_pixels={max_pixels:_}. Raise that if you have the memory."
        )


def check_file_size(data: memoryview, max_pixels: int) -> None:
    """Refuses too large an image before OpenCV decodes it. A file with no readable size is left to OpenCV."""
    if data[:2] == JPEG_START and len(data) * _MOST_JPEG_PIXELS_PER_BYTE <= max_pixels:
        return
    try:
        if data[:2] == JPEG_START or data[:8] == PNG_START:
            header = jpeg_header(data) if data[:2] == JPEG_START else png_header(data)
        else:
            header = Header((image := opened(data)).height, image.width, bits=0)
    except ValueError:
        return
    check_size(header, max_pixels)


@contextlib.contextmanager
def pillow_errors(data: memoryview) -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except MemoryError:
        raise
    except Image.DecompressionBombError as error:
        raise ValueError(f"{error} Raise PIL.Image.MAX_IMAGE_PIXELS as well as max_image_pixels.") from error
    except Exception as error:  # Its parsers raise whatever a damaged file leads them into.
        raise not_an_image(data, f" ({error})") from error


def not_an_image(data: Any, cause: str = "") -> ValueError:
    return ValueError(f"The cell's {len(data)} bytes are not an image that can be decoded{cause}.")
