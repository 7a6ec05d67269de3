"""Puts the rows of a window in their order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from petastorm_repeat._checks import warn_caller
from petastorm_repeat._columns.blocks.block import Block
from petastorm_repeat._columns.blocks.pending import reordered
from petastorm_repeat._sources.base import Oversized, Rows
from petastorm_repeat._sources.limits import span_limit


def gather(spans: list[Rows], order: np.ndarray | None, rows: range, limit: int) -> Iterator[Block]:
    """These rows of the spans laid end to end and then put in order. It empties the list, to free them."""
    if not any(isinstance(span, Oversized) for span in spans):
        block = Block.concat([span for span in spans if isinstance(span, Block)])
        spans.clear()
        blocks = [
            block.slice(rows.start, rows.stop)
            if order is None
            else reordered(block, order[rows.start : rows.stop])
        ]
        del block
        yield blocks.pop()  # So that nothing here keeps the spans alive once they have moved.
    elif order is None:
        for first, block in _numbered(spans):
            if first >= rows.stop:
                return
            if first + block.num_rows > rows.start:
                yield block.slice(max(rows.start - first, 0), rows.stop - first)
    else:
        yield from _in_sweeps(spans, order[rows.start : rows.stop], span_limit(limit))


def _numbered(spans: Sequence[Rows]) -> Iterator[tuple[int, Block]]:
    """Each block that has rows, with the number of its first."""
    first = 0
    for span in spans:
        for block in span.blocks() if isinstance(span, Oversized) else [span]:
            if block.num_rows:
                yield first, block
                first += block.num_rows


def _in_sweeps(spans: Sequence[Rows], order: np.ndarray, most_bytes: int) -> Iterator[Block]:
    """Reads all the spans again for each part of the order that fits in memory."""
    count, sweeps = len(order), 0
    while len(order):
        if (sweeps := sweeps + 1) == 3:
            warn_caller(
                "A row group takes far more memory than memory_limit leaves for it, so to be shuffled it is "
                "decoded many times, which is slow. Raise the limit, or write fewer rows in each row group."
            )
        block = _sweep(spans, order[:count], most_bytes)
        count, order = block.num_rows, order[block.num_rows :]
        yield block
        del block


def _sweep(spans: Sequence[Rows], order: np.ndarray, most_bytes: int) -> Block:
    """As many of the first rows as fit."""
    count, nbytes = len(order), 0
    places = np.full(sum(span.num_rows for span in spans), count)
    places[order] = np.arange(count)

    def kept(block: Block, at: np.ndarray) -> tuple[Block, np.ndarray]:
        return block.take(np.flatnonzero(at < count)), at[at < count]

    held: list[tuple[Block, np.ndarray]] = []
    for first, block in _numbered(spans):
        held.append(kept(block, places[first : first + block.num_rows]))
        nbytes += held[-1][0].nbytes
        while nbytes > most_bytes and count > 1:
            count = count * 3 // 4 or 1
            for index, each in enumerate(held):
                held[index] = kept(*each)
            nbytes = sum(block.nbytes for block, _ in held)
    in_order = np.argsort(np.concatenate([at for _, at in held]))
    return Block.concat([block for block, _ in held]).take(in_order)
