"""Lists as flat values and offsets, cut into batches with no Python for each row."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import Column
from petastorm_repeat._columns.blocks.buffers import offsets_of, runs
from petastorm_repeat._columns.conversion.batches import unequal_lengths
from petastorm_repeat._columns.conversion.cells import naming_bad_text, python_values, writable
from petastorm_repeat._columns.conversion.leaf_cells import LeafCells, leaf_cells, row_of
from petastorm_repeat._columns.conversion.numbers import numbers_of
from petastorm_repeat._columns.conversion.stacking import varying_axes
from petastorm_repeat._columns.types.fields import NATIVE_KINDS, TIME_KINDS
from petastorm_repeat._columns.types.leaves import Leaf


class _Parts(NamedTuple):
    values: Any
    offsets: Any


class Jagged(_Parts):
    """A batch of lists, as a named tuple of arrays or tensors. List i is `values[offsets[i]:offsets[i + 1]]`.

    For a field of groups, `values` is what a batch of all their rows would hold, and `offsets` count those
    rows. So stacked lists are laid out column after column there too.

    Attributes:
        values: The elements of all lists, end to end. For lists of lists it is a `Jagged` too.
        offsets: Where each list starts, from 0, and then where the last one ends. They are int64.
    """

    __slots__ = ()
    __module__ = "petastorm_repeat"

    def __new__(cls, values: Any, offsets: Any = None) -> Jagged:
        """Hugging Face's Trainer moves a tuple to its device by calling the tuple's type on one iterable."""
        return super().__new__(cls, *(values if offsets is None else (values, offsets)))


class JaggedField(NamedTuple):
    """How one field of a block becomes a `Jagged`. A struct's parts become a dict of them."""

    leaves: tuple[Leaf, ...]
    is_nested: bool = True  # Otherwise only the first axis has offsets, and the others make a matrix.
    stacked_axis: int | None = None  # Of stacked lists, which are laid out column after column.


def numpy_values(cells: LeafCells) -> np.ndarray:
    values, kind = cells.values, cells.leaf.dtype.kind
    if kind not in NATIVE_KINDS:
        if not isinstance(values, pa.Array):
            return values.astype(object)
        with naming_bad_text(values, cells.leaf.column):
            return python_values(values)
    if kind not in TIME_KINDS:
        return writable(numbers_of(cells))
    return writable(values) if values.dtype.kind == kind else numbers_of(cells).view(f"{kind}8[ns]").copy()


def jagged_batches(
    column: Column,
    field: JaggedField,
    size: int,
    values_of: Callable[[LeafCells], np.ndarray] = numpy_values,
    wrap: Callable[[np.ndarray], Any] = np.asarray,
) -> list[Any]:
    """`values_of` gives the values of all batches. `wrap` finishes each batch's values, and its offsets."""
    edges = np.append(np.arange(0, len(column), size), len(column))
    trees: list[dict[str, Any]] = [{} for _ in edges[1:]]
    for leaf in field.leaves:
        cells = leaf_cells(column, replace(leaf, is_nullable=leaf.dtype.kind not in NATIVE_KINDS))
        *parents, last = "", *leaf.keys
        for tree, batch in zip(trees, _batches(cells, values_of(cells), field, edges, wrap), strict=True):
            for key in parents:
                tree = tree.setdefault(key, {})
            tree[last] = batch
    return [tree[""] for tree in trees]


def _batches(
    cells: LeafCells, values: np.ndarray, field: JaggedField, edges: np.ndarray, wrap: Callable[..., Any]
) -> Iterable[Jagged]:
    shape = cells.leaf.shape
    levels = cells.lengths(max(varying_axes(shape), 1))
    fixed: Any = shape[len(levels) :]
    offsets, bounds = list(map(offsets_of, levels)), [edges]
    for each in offsets:
        bounds.append(each[bounds[-1]])
    values = values.reshape(bounds[-1][-1], *fixed)
    if (axis := field.stacked_axis) is not None:
        columns = np.arange(shape[axis] or 0)[:, np.newaxis]
        rows = (np.arange(start, stop) for start, stop in pairwise(bounds[axis]))
        order = np.concatenate([(each * len(columns) + columns).ravel() for each in rows])
        lengths = levels.pop()[order]
        values, offsets[-1] = values[runs(offsets[-1][order], lengths)], offsets_of(lengths)
        del offsets[axis], bounds[axis]
    cut = len(offsets) if field.is_nested or cells.leaf.keys else 1
    for places in zip(*(pairwise(each.tolist()) for each in bounds), strict=True):
        batch = values[slice(*places[-1])]
        if cut < len(offsets):
            sizes = [_one_length(cells, levels, n, *places[n]) for n in range(cut, len(offsets))]
            batch = batch.reshape(places[cut][1] - places[cut][0], *sizes, *fixed)
        batch = wrap(batch)
        for each, (start, stop) in reversed(list(zip(offsets[:cut], places, strict=False))):
            batch = Jagged(batch, wrap(each[start : stop + 1] - each[start]))
        yield batch


def _one_length(cells: LeafCells, levels: list[np.ndarray], axis: int, start: int, stop: int) -> int:
    lengths = levels[axis][start:stop]
    if (differs := lengths != lengths[:1]).any():
        odd = int(differs.argmax())
        raise unequal_lengths(cells.leaf.column, row_of(start + odd, levels[:axis]), lengths[0], lengths[odd])
    return int(lengths[0]) if len(lengths) else cells.leaf.shape[axis] or 0
