"""Puts rows of like length into the same batch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from petastorm_repeat._columns import Block, cell_lengths, decode_column
from petastorm_repeat._columns.blocks.block import CellError
from petastorm_repeat._columns.blocks.pending import reordered
from petastorm_repeat._operators.base import PassOperator, at_least, exactly
from petastorm_repeat._operators.fields import check_names
from petastorm_repeat._order.maps.bucketing import bucketed_order
from petastorm_repeat._order.ranges import PassContext
from petastorm_repeat._schema.unischema import UnischemaField

# With lengths spread evenly, about one part in this many is padding.
BATCHES_PER_SORT = 50


def bucket_field(name: str, fields: Mapping[str, UnischemaField]) -> UnischemaField:
    if not fields:
        raise ValueError(f"Packs all have one length, so bucket_by={name!r} has no use. Leave it out.")
    check_names("bucket_by", [name], fields)
    field = fields[name]
    if not field.shape and field.numpy_dtype.__name__ not in ("str_", "bytes_"):
        raise ValueError(
            f"bucket_by must name a column of lists, arrays or text, but {name!r} holds scalars."
        )
    return field


def _lengths(block: Block, field: UnischemaField) -> np.ndarray:
    source, rows = block.unmoved()
    if rows is not None:
        return _lengths(source, field)[rows]
    try:
        return cell_lengths(decode_column(block.columns[field.name], field))
    except CellError:
        if block.num_rows == 1:  # Its batch decodes it again, and then names the row or pads it.
            return np.zeros(1, np.int64)
    middle = block.num_rows // 2
    return np.concatenate([_lengths(block.slice(0, middle), field), _lengths(block.slice(middle), field)])


@dataclass(frozen=True)
class Bucket(PassOperator):
    """It works on one shuffle window at a time."""

    field: UnischemaField
    batch_size: int
    batches_per_sort: int
    shuffle: bool
    spans_passes: bool

    def stored(self) -> dict[str, Any]:
        return {"kind": "BucketStage", **vars(self), "field": self.field.name}

    def apply(self, blocks: Iterable[Block], context: PassContext, first: int) -> Iterator[Block]:
        gap = -context.rows_before % self.batch_size if self.spans_passes else 0
        for number, window in enumerate(at_least(blocks, self.batch_size * self.batches_per_sort)):
            key = (context.seed, context.epoch, number) if self.shuffle else None
            lengths = _lengths(window, self.field)
            yield reordered(window, bucketed_order(lengths, self.batch_size, self.batches_per_sort, gap, key))
            gap = (gap - window.num_rows) % self.batch_size


@dataclass(frozen=True)
class BucketInRuns(PassOperator):
    """It works on runs of a fixed length, so a resume reads only the run that it is in."""

    field: UnischemaField
    batch_size: int
    shuffle: bool

    def stored(self) -> dict[str, Any]:
        return {"kind": "BucketInRuns", **vars(self), "field": self.field.name}

    def inputs_for(self, context: PassContext, start: int, stop: int, rows: int) -> tuple[int, int]:
        size = self.batch_size * BATCHES_PER_SORT
        return start - start % size, min(stop + -stop % size, rows)

    def apply(self, blocks: Iterable[Block], context: PassContext, first: int) -> Iterator[Block]:
        size = self.batch_size * BATCHES_PER_SORT
        for number, rows in enumerate(exactly(blocks, size), first // size):
            key = (context.seed, context.epoch, number) if self.shuffle else None
            lengths = _lengths(rows, self.field)
            yield reordered(rows, bucketed_order(lengths, self.batch_size, BATCHES_PER_SORT, 0, key))
