"""Columns as the plain numeric arrays that any framework's tensors are made from."""

from __future__ import annotations

import numpy as np

from petastorm_repeat._columns.blocks.block import CellError, Column, contiguous
from petastorm_repeat._columns.blocks.buffers import native_values
from petastorm_repeat._columns.conversion.cells import arrow_cells
from petastorm_repeat._columns.conversion.conform import conform_scalars
from petastorm_repeat._columns.conversion.leaf_cells import LeafCells, leaf_cells
from petastorm_repeat._columns.conversion.stacking import stack_batches
from petastorm_repeat._columns.nulls.in_tensors import null_error
from petastorm_repeat._columns.types.casts import UnfitValue, nanoseconds
from petastorm_repeat._columns.types.fields import (
    NATIVE_KINDS,
    NUMBER_KINDS,
    TIME_KINDS,
    declared_dtype,
    fits,
)
from petastorm_repeat._columns.types.leaves import Leaf, leaves_of
from petastorm_repeat._schema.unischema import UnischemaField

# As in Petastorm: TensorFlow and PyTorch can do little with these unsigned types.
WIDENED: dict[np.dtype, np.dtype] = {np.dtype("u2"): np.dtype("i4"), np.dtype("u4"): np.dtype("i8")}


def is_numeric(field: UnischemaField) -> bool:
    """Whether the field holds numbers, booleans or times, in any shape."""
    return declared_dtype(field).kind in NATIVE_KINDS


def to_numbers(column: Column, field: UnischemaField) -> np.ndarray:
    """The `number_array` of a numeric field, writable and C-contiguous."""
    return np.require(number_array(column, leaves_of(field)[0]), requirements=["C", "W"])


def number_array(column: Column, leaf: Leaf) -> np.ndarray:
    """An array of (rows, ...), which may be a view. Raises CellError for a null and for unequal lengths."""
    values = column = contiguous(column)
    if not isinstance(column, np.ndarray):
        values = None if column.null_count else native_values(column)
    is_ready = values is not None and values.dtype == leaf.dtype and values.dtype.kind in NUMBER_KINDS
    if is_ready and fits(values.shape[1:], leaf.shape):
        return values
    cells = leaf_cells(column, leaf)
    if not cells.num_rows or None not in leaf.shape:
        return numbers_of(cells).reshape(cells.num_rows, *(size or 0 for size in leaf.shape))
    values, (shape,) = stack_batches(cells, numbers_of(cells), cells.num_rows)
    return values.reshape(shape)


def numbers_of(cells: LeafCells) -> np.ndarray:
    """The values in the leaf's dtype; times as int64 nanoseconds."""
    leaf, values, is_time = cells.leaf, cells.values, cells.leaf.dtype.kind in TIME_KINDS
    if not len(values):
        return np.empty(0, np.int64 if is_time else leaf.dtype)
    if not isinstance(values, np.ndarray):
        values = arrow_cells(values, leaf.column)
    try:
        if not (is_time and isinstance(values, np.ndarray) and values.dtype.kind == leaf.dtype.kind):
            values = conform_scalars(values, np.dtype(leaf.dtype.type) if is_time else leaf.dtype)
        if values.dtype == object:
            raise null_error(leaf.column, cells.row_of([v is None for v in values].index(True)), leaf.keys)
        return nanoseconds(values) if is_time else values
    except UnfitValue as error:
        problem = f"{error.problem}. Convert it in a TransformSpec, or leave the column out of schema_fields."
        raise CellError(leaf.column, cells.row_of(error.index), problem) from None
