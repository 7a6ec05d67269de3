"""Shuffles of the rows of one pass, on whole columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from petastorm_repeat._checks import flag, integer
from petastorm_repeat._columns.blocks.block import Block
from petastorm_repeat._columns.blocks.buffers import ALIGNMENT
from petastorm_repeat._columns.blocks.pending import reordered
from petastorm_repeat._operators.base import PassOperator, at_least
from petastorm_repeat._operators.shuffle_buffer import WIDE_CELL_BYTES, ShuffleBuffer
from petastorm_repeat._order.maps.sliding import SlidingOrder
from petastorm_repeat._order.randomness import Purpose, permutation
from petastorm_repeat._order.ranges import PassContext

# Each step of a shuffle has a cost for its whole buffer, so it takes up to twice as many rows.
_SMALL_STEP_ROWS = 4096
_SMALL_STEP_BYTES = 8 << 20
_LARGE_STEP_BYTES = 48 << 20


@dataclass(frozen=True)
class SlidingShuffle(PassOperator):
    """The shuffle of `tf.data.Dataset.shuffle`."""

    size: int
    seed: int | None
    reshuffle: bool
    salt: int  # Keeps two unseeded shuffles of one pipeline apart.

    def stored(self) -> dict[str, Any]:
        return {"kind": "ShuffleStage", **vars(self)}

    @classmethod
    def restored(cls, values: Mapping[str, Any]) -> SlidingShuffle:
        seed = None if values["seed"] is None else integer(values["seed"], None)
        return cls(integer(values["size"], 1), seed, flag(values["reshuffle"]), integer(values["salt"]))

    def key(self, context: PassContext) -> tuple[int, ...]:
        seed = (context.seed, self.salt + 1) if self.seed is None else (self.seed, 0)
        return (*seed, context.epoch if self.reshuffle else 0)

    def inputs_for(self, context: PassContext, start: int, stop: int, rows: int) -> tuple[int, int]:
        first = SlidingOrder(self.size, self.key(context)).restart_point(start, rows)
        return first, min(stop + self.size, rows)

    def apply(self, blocks: Iterable[Block], context: PassContext, first: int) -> Iterator[Block]:
        order = SlidingOrder(self.size, self.key(context))
        buffer: ShuffleBuffer | None = None
        waiting: list[Block] = []
        rows = step = full_step = 0  # Rows count both those in the buffer and those that wait.
        for block in blocks:
            if not step:
                full_step = self._step_rows(block)
                step = _rounded(max(full_step // 16, 1))  # So the first batch waits for little more.
            while rows + block.num_rows >= self.size + step:
                if buffer and block.is_pending and _is_narrow(block):
                    step = rows + block.num_rows - self.size  # To cut it would move it.
                buffer, wanted = buffer or ShuffleBuffer(self.size + full_step), self.size + step - rows
                arriving, block = Block.concat([*waiting, block.slice(0, wanted)]), block.slice(wanted)
                leaving = buffer.exchange(arriving, *order.step(first, step))
                waiting, rows, first, step = [], self.size, first + step, full_step
                del arriving
                yield leaving
            waiting.append(block)
            rows += block.num_rows
        if rows:
            rest, last = Block.concat(waiting), order.last_step(first, rows)
            yield buffer.exchange(rest, last, last[:0]) if buffer else reordered(rest, last)

    def _step_rows(self, sample: Block) -> int:
        row_bytes = max(sample.nbytes // sample.num_rows, 1)
        large_step = min(_LARGE_STEP_BYTES // row_bytes, 2 * self.size) if _is_narrow(sample) else 0
        small_step = min(_SMALL_STEP_BYTES // row_bytes, max(self.size, _SMALL_STEP_ROWS))
        return _rounded(max(self.size // 2, large_step, small_step, 1))


def _is_narrow(block: Block) -> bool:
    return block.nbytes < WIDE_CELL_BYTES * len(block.columns) * block.num_rows


def _rounded(rows: int) -> int:
    """So that batches start at aligned addresses, where TensorFlow takes them with no copy."""
    return rows - rows % ALIGNMENT or rows


@dataclass(frozen=True)
class WindowShuffle(PassOperator):
    """Shuffles `size` rows at a time, for a source whose own windows cannot be widened."""

    size: int

    def apply(self, blocks: Iterable[Block], context: PassContext, first: int) -> Iterator[Block]:
        for number, window in enumerate(at_least(blocks, self.size)):
            path = context.seed, context.epoch + 1, number
            yield reordered(window, permutation(window.num_rows, Purpose.WINDOW, *path))
