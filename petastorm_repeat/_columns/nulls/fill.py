"""`fill_nulls`: replaces a stored column's nulls, at every depth, with a value that fits it exactly."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._columns.blocks.block import CellError, Column, contiguous, fit_for_take
from petastorm_repeat._columns.blocks.buffers import (
    NUMBER_DTYPES,
    is_bytes,
    is_list,
    is_plain_list,
    is_text,
    lengths_of,
    list_parts,
    native_values,
    null_mask,
    offsets_of,
)
from petastorm_repeat._columns.blocks.rebuilding import rebuild_lists, rebuild_struct
from petastorm_repeat._columns.conversion.conform import conform_scalars
from petastorm_repeat._columns.types.casts import UnfitValue
from petastorm_repeat._columns.types.fields import as_dtype, declared_dtype, declared_shape, scalar_class
from petastorm_repeat._columns.types.normalize import normalized_type
from petastorm_repeat._schema.unischema import UnischemaField


def fill_column(column: Column, value: Any, name: str) -> Column:
    """A scalar replaces null elements, and a null list or map becomes empty (a fixed list, full of it).

    A list replaces null lists whole. A mapping gives each part of a struct its own value. NaN makes
    floats of integers, with or without a null among them, and raises CellError if that would round one.
    """
    kind = column.type
    if not (column.null_count or kind.num_fields or pa.types.is_null(kind) or _makes_floats(value, kind)):
        return column
    try:
        return _fill(contiguous(column), value)
    except _Misfit as misfit:
        raise ValueError(f"fill_nulls[{name!r}] must fit the column, but {misfit}.") from None
    except UnfitValue as error:
        raise CellError(name, None if kind.num_fields else error.index, error.problem) from None


def has_nan(value: Any) -> bool:
    """Whether the fill is NaN, or gives NaN to a part of a struct."""
    if isinstance(value, Mapping):
        return any(map(has_nan, value.values()))
    return isinstance(value, float | np.floating) and bool(np.isnan(value))


def check_fill(value: Any, arrow_type: pa.DataType, name: str) -> pa.DataType:
    """Raise ValueError unless `value` fits. Returns the filled type: a column of nulls takes the value's."""
    return fill_column(pa.nulls(1, normalized_type(arrow_type)), value, name).type


def stored_fill(value: Any, field: UnischemaField) -> Any:
    """The value as the field's codec stores it. For an array field, a scalar stands for an array of it."""
    if field.codec is None or not field.shape:
        return value
    dtype = declared_dtype(field)
    try:
        array = np.asarray(value)
        elements = conform_scalars(array.ravel(), dtype).astype(dtype).reshape(array.shape)
        if not array.ndim:
            elements = np.full([size or 0 for size in declared_shape(field)], elements)
        stored = field.codec.encode(field, elements)
    except (TypeError, ValueError, UnfitValue) as error:
        raise ValueError(
            f"fill_nulls[{field.name!r}] must be an array of {dtype.name} with shape {field.shape}, but got "
            f"{value!r:.80}: {getattr(error, 'problem', error)}"
        ) from None
    return bytes(stored) if isinstance(stored, bytearray) else stored


class _Misfit(Exception):
    pass


def _fill(array: pa.Array, value: Any) -> pa.Array:
    kind, nulls = array.type, null_mask(array)
    if pa.types.is_struct(kind):
        return _fill_struct(array, value)
    if pa.types.is_null(kind):
        one = _one(value, _type_of(value))
        return pc.take(one, np.zeros(len(array), np.int64))
    if _makes_floats(value, kind):
        return _as_floats(array, nulls)
    if not is_list(kind) or (is_plain_list(kind) and _is_sequence(value)):
        one = _one(value, kind)
        if nulls is None:
            return array
        if kind.id in NUMBER_DTYPES:
            return pa.array(np.where(nulls, one.to_numpy(), native_values(array)))
        return pc.take(pa.concat_arrays([array, one]), np.where(nulls, len(array), np.arange(len(array))))
    offsets, elements = list_parts(array)
    lengths = np.diff(offsets)
    if nulls is not None and lengths[nulls].any():
        hidden = np.repeat(nulls, lengths)
        if pa.types.is_fixed_size_list(kind):
            elements = pc.take(fit_for_take(elements), pa.array(np.arange(len(elements)), mask=hidden))
        else:
            offsets, elements = offsets_of(lengths_of(array)), fit_for_take(elements).filter(~hidden)
    if pa.types.is_map(kind):
        filled = rebuild_struct(elements.type, [elements.field(0), _fill(elements.field(1), value)], None)
    else:
        filled = _fill(elements, value)
    return rebuild_lists(kind, offsets, filled, None)


