"""Nulls on their way into a tensor: NaN among floats, None in a list of text, and else an error."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import CellError, object_column
from petastorm_repeat._columns.blocks.buffers import (
    is_bytes,
    is_list,
    is_text,
    list_parts,
    native_values,
    null_mask,
    owner_of,
)
from petastorm_repeat._columns.blocks.rebuilding import with_children

Keys = tuple[str, ...]  # They lead to a part of a struct.


class NullError(CellError):
    """The source adds the other columns that have nulls."""

    holds_text = False  # Whether the output is known to hold a null text.


def null_error(name: str, row: int | None, keys: Sequence[str] = ()) -> NullError:
    fill = "value"
    for key in reversed(keys):
        fill = f"{{{key!r}: {fill}}}"
    subject = f"its part {'.'.join(keys)!r}" if keys else "it"
    problem = (
        f"{subject} has a null, which a tensor cannot hold. Either the null is stored, or the file lacks "
        f"this {'part' if keys else 'column'}. Pass fill_nulls={{{name!r}: {fill}}} to replace nulls, or "
        "leave the column out of schema_fields."
    )
    return NullError(name, row, problem, TypeError)


def with_nan(array: pa.Array) -> pa.Array:
    """NaN for each null float, at any depth. Null lists and structs stay null."""
    if array.type.num_fields:
        return with_children(array, with_nan)
    if not pa.types.is_floating(array.type) or (nulls := null_mask(array)) is None:
        return array
    values: Any = native_values(array)
    return pa.array(np.where(nulls, values.dtype.type("nan"), values))


def cell_with_nan(cell: Any, dtype: np.dtype, axes: int) -> Any:
    """As `with_nan`, for a cell of a column of objects that is declared to hold floats."""
    if cell is None and not axes:
        return dtype.type("nan")
    if not (axes and isinstance(cell, np.ndarray) and cell.dtype == object):
        return cell
    parts = [cell_with_nan(part, dtype, axes - 1) for part in cell]
    has_one_shape = all(part is not None for part in parts) and len(set(map(np.shape, parts))) == 1
    return np.array(parts) if has_one_shape else object_column(parts)


def first_null(array: pa.Array) -> tuple[int, Keys] | None:
    """The first row that has a null at any depth, other than a null text, and the part that has it."""
    if is_text(array.type) or is_bytes(array.type):
        return None
    kind, nulls = array.type, null_mask(array)
    found: list[tuple[int, Keys]] = [] if nulls is None else [(int(nulls.argmax()), ())]
    if is_list(kind):
        offsets, elements = list_parts(array)
        if inner := first_null(elements):
            # A map's entries are stored as structs, but users know them as pairs.
            found.append((owner_of(inner[0], offsets), inner[1][1:] if pa.types.is_map(kind) else inner[1]))
    elif pa.types.is_struct(kind):
        parts = ((part.name, first_null(array.field(index))) for index, part in enumerate(kind))
        found += [(inner[0], (name, *inner[1])) for name, inner in parts if inner]
    return min(found, key=lambda each: each[0], default=None)


def has_null_list(cell: Any, axes: int) -> bool:
    """Whether a Python value with that many axes has a null in place of a list."""
    if axes < 2 or not isinstance(cell, np.ndarray | list | tuple):
        return axes > 0 and cell is None
    return any(has_null_list(part, axes - 1) for part in cell)


def path_to_null(cell: Any) -> Keys | None:
    """The part of a Python value that has a null; None if there is no null in it."""
    if isinstance(cell, np.ndarray) and cell.dtype != object:
        return () if type(cell) is not np.ndarray and np.ma.is_masked(cell) else None
    if isinstance(cell, np.ndarray | list | tuple):
        parts = cell.flat if isinstance(cell, np.ndarray) else cell
        return next((path for path in map(path_to_null, parts) if path is not None), None)
    if isinstance(cell, Mapping):
        paths = ((key, path_to_null(part)) for key, part in cell.items())
        return next(((str(key), *path) for key, path in paths if path is not None), None)
    return () if cell is None else None
