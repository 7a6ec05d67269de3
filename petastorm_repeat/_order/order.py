"""From a seed, an epoch and a range of positions to the rows that stand there."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from petastorm_repeat._order.epoch import EpochPlan, Window
from petastorm_repeat._order.options import Shard, Shuffle
from petastorm_repeat._order.ranges import PADDING, Range, Ranges, ShardEpoch, part_of_ranges
from petastorm_repeat._order.shards import Part, Units, assigned_spans, part_of, share
from petastorm_repeat._order.spans import Span, Spans
from petastorm_repeat._order.state import State


@dataclass(frozen=True)
class Order:
    units: Units
    shuffle: Shuffle
    shard: Shard
    # Assigned by storage position, so the consumers of the parts need not agree on the seed and the epoch.
    parts: tuple[Part, ...] = ()

    @property
    def reassigns(self) -> bool:
        return self.shard.each_epoch and self.shard.count > 1

    def widened(self, buffer_size: int) -> Order:
        """With windows of at least that many rows."""
        widest = max(buffer_size, self.shuffle.buffer_size)
        return replace(self, shuffle=replace(self.shuffle, buffer_size=widest))

    def ranges(self, state: State, number: int) -> Ranges:
        """What pass `number` of the iteration holds."""
        if number < len(state.remaining):
            ranges = state.remaining[number]
            for part in self.parts[len(state.parts) :]:
                ranges = part_of_ranges(ranges, part)
            return ranges
        return self.whole(state.seed, state.epoch + number, state.assignment + number)

    def whole(self, seed: int, epoch: int, assignment: int) -> Ranges:
        index, count = self.shard.index, self.shard.count
        order = ShardEpoch(index, count, seed, epoch, assignment, self.shuffle.buffer_size, self.parts)
        rows = self.shard_rows(index, count)
        size = int(self._plan(order).offsets[-1]) if self.parts else rows
        ranges = (Range(order, 0, size),) if size else ()
        is_short = rows < -(-self.units.total_rows // count)
        return (*ranges, PADDING) if self.shard.remainder == "pad" and is_short else ranges

    def windows(self, wanted: Range) -> Iterator[Window]:
        """The windows that hold a range of the source's own rows."""
        if isinstance(wanted.order, ShardEpoch):
            return self._plan(wanted.order).windows(wanted.start, wanted.stop)
        first_unit = int(np.flatnonzero(self.units.rows)[0])
        return iter([Window((Span(first_unit, 0, 1, is_padding=True),), 0, 1)])

    def count_spans(self, ranges: Ranges, *, in_any_epoch: bool) -> int | None:
        """How many spans the ranges touch. None where that is not fixed."""
        count = len(ranges)
        for order, start, stop, _ in ranges:
            if order is None:
                continue
            if not isinstance(order, ShardEpoch) or (in_any_epoch and self._spans_vary(order)):
                return None
            offsets = self._plan(order).offsets
            count += int(np.count_nonzero((offsets > start) & (offsets < stop)))
        return count

    def split_row(self, ranges: Ranges) -> int | None:
        """Where a batch of these ranges must end early, so that this worker makes as many steps as others."""
        return None

    def for_saving(self, state: State) -> State:
        """With all that an order of other weights would need to know of this one."""
        return state

    def adopted(self, state: State) -> State:
        """A loaded state, as this order goes on from it."""
        return state

    def for_any_worker(self, state: State) -> tuple[Shard, State]:
        """The state as it is saved, and whose it then is. Only a global order has one for all workers."""
        return self.shard, state

    def for_this_worker(self, theirs: Shard, state: State) -> State | None:
        """The reverse. None unless the state is one for all workers."""
        return None

    def shard_rows(self, index: int, count: int) -> int:
        """How many of the source's own rows a shard delivers."""
        first, last = share(self.units.total_rows, index, count)
        return last - first - 1 if self._drops_one(index, count) else last - first

    def _spans_vary(self, order: ShardEpoch) -> bool:
        drops_one = self._drops_one(order.shard_index, order.shard_count)
        return self.reassigns or (drops_one and bool((self._assigned(order).sizes == 1).any()))

    def _drops_one(self, index: int, count: int) -> bool:
        return self.shard.remainder == "drop" and index < self.units.total_rows % count

    def _assigned(self, order: ShardEpoch) -> Spans:
        shard = replace(self.shard, index=order.shard_index, count=order.shard_count)
        spans = assigned_spans(self.units, shard, self.shuffle.slices, order.seed, order.assignment)
        for part in order.parts:
            spans = part_of(spans, part)
        return spans

    def _plan(self, order: ShardEpoch) -> EpochPlan:
        shuffle = replace(self.shuffle, buffer_size=order.buffer_size)
        drop_one = self._drops_one(order.shard_index, order.shard_count)
        return EpochPlan(self._assigned(order), shuffle, order.seed, order.epoch, drop_one=drop_one)
