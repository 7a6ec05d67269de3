"""Values from user code, brought to the dtype and shape that their field declares."""

from __future__ import annotations

import datetime
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from petastorm_repeat._columns.blocks.block import CellError, Column, object_column
from petastorm_repeat._columns.conversion.cells import stack_if_even
from petastorm_repeat._columns.types.casts import UnfitValue, cast_numbers, unfit
from petastorm_repeat._columns.types.fields import (
    NUMBER_KINDS,
    TEXT_KINDS,
    TIME_KINDS,
    Shape,
    declared_dtype,
    declared_shape,
    fits,
)
from petastorm_repeat._schema.unischema import UnischemaField

_PLAIN_TEXT = {"U": str, "S": bytes}
_REMEDY = "Return what the field declares, or declare what you return in the TransformSpec's edit_fields."


def from_cells(cells: Sequence[Any] | np.ndarray, field: UnischemaField) -> Column:
    """A NumPy column of the declared dtype. Raises rather than truncate, wrap or reshape a value."""
    dtype, shape = declared_dtype(field), declared_shape(field)
    if not len(cells):
        return np.empty((0, *(size or 0 for size in shape)), object if dtype.kind in TEXT_KINDS else dtype)
    try:
        if not shape:
            return conform_scalars(cells, dtype)
        if (
            type(cells) is np.ndarray
            and cells.dtype == dtype
            and dtype.kind in NUMBER_KINDS
            and fits(cells.shape[1:], shape)
        ):
            return cells
        arrays = []
        for row, cell in enumerate(cells):
            try:
                arrays.append(_conform_array(cell, dtype, shape))
            except UnfitValue as error:
                raise UnfitValue(row, error.problem) from None
    except UnfitValue as error:
        raise CellError(field.name, error.index, f"{error.problem}. {_REMEDY}") from None
    return stack_if_even(arrays, len(shape))


def conform_scalars(values: Sequence[Any] | np.ndarray, dtype: np.dtype) -> np.ndarray:
    """An array of `dtype`, or of objects where that has no room for them: text, and anything with nulls."""
    whole = _conform_at_once(values, dtype)
    if whole is not None:
        return whole
    cells = [_conform_scalar(value, dtype, index) for index, value in enumerate(values)]
    if dtype.kind in NUMBER_KINDS + TIME_KINDS and not any(cell is None for cell in cells):
        return np.array(cells, dtype)
    return object_column(cells)


def one_value(value: Any, dtype: np.dtype) -> Any:
    """A scalar of `dtype`. Raises UnfitValue, also for a null."""
    (scalar,) = conform_scalars([value], dtype)
    if scalar is None:
        raise unfit(0, value, dtype)
    return scalar


