"""Rows that have been reordered on their numbers alone. Their values move once, in the workers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from petastorm_repeat._columns.blocks.block import Block, Column, contiguous
from petastorm_repeat._sharing import Once, share

# A larger column would keep one thread busy alone, and does not fit a processor's cache anyway.
_LARGE_COLUMN_BYTES = 16 << 20


def reordered(block: Block, order: np.ndarray) -> Block:
    """As `block.take(order)`, but nothing moves yet."""
    source, rows = block.unmoved()
    gather = _Gather(source, order if rows is None else rows[order])
    return Pending.of([_Piece(gather, 0, len(order))])


class _Gather:
    """Small columns are moved whole, a few by each worker. Large ones are moved by whoever wants the rows."""

    def __init__(self, source: Block, order: np.ndarray):
        self.order, self.num_rows = order, len(order)
        self.sizes = {
            name: size * len(order) // max(source.num_rows, 1) for name, size in source.sizes.items()
        }
        self.held = [source]  # until it has moved
        self._moved = Once(partial(_move, self.held, order))

    def slice(self, start: int, stop: int) -> Block:
        if start == stop and (held := self.held[:]):
            return held[0].slice(0, 0)
        small, large = self._moved()
        if not large.columns:
            return small.slice(start, stop)
        return (
            small.slice(start, stop)
            .with_columns(large.take(self.order[start:stop]).columns)
            .select(self.sizes)
        )


def _move(held: list[Block], order: np.ndarray) -> tuple[Block, Block]:
    (source,) = held
    large = [name for name, size in source.sizes.items() if size > _LARGE_COLUMN_BYTES]
    small = source.select(name for name in source.columns if name not in large) if large else source
    joined = share([partial(contiguous, source.columns[name]) for name in large])
    moved = small.take(order), Block(dict(zip(large, joined, strict=True)), source.num_rows)
    held.clear()
    return moved


class _Piece(NamedTuple):
    rows: _Gather | Block
    start: int
    stop: int

    def moved(self) -> Block:
        return self.rows.slice(self.start, self.stop)

    def unmoved(self) -> tuple[Block, np.ndarray | None]:
        """To reorder a part of a gather from its source would join all of that source for each part."""
        rows = self.rows
        if isinstance(rows, _Gather) and self.stop - self.start == rows.num_rows and (held := rows.held[:]):
            return held[0], rows.order
        return self.moved(), None


@dataclass(frozen=True, eq=False)
class _Columns(Mapping[str, Column]):
    """Whoever asks for a column gets it in order, so nothing else has to know that it was not."""

    pieces: Sequence[_Piece]

    def __getitem__(self, name: str) -> Column:
        source, rows = self.unmoved
        return (source if rows is None else source.select([name]).take(rows)).columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.pieces[0].rows.sizes)

    def __len__(self) -> int:
        return len(self.pieces[0].rows.sizes)

    @cached_property
    def unmoved(self) -> tuple[Block, np.ndarray | None]:
        sources, orders = zip(*(piece.unmoved() for piece in self.pieces), strict=True)
        if len(sources) == 1 or all(rows is None for rows in orders):
            return Block.concat(sources), orders[0]
        firsts = np.cumsum([0, *(source.num_rows for source in sources)]).tolist()
        numbers = [
            first + (np.arange(source.num_rows) if rows is None else rows)
            for first, source, rows in zip(firsts, sources, orders, strict=False)
        ]
        return Block.concat(sources), np.concatenate(numbers)


@dataclass(frozen=True)
class Pending(Block):
    """To cut or join it costs nothing, so the thread that orders the rows never touches a value."""

    columns: _Columns

    is_pending = True

    @staticmethod
    def of(pieces: Sequence[_Piece]) -> Pending:
        return Pending(_Columns(pieces), sum(piece.stop - piece.start for piece in pieces))

    @classmethod
    def end_to_end(cls, blocks: Sequence[Block]) -> Block:
        pieces = [b.columns.pieces if isinstance(b, Pending) else [_Piece(b, 0, b.num_rows)] for b in blocks]
        return cls.of([piece for some in pieces for piece in some])

    @cached_property
    def sizes(self) -> dict[str, int]:
        shares = [
            (rows.sizes, (stop - start) / max(rows.num_rows, 1)) for rows, start, stop in self.columns.pieces
        ]
        return {name: int(sum(sizes[name] * share for sizes, share in shares)) for name in self.columns}

    def slice(self, start: int, stop: int | None = None) -> Block:
        stop, pieces = self.num_rows if stop is None else stop, []
        for rows, first, last in self.columns.pieces:
            if (low := first + max(start, 0)) < (high := min(first + stop, last)):
                pieces.append(_Piece(rows, low, high))
            start, stop = start - (last - first), stop - (last - first)
        return Pending.of(pieces) if pieces else self.columns.pieces[0].rows.slice(0, 0)

    def select(self, names: Iterable[str]) -> Block:
        source, rows = self.unmoved()
        return source.select(names) if rows is None else reordered(source.select(names), rows)

    def take_each(self, selections: Sequence[np.ndarray]) -> list[Block]:
        source, rows = self.unmoved()
        return source.take_each(selections if rows is None else [rows[each] for each in selections])

    def unmoved(self) -> tuple[Block, np.ndarray | None]:
        return self.columns.unmoved

    def moved(self, *, alone: bool = False) -> Block:
        pieces = self.columns.pieces
        return Block.concat([p.moved().moved(alone=alone and isinstance(p.rows, Block)) for p in pieces])
