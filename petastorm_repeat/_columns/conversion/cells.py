"""Columns as the values of single rows. A null is None, at any depth."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import CellError, Column, contiguous, object_column
from petastorm_repeat._columns.blocks.buffers import (
    byte_parts,
    is_bytes,
    is_list,
    is_plain_list,
    is_text,
    list_parts,
    native_values,
    null_mask,
    offsets_of,
)
from petastorm_repeat._columns.types.fields import TEXT_KINDS, declared_dtype, split_lists
from petastorm_repeat._schema.unischema import UnischemaField
from petastorm_repeat.errors import DecodeFieldError

_MAX_TICKS_AS_MICROSECONDS = {"s": (2**63 - 1) // 10**6, "ms": (2**63 - 1) // 10**3}


def to_cells(column: Column, field: UnischemaField) -> Sequence[Any]:
    """One value for each row. Arrays are writable, and share no memory with the stored data."""
    if not isinstance(column, np.ndarray):
        return arrow_cells(contiguous(column), field.name)
    if column.ndim > 1:
        return list(writable(column))
    if column.dtype != object:
        return list(_in_row_unit(column))
    dtype = declared_dtype(field)
    if dtype.kind in TEXT_KINDS and not field.shape:
        plain = str if dtype.kind == "U" else bytes
        return [dtype.type(cell) if type(cell) is plain else cell for cell in column]
    return list(column)


def cell_lengths(column: Column) -> np.ndarray:
    """Each cell's length along its first axis: a string's in bytes, and 0 for a null."""
    if isinstance(column, np.ndarray):
        if column.ndim > 1:
            return np.full(len(column), column.shape[1], np.int64)
        return np.fromiter(map(_length, column), np.int64, len(column))
    array = contiguous(column)
    if not (is_list(array.type) or is_text(array.type) or is_bytes(array.type)):
        raise ValueError(f"Values of type {array.type} have no length. Use a column of lists or strings.")
    lengths = np.diff((list_parts if is_list(array.type) else byte_parts)(array)[0])
    nulls = null_mask(array)
    return lengths if nulls is None else np.where(nulls, 0, lengths)


def arrow_cells(array: pa.Array, name: str) -> list[Any]:
    try:
        return _cells(array)
    except (UnicodeDecodeError, pa.ArrowException) as error:
        raise undecodable(array, name, error) from error


def undecodable(array: pa.Array, name: str, error: Exception) -> Exception:
    """Parquet readers do not check that strings are UTF-8, so it shows only when they become `str`."""
    for row in range(len(array)):
        try:
            array.take([row]).validate(full=True)
        except pa.ArrowInvalid as fault:
            problem = f"the stored value is not valid ({fault}). Store raw bytes in a binary column."
            return CellError(name, row, problem, DecodeFieldError)
    return CellError(name, None, f"the stored values cannot be converted: {error}", DecodeFieldError)


def python_values(array: pa.Array) -> np.ndarray:
    """An object array of str, bytes, Decimal, dicts (structs) or lists of pairs (maps)."""
    if is_text(array.type) or is_bytes(array.type):
        return array.to_numpy(zero_copy_only=False)
    return object_column(_cells(array))


def even_lists(array: pa.Array) -> tuple[pa.Array, tuple[int, ...]] | None:
    """The innermost elements and the shape that they fill; None if a list is null or lengths differ."""
    shape = [len(array)]
    while is_plain_list(array.type):
        if array.null_count:
            return None
        size = array.type.list_size if pa.types.is_fixed_size_list(array.type) else 0
        offsets, array = list_parts(array)
        if len(offsets) > 1:
            size = int(offsets[1])
            if (offsets[1:] - offsets[:-1] != size).any():
                return None
        shape.append(size)
    return array, tuple(shape)


def as_dicts(columns: Mapping[Any, Sequence[Any]], count: int) -> list[dict[Any, Any]]:
    """A dict for each of the `count` entries that every column has."""
    entries = zip(*columns.values(), strict=True) if columns else repeat((), count)
    return list(map(dict, map(zip, repeat(tuple(columns)), entries)))


def writable(values: np.ndarray) -> np.ndarray:
    return values if values.flags.writeable else values.copy()


def _cells(array: pa.Array) -> list[Any]:
    kind = array.type
    values = native_values(array)
    cells: list[Any]
    if values is not None:
        cells = list(_in_row_unit(values))
    elif is_text(kind) or is_bytes(kind):
        scalar = np.str_ if is_text(kind) else np.bytes_
        return [None if value is None else scalar(value) for value in python_values(array)]
    elif is_plain_list(kind):
        cells = _list_cells(array)
    elif pa.types.is_map(kind):
        offsets, entries = list_parts(array)
        pairs = list(zip(_cells(entries.field(0)), _cells(entries.field(1)), strict=True))
        cells = [pairs[start:stop] for start, stop in pairwise(offsets.tolist())]
    elif pa.types.is_struct(kind) and kind.num_fields:
        names = [part.name for part in kind]
        parts = [_cells(array.field(index)) for index in range(len(names))]
        cells = [dict(zip(names, row, strict=True)) for row in zip(*parts, strict=True)]
    else:
        return array.to_pylist()
    nulls = null_mask(array)
    if nulls is not None:
        for row in np.flatnonzero(nulls).tolist():
            cells[row] = None
    return cells


def _list_cells(array: pa.Array) -> list[Any]:
    """A cell's form depends on that cell alone: an array if it can be one, else an array of objects."""
    even = even_lists(array)
    if even is not None and not even[0].null_count:
        return list(_elements(even[0]).reshape(even[1]))
    offsets, elements = list_parts(array)
    spans = pairwise(offsets.tolist())
    if is_plain_list(elements.type):
        inner = _cells(elements)
        axes, innermost = split_lists(elements.type)
        dtype = _elements(pa.nulls(0, innermost)).dtype
        empty = np.empty((0, *(size or 0 for size in axes)), dtype)
        return [
            stack_if_even(inner[start:stop], len(axes)) if stop > start else empty for start, stop in spans
        ]
    values = _elements(elements)
    cells = [values[start:stop] for start, stop in spans]
    nulls = null_mask(elements)
    if nulls is not None and values.dtype != object:
        for row in np.flatnonzero(np.diff(offsets_of(nulls)[offsets])).tolist():
            cells[row] = object_column(cells[row])
            cells[row][nulls[offsets[row] : offsets[row + 1]]] = None
    return cells


