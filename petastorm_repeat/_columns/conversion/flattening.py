"""A column as one run of values, plus the lengths that cut it into cells. Tensors are made from this."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import CellError, Column, contiguous, object_column
from petastorm_repeat._columns.blocks.buffers import (
    is_list,
    list_parts,
    native_values,
    null_mask,
    offsets_of,
    owner_of,
)
from petastorm_repeat._columns.conversion.batches import unequal_lengths
from petastorm_repeat._columns.nulls.in_tensors import null_problem, with_nan
from petastorm_repeat._columns.types.leaves import EACH, Leaf


@dataclass(frozen=True)
class Flat:
    """The cells of one leaf, with no null in them and with the leaf's static axes checked."""

    leaf: Leaf
    num_rows: int
    values: Any  # one-dimensional: NumPy's, or Arrow's for text and decimals
    # One of the two is set. Lists know each axis's lengths, and may be uneven; arrays know their shapes.
    list_lengths: tuple[np.ndarray, ...] = ()
    array_shapes: np.ndarray | None = None

    def lengths(self, axes: int) -> list[np.ndarray]:
        """For each of the first axes, the length of every list along it."""
        if self.array_shapes is None:
            return list(self.list_lengths[:axes])
        return [
            np.repeat(self.array_shapes[:, axis], self.array_shapes[:, :axis].prod(axis=1))
            for axis in range(axes)
        ]

    def shapes(self) -> np.ndarray:
        """Each cell's shape, as (rows, rank). Raises if the lists inside a cell are uneven."""
        if self.array_shapes is not None:
            return self.array_shapes
        shapes = np.empty((self.num_rows, len(self.list_lengths)), np.int64)
        bounds = np.arange(self.num_rows + 1)
        for axis, lengths in enumerate(self.list_lengths):
            counts = np.diff(bounds)
            shapes[:, axis] = self.leaf.shape[axis] or 0
            shapes[counts > 0, axis] = lengths[bounds[:-1][counts > 0]]
            expected = np.repeat(shapes[:, axis], counts)
            if (expected != lengths).any():
                odd = int((expected != lengths).argmax())
                raise unequal_lengths(self.leaf.column, owner_of(odd, bounds), expected[odd], lengths[odd])
            bounds = offsets_of(lengths)[bounds]
        return shapes

    def batch_shapes(self, batch_size: int) -> np.ndarray:
        """The shape that the cells of each batch share, as (batches, rank). Raises if they differ."""
        shapes = self.shapes()
        expected = np.repeat(shapes[::batch_size], batch_size, axis=0)
        if (shapes != expected).any():
            row, axis = np.argwhere(shapes != expected)[0].tolist()
            raise unequal_lengths(self.leaf.column, row, expected[row, axis], shapes[row, axis])
        return shapes[::batch_size]

    def row_of(self, index: int) -> int:
        """The row that holds the value at `index`."""
        if self.array_shapes is not None:
            return owner_of(index, offsets_of(self.array_shapes.prod(axis=1)))
        return _row_of(index, self.list_lengths)


def flatten(column: Column, leaf: Leaf) -> Flat:
    if not isinstance(column, np.ndarray):
        return _from_arrow(contiguous(column), leaf)
    if leaf.path:
        column = object_column([_pick(cell, leaf.path, leaf, row) for row, cell in enumerate(column)])
    rank = len(leaf.shape)
    if column.ndim == 1 + rank:
        shapes = np.broadcast_to(np.array(column.shape[1:], np.int64), (len(column), rank))
        return _from_arrays(column.reshape(math.prod(column.shape)), shapes, leaf)
    if len(column) and all(type(cell) is np.ndarray and cell.ndim == rank for cell in column):
        shapes = np.array([cell.shape for cell in column], np.int64)
        return _from_arrays(np.concatenate([cell.ravel() for cell in column]), shapes, leaf)
    return _from_nested(column, leaf)


def null_error(leaf: Leaf, row: int) -> CellError:
    return CellError(leaf.column, row, null_problem(leaf.column, leaf.keys), TypeError)


