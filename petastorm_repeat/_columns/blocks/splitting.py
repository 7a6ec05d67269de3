"""Cuts a block into batches. A column of even numbers is converted once, and its batches are views."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import Block, Column, contiguous
from petastorm_repeat._columns.blocks.buffers import NUMBER_DTYPES
from petastorm_repeat._columns.conversion.cells import even_lists
from petastorm_repeat._schema.unischema import UnischemaField

Convert = Callable[[Column, UnischemaField], Any]


def slices(values: Any, size: int) -> list[Any]:
    return [values[first : first + size] for first in range(0, len(values), size)]


def in_batches(
    block: Block,
    size: int,
    fields: Sequence[UnischemaField],
    ragged: Collection[str],
    convert: Convert,
    split: Callable[[Any, int], list[Any]] = slices,
) -> Iterable[tuple[Any, ...]]:
    """For each batch, what `convert` makes of each field. `split` cuts what it has made of all rows."""
    columns = []
    for field in fields:
        column = block.columns[field.name]
        if size < block.num_rows and field.name not in ragged and _is_even(column := contiguous(column)):
            columns.append(split(convert(column, field), size))
        else:
            alone = Block({field.name: column}, block.num_rows)
            columns.append(alone.map_batches(partial(_converted, convert, field), size))
    return zip(*columns, strict=True) if columns else [()] * -(-block.num_rows // size)


def _converted(convert: Convert, field: UnischemaField, batch: Block) -> Any:
    return convert(batch.columns[field.name], field)


def _is_even(column: Column) -> bool:
    """Otherwise a batch's form depends on its own rows: their nulls, lengths or longest text."""
    if isinstance(column, np.ndarray):
        return column.dtype.kind in "biuf"
    if (even := even_lists(column)) is None or even[0].null_count:
        return False
    kind = even[0].type
    return kind.id in NUMBER_DTYPES or pa.types.is_boolean(kind) or pa.types.is_timestamp(kind)
