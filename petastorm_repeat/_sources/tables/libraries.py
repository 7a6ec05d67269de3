"""The table libraries are optional, so the modules that need them are imported on use."""

from __future__ import annotations

import importlib
from types import ModuleType

DELTA, ICEBERG = "Delta Lake", "Iceberg"
_EXTRAS = {DELTA: "delta", ICEBERG: "iceberg"}


def module_for(kind: str) -> ModuleType:
    """It has `open_table`, and `misreads_as_files`: whether the table has deletes or mapped columns."""
    try:
        return importlib.import_module(f"{__package__}.{_EXTRAS[kind]}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"A table in {kind} format needs {error.name}: pip install 'petastorm_repeat[{_EXTRAS[kind]}]'",
            name=error.name,
        ) from error
