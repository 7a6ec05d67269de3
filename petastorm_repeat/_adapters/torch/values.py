"""What each kind of value becomes on its way to PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from petastorm_repeat._columns import (
    CellError,
    Column,
    as_returned,
    contiguous,
    is_numeric,
    to_batch,
    to_cells,
)
from petastorm_repeat._columns.blocks.buffers import (
    in_place,
    is_plain_list,
    list_parts,
    native_values,
    offsets_of,
    pieces,
)
from petastorm_repeat._columns.blocks.splitting import batch_arrays, each_batch, slices
from petastorm_repeat._columns.conversion.cells import as_dicts, naming_bad_text, python_values, record_cells
from petastorm_repeat._columns.conversion.conform import plain_text
from petastorm_repeat._columns.conversion.jagged import Jagged, JaggedField, jagged_batches, numpy_values
from petastorm_repeat._columns.conversion.leaf_cells import LeafCells, leaf_cells
from petastorm_repeat._columns.conversion.numbers import WIDENED, number_array, numbers_of, to_numbers
from petastorm_repeat._columns.conversion.stacking import stack_batches
from petastorm_repeat._columns.nulls.in_tensors import (
    NullError,
    cell_with_nan,
    first_null,
    has_null_list,
    null_error,
    path_to_null,
    with_nan,
)
from petastorm_repeat._columns.types.casts import UnfitValue, nanoseconds
from petastorm_repeat._columns.types.fields import (
    NATIVE_KINDS,
    TEXT_KINDS,
    TIME_KINDS,
    scalar_class,
    split_lists,
)
from petastorm_repeat._columns.types.leaves import leaves_of
from petastorm_repeat._schema.unischema import UnischemaField

Promotions = Mapping[np.dtype, np.dtype]
# Petastorm's choices, from before PyTorch had booleans. Programs rely on them.
PROMOTED: Promotions = {**WIDENED, np.dtype(np.bool_): np.dtype(np.uint8)}


class Form:
    """How one column of a block is delivered. `padding` is None if its lists are not padded."""

    def __init__(
        self,
        field: UnischemaField,
        promotions: Promotions,
        is_ragged: bool,
        padding: Any = None,
        jagged: JaggedField | None = None,
    ):
        self.field, self.promotions, self.is_ragged, self.padding = field, promotions, is_ragged, padding
        self.jagged = jagged
        self.leaf, self.is_stacked = leaves_of(field)[0], is_numeric(field) and not is_ragged

    def of(self, column: Column) -> Form:
        """A transform may have changed the field without declaring it."""
        if not isinstance(column, np.ndarray) or self.padding is not None:
            return self
        return Form(as_returned(column, self.field), self.promotions, self.is_ragged)


def tensor_batches(column: Column, form: Form, size: int) -> list[Any] | np.ndarray:
    """Each batch is a tensor for numbers and times, a dict for structs, and a list of rows for the rest.

    Numbers of one shape stay an array of all the rows, which `split_tensors` would cut.
    Tensors are made over an Arrow column's own memory, so the column must be nobody else's.
    """
    try:
        return _tensor_batches(column, form, size)
    except NullError as error:
        error.holds_text = True
        raise


def _tensor_batches(column: Column, form: Form, size: int) -> list[Any] | np.ndarray:
    is_arrow = not isinstance(column, np.ndarray)
    if form.jagged is not None:
        values_of = partial(_jagged_values, form.promotions, is_arrow)
        return jagged_batches(column, form.jagged, size, values_of, _tensor_or_list)
    if not is_arrow and column.dtype == object and size < len(column):
        return each_batch(
            lambda batch: split_tensors(tensor_batches(batch, form, size), size)[0], column, size
        )
    if (form := form.of(column)).is_stacked:
        return _number_batches(column, form, size, is_arrow)
    name = form.field.name
    try:
        if not is_arrow:
            return [_gathered(cells, form.promotions) for cells in slices(_cells(column, form), size)]
        array = with_nan(contiguous(column))
        if null := first_null(array):
            raise null_error(name, *null)
        with naming_bad_text(array, name):
            return _arrow_batches(array, form.promotions, size)
    except UnfitValue as error:
        raise CellError(name, None, f"{error.problem}. Convert it in a TransformSpec.") from None


def array_batches(column: Column, form: Form, size: int) -> list[Any]:
    """What a `transform_fn` is given."""
    if form.jagged is not None:
        return jagged_batches(column, form.jagged, size, partial(_jagged_values, form.promotions, False))

    def convert(rows: Column) -> np.ndarray:
        if (own := form.of(rows)).is_stacked:
            return _promoted(to_numbers(rows, own.field), own.promotions)
        return to_batch(rows, own.field, ragged=own.is_ragged)

    return batch_arrays(convert, column, size, form.is_ragged)


def row_cells(column: Column, form: Form) -> Sequence[Any]:
    """What a `collate_fn` is given: a row reader's values, nulls included, in types that PyTorch has."""
    form, to = form.of(column), form.promotions
    cells = to_cells(column, form.field)
    if form.leaf.dtype.kind in "SO":
        # PyTorch's `default_convert` takes NumPy's bytes for a number, and fails.
        return map_nested(lambda part: plain_text(part) if isinstance(part, np.bytes_) else part, cells)
    if form.leaf.dtype not in to:
        return cells
    return [_promoted(cell, to) if isinstance(cell, np.ndarray | np.generic) else cell for cell in cells]


def numbers_tensor(values: np.ndarray, to: Promotions = PROMOTED) -> torch.Tensor:
    numbers = _promoted(values, to)
    return torch.from_numpy(numbers if numbers.flags.carray else numbers.copy())


