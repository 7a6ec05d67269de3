"""Ranges of positions in an order. Resuming, and handing an epoch to other workers, only cut and join them.

A range names its order in full, so any consumer on any worker can deliver it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from petastorm_repeat._order.maps.shards import Part, part_bounds
from petastorm_repeat._order.maps.shuffle import ShardEpoch
from petastorm_repeat._order.maps.stride import GlobalEpoch


class PassContext(NamedTuple):
    """All that an operator may know of its pass."""

    seed: int
    epoch: int
    rows_before: int = 0  # delivered by earlier passes


class Reordered(NamedTuple):
    """The order that operators make of some ranges, laid end to end."""

    ranges: Ranges
    operators: tuple[Any, ...]
    context: PassContext


class Range(NamedTuple):
    order: ShardEpoch | GlobalEpoch | Reordered | None  # None for padding
    start: int
    stop: int
    skip: int = 0  # Rows already delivered of those that a transform made from position `start`.

    @property
    def size(self) -> int:
        return self.stop - self.start


Ranges = tuple[Range, ...]
PADDING = Range(None, 0, 1)  # One row that is flagged and stands for none: the source's first.


class CountedWindow(NamedTuple):
    """Planned positions, and the rows that filters and transforms made of them.

    Positions fall on the rows in proportion. Any cut of the plan is thus a cut of the rows, with no need
    to know beforehand how many there will be.
    """

    start: int
    stop: int
    rows: int

    def rows_in(self, wanted: Range) -> range:
        skip = wanted.skip if self.start <= wanted.start < self.stop else 0
        return range(self._row_at(wanted.start) + skip, self._row_at(wanted.stop))

    def rest_of(self, wanted: Range, row: int) -> Range:
        """What is left of a range from that row of this window on."""
        # Where there are fewer rows than positions, the next row may lie past the range's end.
        position = min(self.start + row * (self.stop - self.start) // self.rows, wanted.stop)
        return wanted._replace(start=position, skip=row - self._row_at(position))

    def _row_at(self, position: int) -> int:
        inside = min(max(position, self.start), self.stop) - self.start
        return -(-inside * self.rows // (self.stop - self.start))


def size_of(ranges: Sequence[Range]) -> int:
    return sum(each.size for each in ranges)


def between(ranges: Sequence[Range], first: int, last: int | None = None) -> Ranges:
    """Positions `first` to `last` of the ranges laid end to end."""
    kept, offset = [], 0
    for each in ranges:
        start = each.start + max(first - offset, 0)
        stop = each.stop if last is None else min(each.stop, each.start + last - offset)
        if start < stop:
            kept.append(Range(each.order, start, stop, each.skip if start == each.start else 0))
        offset += each.size
    return tuple(kept)


def part_of_ranges(ranges: Ranges, part: Part) -> Ranges:
    return between(ranges, *part_bounds(size_of(ranges), part))
