"""What every kind of sample has: from a span of samples to the stored rows that it needs."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from petastorm_repeat._columns import Block
from petastorm_repeat._meter import Step
from petastorm_repeat._order.addresses import Span, Units
from petastorm_repeat._sources.base import Rows, as_block

_RUN = 256  # The rows that samples need are remembered for this many at a time.


class Wanted(NamedTuple):
    spans: list[Span]  # of stored rows, one for each unit
    later_units: range  # that the stream will want afterwards
    picks: np.ndarray  # the rows that are needed, among those of the spans laid end to end
    build: Callable[[Block], Block]  # makes the samples of those rows, once they are decoded

    def gather(self, spans: Sequence[Rows]) -> Block:
        return Block.concat(list(map(as_block, spans))).take(self.picks)


class Samples(abc.ABC):
    """Rows are numbered over all units of a counted source. A sample belongs to the unit of its first row."""

    step: Step  # under which the building is counted
    rows_each: float  # on average

    def __init__(self, stored: Units, first: np.ndarray, lowest: np.ndarray, highest: np.ndarray):
        """For each sample, in the order of `first`: its first row, and its lowest and highest."""
        self._edges = np.concatenate([[0], np.cumsum(stored.rows)])
        self._first_sample = np.searchsorted(first, self._edges)
        counts = np.diff(self._first_sample)
        self.units = Units(counts, np.maximum(counts, 1))
        runs = np.arange(0, len(first), _RUN)
        self._lowest, self._highest = np.minimum.reduceat(lowest, runs), np.maximum.reduceat(highest, runs)
        # How many stored rows lie between the ends of a usual sample.
        self.spread = int(np.median(highest - lowest)) if len(first) else 0

    @abc.abstractmethod
    def plan(self, samples: np.ndarray) -> tuple[np.ndarray, Callable[[Block], Block]]:
        """The rows that these samples need, and a function that makes the samples of them."""

    def wanted(self, span: Span) -> Wanted:
        offset, numbers = int(self._first_sample[span.unit]), np.arange(span.start, span.stop)
        rows, build = self.plan(offset + numbers[numbers != span.omitted])
        later, units = self._reach(offset + span.later.start, offset + span.later.stop), self.unit_of(rows)
        spans, picks, taken = [], np.empty_like(rows), 0
        for unit in np.flatnonzero(np.bincount(units)).tolist():
            edge, end, is_here = int(self._edges[unit]), int(self._edges[unit + 1]), units == unit
            own = rows[is_here] - edge
            start, stop = int(own.min()), int(own.max()) + 1
            afterwards = range(max(later.start - edge, 0), min(later.stop, end) - edge)
            spans.append(Span(unit, start, stop, -1, span.is_padding, span.order, span.stream, afterwards))
            picks[is_here], taken = own + (taken - start), taken + stop - start
        first, last = self.unit_of(np.array([later.start, later.stop - 1])).tolist()
        return Wanted(spans, range(first, last + 1) if later else range(0), picks, build)

    def unit_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._edges, rows, "right") - 1

    def _reach(self, start: int, stop: int) -> range:
        """Rows among which those samples find all of theirs."""
        if start >= stop:
            return range(0)
        runs = slice(start // _RUN, -(-stop // _RUN))
        return range(int(self._lowest[runs].min()), int(self._highest[runs].max()) + 1)
