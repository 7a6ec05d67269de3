"""Image files that Pillow writes."""

import io

import numpy as np
from PIL import Image


def picture(height, width):
    """Smooth, and different under every turn and flip."""
    y, x = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    return Image.fromarray((np.stack([y, x, 1 - y * x], -1) * 255).astype(np.uint8))


def file_of(image, kind="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()
