"""With group_by a sample is a group. A field of its rows gives it one key, made of all their values."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from petastorm_repeat._validation.fields import Key
from petastorm_repeat._validation.keys import as_numpy, key_column


class GroupKey(Key):
    def __init__(self, key: Key, group_by: Collection[str]):
        if key.function is not None:
            raise ValueError(
                "With group_by, the key must name fields, but got a function. Name a field that tells rows "
                "apart, such as the reader's row_id_field."
            )
        super().__init__(key.names)
        self.group_by = tuple(group_by)

    def parts(self, element: Any) -> list[Any]:
        """A field of rows gives two parts: the size of each group, and the values of all."""
        found = zip(self.names, super().parts(element), strict=True)
        return [
            part
            for name, value in found
            for part in ([value] if name in self.group_by else _flat(name, value))
        ]

    def of_samples(self, parts: Sequence[Any]) -> Sequence[Any]:
        left, made = iter(parts), []
        for name in self.names:
            if name in self.group_by:
                made.append(next(left))
                continue
            edges = accumulate(np.ravel(as_numpy(next(left))).tolist(), initial=0)
            values = key_column(next(left)).to_pylist()
            made.append([key_of_rows(values[start:stop]) for start, stop in pairwise(edges)])
        return made


def key_of_rows(values: Iterable[Any]) -> str:
    """It does not depend on their order, since a table's own reader gives rows in any."""
    texts = sorted(
        (each.decode(errors="backslashreplace") if isinstance(each, bytes) else str(each) for each in values),
        key=lambda text: (len(text), text),
    )
    digest = hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]
    return f"{len(texts)} rows from {''.join(texts[:1]):.16} {digest}"


def _flat(name: str, value: Any) -> tuple[Any, Any]:
    if hasattr(value, "offsets"):
        return np.diff(as_numpy(value.offsets)), value.values
    if hasattr(value, "row_splits"):
        return value.row_splits[1:] - value.row_splits[:-1], value.flat_values
    if len(getattr(value, "shape", ())) > 1:
        raise ValueError(
            f"The key {name!r} must hold one value for each row of a group, but has the shape {value.shape}. "
            "Leave it out of pad_value, or choose another key."
        )
    if hasattr(value, "set_shape"):  # One group, in a graph that has no values yet.
        import tensorflow as tf

        return tf.shape(value, tf.int64), value
    if len(value) and np.ndim(value[0]):
        return list(map(len, value)), [each for group in value for each in key_column(group).to_pylist()]
    return [len(value)], value
