"""Puts the rows of a window in their order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from petastorm_repeat._checks import warn_caller
from petastorm_repeat._columns.blocks.block import Block, RunAll
from petastorm_repeat._columns.blocks.unmoved import Unmoved
from petastorm_repeat._sources.base import Oversized, Rows

_SWEEP_BYTES = 256 << 20


def gather(spans: list[Rows], order: np.ndarray | None, rows: range, run: RunAll) -> Iterator[Block]:
    """These rows of the spans laid end to end and then put in order. It empties the list, to free them."""
    if not any(isinstance(span, Oversized) for span in spans):
        block = Block.concat([span for span in spans if isinstance(span, Block)])
        spans.clear()
        block = (
            block.slice(rows.start, rows.stop)
            if order is None
            else Unmoved.of(block, order[rows.start : rows.stop], run)
        )
        yield block
    elif order is None:
        for first, block in _numbered(spans):
            if first >= rows.stop:
                return
            if first + block.num_rows > rows.start:
                yield block.slice(max(rows.start - first, 0), rows.stop - first)
    else:
        yield from _in_sweeps(spans, order[rows.start : rows.stop])


def _numbered(spans: Sequence[Rows]) -> Iterator[tuple[int, Block]]:
    """Each block that has rows, with the number of its first."""
    first = 0
    for span in spans:
        for block in span.blocks() if isinstance(span, Oversized) else [span]:
            if block.num_rows:
                yield first, block
                first += block.num_rows


def _in_sweeps(spans: Sequence[Rows], order: np.ndarray) -> Iterator[Block]:
    """Reads all the spans again for each part of the order that fits in memory."""
    count, sweeps = len(order), 0
    while len(order):
        if (sweeps := sweeps + 1) == 3:
            warn_caller(
                "A row group takes far more memory than its footer shows, so to be shuffled it is decoded "
                "many times, which is slow. Write the data with fewer rows in each row group."
            )
        block = _sweep(spans, order[:count])
        count, order = block.num_rows, order[block.num_rows :]
        yield block
        del block


def _sweep(spans: Sequence[Rows], order: np.ndarray) -> Block:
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
        while nbytes > _SWEEP_BYTES and count > 1:
            count = count * 3 // 4 or 1
            for index, each in enumerate(held):
                held[index] = kept(*each)
            nbytes = sum(block.nbytes for block, _ in held)
    in_order = np.argsort(np.concatenate([at for _, at in held]))
    return Block.concat([block for block, _ in held]).take(in_order)
