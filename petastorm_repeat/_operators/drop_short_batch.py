"""Drops the rows of a pass's last batch if it would be short."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from petastorm_repeat._columns.blocks.block import Block, RunAll
from petastorm_repeat._operators.base import PassOperator
from petastorm_repeat._order.ranges import PassContext


@dataclass(frozen=True)
class DropShortBatch(PassOperator):
    batch_size: int
    rows_done: int = field(default=0, compare=False)  # of a first batch that an interruption cut

    only_drops_the_end = True

    def length(self, rows: int) -> int:
        return max(rows - (rows + self.rows_done) % self.batch_size, 0)

    def inputs_for(self, context: PassContext, start: int, stop: int, rows: int) -> tuple[int, int]:
        return start, self.length(stop + self.batch_size - 1)

    def continuing(self, rows_done: int) -> DropShortBatch:
        return replace(self, rows_done=rows_done % self.batch_size)

    def apply(
        self, blocks: Iterable[Block], context: PassContext, first: int, run: RunAll
    ) -> Iterator[Block]:
        held: list[Block] = []
        rows = (first + self.rows_done) % self.batch_size  # in the open batch
        for block in blocks:
            rows += block.num_rows
            if rows < self.batch_size:
                held.append(block)
                continue
            rows %= self.batch_size
            yield from held
            yield block.slice(0, block.num_rows - rows)
            held = [block.slice(block.num_rows - rows)] if rows else []
