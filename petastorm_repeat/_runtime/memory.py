"""How `memory_limit` is divided. It depends on the data and the limit alone, never on the machine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from petastorm_repeat._runtime.pipeline import Pipeline
from petastorm_repeat._sources.base import RowGroups

_MOST_VIRTUAL_SHARDS = 32
# A shard that starts inside a row group decodes the rows before it too, so few shards share a group.
_SHARDS_IN_A_GROUP = 2


class Allotment(NamedTuple):
    """A source's part of the memory for open groups."""

    stream_bytes: int  # for each of the places that it is read from
    keeps_all: bool  # All its groups fit, so each is decoded once, for all its shards and epochs.


class _Need(NamedTuple):
    stream_bytes: int = 0
    total_bytes: int = 0
    groups: int = 0

    def of(self, streams: int) -> int:
        return min(streams * self.stream_bytes, self.total_bytes)


def held_bytes(decoded: int) -> int:
    """What decoded rows take of the process's memory, as measured with Arrow's allocator."""
    return decoded * 3 // 2


def open_groups_bytes(limit: int) -> int:
    """The rest is for the windows that are read, gathered and handed over."""
    return limit * 5 // 8


def allotments(sources: Sequence[Pipeline], streams: int, limit: int) -> list[Allotment]:
    """Each source gets what its streams need. What is left lets the smallest keep all their groups."""
    needs, budget = list(map(_need, sources)), open_groups_bytes(limit)
    granted = [need.of(streams) for need in needs]
    for number in sorted(range(len(needs)), key=lambda n: needs[n].total_bytes - granted[n]):
        if sum(granted) - granted[number] + needs[number].total_bytes <= budget:
            granted[number] = needs[number].total_bytes
    scale = budget / max(sum(granted), 1)
    return [
        Allotment(int(own * scale / streams), scale >= 1 and own == need.total_bytes)
        for need, own in zip(needs, granted, strict=True)
    ]


def fitting_virtual_shards(sources: Sequence[Pipeline], ranks: int, limit: int) -> int:
    """As many as one rank could keep open, so that the order is the same on most numbers of ranks."""
    needs, budget, count = list(map(_need, sources)), open_groups_bytes(limit), _MOST_VIRTUAL_SHARDS
    if sum(need.total_bytes for need in needs) > budget:
        most = _SHARDS_IN_A_GROUP * max(needs, key=lambda need: need.total_bytes).groups
        while count > 1 and (count > most or sum(need.of(count) for need in needs) > budget):
            count //= 2
    fitting = (each for each in (count, count * 3 // 4, count * 3 // 2) if each and each % ranks == 0)
    return next(fitting, count + -count % ranks)


def _need(pipeline: Pipeline) -> _Need:
    source, samples = pipeline.source, pipeline.samples
    if not isinstance(source, RowGroups) or not source.units.total_rows:
        return _Need()
    size, total = source.footprint
    stream, total = min(held_bytes(size.decoded), size.decoder), held_bytes(total)
    if samples is not None:  # A sample may reach into the next group, and what lies between is kept.
        stream = 2 * (stream + samples.spread * total // source.units.total_rows)
    return _Need(stream, total, int((source.units.rows > 0).sum()))
