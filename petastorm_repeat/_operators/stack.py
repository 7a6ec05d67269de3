"""stack_fields: many columns of numbers as one matrix, or many columns of lists as one."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns import Block, CellError, Column, to_batch
from petastorm_repeat._columns.blocks.buffers import aligned_empty, offsets_of, runs
from petastorm_repeat._columns.conversion.leaf_cells import leaf_cells
from petastorm_repeat._columns.conversion.numbers import numbers_of
from petastorm_repeat._columns.nulls.in_tensors import null_error
from petastorm_repeat._columns.types.fields import declared_dtype
from petastorm_repeat._columns.types.leaves import leaves_of
from petastorm_repeat._operators.base import BlockOperator, CheckRunning, Workers
from petastorm_repeat._operators.fields import matching_names
from petastorm_repeat._schema.unischema import UnischemaField


class Stacked(NamedTuple):
    field: UnischemaField  # Its shape is (columns,) for numbers, and (columns, None) for lists.
    parts: tuple[UnischemaField, ...]

    @property
    def has_lists(self) -> bool:
        return len(self.field.shape) > 1

    @property
    def list_type(self) -> pa.DataType:
        return pa.list_(pa.large_list(pa.from_numpy_dtype(self.field.numpy_dtype)), len(self.parts))


@dataclass(frozen=True)
class Stack(BlockOperator):
    stacks: tuple[Stacked, ...]

    step = "stack"
    knows_row_bytes = True

    @property
    def used(self) -> set[str]:
        return {part.name for each in self.stacks for part in each.parts}

    def __call__(self, block: Block, check_running: CheckRunning) -> Block:
        made = {each.field.name: (_lists if each.has_lists else _matrix)(block, each) for each in self.stacks}
        used = self.used
        return block.select(name for name in block.columns if name not in used).with_columns(made)

    def run(self, block: Block, workers: Workers) -> Block:
        return self(block, workers.check_running)  # It holds no code of the user's.


def plan_stacks(
    wanted: Mapping[str, Sequence[str]], fields: Mapping[str, UnischemaField], kept: Collection[str]
) -> Stack:
    """The fields that are `kept` cannot be stacked, and no pattern matches them."""
    if named := [name for columns in wanted.values() for name in columns if name in kept]:
        raise ValueError(f"stack_fields cannot take group_by's keys or added fields, but got {named}.")
    available = [name for name in fields if name not in kept]
    stack = Stack(
        tuple(
            _planned(name, [fields[each] for each in matching_names("stack_fields", columns, available)])
            for name, columns in wanted.items()
        )
    )
    if taken := sorted(wanted.keys() & (fields.keys() - stack.used)):
        raise ValueError(f"stack_fields needs new names, but {taken} are fields already. Choose others.")
    return stack


def _planned(name: str, parts: Sequence[UnischemaField]) -> Stacked:
    if unfit := [p.name for p in parts if declared_dtype(p).kind not in "biuf" or len(p.shape or ()) > 1]:
        raise ValueError(
            f"stack_fields takes numbers, booleans and plain lists of them, but {name!r} has {unfit}. Leave "
            "those out, or turn them into numbers in a TransformSpec."
        )
    dtypes = list(dict.fromkeys(map(declared_dtype, parts)))
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and all(each.kind != "f" for each in dtypes):
        raise ValueError(
            f"Stacking must not round integers, but no integer type holds all of {name!r}, which has "
            f"{list(map(str, dtypes))}. Stack the uint64 columns apart."
        )
    shape = (len(parts), None) if any(part.shape for part in parts) else (len(parts),)
    return Stacked(UnischemaField(name, dtype.type, shape), tuple(parts))


def _matrix(block: Block, stack: Stacked) -> np.ndarray:
    dtype = declared_dtype(stack.field)
    columns = aligned_empty((len(stack.parts), block.num_rows), dtype)
    for target, part in zip(columns, stack.parts, strict=True):
        values = to_batch(block.columns[part.name], part)
        _put(target, np.ma.getdata(values), part.name, np.arange(0))
        if np.ma.is_masked(values):
            if dtype.kind != "f":
                raise null_error(part.name, int(np.ma.getmask(values).argmax()))
            target[np.ma.getmask(values)] = np.nan
    matrix = aligned_empty(columns.shape[::-1], dtype)
    matrix[...] = columns.T
    return matrix


def _lists(block: Block, stack: Stacked) -> Column:
    """Each row holds a list for each column. A single number counts as a list of one."""
    cells = [leaf_cells(block.columns[part.name], leaves_of(part)[0]) for part in stack.parts]
    lengths = np.stack(
        [(each.lengths(1) if each.leaf.shape else [np.ones(block.num_rows, int)])[0] for each in cells]
    )
    starts, rows = offsets_of(lengths.ravel()), block.num_rows
    values = aligned_empty((starts[-1],), declared_dtype(stack.field))
    for number, each in enumerate(cells):
        own = starts[number * rows : (number + 1) * rows + 1]
        _put(values[own[0] : own[-1]], numbers_of(each), each.leaf.column, own)
    by_row = lengths.T.ravel()
    values = values[runs(starts[:-1].reshape(lengths.shape).T.ravel(), by_row)]
    lists = pa.LargeListArray.from_arrays(offsets_of(by_row), pa.array(values))
    return pa.FixedSizeListArray.from_arrays(lists, len(cells))


def _put(target: np.ndarray, values: np.ndarray, name: str, offsets: np.ndarray) -> None:
    """`offsets` tell the row of each value, unless they are empty."""
    if values.shape != target.shape:
        raise CellError(name, None, "it no longer holds single numbers. Declare its shape in edit_fields.")
    with np.errstate(invalid="ignore"):
        target[...] = values
        kinds = values.dtype.kind + target.dtype.kind
        is_exact = np.can_cast(values.dtype, target.dtype) and (kinds[1] != "f" or values.itemsize < 8)
        if is_exact or kinds == "ff" or not (differs := target.astype(values.dtype) != values).any():
            return
    odd = int(differs.argmax())
    row = int(np.searchsorted(offsets, offsets[0] + odd, "right")) - 1 if len(offsets) else odd
    problem = (
        f"stacking must not change a value, but {values[odd]} would become {target[odd]} as {target.dtype}. "
        "Give integers a stack of their own."
    )
    raise CellError(name, row, problem)
