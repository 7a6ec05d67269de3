"""One order for any number of workers: a row from each virtual shard in turn.

Worker r of W gets positions r, r + W, r + 2W and so on. W divides the number of virtual shards, so a worker
reads whole virtual shards and no others.

Workers that step together may differ by a row. If that row would need a step of its own, the others keep
their last row back for it. The last step is then the last W positions, so what has been delivered after any
step is a prefix of the order, and one state serves all workers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from petastorm_repeat._order.epoch import Window, in_order
from petastorm_repeat._order.options import Shard
from petastorm_repeat._order.order import Order
from petastorm_repeat._order.randomness import Purpose, bits, permutation
from petastorm_repeat._order.ranges import PADDING, GlobalEpoch, Range, Ranges, Reordered, between, size_of
from petastorm_repeat._order.shards import assigned_spans
from petastorm_repeat._order.spans import Span, Spans
from petastorm_repeat._order.state import State

# A window has many rounds, or its spans would be too short to read well. No order depends on how many.
_MOST_ROUNDS, _ROUNDS_BYTES = 4096, 32 << 20


@dataclass(frozen=True)
class _Turns(Window):
    """Some rounds of a worker's virtual shards. Each shard's rows are mixed `size` at a time."""

    lengths: tuple[int, ...] = ()  # of each shard's part, the longer ones first
    paths: tuple[tuple[int, ...], ...] = ()
    first_round: int = 0
    size: int = 1

    def order(self, rows: int) -> np.ndarray | None:
        if len(self.lengths) == 1 and self.size == 1:
            return None
        table, first = np.zeros((self.lengths[0], len(self.lengths)), np.int64), 0
        for turn, (length, path) in enumerate(zip(self.lengths, self.paths, strict=True)):
            table[:length, turn], first = first + self._mixed(length, path), first + length
        return table.ravel()[:rows]

    def _mixed(self, length: int, path: tuple[int, ...]) -> np.ndarray:
        """Sorts a random number for each row. Its place fills the low bits, so no two are equal."""
        places = np.arange(length, dtype=np.uint64)
        if self.size == 1:
            return places.view(np.int64)
        size, mask = np.uint64(self.size), np.uint64((1 << self.size.bit_length()) - 1)
        keys = bits(Purpose.TURNS, *path).advance(self.first_round).random_raw(length) & ~mask | places % size
        whole = length - length % self.size
        keys[:whole].reshape(-1, self.size).sort()
        keys[whole:].sort()
        return ((keys & mask) + places // size * size).view(np.int64)


@dataclass(frozen=True)
class GlobalOrder(Order):
    bytes_per_row: float = 1.0
    step_rows: int = 0  # in each worker's batch, if the workers make equal steps with no padding

    def whole(self, seed: int, epoch: int, assignment: int) -> Ranges:
        return self._from(GlobalEpoch(0, 1, seed, epoch, self.shuffle.buffer_size))

    def windows(self, wanted: Range) -> Iterator[Window]:
        if not isinstance(order := wanted.order, GlobalEpoch):
            yield from super().windows(wanted)
            return
        index, count, total = order.shard_index, order.shard_count, self.units.total_rows
        # Ranges count from the order's first position, and windows from the start of the epoch.
        before, rows = len(range(index, order.first, count)), len(range(index, total, count))
        if (first := wanted.start + before) < (last := min(wanted.stop + before, rows)):
            yield from self._own_windows(order, first, last)
        if wanted.stop + before > rows:
            (padding,) = super().windows(PADDING)
            yield replace(padding, start=rows - before, stop=rows - before + 1)

    def count_spans(self, ranges: Ranges, *, in_any_epoch: bool) -> int | None:
        return None if ranges else 0

    def split_row(self, ranges: Ranges) -> int | None:
        return size_of(ranges) - 1 if self._keeps_back(ranges) else None

    def for_any_worker(self, state: State) -> tuple[Shard, State]:
        own, count = state.remaining[0] if len(state.remaining) == 1 else (), self.shard.count
        lone = replace(self.shard, index=0, count=1)
        if not state.remaining:
            return lone, state
        if len(own) != 1 or not isinstance(order := own[0].order, GlobalEpoch):
            return self.shard, state
        whole, total = self._from(order), self.units.total_rows
        is_even = self.shard.remainder != "keep" or not (total - order.first) % count
        # A loader's processes cut a single pass at the same places on every worker.
        is_slice = bool(state.parts) and is_even and (state.passes, state.passes_done) == (1, 0)
        if (
            not whole
            or whole[0].order != order
            or not (is_slice or (own[0].stop == whole[0].stop and not state.parts))
        ):
            return self.shard, state  # It has taken over a part of what others had left.
        first = order.first + own[0].start * count
        if own[0].size == 1 and self._is_split(whole):
            first, state = total - count, replace(state, rows_done=state.rows_done + self._keeps_back(whole))
        last = total if own[0].stop == whole[0].stop else order.first + own[0].stop * count
        rest = (Range(order._replace(shard_index=0, shard_count=1, first=first), 0, last - first),)
        return lone, replace(state, remaining=(rest,), rows_done=state.rows_done * count)

    def for_this_worker(self, theirs: Shard, state: State) -> State | None:
        ranges = [each for ranges in state.remaining for each in ranges]
        if len(ranges) != len(state.remaining) or len(ranges) > 1:
            return None
        if not ranges:
            return state if theirs.count == 1 else None
        order, start, stop, _ = ranges[0]
        if isinstance(order, Reordered):
            mine = self._as_mine(theirs, order.ranges)
            if self.step_rows and mine:
                is_last_step = stop - start == 1 and self._is_split(mine)
                rows_done = state.rows_done + (is_last_step and stop % self.step_rows == 0)
                start, stop = size_of(mine) - 1 if is_last_step else start, size_of(mine)
                state = replace(state, rows_done=rows_done)
            reordered = Range(order._replace(ranges=mine), start, stop)
            return replace(state, remaining=((reordered,),)) if mine else None
        if theirs.count > 1:
            return None
        if not isinstance(order, GlobalEpoch) or order.shard_count > 1:
            return None
        rest = self._from(order._replace(first=order.first + start))
        if self.step_rows and stop - start < self.shard.count:
            raise ValueError(
                f"Every rank needs a row for a step, but the state's epoch has {stop - start} left for "
                f"{self.shard.count} ranks. Finish it on fewer ranks, or pass shard_remainder='pad' and "
                "leave out the rows with is_padding."
            )
        if order.first + stop != self.units.total_rows:
            if not state.parts or (stop - start) % self.shard.count:
                return None
            rest = between(rest, 0, (stop - start) // self.shard.count)
        return replace(state, remaining=(rest,), rows_done=state.rows_done // self.shard.count)

    def _keeps_back(self, ranges: Ranges) -> bool:
        return self._is_split(ranges) and size_of(ranges) % self.step_rows == 0

    def _is_split(self, ranges: Ranges) -> bool:
        """Whether some workers have whole batches left, and the others a row more."""
        order = ranges[0].order if ranges else None
        order = order.ranges[0].order if isinstance(order, Reordered) else order
        if not self.step_rows or not isinstance(order, GlobalEpoch):
            return False
        longer = (self.units.total_rows - order.first) % self.shard.count
        fewest = size_of(ranges) - ((self.shard.index - order.first) % self.shard.count < longer)
        return longer > 0 and fewest > 0 and fewest % self.step_rows == 0

    def _own_windows(self, order: GlobalEpoch, first: int, last: int) -> Iterator[Window]:
        """Those that hold the worker's rows `first` to `last`, counted from the start of the epoch."""
        before = len(range(order.shard_index, order.first, order.shard_count))
        shards = self._sequence(order.seed)[order.shard_index :: order.shard_count]
        size = max(order.buffer_size // self.shard.virtual, 1)
        least = min(_ROUNDS_BYTES / self.bytes_per_row / self.shard.virtual, _MOST_ROUNDS)
        rounds = size * math.ceil(least / size)
        step, stored = rounds * len(shards), [self._stored(order, shard) for shard in shards]
        paths = tuple((order.seed, order.epoch, shard) for shard in shards)
        for start in range(first - first % step, last, step):
            first_round = start // len(shards)
            parts = [_cut(spans, offsets, first_round, first_round + rounds) for spans, offsets in stored]
            lengths = tuple(sum(span.stop - span.start for span in part) for part in parts)
            spans, bounds = sum(parts, ()), (start - before, start - before + sum(lengths))
            yield _Turns(spans, *bounds, None, lengths, paths, first_round, size)

    def _as_mine(self, theirs: Shard, ranges: Ranges) -> Ranges:
        """Operators reorder each worker's own rows, so a place in them fits only as many workers."""
        order = ranges[0].order if len(ranges) == 1 else None
        if not isinstance(order, GlobalEpoch) or theirs.count != self.shard.count:
            return ()
        is_in_step = self.step_rows or theirs.remainder != "keep"
        if not is_in_step or self._from(order, theirs) != (ranges[0]._replace(start=0),):
            return ()
        return (self._from(order)[0]._replace(start=ranges[0].start),)

    def _from(self, order: GlobalEpoch, shard: Shard | None = None) -> Ranges:
        """A worker's share of the order from its first position on. The end is dropped or padded."""
        shard, left = shard or self.shard, self.units.total_rows - order.first
        size = {
            "keep": len(range((shard.index - order.first) % shard.count, left, shard.count)),
            "drop": left // shard.count,
            "pad": -(-left // shard.count),
        }[shard.remainder]
        return (
            (Range(order._replace(shard_index=shard.index, shard_count=shard.count), 0, size),)
            if size
            else ()
        )

    def _sequence(self, seed: int) -> list[int]:
        """The same in every epoch, so that workers in different epochs still read different rows."""
        count = self.shard.virtual
        shards = permutation(count, Purpose.SHARDS, seed) if self.shuffle.is_random else np.arange(count)
        return sorted(shards.tolist(), key=lambda shard: shard >= self.units.total_rows % count)

    def _stored(self, order: GlobalEpoch, shard: int) -> tuple[Spans, np.ndarray]:
        spans = assigned_spans(
            self.units, Shard(shard, self.shard.virtual), self.shuffle.slices, order.seed, 0
        )
        spans = in_order(spans, self.shuffle, order.seed, order.epoch)
        return spans, spans.offsets


def _cut(spans: Spans, offsets: np.ndarray, first: int, last: int) -> tuple[Span, ...]:
    cut, (low, high) = [], np.searchsorted(offsets, [first + 1, last]).tolist()
    for index in range(low - 1, min(high, len(spans))):
        unit, start, stop, *_ = spans.at(index)
        offset = int(offsets[index])
        end = min(stop, start + last - offset)
        goes_on = end < stop or (index + 1 < len(spans) and spans.at(index + 1)[:2] == (unit, stop))
        cut.append(Span(unit, start + max(first - offset, 0), end, goes_on=goes_on))
    return tuple(cut)
