"""From a stream of documents to packs. How it does so is part of a seed's order."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns import Block
from petastorm_repeat._columns.blocks.buffers import offsets_of
from petastorm_repeat._schema.pack import Pack

SEGMENT_LENGTHS = (
    "\0segments"  # A list for each pack. The fields that follow from it are made after the shuffle.
)
_RUN_TOKENS, _RUN_PACKS = 1 << 20, 128  # Best fit chooses among at least this many.


class Documents(NamedTuple):
    """None is empty. The first and the last may be parts."""

    lengths: np.ndarray
    values: dict[str, np.ndarray]  # for each token, by field

    @staticmethod
    def joined(parts: Sequence[Documents]) -> Documents:
        if len(parts := [each for each in parts if len(each.lengths)] or parts[:1]) == 1:
            return parts[0]
        values = {name: np.concatenate([each.values[name] for each in parts]) for name in parts[0].values}
        return Documents(np.concatenate([each.lengths for each in parts]), values)

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    def between(self, start: int, stop: int) -> Documents:
        """Those tokens."""
        lengths = np.diff(np.clip(offsets_of(self.lengths), start, stop))
        return Documents(lengths[lengths > 0], {name: each[start:stop] for name, each in self.values.items()})


def split(stream: Iterable[Documents], pack: Pack, skipped: int, packs: int) -> Iterator[Block]:
    """That many packs, after some tokens. The last is padded if the stream ends in it."""
    held: list[Documents] = []
    for documents in stream:
        count = documents.tokens
        held.append(documents.between(min(skipped, count), count))
        skipped = max(skipped - count, 0)
        if full := min(sum(each.tokens for each in held) // pack.length, packs):
            joined, end, packs = Documents.joined(held), full * pack.length, packs - full
            rest = joined.between(end, joined.tokens)
            held = [Documents(rest.lengths, {name: each.copy() for name, each in rest.values.items()})]
            edges = np.union1d(offsets_of(joined.between(0, end).lengths), np.arange(0, end, pack.length))
            firsts = np.searchsorted(edges, np.arange(full + 1) * pack.length)
            columns = {name: each[:end].reshape(full, pack.length) for name, each in joined.values.items()}
            yield Block({**columns, SEGMENT_LENGTHS: _lists(firsts, np.diff(edges))}, full)
        if not packs:
            return
    rest = Documents.joined(held)
    yield _padded(rest, np.zeros(len(rest.lengths), np.int64), pack)


def best_fit(stream: Iterable[Documents], pack: Pack) -> Iterator[Block]:
    for run in _in_runs(stream, pack):
        yield _padded(run, _packs_by_best_fit(run.lengths, pack.length), pack)


def count_best_fit(stream: Iterable[Documents], pack: Pack) -> int:
    """It needs no values."""
    return sum(int(_packs_by_best_fit(run.lengths, pack.length).max()) + 1 for run in _in_runs(stream, pack))


def _in_runs(stream: Iterable[Documents], pack: Pack) -> Iterator[Documents]:
    """A document belongs to the run in which it starts, however the stream is cut."""
    size, before, held = max(_RUN_TOKENS, _RUN_PACKS * pack.length), 0, list[Documents]()
    for documents in stream:
        offsets = offsets_of(documents.lengths)
        ends = offsets[1:][np.diff((before + offsets) // size) > 0].tolist()
        for start, stop in pairwise([0, *ends]):
            yield Documents.joined([*held, documents.between(start, stop)])
            held = []
        held.append(documents.between(max(ends, default=0), int(offsets[-1])))
        before += int(offsets[-1])
    if any(len(each.lengths) for each in held):
        yield Documents.joined(held)


def _packs_by_best_fit(lengths: np.ndarray, length: int) -> np.ndarray:
    """Each document's pack. The longest goes first, each to the fullest pack that has room for it."""
    order, chosen, count = np.argsort(-lengths, kind="stable"), [], 0
    rooms: list[int] = []  # Of each open pack, its room in the high bits and its number in the low ones.
    least = int(lengths.min()) << 32
    for needed in (lengths[order].astype(np.int64) << 32).tolist():
        if (place := bisect.bisect_left(rooms, needed)) < len(rooms):
            room = rooms.pop(place)
        else:
            room, count = length << 32 | count, count + 1
        chosen.append(room)
        if (room := room - needed) >= least:
            bisect.insort(rooms, room)
    numbers = np.empty(len(lengths), np.int64)
    numbers[order] = np.array(chosen) & 0xFFFFFFFF
    # By their first documents, or an unshuffled epoch would go from long documents to short ones.
    firsts = np.unique(numbers, return_index=True)[1]
    return np.argsort(np.argsort(firsts))[numbers]


def _padded(documents: Documents, packs: np.ndarray, pack: Pack) -> Block:
    order = np.argsort(packs, kind="stable")
    lengths, firsts = documents.lengths[order], offsets_of(np.bincount(packs))
    # Each pack is its documents and then its padding, which stands after all the documents' values.
    padding, total = pack.length - np.diff(offsets_of(lengths)[firsts]), documents.tokens
    starts = np.insert(offsets_of(documents.lengths)[order], firsts[1:], total)
    pieces = list(map(slice, starts.tolist(), (starts + np.insert(lengths, firsts[1:], padding)).tolist()))
    columns = {}
    for name, values in documents.values.items():
        filler = np.full(padding.max(), pack.pad_value if name == pack.field else 0, values.dtype)
        # One copy for each document is several times as fast as an index for each token.
        joined = bytearray().join(map(np.concatenate([values, filler]).data.__getitem__, pieces))
        columns[name] = np.frombuffer(joined, values.dtype).reshape(len(padding), pack.length)
    return Block({**columns, SEGMENT_LENGTHS: _lists(firsts, lengths)}, len(padding))


def _lists(offsets: np.ndarray, lengths: np.ndarray) -> pa.Array:
    return pa.LargeListArray.from_arrays(offsets, pa.array(lengths.astype(np.int64, copy=False)))
