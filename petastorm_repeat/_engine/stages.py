"""Steps that reorder or trim the rows of one pass, on whole columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from petastorm_repeat._columns import cell_lengths, decode_column
from petastorm_repeat._columns.block import Block
from petastorm_repeat._plan.bucketing import bucketed_order
from petastorm_repeat._plan.sliding import SlidingOrder
from petastorm_repeat._schema.unischema import UnischemaField

# Each step of a shuffle copies its buffer once, so steps are as large as the buffer, within these bounds.
_SMALL_STEP_BYTES = 1 << 20
_LARGE_STEP_BYTES = 64 << 20


class PassContext(NamedTuple):
    seed: int
    epoch: int
    rows_before: int = 0  # delivered by earlier passes


class Stage(Protocol):
    def length(self, rows: int) -> int:
        """How many rows come out when `rows` go in."""

    def restart_point(self, context: PassContext, position: int, rows: int) -> int:
        """From which of the `rows` to run, for the output to be right from `position` on."""

    def apply(self, blocks: Iterable[Block], context: PassContext, first: int) -> Iterator[Block]:
        """Both the input and the output start at position `first`."""


@dataclass(frozen=True)
class ShuffleStage:
    """The mixing of `tf.data.Dataset.shuffle`."""

    size: int
    seed: int | None
    reshuffle: bool
    salt: int  # Keeps two unseeded shuffles of one pipeline apart.

    def key(self, context: PassContext) -> tuple[int, ...]:
        seed = (context.seed, self.salt + 1) if self.seed is None else (self.seed, 0)
        return (*seed, context.epoch if self.reshuffle else 0)

    def length(self, rows: int) -> int:
        return rows

    def restart_point(self, context: PassContext, position: int, rows: int) -> int:
        return SlidingOrder(self.size, self.key(context)).restart_point(position, rows)

    def apply(self, blocks: Iterable[Block], context: PassContext, first: int) -> Iterator[Block]:
        order = SlidingOrder(self.size, self.key(context))
        held: list[Block] = []
        rows, step = 0, 0
        for block in blocks:
            step = step or self._step_rows(block)
            held.append(block)
            rows += block.num_rows
            if rows >= self.size + step:
                leaving, buffer = Block.concat(held).take_each(order.step(first, rows - self.size))
                held, rows, first = [buffer], self.size, first + leaving.num_rows
                yield leaving
        if rows > self.size:
            pushed_out, staying = order.step(first, rows - self.size)
            yield from Block.concat(held).take_each([pushed_out, staying[order.drain(self.size)]])
        elif rows:
            yield Block.concat(held).take(order.drain(rows))

    def _step_rows(self, sample: Block) -> int:
        row_bytes = max(sample.nbytes // sample.num_rows, 1)
        least = max(self.size // 4, _SMALL_STEP_BYTES // row_bytes)
        return max(least, min(self.size, _LARGE_STEP_BYTES // row_bytes), 1)


@dataclass(frozen=True)
class TrimStage:
    """Drops the rows of a last batch that would be short."""

    batch_size: int

    def length(self, rows: int) -> int:
        return rows - rows % self.batch_size

    def restart_point(self, context: PassContext, position: int, rows: int) -> int:
        return self.length(position)

    def apply(self, blocks: Iterable[Block], context: PassContext, first: int) -> Iterator[Block]:
        held: list[Block] = []
        rows = 0
        for block in blocks:
            rows += block.num_rows
            if rows < self.batch_size:
                held.append(block)
                continue
            rows %= self.batch_size
            yield from held
            yield block.slice(0, block.num_rows - rows)
            held = [block.slice(block.num_rows - rows)] if rows else []


@dataclass(frozen=True)
class BucketStage:
    """Puts rows of like length into the same batch. It works on one shuffle window at a time."""

    field: UnischemaField
    batch_size: int
    batches_per_sort: int
    shuffle: bool
    spans_passes: bool

    def length(self, rows: int) -> int:
        return rows

    def restart_point(self, context: PassContext, position: int, rows: int) -> int:
        return 0

    def apply(self, blocks: Iterable[Block], context: PassContext, first: int) -> Iterator[Block]:
        gap = -context.rows_before % self.batch_size if self.spans_passes else 0
        for number, window in enumerate(at_least(blocks, self.batch_size * self.batches_per_sort)):
            key = (context.seed, context.epoch, number) if self.shuffle else None
            lengths = cell_lengths(decode_column(window.columns[self.field.name], self.field))
            yield window.take(bucketed_order(lengths, self.batch_size, self.batches_per_sort, gap, key))
            gap = (gap - window.num_rows) % self.batch_size


def at_least(blocks: Iterable[Block], rows: int) -> Iterator[Block]:
    """Join blocks until each has that many rows. The last may have fewer."""
    held: list[Block] = []
    count = 0
    for block in blocks:
        held.append(block)
        count += block.num_rows
        if count >= rows:
            yield Block.concat(held)
            held, count = [], 0
    if held:
        yield Block.concat(held)


def skipping(blocks: Iterable[Block], rows: int) -> Iterator[Block]:
    for block in blocks:
        if rows < block.num_rows:
            yield block.slice(rows)
        rows = max(rows - block.num_rows, 0)