def _makes_floats(value: Any, kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) and not isinstance(value, Mapping) and has_nan(value)


def _as_floats(array: pa.Array, nulls: np.ndarray | None) -> pa.Array:
    """float32 holds all integers of 16 bits, and float64 those of 32."""
    values: Any = native_values(array if nulls is None else array.fill_null(0))
    floats = values.astype(np.result_type(values.dtype, np.float32))
    if values.itemsize == 8:
        with np.errstate(invalid="ignore"):  # Where casts saturate, the largest would survive the round trip.
            rounded = (floats.astype(values.dtype) != values) | (floats >= np.iinfo(values.dtype).max + 1.0)
        if rounded.any():
            problem = (
                f"NaN in fill_nulls makes floats of its integers, but float64 would round "
                f"{values[rounded][0]}. Give this column an integer in fill_nulls, under its own name."
            )
            raise UnfitValue(int(rounded.argmax()), problem)
    if nulls is not None:
        floats[nulls] = np.nan
    return pa.array(floats)


def _fill_struct(array: pa.StructArray, value: Any) -> pa.Array:
    names = [part.name for part in array.type]
    values = value if isinstance(value, Mapping) else dict.fromkeys(names, value)
    for name in values:
        if name not in names:
            raise _Misfit(f"{name!r} is not among the struct's parts, {names}")
    parts = []
    for name, part in zip(names, array.flatten(), strict=True):
        try:
            parts.append(_fill(part, values[name]) if name in values else part)
        except _Misfit as misfit:
            remedy = "" if values is value else ". Give each part of a struct its own value, in a dict"
            raise _Misfit(f"in part {name!r}, {misfit}{remedy}") from None
    return rebuild_struct(array.type, parts, None)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _type_of(value: Any) -> pa.DataType:
    with contextlib.suppress(pa.ArrowException, OverflowError):
        if value is not None:
            return pa.array([value]).type
    raise _Misfit(f"{value!r:.80} is not a value that a column can hold")


def _one(value: Any, kind: pa.DataType) -> pa.Array:
    """An array of that type which holds just this value. Raises _Misfit if that would change it."""
    with contextlib.suppress(ArithmeticError, TypeError, ValueError, UnfitValue, pa.ArrowException):
        one = _convert(value, kind)
        if not one.null_count:
            return one
    shown = str(kind).replace("large_", "")
    raise _Misfit(f"{value!r:.80} is not a value of type {shown}")


def _convert(value: Any, kind: pa.DataType) -> pa.Array:
    if is_plain_list(kind):
        parts = [pa.nulls(0, kind.value_type), *(_one(part, kind.value_type) for part in value)]
        if pa.types.is_fixed_size_list(kind) and len(value) != kind.list_size:
            raise ValueError
        return rebuild_lists(kind, np.array([0, len(value)]), pa.concat_arrays(parts), None).cast(kind)
    if pa.types.is_decimal(kind):
        return pa.array([Decimal(str(value))], kind)
    if pa.types.is_temporal(kind):
        return _convert_time(value, kind)
    if kind.id in NUMBER_DTYPES or pa.types.is_boolean(kind) or is_text(kind) or is_bytes(kind):
        return pa.array(conform_scalars([value], as_dtype(scalar_class(kind))), kind)
    return pa.array([value], kind)


def _convert_time(value: Any, kind: pa.DataType) -> pa.Array:
    """An integer counts nanoseconds, as in a tensor."""
    stored = native_values(pa.nulls(0, kind))
    assert stored is not None
    if isinstance(value, int | np.integer) and not isinstance(value, bool | np.timedelta64):
        value = stored.dtype.type(int(value), "ns")
    given = conform_scalars([value], np.dtype(stored.dtype.type))
    times = given.astype(stored.dtype)
    if given.dtype == object or times.astype(given.dtype) != given:
        raise ValueError
    ticks = times.astype("M8[ms]") if pa.types.is_date64(kind) else times
    return pa.array(ticks.view(np.int64)).cast(f"int{kind.bit_width}").view(kind)
