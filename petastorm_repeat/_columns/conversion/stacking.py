"""Makes one array of each batch's cells. They must have one shape, or are padded to the batch's longest."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from petastorm_repeat._columns.blocks.buffers import offsets_of, pieces
from petastorm_repeat._columns.conversion.batches import unequal_lengths
from petastorm_repeat._columns.conversion.leaf_cells import LeafCells, row_of
from petastorm_repeat._columns.types.fields import Shape


def varying_axes(shape: Shape) -> int:
    """How many axes there are, up to the last one that varies."""
    return max((axis + 1 for axis, size in enumerate(shape) if size is None), default=0)


def stack_batches(
    cells: LeafCells, items: np.ndarray, batch_size: int, padding: Any = None, *, at_start: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The batches' items, one batch after another, and each batch's shape. The last batch may be short.

    `items` has one entry for each of the cells' values, which may itself be an array.
    """
    leaf, bounds = cells.leaf, [np.append(np.arange(0, cells.num_rows, batch_size), cells.num_rows)]
    rows = np.diff(bounds[0])
    shapes = np.tile(np.array([0, *(size or 0 for size in leaf.shape)], np.int64), (len(rows), 1))
    shapes[:, 0] = rows
    if padding is None and (own := cells.array_shapes) is not None:  # Their empty axes have a size too.
        shapes[:, 1:] = own[::batch_size]
        if (differs := own != np.repeat(shapes[:, 1:], rows, axis=0)).any():
            row, axis = np.argwhere(differs)[0].tolist()
            raise unequal_lengths(leaf.column, row, shapes[row // batch_size, 1 + axis], own[row, axis])
        return items, shapes

    levels = cells.lengths(varying_axes(leaf.shape))
    for axis, lengths in enumerate(levels):
        sizes, counts = shapes[:, 1 + axis], np.diff(bounds[-1])
        firsts = bounds[-1][:-1][counts > 0]
        sizes[counts > 0] = lengths[firsts] if padding is None else np.maximum.reduceat(lengths, firsts)
        if padding is None and (differs := (expected := np.repeat(sizes, counts)) != lengths).any():
            odd = int(differs.argmax())
            raise unequal_lengths(leaf.column, row_of(odd, levels[:axis]), expected[odd], lengths[odd])
        bounds.append(offsets_of(lengths)[bounds[-1]])
    if padding is None:
        return items, shapes

    ends = offsets_of(shapes.prod(axis=1))
    padded = np.full((ends[-1], *items.shape[1:]), padding, items.dtype)
    inner = (math.prod(size or 0 for size in leaf.shape[len(levels) :]), *items.shape[1:])
    parts = map(pieces, [*levels, items.reshape(bounds[-1][-1], *inner)], bounds)
    for target, shape, *batch_levels, values in zip(pieces(padded, ends), shapes, *parts, strict=True):
        is_value = np.ones(shape[0], bool)
        for size, lengths in zip(shape[1:], batch_levels, strict=False):
            grid, places = np.zeros(is_value.shape, np.int64), np.arange(size)
            grid[is_value] = lengths
            is_value = (places[::-1] if at_start else places) < grid[..., np.newaxis]
        target.reshape(*is_value.shape, *inner)[is_value] = values
    return padded, shapes
