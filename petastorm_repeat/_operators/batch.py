"""Cuts the rows of successive passes into chunks of whole elements, sized for one job each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from petastorm_repeat._columns.blocks.block import Block
from petastorm_repeat._operators.base import BlockOperator
from petastorm_repeat._order.state import State

_CHUNK_BYTES = 16 << 20
# Each chunk costs its consumer time for each column, so one of many columns may be this much larger.
_WIDE_COLUMNS, _WIDE_FACTOR = 16, 3
_MOST_ELEMENTS = 1 << 16  # They may become Python objects.
_GROWTH = 8  # A chunk has at most this many times the rows that have been measured.


@dataclass(frozen=True)
class Batch:
    size: int | None = None  # None keeps the source's own batches.
    spans_passes: bool = False  # A batch may take rows from two passes.
    drops_last: bool = False  # The short batch at the very end is left out.


class Chunk(NamedTuple):
    block: Block | None  # None marks the end of a pass.
    state: State  # after it
    nbytes: int = 0  # once decoded


class Gauge:
    """Sizes chunks by what the operators that follow have made of earlier ones."""

    def __init__(self, operators: Sequence[BlockOperator], max_rows: int, most_bytes: int):
        self._operators, self._most_bytes = operators, most_bytes
        self.is_guessing = not all(operator.knows_row_bytes for operator in operators)
        self._max_rows = min([max_rows, *(op.max_rows for op in operators)])
        self._rows_seen, self._made_per_row = 0, 0.0

    def record(self, made: Block) -> int:
        """Workers call this. Returns the block's size."""
        nbytes = made.nbytes
        # One large row is remembered for a while, since more may follow.
        self._made_per_row = max(nbytes / max(made.num_rows, 1), self._made_per_row / 2)
        self._rows_seen += made.num_rows
        return nbytes

    def estimate(self, block: Block) -> float:
        return self._operators[0].row_bytes(block) if self._operators else block.nbytes / block.num_rows

    def row_bytes(self, estimate: float) -> float:
        return max(estimate, self._made_per_row, 1)

    def chunk_rows(self, estimate: float, columns: int) -> int:
        nbytes = min(_CHUNK_BYTES * min(max(columns / _WIDE_COLUMNS, 1), _WIDE_FACTOR), self._most_bytes)
        rows = min(int(nbytes / self.row_bytes(estimate)), self._max_rows)
        return min(rows, _GROWTH * self._rows_seen) if self.is_guessing else rows


class Chunker:
    def __init__(self, batch: Batch | None, gauge: Gauge, state: State, peek_rows: int):
        self.state, self._batch, self._gauge = state, batch or Batch(1), gauge
        self._peek_rows = peek_rows
        self._open: list[Block] = []
        self._open_rows = 0
        self._estimate = 0.0  # of a row's bytes

    def cut(self, blocks: Iterable[Block], split_row: int | None) -> Iterator[Chunk]:
        """A batch ends before the pass's `split_row`, even if it is short."""
        for block in blocks:
            self._estimate = self._gauge.estimate(block)
            if split_row is not None and 0 < (before := split_row - self.state.row) <= block.num_rows:
                yield from self._add(block.slice(0, before))
                yield self._close()
                block = block.slice(before)
            yield from self._add(block)

    def end_pass(self) -> Iterator[Chunk]:
        if self._open and not self._batch.spans_passes:
            yield self._close()
        self.state = self.state.next_pass()
        if not self._open:
            yield Chunk(None, self.state)

    def end(self) -> Iterator[Chunk]:
        if self._open and not self._batch.drops_last:
            yield self._close()

    def _add(self, block: Block) -> Iterator[Chunk]:
        for first, last in self._bounds(block.num_rows, len(block.columns)):
            self.state = replace(self.state, row=self.state.row + last - first)
            self._open.append(block.slice(first, last))
            self._open_rows += last - first
            if self._open_rows % (self._batch.size or 1) == 0:
                yield self._close()

    def _bounds(self, rows: int, columns: int) -> Iterator[tuple[int, int]]:
        size = self._batch.size
        if size is None:
            yield 0, rows
            return
        head = min(-self._open_rows % size, rows)
        tail = rows - (rows - head) % size
        if head:
            yield 0, head
        while head < tail:
            elements = min(max(self._gauge.chunk_rows(self._estimate, columns) // size, 1), _MOST_ELEMENTS)
            if self.state.rows < self._peek_rows:
                elements = min(elements, -((self.state.rows - self._peek_rows) // size))
            first, head = head, min(head + elements * size, tail)
            yield first, head
        if tail < rows:
            yield tail, rows

    def _close(self) -> Chunk:
        block, self._open, self._open_rows = Block.concat(self._open), [], 0
        return Chunk(block, self.state, int(block.num_rows * self._gauge.row_bytes(self._estimate)))
