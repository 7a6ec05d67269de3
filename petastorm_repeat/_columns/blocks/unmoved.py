"""Rows that are reordered on their numbers alone, so that a second shuffle and the first move values once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from petastorm_repeat._columns.blocks.block import Block, Column, RunAll, run_here


class _Pending(Mapping[str, Column]):
    """Whoever asks for a column gets it in order, so nothing else has to know that it was not."""

    def __init__(self, source: Block, rows: np.ndarray, run: RunAll):
        self.source, self.run = source, run
        self.rows: np.ndarray | None = rows  # None once they have moved

    def __getitem__(self, name: str) -> Column:
        column = self.source.select([name])
        return (column if self.rows is None else column.take(self.rows)).columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.source.columns)

    def __len__(self) -> int:
        return len(self.source.columns)


@dataclass(frozen=True)
class Unmoved(Block):
    """It stays on the thread that orders the rows."""

    columns: _Pending

    @staticmethod
    def of(source: Block, rows: np.ndarray | None, run: RunAll) -> Block:
        return source if rows is None else Unmoved(_Pending(source, rows, run), len(rows))

    @property
    def nbytes(self) -> int:
        return self.columns.source.nbytes * self.num_rows // max(self.columns.source.num_rows, 1)

    def moved(self) -> Block:
        pending = self.columns
        if pending.rows is not None:  # The source is let go of, since others may hold this block for long.
            pending.source, pending.rows = pending.source.take(pending.rows, pending.run), None
        return pending.source

    def slice(self, start: int, stop: int | None = None) -> Block:
        if start >= self.num_rows:
            return self.columns.source.slice(0, 0)
        is_whole = start == 0 and (stop is None or stop >= self.num_rows)
        return self if is_whole else self.moved().slice(start, stop)

    def take_each(self, selections: Sequence[np.ndarray], run: RunAll = run_here) -> list[Block]:
        source, rows = parts_of(self)
        return source.take_each(selections if rows is None else [rows[each] for each in selections], run)

    def select(self, names: Iterable[str]) -> Block:
        return Unmoved.of(self.columns.source.select(names), self.columns.rows, self.columns.run)


def parts_of(block: Block) -> tuple[Block, np.ndarray | None]:
    """The values as they lie, and which of their rows the block has. None is all of them, in that order."""
    return (block.columns.source, block.columns.rows) if isinstance(block, Unmoved) else (block, None)


def end_to_end(blocks: Sequence[Block], run: RunAll) -> Block:
    """As `Block.concat`, but what has not moved yet stays so."""
    parts = [parts_of(block) for block in blocks]
    joined = Block.concat([source for source, _ in parts])
    if all(rows is None for _, rows in parts):
        return joined
    firsts = np.cumsum([0, *(source.num_rows for source, _ in parts)])
    numbers = [
        first + (np.arange(source.num_rows) if rows is None else rows)
        for first, (source, rows) in zip(firsts, parts, strict=False)
    ]
    return Unmoved.of(joined, np.concatenate(numbers), run)
