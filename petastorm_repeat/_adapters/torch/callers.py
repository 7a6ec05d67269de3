"""Which trainer is calling. Trainers treat a loader in ways that they do not tell it of."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

_LIGHTNING = {"lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"}
_GO_BETWEENS = {"petastorm_repeat", "torch", "torchdata"}


def lightning_calls() -> bool:
    """Whether Lightning itself does, rather than a hook of the user's that it has called."""
    return _caller() in _LIGHTNING


def shares_one_state() -> bool:
    """Whether the caller saves the first rank's state alone, and loads it on every rank."""
    return _caller() in {"accelerate", *_LIGHTNING}


def objects_calling(package: str) -> list[Any]:
    """The objects of a package whose methods have led to this call, the nearest first."""
    mine = (frame.f_locals for name, frame in _frames() if name == package)
    return [variables["self"] for variables in mine if "self" in variables]


def _caller() -> str:
    return next((package for package, _ in _frames() if package not in _GO_BETWEENS), "")


def _frames() -> Iterator[tuple[str, Any]]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_globals.get("__name__", "").partition(".")[0], frame
        frame = frame.f_back
