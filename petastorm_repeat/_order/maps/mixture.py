"""The order of a mixture: exact counts of several sources, evenly spread.

Each source is an endless stream: its passes, one after another. An epoch takes the next stretch of every
stream. Those stretches are laid end to end and dealt to the virtual shards in turn, and each virtual shard
interleaves what it has got. So it reads one virtual shard of each source, and no others.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from petastorm_repeat._order.addresses import Portion, Stretch, Units, Window
from petastorm_repeat._order.maps.stride import GlobalEpoch, Stretches
from petastorm_repeat._order.randomness import Purpose, bits

# One for each level of the tree in `_spread`, which is enough for 1,024 sources.
_IRRATIONAL = [(math.sqrt(5) - 1) / 2, *map(math.sqrt, (2, 3, 7, 11, 13, 17, 19, 23, 29))]


class Quotas(NamedTuple):
    """How far a mixture's sources have come. A change of weights shifts them."""

    counts: tuple[int, ...]  # in each epoch
    shifts: tuple[int, ...]

    def starts(self, epoch: int) -> tuple[int, ...]:
        return tuple(shift + epoch * count for count, shift in zip(self.counts, self.shifts, strict=True))


class Parent(Protocol):
    """The order of a source."""

    @property
    def units(self) -> Units: ...

    def shard_windows(self, order: GlobalEpoch, start: int) -> Iterator[Window]: ...

    def padding(self) -> Window: ...


