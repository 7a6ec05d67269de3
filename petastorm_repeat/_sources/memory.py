"""Rows that are in memory already, in any form."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from petastorm_repeat._columns.blocks.block import Block
from petastorm_repeat._order.shards import Units
from petastorm_repeat._order.spans import Span
from petastorm_repeat._sources.base import Read, Source

ROW_NUMBER = "row"


class MemorySource(Source):
    """Its blocks hold row numbers alone, so the consumer gathers the values once, wherever they lie."""

    def __init__(self, rows: int):
        self.units = Units(np.array([rows]), np.array([max(rows, 1)]))

    def start_reading(self) -> Callable[[Span], Read]:
        def read(span: Span) -> Read:
            return lambda: Block({ROW_NUMBER: np.arange(span.start, span.stop)}, span.stop - span.start), 0

        return read
