"""The table libraries are optional, so they are imported on use."""

from __future__ import annotations

import importlib
from types import ModuleType

DELTA, ICEBERG = "Delta Lake", "Iceberg"
_MODULES = {DELTA: "delta", ICEBERG: "iceberg"}
_PACKAGES = {DELTA: "deltalake pyroaring", ICEBERG: "pyiceberg"}


def module_for(kind: str) -> ModuleType:
    """Our module for that format. Each has `open_table`, and `snapshot_in` for a store that is open."""
    return imported_for(kind, f"{__package__}.{_MODULES[kind]}")


def imported_for(kind: str, name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"A table in {kind} format needs {error.name}: pip install {_PACKAGES[kind]}",
            name=error.name,
        ) from error
