"""Columns as the values of single rows. A null is None, at any depth."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import CellError, Column, contiguous, object_column
from petastorm_repeat._columns.blocks.buffers import (
    is_bytes,
    is_list,
    is_plain_list,
    is_text,
    lengths_of,
    list_parts,
    native_values,
    null_mask,
    offsets_of,
    pieces,
    rectangular,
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
    return lengths_of(array)


def arrow_cells(array: pa.Array, name: str) -> list[Any]:
    with naming_bad_text(array, name):
        return _cells(array)


@contextlib.contextmanager
def naming_bad_text(array: pa.Array, name: str) -> Iterator[None]:
    """Parquet readers do not check that strings are UTF-8, so it shows only when they become `str`."""
    try:
        yield
    except (ValueError, OverflowError, pa.ArrowException) as error:
        for row in range(len(array)):
            try:
                array.take([row]).validate(full=True)
            except pa.ArrowInvalid as fault:
                problem = f"the stored value is not valid ({fault}). Store raw bytes in a binary column."
                raise CellError(name, row, problem, DecodeFieldError) from error
        problem = f"the stored values cannot be converted: {error}"
        raise CellError(name, None, problem, DecodeFieldError) from error


def python_values(array: pa.Array) -> np.ndarray:
    """An object array of str, bytes, Decimal, dicts (structs) or lists of pairs (maps)."""
    if is_text(array.type) or is_bytes(array.type):
        return array.to_numpy(zero_copy_only=False)
    return object_column(_cells(array))


def record_cells(array: pa.Array, cells_of: Callable[[pa.Array], list[Any]]) -> list[Any]:
    """A dict for each struct, or a list of pairs for each map, of what `cells_of` makes of their parts."""
    if pa.types.is_struct(array.type):
        return as_dicts(
            {part.name: cells_of(array.field(n)) for n, part in enumerate(array.type)}, len(array)
        )
    offsets, entries = list_parts(array)
    return pieces(list(zip(cells_of(entries.field(0)), cells_of(entries.field(1)), strict=True)), offsets)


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
        cells = list(map(np.str_ if is_text(kind) else np.bytes_, python_values(array)))
    elif kind.num_fields:
        cells = _list_cells(array) if is_plain_list(kind) else record_cells(array, _cells)
    else:
        return array.to_pylist()
    if (nulls := null_mask(array)) is not None:
        for row in np.flatnonzero(nulls).tolist():
            cells[row] = None
    return cells


def _list_cells(array: pa.Array) -> list[Any]:
    """A cell's form depends on that cell alone: an array if it can be one, else an array of objects."""
    if (whole := _one_array(array)) is not None:
        return list(whole)
    offsets, elements = list_parts(array)
    if is_plain_list(elements.type):
        axes, innermost = split_lists(elements.type)
        empty = np.empty((0, *(size or 0 for size in axes)), _elements(pa.nulls(0, innermost)).dtype)
        if (whole := _one_array(elements)) is not None:
            return [cell if len(cell) else empty for cell in pieces(whole, offsets)]
        return [stack_if_alike(x, len(axes)) if x else empty for x in pieces(_cells(elements), offsets)]
    values = _elements(elements)
    cells = pieces(values, offsets)
    nulls = null_mask(elements)
    if nulls is not None and values.dtype != object:
        for row in np.flatnonzero(np.diff(offsets_of(nulls)[offsets])).tolist():
            cells[row] = object_column(cells[row])
            cells[row][nulls[offsets[row] : offsets[row + 1]]] = None
    return cells


def _one_array(array: pa.Array) -> np.ndarray | None:
    """Lists as the axes of an array; None if they have a null or unequal lengths."""
    found = rectangular(array)
    return None if found is None or found[0].null_count else _elements(found[0]).reshape(found[1])


def stack_if_alike(parts: Sequence[Any], rank: int) -> np.ndarray:
    """Arrays of that rank and one shape as one array; anything else as an array of objects."""
    shapes = {part.shape if isinstance(part, np.ndarray) and part.ndim == rank else None for part in parts}
    if len(shapes) > 1 or None in shapes:
        return object_column(parts)
    if any(part.dtype == object for part in parts):
        # NumPy's own conversion to objects would turn nanosecond times into integers.
        parts = [object_column(part.ravel()).reshape(part.shape) for part in parts]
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
