"""Which rows belong to a shard. A shard is one stretch of rows, so it reads little beyond its share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from petastorm_repeat._checks import flag, integer
from petastorm_repeat._order.addresses import Spans, Units
from petastorm_repeat._order.options import Shard
from petastorm_repeat._order.randomness import Purpose, permutation


class Part(NamedTuple):
    """A further division of a shard, as by `dataset.shard` or among a loader's workers."""

    number: int
    of: int
    batch_size: int | None = 1  # Rows are assigned this many at a time; None assigns whole spans.
    drops_short: bool = False  # A last batch that is short will be dropped, so it does not count.


def share(total: int, index: int, count: int) -> tuple[int, int]:
    """The bounds of share `index`: `total // count` items, and one more for the first `total % count`."""
    size, extra = divmod(total, count)
    first = index * size + min(index, extra)
    return first, first + size + (index < extra)


def part_bounds(total: int, part: Part) -> tuple[int, int]:
    size = part.batch_size or 1
    batches = total // size if part.drops_short else -(-total // size)
    first, last = share(batches, part.number, part.of)
    return min(first * size, total), total if part.number == part.of - 1 else min(last * size, total)


def assigned_spans(units: Units, shard: Shard, slices: int, seed: int, assignment: int) -> Spans:
    """The shard's rows, cut into the runs that are read at once."""
    kept = np.flatnonzero(units.rows)
    if shard.each_epoch and shard.count > 1:
        kept = kept[permutation(len(kept), Purpose.SHARDS, seed, assignment)]
    spans = Spans.whole(kept, units.rows[kept])
    spans = spans.between(*share(units.total_rows, shard.index, shard.count))
    spans = spans.divided(np.minimum(spans.sizes, slices), chained=False)
    return spans.divided(-(-spans.sizes // units.piece_rows[spans.unit]), chained=True)


def part_of(spans: Spans, part: Part) -> Spans:
    if part.batch_size is None:
        return spans[slice(*share(len(spans), part.number, part.of))]
    return spans.between(*part_bounds(int(spans.sizes.sum()), part))


def read_shard(values: Sequence[Any]) -> tuple[int, int]:
    index, count = values
    return integer(index, 0, integer(count, 1) - 1), integer(count)


def write_parts(parts: Sequence[Part]) -> list[list[Any]]:
    return [list(part) for part in parts]


def read_parts(values: Sequence[Any]) -> tuple[Part, ...]:
    return tuple(
        Part(*read_shard([number, of]), None if size is None else integer(size, 1), flag(drops_short))
        for number, of, size, drops_short in values
    )