def _from_arrow(array: pa.Array, leaf: Leaf) -> Flat:
    num_rows = len(array)
    lengths: list[np.ndarray] = []
    for step in (*(leaf.path or (EACH,) * len(leaf.shape)), None):
        if step is None and leaf.dtype.kind == "f":
            array = with_nan(array)
        nulls = null_mask(array)
        if nulls is not None:
            raise null_error(leaf, _row_of(int(nulls.argmax()), lengths))
        if isinstance(step, str):
            array = array.field(step)
        elif is_list(array.type) != (step is EACH):
            raise _wrong_shape(leaf, None, f"is stored as {array.type}")
        elif step is EACH:
            offsets, array = list_parts(array)
            lengths.append(np.diff(offsets))
    values = native_values(array)
    return _checked(Flat(leaf, num_rows, array if values is None else values, tuple(lengths)))


def _from_nested(cells: Sequence[Any] | np.ndarray, leaf: Leaf) -> Flat:
    lengths: list[np.ndarray] = []
    parts = list(cells)
    for axes_left in range(len(leaf.shape), 0, -1):
        for index, part in enumerate(parts):
            if part is None:
                raise null_error(leaf, _row_of(index, lengths))
            if not isinstance(part, list | tuple | np.ndarray):
                raise _wrong_shape(leaf, _row_of(index, lengths), "has too few axes")
            # Only an array of objects can hold further axes in its elements.
            if (
                isinstance(part, np.ndarray)
                and part.ndim != axes_left
                and (part.dtype != object or not part.ndim)
            ):
                raise _wrong_shape(leaf, _row_of(index, lengths), f"has shape {part.shape}")
        lengths.append(np.fromiter(map(len, parts), np.int64, len(parts)))
        parts = [element for part in parts for element in part]
    return _checked(Flat(leaf, len(cells), object_column(parts), tuple(lengths)))


def _from_arrays(values: np.ndarray, shapes: np.ndarray, leaf: Leaf) -> Flat:
    for axis, size in enumerate(leaf.shape):
        if size is not None and (shapes[:, axis] != size).any():
            row = int((shapes[:, axis] != size).argmax())
            raise _wrong_shape(leaf, row, f"has shape {tuple(shapes[row].tolist())}")
    return _checked(Flat(leaf, len(shapes), values, array_shapes=shapes))


def _checked(flat: Flat) -> Flat:
    for axis, lengths in enumerate(flat.list_lengths):
        size = flat.leaf.shape[axis]
        if size is not None and (lengths != size).any():
            odd = int((lengths != size).argmax())
            raise _wrong_shape(
                flat.leaf, _row_of(odd, flat.list_lengths[:axis]), f"has length {lengths[odd]}"
            )
    if isinstance(flat.values, np.ndarray) and flat.values.dtype == object:
        if flat.leaf.dtype.kind == "f" and any(value is None for value in flat.values):
            nan = flat.leaf.dtype.type("nan")
            flat = replace(flat, values=object_column([nan if v is None else v for v in flat.values]))
        for index, value in enumerate(flat.values):
            if value is None:
                raise null_error(flat.leaf, flat.row_of(index))
            if isinstance(value, list | np.ndarray):
                raise _wrong_shape(flat.leaf, flat.row_of(index), "has too many axes")
    return flat


def _pick(cell: Any, path: Sequence[Any], leaf: Leaf, row: int) -> Any:
    """One leaf of a struct or a map that is already in Python objects."""
    if cell is None or not path:
        return cell
    step, rest = path[0], path[1:]
    try:
        if step is EACH:
            parts = cell.items() if isinstance(cell, Mapping) else cell
            return [_pick(part, rest, leaf, row) for part in parts]
        part = cell[step] if isinstance(cell, Mapping) else cell[("key", "value").index(step)]
    except (LookupError, TypeError, ValueError):
        problem = f"{cell!r:.80} lacks the stored column's structure. Return its parts as separate fields."
        raise CellError(leaf.column, row, problem) from None
    return _pick(part, rest, leaf, row)


def _row_of(index: int, lengths: Sequence[np.ndarray]) -> int:
    for level in reversed(lengths):
        index = owner_of(index, offsets_of(level))
    return index


def _wrong_shape(leaf: Leaf, row: int | None, found: str) -> CellError:
    problem = (
        f"a value {found}, but the field's shape is {leaf.shape}. Declare the real shape, with None for an "
        "axis that varies, in the schema or in a TransformSpec's edit_fields."
    )
    return CellError(leaf.column, row, problem)
