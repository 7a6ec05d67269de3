"""Drops the rows of a pass's last batch if it would be short."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from petastorm_repeat._checks import integer
from petastorm_repeat._columns.blocks.block import Block
from petastorm_repeat._operators.base import PassOperator
from petastorm_repeat._order.ranges import PassContext


@dataclass(frozen=True)
class DropShortBatch(PassOperator):
    batch_size: int
    rows_done: int = field(default=0, compare=False)  # of a first batch that an interruption cut

    only_drops_the_end = True

    def stored(self) -> dict[str, Any]:
        cut = {"rows_done": self.rows_done} if self.rows_done else {}
        return {"kind": "TrimStage", "batch_size": self.batch_size, **cut}

    @classmethod
    def restored(cls, values: Mapping[str, Any]) -> DropShortBatch:
        return cls(integer(values["batch_size"], 1), integer(values.get("rows_done", 0)))

    def length(self, rows: int) -> int:
        return max(rows - (rows + self.rows_done) % self.batch_size, 0)

    def inputs_for(self, context: PassContext, start: int, stop: int, rows: int) -> tuple[int, int]:
        return start, self.length(stop + self.batch_size - 1)

    def continuing(self, rows_done: int) -> DropShortBatch:
        return replace(self, rows_done=rows_done % self.batch_size)

    def apply(self, blocks: Iterable[Block], context: PassContext, first: int) -> Iterator[Block]:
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
