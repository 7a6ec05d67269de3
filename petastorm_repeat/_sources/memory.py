"""Rows that are in memory already, in any form."""

from __future__ import annotations

import numpy as np

from petastorm_repeat._columns.blocks.block import Block
from petastorm_repeat._order.addresses import Span, Units
from petastorm_repeat._sources.base import Source

ROW_NUMBER = "row"


class MemorySource(Source):
    """Its blocks hold row numbers alone, so the consumer gathers the values once, wherever they lie."""

    def __init__(self, rows: int):
        self.units = Units(np.array([rows]), np.array([max(rows, 1)]))

    def read(self, span: Span) -> Block:
        return Block({ROW_NUMBER: np.arange(span.start, span.stop)}, span.stop - span.start)
