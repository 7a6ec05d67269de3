"""Blocks as Arrow tables or as dicts of NumPy arrays, and back, around a batch reader's user code."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import Block, CellError, Column, contiguous, object_column
from petastorm_repeat._columns.conversion.batches import to_batch
from petastorm_repeat._columns.conversion.cells import writable
from petastorm_repeat._columns.conversion.conform import from_cells
from petastorm_repeat._columns.types.fields import declared_dtype
from petastorm_repeat._columns.types.normalize import normalize_column
from petastorm_repeat._schema.unischema import UnischemaField


def to_arrays(
    block: Block, fields: Sequence[UnischemaField], ragged: Collection[str]
) -> dict[str, np.ndarray]:
    """The columns as a batch reader delivers them, in arrays that the caller may change."""
    return {f.name: writable(to_batch(block.columns[f.name], f, ragged=f.name in ragged)) for f in fields}


def from_arrays(arrays: Mapping[str, Any], fields: Sequence[UnischemaField]) -> Block:
    lengths = {f.name: _length(arrays[f.name]) for f in fields}
    if None in lengths.values() or len(set(lengths.values())) > 1:
        raise ValueError(
            f"A transform must return arrays with one value for each row, but their lengths are {lengths}. "
            "If it drops rows, drop them from every column."
        )
    columns = {f.name: _conformed(arrays[f.name], f) for f in fields}
    return Block(columns, next(iter(lengths.values()), 0) or 0)


def to_table(block: Block, fields: Sequence[UnischemaField]) -> pa.Table:
    return pa.table({f.name: _as_arrow(block.columns[f.name], f) for f in fields})


def from_table(table: pa.Table, fields: Sequence[UnischemaField], stored: Mapping[str, pa.DataType]) -> Block:
    """The columns that are `stored` must keep their types, and stay in Arrow's form."""
    columns = {}
    for field in fields:
        if table.schema.names.count(field.name) > 1:
            raise ValueError(
                f"A transform must return one column named {field.name!r}, but returned "
                f"{table.schema.names}. Replace a column with set_column(), not append_column()."
            )
        column = normalize_column(table[field.name], table.schema.field(field.name))
        if field.name not in stored:
            column = _conformed(to_batch(column, field, ragged=None in field.shape or not field.shape), field)
        elif column.type != stored[field.name]:
            change = f"from {stored[field.name]} to {column.type}"
            problem = f"the transform changed its type {change}. Declare that in edit_fields."
            raise CellError(field.name, None, problem)
        else:  # Tensors are made over it, but the function may have kept it, or returned it twice.
            column = pa.concat_arrays(getattr(column, "chunks", None) or [contiguous(column)])
        columns[field.name] = column
    return Block(columns, table.num_rows)


def _length(values: Any) -> int | None:
    is_column = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
    return len(values) if is_column else None


def _conformed(values: Any, field: UnischemaField) -> Column:
    if isinstance(values, list | tuple):
        return from_cells(values, field)
    if np.ma.is_masked(values):
        return from_cells(object_column(values), field)
    values = np.asarray(values)
    if values.ndim == 1 and not field.shape and values.dtype.kind in "US":
        return from_cells(values.tolist(), field)
    # The function may fill the same array again at its next call.
    return from_cells(values.copy(), field)


def _as_arrow(column: Column, field: UnischemaField) -> Column:
    """Decoded arrays become lists: of a fixed size along the axes that the field fixes."""
    if not isinstance(column, np.ndarray):
        return column
    if column.dtype != object:
        values = pa.array(column.ravel())
        for size in reversed(column.shape[1:]):
            values = pa.FixedSizeListArray.from_arrays(values, size)
        return values if None not in field.shape else values.cast(_list_type(field))
    cells = [cell.tolist() if isinstance(cell, np.ndarray) and cell.ndim > 1 else cell for cell in column]
    return pa.array(cells, _list_type(field) if declared_dtype(field).kind in "biuf" else None)


def _list_type(field: UnischemaField) -> pa.DataType:
    kind = pa.from_numpy_dtype(declared_dtype(field))
    for size in reversed(field.shape):
        kind = pa.list_(kind, -1 if size is None else size)
    return kind
