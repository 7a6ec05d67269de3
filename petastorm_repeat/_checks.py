"""Argument checks whose errors give the rule, the value received and the remedy."""

import inspect
import numbers
import warnings
from collections.abc import Collection
from typing import Any

from petastorm_repeat.errors import PetastormWarning

_MOST_DIGITS = 1234  # of 4096 bits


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


def integer(value: Any, least: int | None = 0, most: int | None = None) -> int:
    """A number of a stored state, which holds large ones as text."""
    is_text = (
        isinstance(value, str) and len(value) <= _MOST_DIGITS + 1 and value.removeprefix("-").isdecimal()
    )
    if not is_text and type(value) is not int:
        raise ValueError(f"{value!r:.50} is not an integer")
    number = int(value)
    if (least is not None and number < least) or (most is not None and number > most):
        raise ValueError(f"{value!r:.50} is out of range")
    return number


def flag(value: Any) -> bool:
    if type(value) is not bool:
        raise ValueError(f"{value!r:.50} is not a boolean")
    return value
