"""The order of one shard's epoch: its spans in a random order, grouped into windows that are shuffled."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from petastorm_repeat._checks import integer
from petastorm_repeat._order.addresses import Span, Spans, Window
from petastorm_repeat._order.maps.shards import Part, read_parts, read_shard, write_parts
from petastorm_repeat._order.options import Shuffle
from petastorm_repeat._order.randomness import Purpose, permutation


class ShardEpoch(NamedTuple):
    """Names the order of one shard's epoch."""

    shard_index: int
    shard_count: int
    seed: int
    epoch: int
    assignment: int  # of rows to shards, where that changes with the epoch
    buffer_size: int  # A loader may have wider windows than its reader.
    parts: tuple[Part, ...] = ()

    def stored(self) -> dict[str, Any]:
        return {
            "shard": [self.shard_index, self.shard_count],
            "seed": self.seed,
            "epoch": self.epoch,
            "shuffle_buffer_size": self.buffer_size,
            "deal": self.assignment,
            "parts": write_parts(self.parts),
        }

    @classmethod
    def restored(cls, values: Mapping[str, Any]) -> ShardEpoch:
        epoch, deal, size = (integer(values[key]) for key in ("epoch", "deal", "shuffle_buffer_size"))
        seed, parts = integer(values["seed"], None), read_parts(values["parts"])
        return cls(*read_shard(values["shard"]), seed, epoch, deal, size, parts)


class ShuffledShard:
    def __init__(self, assigned: Spans, shuffle: Shuffle, order: ShardEpoch, *, drop_one: bool):
        if drop_one:
            assigned = assigned.without_row(_left_out(int(assigned.sizes.sum()), order.epoch))
        self._shuffle, self._order = replace(shuffle, buffer_size=order.buffer_size), order
        self._spans = in_order(assigned, shuffle, order.seed, order.epoch)
        self.offsets = self._spans.offsets

    def windows(self, start: int, stop: int) -> Iterator[Window]:
        """The windows that hold positions `start` to `stop`."""
        starts = _window_starts(self.offsets, self._shuffle)
        positions = self.offsets[starts]
        for number in range(np.searchsorted(positions, start, "right") - 1, np.searchsorted(positions, stop)):
            spans = tuple(self._spans.at(n, self._order) for n in range(starts[number], starts[number + 1]))
            shuffles = self._shuffle.in_memory or self._shuffle.rows or self._shuffle.joins_groups
            permute = partial(self._permutation, spans[0]) if shuffles else None
            yield Window(spans, int(positions[number]), int(positions[number + 1]), permute)

    def _permutation(self, first: Span, rows: int) -> np.ndarray:
        path = self._order.seed, self._order.epoch
        if self._shuffle.in_memory:
            return permutation(rows, Purpose.ELEMENTS, *path)
        return permutation(rows, Purpose.WINDOW, *path, first.unit, first.start)


def _left_out(rows: int, epoch: int) -> int:
    """A stride that is coprime to the length leaves out every row once before any row twice."""
    stride = int(rows * 0.618) or 1
    while math.gcd(stride, rows) != 1:
        stride += 1
    return (rows - 1 + epoch * stride) % rows


def in_order(spans: Spans, shuffle: Shuffle, seed: int, epoch: int) -> Spans:
    if not len(spans):
        return spans
    chain = np.cumsum(np.diff(spans.chain, prepend=spans.chain[0]) != 0)
    chains = int(chain[-1]) + 1
    rank = np.arange(chains)
    if shuffle.row_groups:
        rank = permutation(chains, Purpose.GROUPS, seed, epoch, int(spans.unit[0]))
    rank = (rank - int(shuffle.shift_ratio * chains)) % chains
    return spans[np.argsort(rank[chain], kind="stable")]


def _window_starts(offsets: np.ndarray, shuffle: Shuffle) -> np.ndarray:
    """Index of each window's first span, and then the number of spans."""
    count = len(offsets) - 1
    if not shuffle.joins_groups or not count:
        return np.arange(count + 1)
    size = min(shuffle.buffer_size, int(offsets[-1]))
    ends = np.maximum(np.searchsorted(offsets, offsets + size), np.arange(count + 1) + 2)
    starts = [0]
    # A tail too short to be a window joins the one before, or the epoch would end poorly shuffled.
    while (following := int(ends[starts[-1]])) < count and ends[following] <= count:
        starts.append(following)
    return np.array([*starts, count])
