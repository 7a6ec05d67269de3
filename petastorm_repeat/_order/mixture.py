"""The order of a mixture: exact counts of several sources, evenly spread.

Each source is an endless stream: its passes, one after another. An epoch takes the next stretch of every
stream. Those stretches are laid end to end and dealt to the virtual shards in turn, and each virtual shard
interleaves what it has got. So it reads one virtual shard of each source, and no others.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from petastorm_repeat._order.epoch import Window
from petastorm_repeat._order.global_order import GlobalOrder
from petastorm_repeat._order.ranges import GlobalEpoch, Quotas, Ranges, Stretches
from petastorm_repeat._order.spans import Span
from petastorm_repeat._order.state import State

_IRRATIONAL = [
    (math.sqrt(5) - 1) / 2,
    *map(math.sqrt, (2, 3, 7, 11, 13, 17, 19, 23, 29)),
]  # for 1,024 sources


@dataclass(frozen=True)
class _Interleaved(Window):
    places: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def order(self, rows: int) -> np.ndarray:
        return self.places


@dataclass(frozen=True)
class MixtureOrder(GlobalOrder):
    """With V virtual shards, unit `source * V + r` is every Vth row of that source's stream, from r on."""

    counts: tuple[int, ...] = ()  # of each source, in an epoch
    window_rows: int = 1

    def ranges(self, state: State, number: int) -> Ranges:
        if number < len(state.remaining):
            return state.remaining[number]
        epoch, quotas = state.epoch + number, self._quotas(state)
        stretches = Stretches(quotas.starts(epoch), ((0, quotas.counts),))
        return self._from(GlobalEpoch(0, 1, state.seed, epoch, self.shuffle.buffer_size, 0, stretches))

    def for_saving(self, state: State) -> State:
        return replace(state, quotas=self._quotas(state))

    def adopted(self, state: State) -> State:
        """Under other weights, each source goes on where it stands."""
        old = self._quotas(state)
        if old.counts == self.counts:
            return state
        epoch = state.epoch + len(state.remaining)
        starts = old.starts(epoch)
        left = [each for ranges in state.remaining for each in ranges]
        # A slice or a shuffled rest does not tell how far the sources have come, so it keeps its weights.
        if len(left) == 1 and isinstance(order := left[0].order, GlobalEpoch) and not state.parts:
            assert order.stretches is not None
            stretches = self._reweighted(order.stretches, order.first)
            state = replace(
                state, remaining=((left[0]._replace(order=order._replace(stretches=stretches)),),)
            )
            starts = tuple(map(sum, zip(stretches.starts, stretches.counts[-1][1], strict=True)))
        shifts = tuple(start - epoch * count for start, count in zip(starts, self.counts, strict=True))
        return replace(state, quotas=Quotas(self.counts, shifts))

    def _own_windows(self, order: GlobalEpoch, first: int, last: int) -> Iterator[Window]:
        assert order.stretches is not None
        count, before = self.shard.virtual, len(range(order.shard_index, order.first, order.shard_count))
        shards = [
            _Shard(order.stretches, number, count)
            for number in range(order.shard_index, count, order.shard_count)
        ]
        step = max(self.window_rows // count, 1) * len(shards)
        for start in range(first, last, step):
            stop = min(start + step, last)
            spans: list[Span] = []
            places, taken = np.empty(stop - start, np.int64), 0
            for turn, shard in enumerate(shards):
                rounds = range(-((turn - start) // len(shards)), -((turn - stop) // len(shards)))
                own, ranks = shard.spans(rounds)
                places[(turn - start) % len(shards) :: len(shards)] = taken + ranks
                spans, taken = spans + own, taken + len(rounds)
            yield _Interleaved(tuple(spans), start - before, stop - before, None, places)

    def _quotas(self, state: State) -> Quotas:
        return state.quotas or Quotas(self.counts, (0,) * len(self.counts))

    def _reweighted(self, stretches: Stretches, position: int) -> Stretches:
        """Counts move by whole rounds, so that every virtual shard keeps its length and its own rows."""
        count = self.shard.virtual
        shards = [_Shard(stretches, number, count) for number in range(count)]
        free = np.min(
            [each.left_after(len(range(each.number, position, count))) for each in shards], 0
        ).tolist()
        moves = zip(stretches.counts[-1][1], free, apportioned(sum(free), self.counts), strict=True)
        counts = tuple(total + (new - old) * count for total, old, new in moves)
        return stretches._replace(counts=(*stretches.counts, (position, counts)))


class _Shard:
    """One virtual shard's epoch, since the weights last changed."""

    def __init__(self, stretches: Stretches, number: int, of: int):
        self.number, self._of = number, of
        opening = np.array(stretches.counts[0][1])
        offsets = (number - (np.cumsum(opening) - opening)) % of
        self._places = [
            start + offset for start, offset in zip(stretches.starts, offsets.tolist(), strict=True)
        ]
        self._round, self._done, self._left = 0, np.zeros_like(opening), np.zeros_like(opening)
        for position, counts in stretches.counts:
            now = len(range(number, position, of))
            self._done = self._done + self._left - self.left_after(now)
            self._round, self._left = now, -((offsets - np.array(counts)) // of) - self._done

    def left_after(self, rounds: int) -> np.ndarray:
        return self._left - [before for before, _ in self._interleaved(range(rounds, rounds))]

    def spans(self, rounds: range) -> tuple[list[Span], np.ndarray]:
        """With each round's place among the spans' rows."""
        spans, ranks, taken = [], np.empty(len(rounds), np.int64), 0
        for source, (before, own) in enumerate(self._interleaved(rounds)):
            start, residue = divmod(self._places[source], self._of)
            start += int(self._done[source]) + before
            if len(own):
                spans.append(Span(source * self._of + residue, start, start + len(own)))
            ranks[own], taken = np.arange(taken, taken + len(own)), taken + len(own)
        return spans, ranks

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
