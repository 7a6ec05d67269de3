"""Pipelines with no files. A row is its storage position."""

import numpy as np

from petastorm_repeat._columns import Block
from petastorm_repeat._operators.base import BlockOperator
from petastorm_repeat._order.addresses import Units
from petastorm_repeat._order.options import Shard, Shuffle
from petastorm_repeat._order.order import Order
from petastorm_repeat._runtime.pipeline import Pipeline
from petastorm_repeat._sources.base import Source


class Numbers(Source):
    def __init__(self, sizes):
        self.units, self.spans_read = Units(np.array(sizes), np.full(len(sizes), 1000)), []

    def read(self, span):
        self.spans_read.append(span)
        rows = np.arange(span.start, span.stop)
        ids = rows[rows != span.omitted] + self.units.rows[: span.unit].sum()
        return Block({"id": ids}, len(ids))


class DropThirds(BlockOperator):
    keeps_length = False

    def __call__(self, block, check_running):
        return block.take(np.flatnonzero(block.columns["id"] % 3))


def pipeline_of(source, passes=1, shuffle=None, shard=None, **fields):
    order = Order(source.units, shuffle or Shuffle(buffer_size=8), shard or Shard())
    return Pipeline(source, None, order, passes, **fields)


def converter_of(pipeline):
    """Each element is the list of its ids."""
    size = 1 if pipeline.batch is None else pipeline.batch.size
    return lambda block: block.map_batches(lambda rows: rows.columns["id"].tolist(), size or block.num_rows)
