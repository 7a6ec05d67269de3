"""Columns as the plain numeric arrays that any framework's tensors are made from."""

from __future__ import annotations

import numpy as np

from petastorm_repeat._columns.blocks.block import CellError, Column, contiguous
from petastorm_repeat._columns.blocks.buffers import NUMBER_DTYPES, native_values
from petastorm_repeat._columns.conversion.cells import arrow_cells
from petastorm_repeat._columns.conversion.conform import conform_scalars
from petastorm_repeat._columns.conversion.flattening import Flat, flatten, null_error
from petastorm_repeat._columns.types.casts import UnfitValue, cast_numbers, nanoseconds
from petastorm_repeat._columns.types.fields import NUMBER_KINDS, TIME_KINDS, declared_dtype, fits
from petastorm_repeat._columns.types.leaves import Leaf, leaves_of
from petastorm_repeat._schema.unischema import UnischemaField


def is_numeric(field: UnischemaField) -> bool:
    """Whether `to_dense` takes the field: numbers, booleans and times, in any shape."""
    return declared_dtype(field).kind in NUMBER_KINDS + TIME_KINDS


def to_dense(column: Column, field: UnischemaField) -> np.ndarray:
    """A writable, C-contiguous array of (rows, ...) in the field's dtype; times as int64 nanoseconds.

    Raises CellError for a null, for unequal lengths, and for a field that is not numeric.
    """
    if not is_numeric(field):
        kind = getattr(field.numpy_dtype, "__name__", field.numpy_dtype)
        problem = (
            f"values of type {kind} do not make a numeric tensor. Convert them in a TransformSpec, or "
            "leave the column out of schema_fields."
        )
        raise CellError(field.name, None, problem, TypeError)
    return np.require(dense_numbers(column, leaves_of(field)[0]), requirements=["C", "W"])


def dense_numbers(column: Column, leaf: Leaf) -> np.ndarray:
    """As `to_dense`, but a view where that is possible."""
    values = column
    if not isinstance(column, np.ndarray):
        is_plain = column.type.id in NUMBER_DTYPES and not column.null_count
        values = native_values(contiguous(column)) if is_plain else None
    is_ready = values is not None and values.dtype == leaf.dtype and values.dtype.kind in NUMBER_KINDS
    if is_ready and fits(values.shape[1:], leaf.shape):
        return values
    flat = flatten(column, leaf)
    shape = flat.batch_shapes(flat.num_rows)[0] if flat.num_rows else [size or 0 for size in leaf.shape]
    return flat_numbers(flat).reshape(flat.num_rows, *shape)


def flat_numbers(flat: Flat) -> np.ndarray:
    """The values in the leaf's dtype; times as int64 nanoseconds."""
    values, dtype = flat.values, flat.leaf.dtype
    if not len(values):
        return np.empty(0, np.int64 if dtype.kind in TIME_KINDS else dtype)
    if not isinstance(values, np.ndarray):
        values = arrow_cells(values, flat.leaf.column)
    try:
        if dtype.kind in NUMBER_KINDS:
            values = conform_scalars(values, dtype)
        elif not isinstance(values, np.ndarray) or values.dtype.kind != dtype.kind:
            values = conform_scalars(values, np.dtype(dtype.type))
        if values.dtype == object:
            raise null_error(flat.leaf, flat.row_of([value is None for value in values].index(True)))
        return nanoseconds(values) if dtype.kind in TIME_KINDS else cast_numbers(values, dtype)
    except UnfitValue as error:
        problem = f"{error.problem}. Convert it in a TransformSpec, or leave the column out of schema_fields."
        raise CellError(flat.leaf.column, flat.row_of(error.index), problem) from None