def plain(cell: Any, to: Promotions = PROMOTED) -> Any:
    """One row's value with no NumPy left in it."""
    if isinstance(cell, np.ndarray):
        return numbers_tensor(cell, to) if cell.dtype.kind in NATIVE_KINDS else [plain(x, to) for x in cell]
    if isinstance(cell, str | bytes):
        return plain_text(cell)
    if isinstance(cell, np.generic):
        return (nanoseconds(np.array(cell)) if cell.dtype.kind in TIME_KINDS else cell).item()
    if isinstance(cell, Mapping):
        return {key: plain(part, to) for key, part in cell.items()}
    return type(cell)(plain(part, to) for part in cell) if type(cell) in (list, tuple) else cell


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """The same dicts, lists and tuples, with `function` applied to everything else in them."""
    if type(value) is dict:
        return {key: map_nested(function, part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)([map_nested(function, part) for part in value])
    if type(value) is Jagged:
        return Jagged(*(map_nested(function, part) for part in value))
    return function(value)


def _jagged_values(to: Promotions, is_arrow: bool, cells: LeafCells) -> np.ndarray:
    if cells.leaf.dtype.kind not in NATIVE_KINDS:
        return numpy_values(cells)
    values = _promoted(numbers_of(cells), to)
    return in_place(values) if is_arrow else np.require(values, requirements=["C", "W"])


def _tensor_or_list(values: np.ndarray) -> Any:
    return values.tolist() if values.dtype == object else torch.from_numpy(values)


def _number_batches(column: Column, form: Form, size: int, is_arrow: bool) -> list[Any] | np.ndarray:
    shapes = None
    if None in form.leaf.shape:
        cells = leaf_cells(column, form.leaf)
        values, shapes = stack_batches(cells, numbers_of(cells), size, form.padding)
    else:
        values = number_array(column, form.leaf)
    values = _promoted(values, form.promotions)
    values = in_place(values) if is_arrow else np.require(values, requirements=["C", "W"])
    if shapes is None:
        return values
    return _tensors(map(np.ndarray.reshape, pieces(values, offsets_of(shapes.prod(axis=1))), shapes.tolist()))


def split_tensors(values: list[Any] | np.ndarray, size: int) -> list[Any]:
    return _tensors(slices(values, size)) if isinstance(values, np.ndarray) else values


def _tensors(batches: Iterable[np.ndarray]) -> list[torch.Tensor]:
    """NumPy cuts them, so each has a storage of its own size, and saving one takes no others along."""
    return list(map(torch.from_numpy, batches))


def _arrow_batches(array: pa.Array, to: Promotions, size: int) -> list[Any]:
    kind = array.type
    if pa.types.is_struct(kind):
        parts = {part.name: _arrow_batches(array.field(index), to, size) for index, part in enumerate(kind)}
        return as_dicts(parts, -(-len(array) // size))
    offsets, elements = list_parts(array) if is_plain_list(kind) else (None, array)
    if (values := native_values(elements)) is None:
        return slices(_entries(array, to), size)
    values = in_place(_promoted(values, to))
    if offsets is None:
        return split_tensors(values, size)
    batches = _tensors(pieces(values, np.append(offsets[:-1:size], offsets[-1])))
    # The "safe" split would make autograd take a change to one row for a change to all of them.
    rows = map(torch.Tensor.unsafe_split_with_sizes, batches, slices(np.diff(offsets).tolist(), size))
    return list(map(list, rows))


def _entries(array: pa.Array, to: Promotions) -> list[Any]:
    """As `plain` of each cell. Only lists of numbers that lie inside other lists are made one by one."""
    if is_plain_list(array.type):
        if np.dtype(scalar_class(split_lists(array.type)[1])).kind in NATIVE_KINDS:
            return [plain(cell, to) for cell in python_values(array)]
        offsets, elements = list_parts(array)
        return pieces(_entries(elements, to), offsets)
    if array.type.num_fields:
        return record_cells(array, partial(_entries, to=to))
    values = native_values(array)
    return (python_values(array) if values is None else _promoted(values, {})).tolist()


def _cells(column: np.ndarray, form: Form) -> Sequence[Any]:
    """Of a NumPy column, with no null left but among text."""
    if column.dtype == object and _is_plain_text(column):
        return column.tolist()
    cells, leaf = to_cells(column, form.field), form.leaf
    if column.dtype == object and leaf.dtype.kind == "f":
        cells = [cell_with_nan(cell, leaf.dtype, len(leaf.shape)) for cell in cells]
    for row, keys in enumerate(map(path_to_null, cells)):
        if keys is not None and (
            leaf.dtype.kind not in TEXT_KINDS or has_null_list(cells[row], len(leaf.shape))
        ):
            raise null_error(leaf.column, row, keys)
    return cells


def _gathered(cells: Sequence[Any], to: Promotions) -> Any:
    """One batch of Python values."""
    first = cells[0]
    if isinstance(first, Mapping) and all(cell.keys() == first.keys() for cell in cells):
        return {key: _gathered([cell[key] for cell in cells], to) for key in first}
    if isinstance(first, np.generic) and first.dtype.kind in NATIVE_KINDS:
        return numbers_tensor(np.array(cells), to)
    return cells if _is_plain_text(cells) else [plain(cell, to) for cell in cells]


def _is_plain_text(cells: Iterable[Any]) -> bool:
    return set(map(type, cells)) <= {str, bytes}


def _promoted(values: Any, to: Promotions) -> Any:
    """In a type that PyTorch has, so times are nanoseconds."""
    if values.dtype.kind in TIME_KINDS:
        return nanoseconds(values)
    return values.astype(to[values.dtype]) if values.dtype in to else values
