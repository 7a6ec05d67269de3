"""Argument checks whose errors give the rule, the value received and the remedy."""

import inspect
import numbers
import warnings
from collections.abc import Collection
from typing import Any

from petastorm_repeat.errors import PetastormWarning


def whole_number(name: str, value: Any, *, minimum: int | None = None, remedy: str = "") -> int:
    """Return `value` as an int. NumPy integers count; booleans and floats do not."""
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or (minimum is not None and value < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise ValueError(f"{name} must be an integer{bound}, but got {value!r}. {remedy}".rstrip())
    return int(value)


def optional_whole_number(
    name: str, value: Any, *, minimum: int | None = None, remedy: str = ""
) -> int | None:
    return None if value is None else whole_number(name, value, minimum=minimum, remedy=remedy)


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}.")


def warn_caller(message: str) -> None:
    """A warning that points at the user's line, however deep in this package it is raised."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PetastormWarning, stacklevel=level)
