"""Where the rows of an order lie. Addresses are kept as runs of rows, and a permutation of those rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

NOTHING_OMITTED = -1


@dataclass(frozen=True, eq=False)
class Units:
    """All that an order knows of a source. One entry for each unit, such as a row group, in storage order.

    A unit with more rows than its `piece_rows` is cut into pieces, which are read in turn.
    """

    rows: np.ndarray  # 0 for a unit that is left out
    piece_rows: np.ndarray

    @property
    def total_rows(self) -> int:
        return int(self.rows.sum())


class Span(NamedTuple):
    """Rows `start` to `stop` of a unit, without the row `omitted`."""

    unit: int
    start: int
    stop: int
    omitted: int = NOTHING_OMITTED
    is_padding: bool = False
    order: Any = None  # that it is read for, with its seed and epoch. None for padding.
    stream: int | None = (
        None  # The virtual shard that it belongs to, which has a place of its own in storage.
    )
    later: range = range(0)  # The rows of this unit that its stream will want next.


class Stretch(NamedTuple):
    """Positions `start` to `stop` of a source's window. The next stretch of its stream goes on there."""

    stream: int
    window: Window
    start: int
    stop: int


class Portion(NamedTuple):
    """What one window of a mixture takes from one source."""

    source: int
    stretches: tuple[Stretch, ...]


@dataclass(frozen=True, eq=False)
class Window:
    """Rows that are in memory together: its parts laid end to end, and then permuted.

    Positions count planned rows from the start of the epoch.
    """

    parts: tuple[Span, ...] | tuple[Portion, ...]
    start: int
    stop: int
    permutation: Callable[[int], np.ndarray] | None = None  # of that many rows


@dataclass(frozen=True)
class Spans:
    """Held as arrays, so that a million of them cost no Python loop."""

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
        return Spans(
            self.unit[index], self.start[index], self.stop[index], self.omitted[index], self.chain[index]
        )

    def at(self, index: int, order: Any = None, stream: int | None = None) -> Span:
        unit, start, stop = int(self.unit[index]), int(self.start[index]), int(self.stop[index])
        later = range(stop, int(self._chain_stop[index]))
        return Span(unit, start, stop, int(self.omitted[index]), False, order, stream, later)

    @cached_property
    def _chain_stop(self) -> np.ndarray:
        is_last = np.append(np.diff(self.chain) != 0, True)
        return self.stop[is_last][np.cumsum(is_last) - is_last]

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
