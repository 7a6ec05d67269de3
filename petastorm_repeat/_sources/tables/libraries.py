"""The table libraries are optional, so they are imported on use."""

from __future__ import annotations

import importlib
from types import ModuleType

DELTA, ICEBERG = "Delta Lake", "Iceberg"
_EXTRAS = {DELTA: "delta", ICEBERG: "iceberg"}


def module_for(kind: str) -> ModuleType:
    """It has `open_table`, and `snapshot_in` for a store that is at hand."""
    return imported_for(kind, f"{__package__}.{_EXTRAS[kind]}")


def imported_for(kind: str, name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"A table in {kind} format needs {error.name}: pip install 'petastorm_repeat[{_EXTRAS[kind]}]'",
            name=error.name,
        ) from error
