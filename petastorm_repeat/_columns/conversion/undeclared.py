"""Fields that a transform changed without saying so in `edit_fields`, as Petastorm's own examples do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from petastorm_repeat._columns.conversion.conform import is_null
from petastorm_repeat._columns.types.fields import NUMBER_KINDS, TEXT_KINDS, declared_dtype
from petastorm_repeat._schema.unischema import UnischemaField


def as_returned(cells: Iterable[Any], field: UnischemaField) -> UnischemaField:
    """The field that describes these cells. Nulls, and plain Python values of its kind, leave it as it is."""
    first = next((cell for cell in cells if not is_null(cell, np.dtype(object))), None)
    kind = declared_dtype(field).kind
    if isinstance(first, str | bytes):
        text = np.str_ if isinstance(first, str) else np.bytes_
        return field if kind in TEXT_KINDS and not field.shape else _retyped(field, text, 0)
    if not (hasattr(first, "__array__") or isinstance(first, int | float)):
        return field
    value = np.asarray(first)
    holds_python_number = kind in "fc" or (kind in NUMBER_KINDS and not isinstance(first, float))
    if value.dtype.kind not in NUMBER_KINDS or (type(first) in (int, float, bool) and holds_python_number):
        return field
    return _retyped(field, value.dtype.type, value.ndim)


def _retyped(field: UnischemaField, dtype: type, rank: int) -> UnischemaField:
    return field._replace(numpy_dtype=dtype, shape=(None,) * rank)
