"""Cuts a block into batches. A column of even numbers is converted once, and its batches are views."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import Block, Column, contiguous
from petastorm_repeat._columns.blocks.buffers import NUMBER_DTYPES
from petastorm_repeat._columns.conversion.cells import even_lists


def slices(values: Any, size: int) -> list[Any]:
    return [values[first : first + size] for first in range(0, len(values), size)]


def each_batch(convert: Callable[[Column], Any], column: Column, size: int) -> list[Any]:
    """What `convert` makes of each batch. Its errors name rows of the whole column."""
    return Block({"": column}, len(column)).map_batches(lambda batch: convert(batch.columns[""]), size)


def convert_batches(
    convert: Callable[[Column], Any],
    column: Column,
    size: int,
    is_ragged: bool,
    split: Callable[[Any, int], list[Any]] = slices,
) -> list[Any]:
    """As `each_batch`, but with one call of `convert` where that gives the same arrays."""
    if size < len(column) and not is_ragged and _is_even(column := contiguous(column)):
        return split(convert(column), size)
    return each_batch(convert, column, size)


def _is_even(column: Column) -> bool:
    """Otherwise a batch's form depends on its own rows: their nulls, lengths or longest text."""
    if isinstance(column, np.ndarray):
        return column.dtype.kind in "biuf"
    if (even := even_lists(column)) is None or even[0].null_count:
        return False
    kind = even[0].type
    return kind.id in NUMBER_DTYPES or pa.types.is_boolean(kind) or pa.types.is_timestamp(kind)
