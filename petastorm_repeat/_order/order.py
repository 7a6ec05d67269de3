"""From a seed, an epoch and a range of positions to the rows that stand there. It composes the maps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from petastorm_repeat._order.addresses import Span, Spans, Units, Window
from petastorm_repeat._order.maps.interleave import Interleave
from petastorm_repeat._order.maps.mixture import Mixture, Quotas
from petastorm_repeat._order.maps.shards import Part, assigned_spans, part_of, share
from petastorm_repeat._order.maps.shuffle import ShardEpoch, ShuffledShard
from petastorm_repeat._order.maps.stride import GlobalEpoch, Stretches
from petastorm_repeat._order.options import Shard, Shuffle
from petastorm_repeat._order.ranges import PADDING, Range, Ranges, part_of_ranges
from petastorm_repeat._order.state import State


@dataclass(frozen=True)
class Order:
    units: Units
    shuffle: Shuffle
    shard: Shard
    # Assigned by storage position, so the consumers of the parts need not agree on the seed and the epoch.
    parts: tuple[Part, ...] = ()

    # These need virtual shards.
    rounds: int = 1  # at least, in a window
    step_rows: int = 0  # in each worker's batch, if the workers make equal steps with no padding
    mixture: Mixture | None = None

    @property
    def reassigns(self) -> bool:
        return self.shard.each_epoch and self.shard.count > 1

    @property
    def streams(self) -> int:
        """From how many places in a source this worker reads at once."""
        return self.shard.virtual // self.shard.count or 1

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
        return self.whole(state.seed, state.epoch + number, state.assignment + number, self.quotas(state))

    def quotas(self, state: State) -> Quotas | None:
        """How far the sources had come by that state, if this is a mixture."""
        if self.mixture is None:
            return None
        return state.quotas or Quotas(self.mixture.counts, (0,) * len(self.mixture.counts))

    def whole(self, seed: int, epoch: int, assignment: int, quotas: Quotas | None = None) -> Ranges:
        index, count = self.shard.index, self.shard.count
        if self.shard.virtual:
            stretches = None if quotas is None else Stretches(quotas.starts(epoch), ((0, quotas.counts),))
            return self.share_of(GlobalEpoch(0, 1, seed, epoch, self.shuffle.buffer_size, 0, stretches))
        order = ShardEpoch(index, count, seed, epoch, assignment, self.shuffle.buffer_size, self.parts)
        rows = self.shard_rows(index, count)
        size = int(self._shuffled(order).offsets[-1]) if self.parts else rows
        ranges = (Range(order, 0, size),) if size else ()
        is_short = rows < -(-self.units.total_rows // count)
        return (*ranges, PADDING) if self.shard.remainder == "pad" and is_short else ranges

    def share_of(self, order: GlobalEpoch, shard: Shard | None = None) -> Ranges:
        """What this worker, or another, has of a global order from its first position on."""
        shard = shard or self.shard
        order = order._replace(shard_index=shard.index, shard_count=shard.count)
        size = order.size(self.units.total_rows, shard.remainder)
        return (Range(order, 0, size),) if size else ()

    def windows(self, wanted: Range) -> Iterator[Window]:
        """The windows that hold a range of the source's own rows."""
        if isinstance(order := wanted.order, ShardEpoch):
            yield from self._shuffled(order).windows(wanted.start, wanted.stop)
            return
        rows = 0
        if isinstance(order, GlobalEpoch):
            # Ranges count from the order's first position, and the maps from the start of the epoch.
            before, rows = order.rows_before, order.size(self.units.total_rows, "keep")
            parent = self.mixture or Interleave(self.units, self.shuffle, self.shard.virtual, self.rounds)
            if wanted.start < min(wanted.stop, rows):
                yield from parent.windows(order, before + wanted.start, before + min(wanted.stop, rows))
        if wanted.stop > rows:
            yield replace(self.padding(), start=rows, stop=rows + 1)

    def shard_windows(self, order: GlobalEpoch, start: int) -> Iterator[Window]:
        """For a mixture: those of any shard's epoch, from its row `start` on."""
        shard = Shard(order.shard_index, order.shard_count, virtual=self.shard.virtual)
        own = replace(self, shard=shard).widened(order.buffer_size)
        (whole,) = own.whole(order.seed, order.epoch, order.epoch)
        return own.windows(whole._replace(start=start))

    def padding(self) -> Window:
        if self.mixture is not None:
            return self.mixture.padding()
        return Window((Span(int(np.flatnonzero(self.units.rows)[0]), 0, 1, is_padding=True),), 0, 1)

    def count_spans(self, ranges: Ranges, *, in_any_epoch: bool) -> int | None:
        """How many spans the ranges touch. None where that is not fixed."""
        count = len(ranges)
        for order, start, stop, _ in ranges:
            if order is None:
                continue
            if not isinstance(order, ShardEpoch) or (in_any_epoch and self._spans_vary(order)):
                return None
            offsets = self._shuffled(order).offsets
            count += int(np.count_nonzero((offsets > start) & (offsets < stop)))
        return count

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

    def _shuffled(self, order: ShardEpoch) -> ShuffledShard:
        drop_one = self._drops_one(order.shard_index, order.shard_count)
        return ShuffledShard(self._assigned(order), self.shuffle, order, drop_one=drop_one)
