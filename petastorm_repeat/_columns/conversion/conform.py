"""Values from user code, brought to the dtype and shape that their field declares."""

from __future__ import annotations

import contextlib
import datetime
import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from petastorm_repeat._columns.blocks.block import CellError, Column, object_column
from petastorm_repeat._columns.conversion.cells import stack_if_alike
from petastorm_repeat._columns.types.casts import UnfitValue, cast_numbers, unfit
from petastorm_repeat._columns.types.fields import (
    NATIVE_KINDS,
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
    return stack_if_alike(arrays, len(shape))


def as_returned(cells: Iterable[Any], field: UnischemaField) -> UnischemaField:
    """The field that describes these cells, which a transform may have changed without declaring it.

    Petastorm's own examples do that. Nulls, and plain Python values of its kind, leave the field as it is.
    """
    first = next((cell for cell in cells if not is_null(cell, np.dtype(object))), None)
    kind = declared_dtype(field).kind
    if isinstance(first, str | bytes):
        text = np.str_ if isinstance(first, str) else np.bytes_
        return field if kind in TEXT_KINDS and not field.shape else field._replace(numpy_dtype=text, shape=())
    if not (hasattr(first, "__array__") or isinstance(first, int | float)):
        return field
    value = np.asarray(first)
    holds_python_number = kind in "fc" or (kind in NUMBER_KINDS and not isinstance(first, float))
    if value.dtype.kind not in NUMBER_KINDS or (type(first) in (int, float, bool) and holds_python_number):
        return field
    return field._replace(numpy_dtype=value.dtype.type, shape=(None,) * value.ndim)


def conform_scalars(values: Sequence[Any] | np.ndarray, dtype: np.dtype) -> np.ndarray:
    """An array of `dtype`, or of objects where that has no room for them: text, and anything with nulls."""
    whole = _conform_at_once(values, dtype)
    if whole is not None:
        return whole
    cells = [_conform_scalar(value, dtype, index) for index, value in enumerate(values)]
    if dtype.kind in NATIVE_KINDS and not any(cell is None for cell in cells):
        return np.array(cells, dtype)
    return object_column(cells)


def one_value(value: Any, dtype: np.dtype) -> Any:
    """A scalar of `dtype`. Raises UnfitValue, also for a null."""
    (scalar,) = conform_scalars([value], dtype)
    if scalar is None:
        raise unfit(0, value, dtype)
    return scalar


def _conform_at_once(values: Sequence[Any] | np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """As `conform_scalars`, with no Python call for each value. None where that is not possible."""
    if isinstance(values, np.ndarray) and values.dtype != object and values.ndim == 1:
        if dtype.kind in NUMBER_KINDS:
            return cast_numbers(np.asarray(values), dtype)
        if dtype.kind in TIME_KINDS and values.dtype.kind == dtype.kind and not np.isnat(values).any():
            return np.asarray(values)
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
    if dtype.kind not in NATIVE_KINDS + TEXT_KINDS:
        return value
    is_scalar = isinstance(value, np.generic | str | bytes | bytearray)
    if not is_scalar and (isinstance(value, list | tuple) or np.ndim(value) > 0):
        raise UnfitValue(index, f"the value has {len(value)} elements where the declared shape has a scalar")
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        value = np.asarray(value)[()]
    try:
        if dtype.kind in TEXT_KINDS:
            return _as_text(value, dtype)
        return _as_time(value, dtype) if dtype.kind in TIME_KINDS else _as_number(value, dtype)
    except (TypeError, ValueError, OverflowError, UnfitValue):
        raise unfit(index, value, dtype) from None


def _as_number(value: Any, dtype: np.dtype) -> Any:
    if isinstance(value, Decimal):
        value = int(value) if dtype.kind in "biu" and value == int(value) else float(value)
    return cast_numbers(np.array([value]), dtype)[0]


def plain_text(value: Any) -> Any:
    """A `str` or `bytes` itself, with the NULs at its end that `str()` and `bytes()` drop from NumPy's."""
    return str.__getitem__(value, slice(None)) if isinstance(value, str) else b"".join([b"", value])


def _as_text(value: Any, dtype: np.dtype) -> str | bytes:
    if not isinstance(value, str | bytes | bytearray | memoryview):
        raise TypeError
    if isinstance(text := plain_text(value), str):
        return text if dtype.kind == "U" else text.encode()
    return text.decode() if dtype.kind == "U" else text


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
        return stack_if_alike([_conform_array(part, dtype, shape[1:]) for part in cell], len(shape) - 1)
    if not fits(cell.shape, shape):
        raise UnfitValue(0, f"the value has shape {cell.shape}, but the declared shape is {shape}")
    if dtype.kind in NUMBER_KINDS and cell.dtype != object:
        return cast_numbers(cell, dtype)
    if cell.dtype.kind == dtype.kind and dtype.kind not in TIME_KINDS + "O":
        return cell
    return conform_scalars(cell.ravel(), dtype).reshape(cell.shape)


def _as_array(cell: Any, dtype: np.dtype) -> np.ndarray:
    if isinstance(cell, np.ma.MaskedArray) and cell.mask.any():
        return object_column(cell.ravel()).reshape(cell.shape)
    if not isinstance(cell, list | tuple):
        return np.asarray(cell)
    if dtype.kind in "fc":
        with contextlib.suppress(ValueError):  # Its lists may have unequal lengths.
            return np.asarray(cell)
    return object_column(cell)
