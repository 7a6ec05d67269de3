"""Random rows for a schema."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

import numpy as np

from petastorm_repeat._columns.types.fields import declared_dtype, declared_shape
from petastorm_repeat._schema.unischema import Unischema, UnischemaField

__all__ = ["LIST_SIZE", "generate_datapoint"]

LIST_SIZE = 13


def generate_datapoint(schema: Unischema) -> dict[str, Any]:
    """Make a row of random values. They come from NumPy's global generator, so `np.random.seed` fixes them.

    Args:
        schema: The row's schema. An axis of unknown length gets `LIST_SIZE`.

    Returns:
        A dict with a value of each field's type and shape.
    """
    return {name: _random_value(field) for name, field in schema.fields.items()}


def _random_value(field: UnischemaField) -> Any:
    shape = [LIST_SIZE if size is None else size for size in declared_shape(field)]
    dtype = declared_dtype(field)
    digits = np.random.randint(0, 2 if dtype.kind == "b" else 100, shape)
    if field.numpy_dtype is Decimal:
        return np.frompyfunc(lambda number: Decimal(int(number) // 10) / 10, 1, 1)(digits)
    if dtype.kind in "Mm" and np.datetime_data(dtype)[0] == "generic":
        dtype = np.dtype(f"{dtype.kind}8[us]")
    return np.asarray(np.random.random(shape) if dtype.kind == "f" else digits).astype(dtype)[()]
