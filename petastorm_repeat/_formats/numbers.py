"""JSON that survives readers which hold every number as a double, and shows when it has been changed."""

from __future__ import annotations

import json
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from petastorm_repeat._formats.fingerprints import digest

_EXACT_IN_A_DOUBLE = 1 << 53


def portable(value: Any) -> Any:
    """Large integers become text, and whole floats integers."""
    if isinstance(value, Mapping):
        return {key: portable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(portable, value))
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value) if abs(int(value)) <= _EXACT_IN_A_DOUBLE else str(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_IN_A_DOUBLE:
        return int(value)
    return value


def sealed(values: Mapping[str, Any]) -> dict[str, Any]:
    values = portable(values)
    return {**values, "digest": digest(json.dumps(values, sort_keys=True))}


def check_seal(values: Mapping[str, Any], keys: Iterable[str]) -> None:
    """Keys that the user has added do not count."""
    if values.get("digest") != sealed({key: values[key] for key in keys})["digest"]:
        raise ValueError("its digest does not match its contents")
