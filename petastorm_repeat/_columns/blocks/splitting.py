"""Cuts a column into batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import Block, Column, contiguous
from petastorm_repeat._columns.blocks.buffers import NUMBER_DTYPES, is_plain_list, rectangular


def slices(values: Any, size: int) -> list[Any]:
    return [values[first : first + size] for first in range(0, len(values), size)]


def each_batch(convert: Callable[[Column], Any], column: Column, size: int) -> list[Any]:
    """What `convert` makes of each batch. Its errors name rows of the whole column."""
    return Block({"": column}, len(column)).map_batches(lambda batch: convert(batch.columns[""]), size)


def batch_arrays(convert: Callable[[Column], Any], column: Column, size: int, is_ragged: bool) -> list[Any]:
    """As `each_batch` for NumPy's arrays, but as views of one array where that gives the same."""
    if size < len(column) and _converts_whole(column := contiguous(column), is_ragged):
        return slices(convert(column), size)
    return each_batch(convert, column, size)


def _converts_whole(column: Column, is_ragged: bool) -> bool:
    """False where a batch's form depends on its own rows: on their nulls, lengths or longest text."""
    if isinstance(column, np.ndarray):
        return not is_ragged and column.dtype.kind in "biuf"
    if is_ragged and is_plain_list(column.type):
        return True
    if (found := rectangular(column)) is None or found[0].null_count:
        return False
    kind = found[0].type
    return kind.id in NUMBER_DTYPES or pa.types.is_boolean(kind) or pa.types.is_timestamp(kind)
