"""Nulls on their way into a tensor: NaN among floats, and an error among anything else."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import CellError, Column, contiguous, object_column
from petastorm_repeat._columns.blocks.buffers import is_list, list_parts, native_values, null_mask
from petastorm_repeat._columns.blocks.rebuilding import rebuild_lists, rebuild_struct
from petastorm_repeat._columns.conversion.cells import to_cells
from petastorm_repeat._columns.types.fields import declared_dtype
from petastorm_repeat._schema.unischema import UnischemaField


def with_nan(array: pa.Array) -> pa.Array:
    """NaN for each null float, at any depth. Null lists and structs stay null."""
    kind, nulls = array.type, null_mask(array)
    if pa.types.is_floating(kind) and nulls is not None:
        values = native_values(array)
        assert values is not None
        return pa.array(np.where(nulls, values.dtype.type("nan"), values))
    if nulls is None and pa.types.is_struct(kind):
        return rebuild_struct(kind, [with_nan(part) for part in array.flatten()], None)
    if nulls is None and is_list(kind):
        offsets, elements = list_parts(array)
        return rebuild_lists(kind, offsets, with_nan(elements), None)
    return array


def null_problem(name: str, keys: Sequence[str] = ()) -> str:
    """`keys` lead to a part of a struct."""
    fill = "value"
    for key in reversed(keys):
        fill = f"{{{key!r}: {fill}}}"
    subject = f"its part {'.'.join(keys)!r}" if keys else "it"
    return (
        f"{subject} has a null, which a tensor cannot hold. Either the null is stored, or the file lacks "
        f"this {'part' if keys else 'column'}. Pass fill_nulls={{{name!r}: {fill}}} to replace nulls, or "
        "leave the column out of schema_fields."
    )


def tensor_cells(column: Column, field: UnischemaField) -> Sequence[Any]:
    """As `to_cells`, with no null left. Raises CellError, which names the part that has one."""
    if not isinstance(column, np.ndarray):
        column = with_nan(contiguous(column))
    elif column.dtype == object and declared_dtype(field).kind == "f":
        column = object_column([_cell_with_nan(cell, field, len(field.shape)) for cell in column])
    cells = to_cells(column, field)
    for row, cell in enumerate(cells):
        if (keys := _path_to_null(cell)) is not None:
            raise CellError(field.name, row, null_problem(field.name, keys), TypeError) from None
    return cells


def _cell_with_nan(cell: Any, field: UnischemaField, axes: int) -> Any:
    if cell is None and not axes:
        return declared_dtype(field).type("nan")
    if not (axes and isinstance(cell, np.ndarray) and cell.dtype == object):
        return cell
    parts = [_cell_with_nan(part, field, axes - 1) for part in cell]
    is_even = all(part is not None for part in parts) and len({np.shape(part) for part in parts}) == 1
    return np.array(parts) if is_even else object_column(parts)


def _path_to_null(cell: Any) -> tuple[str, ...] | None:
    if isinstance(cell, Mapping):
        paths = ((key, _path_to_null(part)) for key, part in cell.items())
        return next(((str(key), *path) for key, path in paths if path is not None), None)
    if isinstance(cell, np.ndarray) and cell.dtype != object:
        return () if np.ma.is_masked(cell) else None
    if isinstance(cell, np.ndarray | list | tuple):
        parts = cell.flat if isinstance(cell, np.ndarray) else cell
        return next((path for path in map(_path_to_null, parts) if path is not None), None)
    return () if cell is None else None
