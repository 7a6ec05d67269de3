"""Reads a few columns of all selected rows, once, when a reader opens."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._columns import Block, Column, contiguous
from petastorm_repeat._operators.base import Workers
from petastorm_repeat._operators.decode import decoded
from petastorm_repeat._order.addresses import Span
from petastorm_repeat._schema.unischema import UnischemaField
from petastorm_repeat._sources.base import as_block
from petastorm_repeat._sources.parquet.source import ParquetSource


def scan(source: ParquetSource, fields: Sequence[UnischemaField], workers: Workers) -> Block:
    """Those fields, decoded and in the order of storage. The source must be counted, and have rows."""
    narrow, rows = source.narrowed(fields), source.units.rows

    def read(unit: int) -> Block:
        return as_block(narrow.read(Span(unit, 0, int(rows[unit])))).select(each.name for each in fields)

    blocks = workers.map(partial(read, unit) for unit in np.flatnonzero(rows).tolist())
    return decoded(Block.concat(blocks), fields)


def numbered(column: Column, name: str) -> np.ndarray:
    """The same number for equal values, rising in the order of their first rows. Nulls are equal too."""
    try:
        values = pa.array(column) if isinstance(column, np.ndarray) else contiguous(column)
        return pc.dictionary_encode(values, null_encoding="encode").indices.to_numpy()
    except pa.ArrowException:
        raise ValueError(
            f"group_by must name columns of single values, but {name!r} holds lists, arrays or structs."
        ) from None
