"""What each kind of value becomes on its way to PyTorch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from petastorm_repeat._columns import (
    CellError,
    Column,
    as_returned,
    is_numeric,
    tensor_cells,
    to_batch,
    to_cells,
    to_dense,
)
from petastorm_repeat._columns.blocks.splitting import convert_batches, each_batch, slices
from petastorm_repeat._columns.conversion.flattening import flatten
from petastorm_repeat._columns.conversion.numbers import flat_numbers
from petastorm_repeat._columns.conversion.padding import pad_batches
from petastorm_repeat._columns.types.casts import UnfitValue, nanoseconds
from petastorm_repeat._columns.types.leaves import leaves_of
from petastorm_repeat._schema.unischema import UnischemaField

Promotions = Mapping[np.dtype, type]
# PyTorch can do little with these types.
WIDENED: Promotions = {np.dtype(np.uint16): np.int32, np.dtype(np.uint32): np.int64}
# Petastorm's choices, from before PyTorch had booleans. Programs rely on them.
PROMOTED: Promotions = {**WIDENED, np.dtype(np.bool_): np.uint8}
_TENSOR_KINDS = "biufcMm"


class Form(NamedTuple):
    """How one column of a block is delivered."""

    field: UnischemaField
    promotions: Promotions
    is_ragged: bool
    padding: Any  # None if its lists are not padded


def tensor_batches(column: Column, form: Form, size: int) -> list[Any]:
    if form.padding is not None:
        return each_batch(partial(_padded, form), column, size)
    convert = partial(tensor_column, field=form.field, ragged=form.is_ragged, to=form.promotions)
    return convert_batches(convert, column, size, form.is_ragged, split_column)


def array_batches(column: Column, form: Form, size: int) -> list[np.ndarray]:
    return convert_batches(partial(_array, form), column, size, form.is_ragged)


def _padded(form: Form, column: Column) -> torch.Tensor:
    flat = flatten(column, leaves_of(form.field)[0])
    padded, (shape,) = pad_batches(flat, flat_numbers(flat), flat.num_rows, form.padding, at_start=False)
    return numbers_tensor(padded.reshape(flat.num_rows, *shape), form.promotions)


def tensor_column(column: Column, field: UnischemaField, ragged: bool, to: Promotions = PROMOTED) -> Any:
    """A tensor for numbers and times, a dict for structs, and a list with one entry a row for the rest."""
    field = _as_held(column, field)
    if is_numeric(field) and not ragged:
        return torch.from_numpy(promoted(to_dense(column, field), to))
    cells = tensor_cells(column, field)
    try:
        return _gathered(cells, to)
    except UnfitValue as error:
        raise CellError(field.name, None, f"{error.problem}. Convert it in a TransformSpec.") from None


def split_column(values: Any, size: int) -> list[Any]:
    """Each tensor has a storage of its own size, or saving or sending one would take all of them along."""
    if not isinstance(values, torch.Tensor):
        return slices(values, size)
    return list(map(torch.from_numpy, slices(values.numpy(), size)))


def _array(form: Form, column: Column) -> np.ndarray:
    """What a `transform_fn` is given."""
    field = _as_held(column, form.field)
    if form.is_ragged or not is_numeric(field):
        return to_batch(column, field, ragged=form.is_ragged)
    return promoted(to_dense(column, field), form.promotions)


def row_cells(column: Column, form: Form) -> Sequence[Any]:
    """What a `collate_fn` is given: a row reader's values, nulls included, in types that PyTorch has."""
    field, to = _as_held(column, form.field), form.promotions
    cells = to_cells(column, field)
    if not is_numeric(field):
        return [_with_plain_bytes(cell) for cell in cells]
    if np.dtype(field.numpy_dtype) not in to:
        return cells
    return [promoted(cell, to) if isinstance(cell, np.ndarray | np.generic) else cell for cell in cells]


def _with_plain_bytes(cell: Any) -> Any:
    """PyTorch's `default_convert` takes NumPy's bytes for a number, and fails."""
    if isinstance(cell, np.bytes_):
        return plain(cell)
    if type(cell) is dict:
        return {key: _with_plain_bytes(part) for key, part in cell.items()}
    return type(cell)(map(_with_plain_bytes, cell)) if type(cell) in (list, tuple) else cell


def _as_held(column: Column, field: UnischemaField) -> UnischemaField:
    """A transform may have changed the field without declaring it."""
    return as_returned(column, field) if isinstance(column, np.ndarray) else field


def promoted(values: Any, to: Promotions = PROMOTED) -> Any:
    return values.astype(to[values.dtype]) if values.dtype in to else values


def numbers_tensor(values: np.ndarray, to: Promotions = PROMOTED) -> torch.Tensor:
    numbers = nanoseconds(values) if values.dtype.kind in "Mm" else promoted(values, to)
    return torch.from_numpy(np.require(numbers, requirements=["C", "W"]))


def plain(cell: Any, to: Promotions = PROMOTED) -> Any:
    """One row's value with no NumPy left in it."""
    if isinstance(cell, np.ndarray):
        return (
            numbers_tensor(cell, to)
            if cell.dtype.kind in _TENSOR_KINDS
            else [plain(part, to) for part in cell]
        )
    if isinstance(cell, np.datetime64 | np.timedelta64):
        return int(nanoseconds(np.array([cell]))[0])
    if isinstance(cell, str):
        return str.__getitem__(cell, slice(None))  # `str()` would drop NULs from the end of NumPy's.
    if isinstance(cell, bytes):
        return b"".join([b"", cell])
    if isinstance(cell, np.generic):
        return cell.item()
    if isinstance(cell, Mapping):
        return {key: plain(part, to) for key, part in cell.items()}
    return type(cell)(plain(part, to) for part in cell) if type(cell) in (list, tuple) else cell


def has_null(cell: Any) -> bool:
    if isinstance(cell, Mapping):
        return any(map(has_null, cell.values()))
    if isinstance(cell, np.ndarray):
        return any(map(has_null, cell.flat)) if cell.dtype == object else np.ma.is_masked(cell)
    return any(map(has_null, cell)) if isinstance(cell, list | tuple) else cell is None


def _gathered(cells: Sequence[Any], to: Promotions) -> Any:
    first = cells[0] if len(cells) else None
    if isinstance(first, Mapping) and all(cell.keys() == first.keys() for cell in cells):
        return {key: _gathered([cell[key] for cell in cells], to) for key in first}
    if isinstance(first, np.generic) and first.dtype.kind in _TENSOR_KINDS:
        return numbers_tensor(np.array(cells), to)
    return [plain(cell, to) for cell in cells]
