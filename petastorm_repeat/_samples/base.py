"""What every kind of sample has: from a span of samples to the stored rows that it needs."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from petastorm_repeat._columns import Block
from petastorm_repeat._meter import Step
from petastorm_repeat._order.addresses import Span, Units
from petastorm_repeat._sources.base import Oversized, Rows, as_block

_RUN = 256  # The rows that samples need are remembered for this many at a time.


class Wanted(NamedTuple):
    spans: list[Span]  # of stored rows, one for each unit
    later_units: range  # that the stream will want afterwards
    picks: list[np.ndarray | None]  # the rows of each span that are needed; None is all
    order: np.ndarray | None  # from those rows, end to end, to the order in which they are needed
    build: Callable[[Block], Block]  # makes the samples of those rows, once they are decoded

    def gather(self, reads: Sequence[Callable[[], Rows]]) -> Block:
        """Each span is let go of before the next is read, since scattered rows may lie in all."""
        rows = Block.concat([_picked(read(), own) for read, own in zip(reads, self.picks, strict=True)])
        return rows if self.order is None else rows.take(self.order)


def _picked(rows: Rows, picks: np.ndarray | None) -> Block:
    if picks is None:
        return as_block(rows)
    first, taken = 0, []
    for block in rows.blocks() if isinstance(rows, Oversized) else [rows]:
        start, stop = np.searchsorted(picks, [first, first + block.num_rows])
        taken.append(block.take(picks[start:stop] - first))
        first += block.num_rows
    return Block.concat(taken)


class Samples(abc.ABC):
    """Rows are numbered over all units of a counted source. A sample belongs to the unit of its first row."""

    step: Step  # under which the building is counted
    rows_each: float  # on average
    advice = ""  # for `stats()`, on how the data is stored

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
        """The rows that these samples need, each once, and a function that makes the samples of them."""

    def wanted(self, span: Span) -> Wanted:
        offset, numbers = int(self._first_sample[span.unit]), np.arange(span.start, span.stop)
        rows, build = self.plan(offset + numbers[numbers != span.omitted])
        later, order = self._reach(offset + span.later.start, offset + span.later.stop), None
        if (rows[1:] < rows[:-1]).any():
            rising, order = np.argsort(rows), np.empty_like(rows)
            rows, order[rising] = rows[rising], np.arange(len(rows))
        spans, picks, cuts = [], [], np.searchsorted(rows, self._edges)
        for unit in np.flatnonzero(np.diff(cuts)).tolist():
            edge, end, own = (
                int(self._edges[unit]),
                int(self._edges[unit + 1]),
                rows[cuts[unit] : cuts[unit + 1]],
            )
            start, stop = int(own[0]) - edge, int(own[-1]) - edge + 1
            afterwards = range(max(later.start - edge, 0), min(later.stop, end) - edge)
            spans.append(Span(unit, start, stop, -1, span.is_padding, span.order, span.stream, afterwards))
            picks.append(None if len(own) == stop - start else own - own[0])
        first, last = self.unit_of(np.array([later.start, later.stop - 1])).tolist()
        return Wanted(spans, range(first, last + 1) if later else range(0), picks, order, build)

    def unit_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._edges, rows, "right") - 1

    def _reach(self, start: int, stop: int) -> range:
        """Rows among which those samples find all of theirs."""
        if start >= stop:
            return range(0)
        runs = slice(start // _RUN, -(-stop // _RUN))
        return range(int(self._lowest[runs].min()), int(self._highest[runs].max()) + 1)
