"""Exact, repeatable epochs from Parquet to TensorFlow and PyTorch, with Petastorm's API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from petastorm_repeat.compat import install_as_petastorm
    from petastorm_repeat.errors import NoDataAvailableError
    from petastorm_repeat.mixture import mix
    from petastorm_repeat.reader import Jagged, Pack, make_batch_reader, make_reader
    from petastorm_repeat.tf_utils import make_parquet_dataset, make_petastorm_dataset
    from petastorm_repeat.transform import TransformSpec
    from petastorm_repeat.validation import EpochValidator
    from petastorm_repeat.writer import write_dataset

__version__ = "0.3.0"

__all__ = [
    "EpochValidator",
    "Jagged",
    "NoDataAvailableError",
    "Pack",
    "TransformSpec",
    "install_as_petastorm",
    "make_batch_reader",
    "make_parquet_dataset",
    "make_petastorm_dataset",
    "make_reader",
    "mix",
    "write_dataset",
]

_MODULE_OF = {
    "EpochValidator": "validation",
    "Jagged": "reader",
    "NoDataAvailableError": "errors",
    "Pack": "reader",
    "TransformSpec": "transform",
    "install_as_petastorm": "compat",
    "make_batch_reader": "reader",
    "make_parquet_dataset": "tf_utils",
    "make_petastorm_dataset": "tf_utils",
    "make_reader": "reader",
    "mix": "mixture",
    "write_dataset": "writer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
