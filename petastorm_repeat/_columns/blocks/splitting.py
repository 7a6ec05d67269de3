"""Cuts a column into batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import Block, Column, contiguous
from petastorm_repeat._columns.blocks.buffers import NUMBER_DTYPES, rectangular


def slices(values: Any, size: int) -> list[Any]:
    return [values[first : first + size] for first in range(0, len(values), size)]


def each_batch(convert: Callable[[Column], Any], column: Column, size: int) -> list[Any]:
    """What `convert` makes of each batch. Its errors name rows of the whole column."""
    return Block({"": column}, len(column)).map_batches(lambda batch: convert(batch.columns[""]), size)


def batch_arrays(convert: Callable[[Column], Any], column: Column, size: int, is_ragged: bool) -> list[Any]:
    """As `each_batch` for NumPy's arrays, but as views of one array where that gives the same."""
    if size < len(column) and not is_ragged and _has_one_form(column := contiguous(column)):
        return slices(convert(column), size)
    return each_batch(convert, column, size)


def _has_one_form(column: Column) -> bool:
    """Whether all batches have one dtype and shape, which nulls, unequal lists and text may prevent."""
    if isinstance(column, np.ndarray):
        return column.dtype.kind in "biuf"
    if (found := rectangular(column)) is None or found[0].null_count:
        return False
    kind = found[0].type
    return kind.id in NUMBER_DTYPES or pa.types.is_boolean(kind) or pa.types.is_timestamp(kind)
