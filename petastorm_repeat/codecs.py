"""Codecs: how a field's values are stored in a Parquet column. None of them needs pyspark."""

import importlib.util

from petastorm_repeat._schema.codecs import (
    CompressedImageCodec,
    CompressedNdarrayCodec,
    DataframeColumnCodec,
    NdarrayCodec,
    ScalarCodec,
)
from petastorm_repeat._schema.registry import register_codec

__all__ = [
    "OPENCV_AVAILABLE",
    "CompressedImageCodec",
    "CompressedNdarrayCodec",
    "DataframeColumnCodec",
    "NdarrayCodec",
    "ScalarCodec",
    "register_codec",
]

OPENCV_AVAILABLE = importlib.util.find_spec("cv2") is not None