@dataclass(frozen=True, eq=False)
class Mixture:
    parents: tuple[Parent, ...]
    seeds: tuple[int | None, ...]  # None takes one from the mixture's.
    counts: tuple[int, ...]  # of each source, in an epoch
    virtual: int
    window_rows: int  # over all workers

    def windows(self, order: GlobalEpoch, first: int, last: int) -> Iterator[Window]:
        """Those that hold the worker's rows `first` to `last`, counted from the start of the epoch."""
        assert order.stretches is not None
        numbers = range(order.shard_index, self.virtual, order.shard_count)
        shards = [_Shard(order.stretches, number, self.virtual) for number in numbers]
        streams = [
            [self._stream(order, source, shard.residues[source]) for shard in shards]
            for source in range(len(self.parents))
        ]
        step = max(self.window_rows // self.virtual, 1) * len(shards)
        for start in range(first, last, step):
            stop, turns = min(start + step, last), len(shards)
            rounds = [range(-((n - start) // turns), -((n - stop) // turns)) for n in range(turns)]
            taken = [list(shard.rows(each)) for shard, each in zip(shards, rounds, strict=True)]
            portions, places = [], []
            for source, own in enumerate(streams):
                stretches: list[Stretch] = []
                for turn, stream in enumerate(own):
                    position, own_rounds = taken[turn][source]
                    stretches += stream.stretches(position, position + len(own_rounds))
                    places.append(((turn - start) % turns, own_rounds))
                portions += [Portion(source, tuple(stretches))] if stretches else []
            bounds = start - order.rows_before, stop - order.rows_before
            yield Window(tuple(portions), *bounds, partial(_permutation, places, turns))

    def padding(self) -> Window:
        source = next(number for number, each in enumerate(self.parents) if each.units.total_rows)
        return Window((Portion(source, (Stretch(-1, self.parents[source].padding(), 0, 1),)),), 0, 1)

    def reweighted(self, stretches: Stretches, position: int) -> Stretches:
        """Counts move by whole rounds, so that every virtual shard keeps its length and its own rows."""
        count = self.virtual
        shards = [_Shard(stretches, number, count) for number in range(count)]
        free = np.min(
            [each.left_after(len(range(each.number, position, count))) for each in shards], 0
        ).tolist()
        moves = zip(stretches.counts[-1][1], free, apportioned(sum(free), self.counts), strict=True)
        counts = tuple(total + (new - old) * count for total, old, new in moves)
        return stretches._replace(counts=(*stretches.counts, (position, counts)))

    def _stream(self, order: GlobalEpoch, source: int, residue: int) -> _Stream:
        if (seed := self.seeds[source]) is None:
            seed = int(bits(Purpose.SOURCES, order.seed, source).random_raw() >> 11)
        return _Stream(self.parents[source], GlobalEpoch(residue, self.virtual, seed, 0, order.buffer_size))


def _permutation(places: Sequence[tuple[int, np.ndarray]], turns: int, rows: int) -> np.ndarray:
    """Each of `places` is a shard's turn, and the rounds in which it takes from one source."""
    permutation = np.empty(rows, np.int64)
    permutation[np.concatenate([turn + rounds * turns for turn, rounds in places])] = np.arange(rows)
    return permutation


class _Stream:
    """Every Vth row of a source's passes, from a residue on. In each pass that is one of its V shards."""

    def __init__(self, parent: Parent, first: GlobalEpoch):
        self._parent, self._first, self._rows = parent, first, parent.units.total_rows
        self._next: tuple[GlobalEpoch, int] | None = None  # the row that follows the latest stretch
        self._windows: Iterator[Window] = iter(())
        self._window = Window((), 0, 0)

    def stretches(self, position: int, stop: int) -> Iterator[Stretch]:
        residue, count = self._first.shard_index, self._first.shard_count
        while position < stop:
            epoch, place = divmod(residue + position * count, self._rows)
            row, index = divmod(place, count)
            order = self._first._replace(shard_index=index, epoch=epoch)
            if (order, row) != self._next:
                self._windows = self._parent.shard_windows(order, row)
            if (order, row) != self._next or row == self._window.stop:
                self._window = next(self._windows)
            rows = min(stop - position, self._window.stop - row)
            self._next, position = (order, row + rows), position + rows
            yield Stretch(residue, self._window, row, row + rows)


class _Shard:
    """One virtual shard's epoch, since the weights last changed."""

    def __init__(self, stretches: Stretches, number: int, of: int):
        self.number, self._of = number, of
        opening = np.array(stretches.counts[0][1])
        offsets = (number - (np.cumsum(opening) - opening)) % of
        places = [start + offset for start, offset in zip(stretches.starts, offsets.tolist(), strict=True)]
        self._starts, self.residues = [place // of for place in places], [place % of for place in places]
        self._round, self._done, self._left = 0, np.zeros_like(opening), np.zeros_like(opening)
        for position, counts in stretches.counts:
            now = len(range(number, position, of))
            self._done = self._done + self._left - self.left_after(now)
            self._round, self._left = now, -((offsets - np.array(counts)) // of) - self._done

    def left_after(self, rounds: int) -> np.ndarray:
        return self._left - [before for before, _ in self._interleaved(range(rounds, rounds))]

    def rows(self, rounds: range) -> Iterator[tuple[int, np.ndarray]]:
        """For each source, where its stream stands, and which of these rounds take from it."""
        for source, (before, own) in enumerate(self._interleaved(rounds)):
            yield self._starts[source] + int(self._done[source]) + before, own

    def _interleaved(self, rounds: range) -> Iterator[tuple[int, np.ndarray]]:
        return _spread(self._left.tolist(), rounds.start - self._round, np.arange(len(rounds)), self.number)


def _spread(
    counts: Sequence[int], first: int, places: np.ndarray, shard: int, depth: int = 0
) -> Iterator[tuple[int, np.ndarray]]:
    """For each source, how many of its rows come before row `first`, and its places among those that follow.

    The first half of the sources is spread evenly among the second, and so on inside each half.
    """
    if len(counts) == 1:
        yield first, places
        return
    half = len(counts) // 2
    rows, total = sum(counts[:half]), max(sum(counts), 1)
    # Each shard has a phase of its own, or all would take the same source at once.
    phase = int((0.5 + shard * _IRRATIONAL[depth]) % 1 * total)
    before, rest = divmod(first * rows + phase, total)
    is_in_first = np.diff((rest + np.arange(len(places) + 1) * rows) // total) > 0
    yield from _spread(counts[:half], before, places[is_in_first], shard, depth + 1)
    yield from _spread(counts[half:], first - before, places[~is_in_first], shard, depth + 1)


def apportioned(total: int, weights: Sequence[float]) -> tuple[int, ...]:
    """Whole numbers that add up to the total, each within one of its share."""
    shares = [Fraction(weight) * total / sum(map(Fraction, weights)) for weight in weights]
    by_remainder = sorted(range(len(shares)), key=lambda number: -(shares[number] % 1))
    raised = by_remainder[: total - sum(map(int, shares))]
    return tuple(int(share) + (number in raised) for number, share in enumerate(shares))
