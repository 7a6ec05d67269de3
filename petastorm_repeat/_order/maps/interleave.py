"""The global order of one source: a row from each virtual shard in turn. That is a round."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from petastorm_repeat._order.addresses import Span, Spans, Units, Window
from petastorm_repeat._order.maps.shards import assigned_spans
from petastorm_repeat._order.maps.shuffle import in_order
from petastorm_repeat._order.maps.stride import GlobalEpoch
from petastorm_repeat._order.options import Shard, Shuffle
from petastorm_repeat._order.randomness import Purpose, bits, permutation


@dataclass(frozen=True)
class Interleave:
    units: Units
    shuffle: Shuffle
    virtual: int
    rounds: (
        int  # at least, in a window, or its spans would be too short to read well. No order depends on it.
    )

    def windows(self, order: GlobalEpoch, first: int, last: int) -> Iterator[Window]:
        """Those that hold the worker's rows `first` to `last`, counted from the start of the epoch."""
        shards = self._sequence(order.seed)[order.shard_index :: order.shard_count]
        size = max(order.buffer_size // self.virtual, 1)  # Each shard is shuffled this many rows at a time.
        rounds = self.rounds + -self.rounds % size
        step, stored = rounds * len(shards), [self._stored(order, shard) for shard in shards]
        for start in range(first - first % step, last, step):
            first_round = start // len(shards)
            parts = [
                _cut(*spans, first_round, first_round + rounds, order, shard)
                for shard, spans in zip(shards, stored, strict=True)
            ]
            lengths = [sum(span.stop - span.start for span in part) for part in parts]
            permute = partial(_permutation, order, shards, lengths, first_round, size)
            position, spans = start - order.rows_before, tuple(span for part in parts for span in part)
            yield Window(
                spans, position, position + sum(lengths), permute if size * len(shards) > 1 else None
            )

    def _sequence(self, seed: int) -> list[int]:
        """The longer shards first. It is the same in every epoch, so workers never read each other's rows."""
        count = self.virtual
        shards = permutation(count, Purpose.SHARDS, seed) if self.shuffle.is_random else np.arange(count)
        longer = self.units.total_rows % count
        return sorted(shards.tolist(), key=lambda shard: shard >= longer)

    def _stored(self, order: GlobalEpoch, shard: int) -> tuple[Spans, np.ndarray]:
        spans = assigned_spans(self.units, Shard(shard, self.virtual), self.shuffle.slices, order.seed, 0)
        spans = in_order(spans, self.shuffle, order.seed, order.epoch)
        return spans, spans.offsets


def _cut(
    spans: Spans, offsets: np.ndarray, first: int, last: int, order: GlobalEpoch, shard: int
) -> list[Span]:
    cut, (low, high) = [], np.searchsorted(offsets, [first + 1, last]).tolist()
    for index in range(low - 1, min(high, len(spans))):
        span, offset = spans.at(index, order, shard), int(offsets[index])
        start, stop = span.start + max(first - offset, 0), min(span.stop, span.start + last - offset)
        cut.append(span._replace(start=start, stop=stop, later=range(stop, span.later.stop)))
    return cut


def _permutation(
    order: GlobalEpoch, shards: Sequence[int], lengths: Sequence[int], first_round: int, size: int, rows: int
) -> np.ndarray:
    table, first = np.zeros((len(shards), lengths[0]), np.uint32 if rows < 2**32 else np.int64), 0
    for turn, (shard, length) in enumerate(zip(shards, lengths, strict=True)):
        stream = bits(Purpose.TURNS, order.seed, order.epoch, shard).advance(first_round)
        table[turn, :length], first = _shuffled(first, length, size, stream), first + length
    return table.T.ravel()[:rows]


def _shuffled(first: int, length: int, size: int, stream: np.random.BitGenerator) -> np.ndarray:
    """Sorts a random number for each row. Its place fills the low bits, so no two are equal."""
    if size == 1:
        return np.arange(first, first + length)
    runs, mask = -(-length // size), np.uint64((1 << size.bit_length()) - 1)
    places = np.arange(min(size, length), dtype=np.uint64)
    keys = stream.random_raw((runs, len(places)))
    keys &= ~mask
    keys |= places
    keys.ravel()[length:] = ~np.uint64(0)  # What fills the last run is sorted to its end.
    keys.sort()
    keys &= mask
    keys += np.arange(first, first + runs * size, size, dtype=np.uint64)[:, None]
    return keys.ravel()[:length]
