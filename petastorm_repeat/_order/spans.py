"""Runs of rows inside a source's units, held as arrays so that a million of them cost no Python loop."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

NOTHING_OMITTED = -1


class Span(NamedTuple):
    """Rows `start` to `stop` of a unit, without the row `omitted`."""

    unit: int
    start: int
    stop: int
    omitted: int = NOTHING_OMITTED
    is_padding: bool = False
    goes_on: bool = False  # A later span starts where this one stops, so the unit is best kept open.
    order: Any = None  # that it is read for, with its seed and epoch. None for padding.


@dataclass(frozen=True)
class Spans:
    unit: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    omitted: np.ndarray
    chain: np.ndarray  # Neighbours with the same number are pieces of one large span, and stay in order.

    @classmethod
    def whole(cls, units: np.ndarray, rows: np.ndarray) -> Spans:
        count = len(units)
        return cls(units, np.zeros(count, np.int64), rows, np.full(count, NOTHING_OMITTED), np.arange(count))

    def __len__(self) -> int:
        return len(self.unit)

    def __getitem__(self, index: np.ndarray | slice) -> Spans:
        return Spans(*(values[index] for values in vars(self).values()))

    def at(self, index: int) -> Span:
        unit, start, stop, omitted = self.unit, self.start, self.stop, self.omitted
        return Span(int(unit[index]), int(start[index]), int(stop[index]), int(omitted[index]))

    @property
    def sizes(self) -> np.ndarray:
        return self.stop - self.start - (self.omitted != NOTHING_OMITTED)

    @property
    def offsets(self) -> np.ndarray:
        """Where each span starts when they are laid end to end, and then the total."""
        return np.concatenate([[0], np.cumsum(self.sizes)]).astype(np.int64)

    def between(self, first: int, last: int) -> Spans:
        """Rows `first` to `last` of the spans laid end to end."""
        offsets = self.offsets[:-1]
        start = self.start + np.maximum(first - offsets, 0)
        stop = np.minimum(self.stop, self.start + last - offsets)
        return replace(self, start=start, stop=stop)[start < stop]

    def without_row(self, position: int) -> Spans:
        offsets = self.offsets
        index = np.searchsorted(offsets, position, side="right") - 1
        omitted = self.omitted.copy()
        omitted[index] = self.start[index] + position - offsets[index]
        shorter = replace(self, omitted=omitted)
        return shorter[shorter.sizes > 0]

    def divided(self, parts: np.ndarray, *, chained: bool) -> Spans:
        """Cut each span into that many runs of nearly equal size, the larger first."""
        source = np.repeat(np.arange(len(self)), parts)
        part = np.arange(len(source)) - (np.cumsum(parts) - parts)[source]
        spans, sizes, count = self[source], self.sizes[source], parts[source]
        return replace(
            spans,
            start=spans.start - (-part * sizes // count),
            stop=spans.start - (-(part + 1) * sizes // count),
            chain=spans.chain if chained else np.arange(len(source)),
        )
