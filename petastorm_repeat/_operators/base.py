"""The two kinds of operator."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from petastorm_repeat._columns.blocks.block import Block
from petastorm_repeat._meter import Step
from petastorm_repeat._order.ranges import PassContext

# Raises once the reader has been stopped, so that a slow transform does not hold up an exit.
CheckRunning = Callable[[], None]
T = TypeVar("T")


class BadRow(NamedTuple):
    """A row that could not be decoded or transformed."""

    file: str
    row: int  # in that file, from 0
    cause: str
    row_id: int  # among the rows of the files that were opened, as `row_id_field` counts


class Workers(Protocol):
    def run(self, function: Callable[[Block, CheckRunning], T], block: Block) -> T:
        """Call a function that may hold the user's code, where the reader's pool runs such code."""

    def map(self, jobs: Iterable[Callable[[], T]]) -> list[T]: ...

    def check_running(self) -> None: ...


class BlockOperator(abc.ABC):
    """Makes one block of another, in a worker thread or process. It remembers nothing between blocks."""

    step: Step = "decode"  # under which its time is counted
    keeps_length = True
    may_be_counted = True  # It can be held to the length, even if it does not promise that.
    needs_whole_units = False
    max_rows = 1 << 18  # in one job

    @abc.abstractmethod
    def __call__(self, block: Block, check_running: CheckRunning) -> Block: ...

    def run(self, block: Block, workers: Workers) -> Block:
        return workers.run(self, block)

    @property
    def bad_rows(self) -> list[BadRow]:
        return []

    @property
    def knows_row_bytes(self) -> bool:
        """Whether `row_bytes` is more than a guess."""
        return False

    def row_bytes(self, block: Block) -> float:
        """The size that one of the block's rows will have afterwards."""
        return block.nbytes / block.num_rows


class PassOperator(abc.ABC):
    """Reorders or drops the rows of one pass. It is a value, and its output follows from its input.

    So it needs no state of its own: to resume, it is run again from the row that `inputs_for` names.
    """

    only_drops_the_end = False

    @abc.abstractmethod
    def apply(self, blocks: Iterable[Block], context: PassContext, first: int) -> Iterator[Block]:
        """Both the input and the output start at position `first`. It reads all of its input."""

    def stored(self) -> Mapping[str, Any]:
        """Its form in a state. A checkpoint's fingerprint takes the values in their order."""
        raise TypeError(f"{self!r} has no stored form.")

    def length(self, rows: int) -> int:
        """How many rows come out when `rows` go in."""
        return rows

    def inputs_for(self, context: PassContext, start: int, stop: int, rows: int) -> tuple[int, int]:
        """On which of the `rows` to run, for the output to be right from position `start` to `stop`."""
        return 0, rows

    def continuing(self, rows_done: int) -> PassOperator:
        """The operator for the rest of a pass that has delivered that many rows."""
        return self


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


def exactly(blocks: Iterable[Block], rows: int) -> Iterator[Block]:
    """Join and cut blocks so that each has that many rows. The last may have fewer."""
    held: list[Block] = []
    missing = rows
    for block in blocks:
        while block.num_rows >= missing:
            yield Block.concat([*held, block.slice(0, missing)])
            held, block, missing = [], block.slice(missing), rows
        held, missing = [*held, block], missing - block.num_rows
    if missing < rows:
        yield Block.concat(held)
