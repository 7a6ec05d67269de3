"""Finds the key, and the padding flag, in an element of any pipeline."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from petastorm_repeat._validation.keys import collected_keys

PADDING = "is_padding"
_ABSENT = object()


class Key:
    """A field name, several names or a function. A label is found in the same way."""

    def __init__(self, key: Any, role: str = "key"):
        self._role = role
        self.function: Callable[..., Any] | None = None
        self.names: tuple[str, ...] = ()
        if isinstance(key, str):
            self.names = (key,)
        elif callable(key):
            self.function = key
        elif isinstance(key, Sequence) and key and all(isinstance(name, str) for name in key):
            self.names = tuple(key)
        else:
            raise ValueError(
                f"key must be a field name, a list of names or a function, but got {key!r}. "
                "For data that has no key, open the reader with row_id_field='row' and pass key='row'."
            )
        self._unpacks = self.function is not None and _takes_several(self.function)

    def parts(self, element: Any) -> list[Any]:
        """For each part of the key, the element's value or values."""
        if self.function is None:
            return [self._field(element, name) for name in self.names]
        found = self.function(*element) if self._unpacks else self.function(element)
        if isinstance(found, list) and found and isinstance(found[0], tuple):
            return [list(part) for part in zip(*found, strict=True)]
        if found is None:
            raise TypeError(f"A {self._role} function must return its value or values, but it returned None.")
        return list(found) if isinstance(found, tuple) else [found]

    def of_samples(self, parts: Sequence[Any]) -> Sequence[Any]:
        """The parts with one value for each sample, once they have values outside a graph."""
        return parts

    def collected(self, keys: Any) -> pa.Table:
        return collected_keys(keys, len(self.names) or None)

    def _field(self, element: Any, name: str) -> Any:
        value = _find(element, name)
        if value is _ABSENT:
            names = _all_names(element)
            has = f"their fields are {names}" if names else "they have no named fields"
            raise ValueError(
                f"The {self._role} field {name!r} is not in the elements; {has}. Watch the pipeline before "
                f"the step that drops the field, choose another {self._role}, or pass a function."
            )
        return value


def padding_flags(element: Any) -> Any:
    """The element's `is_padding` value or values, or None."""
    return find(element, PADDING)


def find(element: Any, name: str) -> Any:
    """None if the element has no such field."""
    return None if (value := _find(element, name)) is _ABSENT else value


def _takes_several(function: Callable[..., Any]) -> bool:
    """tf.data hands the items of a tuple to a function one by one, and users write theirs for that."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) > 1


def _own_names(element: Any) -> Any:
    if isinstance(element, Mapping):
        return element
    if isinstance(element, tuple):
        return getattr(element, "_fields", ())
    for attribute in ("column_names", "columns", "__dataclass_fields__"):
        if hasattr(element, attribute):
            return getattr(element, attribute)
    return getattr(getattr(element, "dtype", None), "names", None) or ()


def _children(element: Any) -> Sequence[Any]:
    if isinstance(element, Mapping):
        values: Any = element.values()
    else:
        values = element if isinstance(element, tuple | list) else ()
    # A list of plain values can be long, and holds no fields.
    return [
        v
        for v in values
        if isinstance(v, Mapping | tuple) or (isinstance(v, list) and v and _own_names(v[0]))
    ]


def _find(element: Any, name: str) -> Any:
    """The outermost field of this name; of several at one depth, the first."""
    if name in _own_names(element):
        is_record = isinstance(element, tuple) or hasattr(element, "__dataclass_fields__")
        return getattr(element, name) if is_record else element[name]
    if isinstance(element, Mapping) and (steps := _steps_with(element, name)):
        return element[f"{min(steps)}/{name}"]
    if isinstance(element, list) and element and all(name in _own_names(row) for row in element):
        return [_find(row, name) for row in element]
    return next((v for child in _children(element) if (v := _find(child, name)) is not _ABSENT), _ABSENT)


def _steps_with(element: Mapping[Any, Any], name: str) -> list[int]:
    """make_parquet_dataset names the fields of an NGram's steps as in "0/id"."""
    parts = (_step_and_field(key) for key in element if isinstance(key, str) and key.endswith(name))
    return [step for step, field in parts if step is not None and field == name]


def _step_and_field(name: str) -> tuple[int | None, str]:
    found = re.fullmatch(r"(0|-?[1-9][0-9]*)/(.*)", name)
    return (int(found[1]), found[2]) if found else (None, name)


def _all_names(element: Any) -> list[str]:
    own = [name for name in _own_names(element) if isinstance(name, str)]
    return list(dict.fromkeys(own + [name for child in _children(element) for name in _all_names(child)]))