def stack_if_even(parts: Sequence[Any], rank: int) -> np.ndarray:
    """Arrays of that rank and one shape as one array; anything else as an array of objects."""
    first = parts[0]
    if not all(
        isinstance(part, np.ndarray) and part.ndim == rank and part.shape == first.shape for part in parts
    ):
        return object_column(parts)
    if any(part.dtype == object for part in parts):
        # NumPy's own conversion to objects would turn nanosecond times into integers.
        parts = [
            part if part.dtype == object else object_column(part.ravel()).reshape(part.shape)
            for part in parts
        ]
    return np.stack(parts)


def _elements(array: pa.Array) -> np.ndarray:
    values = native_values(array)
    return python_values(array) if values is None else writable(values)


def _in_row_unit(values: np.ndarray) -> np.ndarray:
    """Rows hold timestamps in microseconds, as Petastorm's do, unless that would change them."""
    if values.dtype.kind != "M" or not len(values):
        return values
    limit = _MAX_TICKS_AS_MICROSECONDS.get(np.datetime_data(values.dtype)[0])
    ticks = values.view(np.int64)
    if limit is None or ticks.min() < -limit or ticks.max() > limit:
        return values
    return values.astype("M8[us]")


def _length(cell: Any) -> int:
    if cell is None:
        return 0
    try:
        return len(cell.encode() if isinstance(cell, str) else cell)
    except TypeError:
        raise ValueError(f"{cell!r:.80} has no length. Use a column of lists, arrays or strings.") from None
