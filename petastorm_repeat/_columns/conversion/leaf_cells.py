"""One leaf of a column as a run of values, with the lengths that cut it into cells."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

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
from petastorm_repeat._columns.nulls.in_tensors import null_error, with_nan
from petastorm_repeat._columns.types.leaves import EACH, Leaf


class LeafCells(NamedTuple):
    """The cells of one leaf, with no null in them and with the leaf's static axes checked."""

    leaf: Leaf
    num_rows: int
    values: Any  # one-dimensional: NumPy's, or Arrow's for text and decimals
    # One of the two is set. Lists know each axis's lengths, which may differ; arrays know their shapes.
    list_lengths: Sequence[np.ndarray] = ()
    array_shapes: np.ndarray | None = None

    def lengths(self, axes: int) -> list[np.ndarray]:
        """For each of the first axes, the length of every list along it."""
        if (shapes := self.array_shapes) is None:
            return list(self.list_lengths[:axes])
        return [np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)) for axis in range(axes)]

    def row_of(self, index: int) -> int:
        """The row that holds the value at `index`."""
        shapes = self.array_shapes
        return row_of(index, self.list_lengths if shapes is None else [shapes.prod(axis=1)])


def leaf_cells(column: Column, leaf: Leaf) -> LeafCells:
    """Raises CellError for a null, and for a cell that does not have the leaf's shape."""
    if not isinstance(column, np.ndarray):
        return _from_arrow(contiguous(column), leaf)
    if leaf.path:
        column = object_column([_pick(cell, leaf.path, leaf, row) for row, cell in enumerate(column)])
    rank = len(leaf.shape)
    if column.ndim == 1 + rank:
        shapes = np.broadcast_to(np.array(column.shape[1:], np.int64), (len(column), rank))
        return _from_arrays(column.reshape(math.prod(column.shape)), shapes, leaf)
    if set(map(type, column)) == {np.ndarray} and set(map(attrgetter("ndim"), column)) == {rank}:
        shapes = np.array(list(map(attrgetter("shape"), column)), np.int64)
        return _from_arrays(np.concatenate(list(column), axis=None), shapes, leaf)
    return _from_nested(column, leaf)


def row_of(index: int, lengths: Sequence[np.ndarray]) -> int:
    """The row that holds an element, given the lengths of the lists at each depth above it."""
    for level in reversed(lengths):
        index = owner_of(index, offsets_of(level))
    return index


def _from_arrow(array: pa.Array, leaf: Leaf) -> LeafCells:
    num_rows = len(array)
    lengths: list[np.ndarray] = []
    for step in (*(leaf.path or (EACH,) * len(leaf.shape)), None):
        if step is None and leaf.dtype.kind == "f":
            array = with_nan(array)
        if (step is not None or not leaf.is_nullable) and (nulls := null_mask(array)) is not None:
            raise null_error(leaf.column, row_of(int(nulls.argmax()), lengths), leaf.keys)
        if isinstance(step, str):
            array = array.field(step)
        elif is_list(array.type) != (step is EACH):
            raise _wrong_shape(leaf, None, f"is stored as {array.type}")
        elif step is EACH:
            offsets, array = list_parts(array)
            lengths.append(np.diff(offsets))
    values = native_values(array)
    return _checked(LeafCells(leaf, num_rows, array if values is None else values, lengths))


def _from_nested(cells: np.ndarray, leaf: Leaf) -> LeafCells:
    lengths: list[np.ndarray] = []
    parts = list(cells)
    for axes_left in range(len(leaf.shape), 0, -1):
        for index, part in enumerate(parts):
            if part is None:
                raise null_error(leaf.column, row_of(index, lengths), leaf.keys)
            if not isinstance(part, list | tuple | np.ndarray):
                raise _wrong_shape(leaf, row_of(index, lengths), "has too few axes")
            # Only an array of objects can hold further axes in its elements.
            if (
                isinstance(part, np.ndarray)
                and part.ndim != axes_left
                and (part.dtype != object or not part.ndim)
            ):
                raise _wrong_shape(leaf, row_of(index, lengths), f"has shape {part.shape}")
        lengths.append(np.fromiter(map(len, parts), np.int64, len(parts)))
        parts = list(chain.from_iterable(parts))
    return _checked(LeafCells(leaf, len(cells), object_column(parts), lengths))


def _from_arrays(values: np.ndarray, shapes: np.ndarray, leaf: Leaf) -> LeafCells:
    for axis, size in enumerate(leaf.shape):
        if size is not None and (is_wrong := shapes[:, axis] != size).any():
            row = int(is_wrong.argmax())
            raise _wrong_shape(leaf, row, f"has shape {tuple(shapes[row].tolist())}")
    return _checked(LeafCells(leaf, len(shapes), values, array_shapes=shapes))


def _checked(cells: LeafCells) -> LeafCells:
    leaf, values = cells.leaf, cells.values
    for axis, (size, lengths) in enumerate(zip(leaf.shape, cells.list_lengths, strict=False)):
        if size is not None and (is_wrong := lengths != size).any():
            odd = int(is_wrong.argmax())
            raise _wrong_shape(leaf, row_of(odd, cells.lengths(axis)), f"has length {lengths[odd]}")
    kinds = set(map(type, values)) if isinstance(values, np.ndarray) and values.dtype == object else ()
    if not any(issubclass(kind, list | np.ndarray | None) for kind in kinds):
        return cells
    values = values.copy()
    for index, value in enumerate(values):
        if isinstance(value, list | np.ndarray):
            raise _wrong_shape(leaf, cells.row_of(index), "has too many axes")
        if value is None and leaf.is_nullable:
            continue
        if value is None and leaf.dtype.kind != "f":
            raise null_error(leaf.column, cells.row_of(index), leaf.keys)
        if value is None:
            values[index] = leaf.dtype.type("nan")
    return cells._replace(values=values)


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


def _wrong_shape(leaf: Leaf, row: int | None, found: str) -> CellError:
    problem = (
        f"a value {found}, but the field's shape is {leaf.shape}. Declare the real shape, with None for an "
        "axis that varies, in the schema or in a TransformSpec's edit_fields."
    )
    return CellError(leaf.column, row, problem)
