"""One order for any number of workers. Worker r of W gets its positions r, r + W, r + 2W and so on.

W divides the number of virtual shards, so a worker reads whole virtual shards and no others.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from petastorm_repeat._checks import integer
from petastorm_repeat._order.maps.shards import read_shard
from petastorm_repeat._order.options import Remainder


class Stretches(NamedTuple):
    """What one epoch of a mixture takes of each source."""

    starts: tuple[int, ...]
    # For the whole epoch, as they stood from each position on.
    counts: tuple[tuple[int, tuple[int, ...]], ...]


class GlobalEpoch(NamedTuple):
    """Names one worker's positions in the global order of an epoch, from position `first` on."""

    shard_index: int
    shard_count: int
    seed: int
    epoch: int
    buffer_size: int
    first: int = 0
    stretches: Stretches | None = None

    @property
    def rows_before(self) -> int:
        """How many of the worker's rows come before `first`."""
        return len(range(self.shard_index, self.first, self.shard_count))

    def size(self, total: int, remainder: Remainder) -> int:
        """How many positions the worker has, once the end of the order is dropped or padded."""
        left, count = total - self.first, self.shard_count
        kept = len(range((self.shard_index - self.first) % count, left, count))
        return {"keep": kept, "drop": left // count, "pad": -(-left // count)}[remainder]

    def stored(self) -> dict[str, Any]:
        return {
            "shard": [self.shard_index, self.shard_count],
            "seed": self.seed,
            "epoch": self.epoch,
            "shuffle_buffer_size": self.buffer_size,
            "first": self.first,
            **({} if self.stretches is None else {"stretches": self.stretches}),
        }

    @classmethod
    def restored(cls, values: Mapping[str, Any]) -> GlobalEpoch:
        epoch, size, first = (integer(values[key]) for key in ("epoch", "shuffle_buffer_size", "first"))
        stretches = None
        if "stretches" in values:
            starts, counts = values["stretches"]
            stretches = Stretches(integers(starts), tuple((integer(at), integers(n)) for at, n in counts))
        return cls(*read_shard(values["shard"]), integer(values["seed"], None), epoch, size, first, stretches)


def integers(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(integer(each, None) for each in values)