def _conform_at_once(values: Sequence[Any] | np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """The common cases, with no Python call for each value; None for the rest."""
    is_native = isinstance(values, np.ndarray) and values.dtype != object and values.ndim == 1
    if is_native and dtype.kind in NUMBER_KINDS:
        return cast_numbers(np.asarray(values), dtype)
    kinds = set(map(type, values))
    if dtype.kind in TEXT_KINDS:
        return object_column(values) if kinds <= {_PLAIN_TEXT[dtype.kind], type(None)} else None
    # With mixed types NumPy could pick float64, and round large integers.
    kind = kinds.pop() if len(kinds) == 1 else object
    if dtype.kind in NUMBER_KINDS and issubclass(kind, int | float | np.number | np.bool_):
        array = np.array(values if isinstance(values, list) else list(values))
        is_exact = array.dtype != object and not (kind is int and array.dtype.kind == "f")
        has_nulls = array.dtype.kind == "f" and dtype.kind not in "fc" and np.isnan(array).any()
        return cast_numbers(array, dtype) if is_exact and not has_nulls else None
    if dtype.kind in TIME_KINDS and (kind is dtype.type or (kind is datetime.date and dtype.kind == "M")):
        array = np.array(list(values), dtype)
        return None if np.isnat(array).any() else array
    return None


def is_null(value: Any, dtype: np.dtype) -> bool:
    if value is None or value is np.ma.masked:
        return True
    if isinstance(value, float | np.floating):
        # NaN is how pandas spells a null of any type.
        return dtype.kind not in "fc" and bool(value != value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    pandas = sys.modules.get("pandas")
    return pandas is not None and (
        value is getattr(pandas, "NA", None) or value is getattr(pandas, "NaT", None)
    )


def _conform_scalar(value: Any, dtype: np.dtype, index: int) -> Any:
    if type(value) is dtype.type and dtype.kind not in TIME_KINDS:
        return value if dtype.kind not in TEXT_KINDS else _as_text(value, dtype)
    if is_null(value, dtype):
        return None
    if dtype.kind not in NUMBER_KINDS + TIME_KINDS + TEXT_KINDS:
        return value
    if not isinstance(value, np.generic | str | bytes | bytearray) and np.ndim(_sized(value)) > 0:
        raise UnfitValue(index, f"the value has {len(value)} elements where the declared shape has a scalar")
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        value = np.asarray(value)[()]
    try:
        if dtype.kind in TEXT_KINDS:
            return _as_text(value, dtype)
        return _as_time(value, dtype) if dtype.kind in TIME_KINDS else _as_number(value, dtype)
    except (TypeError, ValueError, OverflowError, UnfitValue):
        raise unfit(index, value, dtype) from None


def _sized(value: Any) -> Any:
    """Lists as arrays of objects, which NumPy makes without asking that they be even."""
    return object_column(value) if isinstance(value, list | tuple) else value


def _as_number(value: Any, dtype: np.dtype) -> Any:
    if isinstance(value, Decimal):
        value = int(value) if dtype.kind in "biu" and value == int(value) else float(value)
    return cast_numbers(np.array([value]), dtype)[0]


def _as_text(value: Any, dtype: np.dtype) -> str | bytes:
    # Slicing gives the plain type, and keeps the NULs at the end that `str()` and `bytes()` may drop.
    if isinstance(value, str):
        return str.__getitem__(value, slice(None)) if dtype.kind == "U" else value.encode()
    if isinstance(value, bytes | bytearray | memoryview):
        data = b"".join([b"", value])
        return data.decode() if dtype.kind == "U" else data
    raise TypeError


def _as_time(value: Any, dtype: np.dtype) -> Any:
    if hasattr(value, "asm8"):  # pandas, with its nanoseconds, in UTC
        value = value.asm8
    elif isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.timezone.utc).replace(tzinfo=None)
    elif isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    accepted = (
        (np.datetime64, datetime.date, str) if dtype.kind == "M" else (np.timedelta64, datetime.timedelta)
    )
    if not isinstance(value, accepted):
        raise TypeError
    return dtype.type(value)


def _conform_array(cell: Any, dtype: np.dtype, shape: Shape) -> np.ndarray | None:
    if type(cell) is not np.ndarray:
        if is_null(cell, np.dtype(object)):
            return None
        cell = _as_array(cell, dtype)
    is_nested = cell.dtype == object and 0 < cell.ndim < len(shape)
    if cell.shape == (0,) and shape[0] in (None, 0):
        cell = cell.reshape((0, *(size or 0 for size in shape[1:])))
    elif is_nested and shape[0] in (None, len(cell)):
        return stack_if_even([_conform_array(part, dtype, shape[1:]) for part in cell], len(shape) - 1)
    if not fits(cell.shape, shape):
        raise UnfitValue(0, f"the value has shape {cell.shape}, but the declared shape is {shape}")
    if dtype.kind in NUMBER_KINDS and cell.dtype != object:
        return cast_numbers(cell, dtype)
    if cell.dtype.kind == dtype.kind and dtype.kind not in TIME_KINDS + "O":
        return cell
    if cell.dtype.kind == dtype.kind and dtype.kind in TIME_KINDS and not np.isnat(cell).any():
        return cell
    return conform_scalars(cell.ravel(), dtype).reshape(cell.shape)


def _as_array(cell: Any, dtype: np.dtype) -> np.ndarray:
    if isinstance(cell, np.ma.MaskedArray) and cell.mask.any():
        return object_column(cell.ravel()).reshape(cell.shape)
    if not isinstance(cell, list | tuple):
        return np.asarray(cell)
    if dtype.kind in "fc":
        try:
            return np.asarray(cell)
        except ValueError:  # uneven
            pass
    return object_column(cell)
