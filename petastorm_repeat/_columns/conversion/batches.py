"""Columns as the NumPy arrays of a batch. Null numbers and times are masked; other nulls are None."""

from __future__ import annotations

import datetime
import operator
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import CellError, Column, contiguous, fit_for_take, object_column
from petastorm_repeat._columns.blocks.buffers import (
    NUMBER_DTYPES,
    byte_parts,
    is_plain_list,
    is_text,
    list_parts,
    native_values,
    null_mask,
    rectangular,
)
from petastorm_repeat._columns.conversion.cells import (
    naming_bad_text,
    python_values,
    stack_if_alike,
    to_cells,
    writable,
)
from petastorm_repeat._columns.types.fields import NATIVE_KINDS, TIME_KINDS, declared_dtype
from petastorm_repeat._schema.unischema import UnischemaField

# A `<U` array gives every string the room of the longest. Past both bounds, objects are used instead.
_MAX_PADDED_CHARACTERS = 2**24
_MAX_PADDING_RATIO = 16


def to_batch(column: Column, field: UnischemaField, *, ragged: bool = False) -> np.ndarray:
    """One array whose first axis is the rows. With `ragged`, lists and arrays are one object a row."""
    if isinstance(column, np.ndarray):
        if ragged and field.shape:
            return object_column(to_cells(column, field))
        return _numpy_batch(column, field)
    if (array := contiguous(column)).type.id in NUMBER_DTYPES:
        return _values(array)
    with naming_bad_text(array, field.name):
        if not is_plain_list(array.type):
            return _strings(array) if is_text(array.type) else _dates_as_objects(_values(array))
        if not ragged and (found := rectangular(array)) is not None:
            return writable(_values(found[0])).reshape(found[1])
    if not ragged:
        _refuse_unequal_lists(array, field.name)
    return object_column(to_cells(array, field))


def unequal_lengths(name: str, row: int, one: object, other: object) -> CellError:
    return CellError(
        name,
        row,
        f"its values have unequal lengths ({one} and {other}), so they do not make one array. Pass "
        f"ragged_fields=[{name!r}] to keep them apart, or pad them with make_parquet_dataset's pad_value. "
        "make_parquet_loader has that too. For decode_images, give a size.",
        RuntimeError,
    )


def _masked(values: np.ndarray, nulls: np.ndarray) -> np.ndarray:
    """Code that ignores the mask meets NaN, NaT or 0 under it."""
    blank = {"f": np.nan, "M": "NaT", "m": "NaT"}.get(values.dtype.kind, 0)
    return np.ma.MaskedArray(np.where(nulls, np.array(blank, values.dtype), values), nulls)


def _from_scalars(objects: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Objects that are all NumPy's scalars or None, as a batch. Any others stay as they are."""
    if not all(issubclass(kind, np.generic | None) for kind in set(map(type, objects.flat))):
        return objects
    nulls = np.fromiter(map(operator.is_, objects.flat, repeat(None)), bool).reshape(objects.shape)
    present = objects[~nulls].tolist()
    if dtype.kind in TIME_KINDS and np.datetime_data(dtype)[0] == "generic":
        dtype = np.array(present).dtype if present else np.dtype(f"{dtype.kind}8[us]")
    values = np.zeros(objects.shape, dtype)
    values[~nulls] = np.array(present, dtype)
    return _dates_as_objects(_masked(values, nulls) if nulls.any() else values)


def _values(array: pa.Array) -> np.ndarray:
    values = native_values(array)
    if values is None:
        return python_values(array)
    nulls = null_mask(array)
    return values if nulls is None else _masked(values, nulls)


def _strings(array: pa.Array) -> np.ndarray:
    objects = python_values(array)
    if array.null_count:
        return objects
    offsets, data = byte_parts(array)
    lengths = np.diff(offsets)
    # A `<U` array drops the NUL characters that end a string.
    ends_in_nul = not data[offsets[1:][lengths > 0] - 1].all()
    return objects if ends_in_nul or _pads_too_much(lengths) else objects.astype(str)


def _pads_too_much(lengths: np.ndarray) -> bool:
    padded = len(lengths) * int(lengths.max(initial=0))
    return padded > max(_MAX_PADDED_CHARACTERS, _MAX_PADDING_RATIO * int(lengths.sum()))


def _dates_as_objects(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "M" or values.ndim > 1 or np.datetime_data(values.dtype)[0] != "D":
        return values
    days = np.ma.getdata(values)
    dates = days.astype(object)
    # NumPy gives a bare integer for a day that `datetime.date` cannot hold.
    beyond = np.flatnonzero(
        (days < np.datetime64(datetime.date.min)) | (days > np.datetime64(datetime.date.max))
    )
    dates[beyond] = object_column(days[beyond])
    return dates


def _refuse_unequal_lists(array: pa.Array, name: str) -> None:
    """Null lists have no length, so they differ from none."""
    rows = np.arange(len(array))
    while is_plain_list(array.type):
        if (nulls := null_mask(array)) is not None:
            array, rows = fit_for_take(array).drop_null(), rows[~nulls]
        offsets, array = list_parts(array)
        lengths = np.diff(offsets)
        if (differs := lengths != lengths[:1]).any():
            odd = int(differs.argmax())
            raise unequal_lengths(name, int(rows[odd]), lengths[0], lengths[odd])
        rows = np.repeat(rows, lengths)


def _numpy_batch(column: np.ndarray, field: UnischemaField) -> np.ndarray:
    if column.dtype != object:
        return _dates_as_objects(column) if column.ndim == 1 else writable(column)
    dtype = declared_dtype(field)
    if column.ndim == 1 and field.shape:
        if not len(column):
            return np.empty((0, *(max(size or 0, 0) for size in field.shape)), dtype)
        _refuse_unequal_cells(column, field)
        column = stack_if_alike(list(column), len(field.shape))
    if column.dtype == object and dtype.kind in NATIVE_KINDS and column.ndim == 1 + len(field.shape or ()):
        return _from_scalars(column, dtype)
    if dtype.kind == "U" and not field.shape and all(map(isinstance, column, repeat(str))):
        lengths = np.fromiter(map(len, column), np.int64, len(column))
        if not (any(map(str.endswith, column, repeat("\0"))) or _pads_too_much(lengths)):
            return column.astype(str)
    return column


def _refuse_unequal_cells(cells: Sequence[Any] | np.ndarray, field: UnischemaField) -> None:
    sizes: dict[int, int] = {}

    def visit(cell: Any, axis: int, row: int) -> None:
        if not isinstance(cell, np.ndarray):
            return
        for offset, size in enumerate(cell.shape):
            if sizes.setdefault(axis + offset, size) != size:
                raise unequal_lengths(field.name, row, sizes[axis + offset], size)
        if cell.dtype == object and axis + cell.ndim < len(field.shape):
            for part in cell.flat:
                visit(part, axis + cell.ndim, row)

    for row, cell in enumerate(cells):
        visit(cell, 0, row)
