"""Pads each batch of a flat column to its own longest lists."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import numpy as np

from petastorm_repeat._columns.blocks.buffers import offsets_of
from petastorm_repeat._columns.conversion.flattening import Flat
from petastorm_repeat._columns.types.fields import Shape


def varying_axes(shape: Shape) -> int:
    """How many axes there are, up to the last one that varies."""
    return max((axis + 1 for axis, size in enumerate(shape) if size is None), default=0)


def pad_batches(
    flat: Flat, items: np.ndarray, batch_size: int, padding: Any, *, at_start: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The padded batches' items, one batch after another, and the shape of each batch's cells.

    `items` has one entry for each of the flat values, which may itself be an array.
    """
    shape = flat.leaf.shape
    levels = flat.lengths(varying_axes(shape))
    bounds = [np.arange(0, flat.num_rows + 1, batch_size)]
    shapes = np.tile(np.array([size or 0 for size in shape], np.int64), (len(bounds[0]) - 1, 1))
    for axis, lengths in enumerate(levels):
        filled = np.diff(bounds[-1]) > 0
        shapes[filled, axis] = np.maximum.reduceat(lengths, bounds[-1][:-1][filled])
        bounds.append(offsets_of(lengths)[bounds[-1]])

    ends = offsets_of(batch_size * shapes.prod(axis=1)).tolist()
    padded = np.full((ends[-1], *items.shape[1:]), padding, items.dtype)
    inner = (math.prod(size or 0 for size in shape[len(levels) :]), *items.shape[1:])
    items = items.reshape(bounds[-1][-1], *inner)
    for batch, (start, stop) in enumerate(pairwise(ends)):
        is_value = np.ones(batch_size, bool)
        for axis, lengths in enumerate(levels):
            grid = np.zeros(is_value.shape, np.int64)
            grid[is_value] = lengths[bounds[axis][batch] : bounds[axis][batch + 1]]
            places = np.arange(shapes[batch, axis])
            is_value = (places[::-1] if at_start else places) < grid[..., np.newaxis]
        target = padded[start:stop].reshape(*is_value.shape, *inner)
        target[is_value] = items[bounds[-1][batch] : bounds[-1][batch + 1]]
    return padded, shapes
