"""Rows that cannot be decoded or transformed: found, listed, and left out or replaced."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import BrokenExecutor

import numpy as np

from petastorm_repeat._checks import warn_caller
from petastorm_repeat._columns.blocks.block import Block, CellError
from petastorm_repeat._columns.decoding.image_files import REMEDY
from petastorm_repeat._operators.base import BadRow, BlockOperator, CheckRunning, Workers
from petastorm_repeat._operators.fields import STORED_ROW
from petastorm_repeat._order.addresses import Span
from petastorm_repeat._sources.base import Oversized, Source
from petastorm_repeat.errors import DataReadError, TooManyBadRowsError

# These say nothing of a row, even if a transform that reads from a store raises them.
_NOT_THE_ROWS_FAULT = (DataReadError, ConnectionError, TimeoutError, MemoryError, BrokenExecutor, Warning)


class Forgiving(BlockOperator):
    def __init__(self, operator: BlockOperator, source: Source, *, pads: bool, most: int):
        self._operator, self._source, self._pads, self._most = operator, source, pads, most
        self.keeps_length, self.max_rows = pads and operator.keeps_length, operator.max_rows
        self.may_be_counted, self.step = pads, operator.step
        self._found: dict[int, BadRow] = {}  # Threads only add to it, and each row counts once.
        self._stand_in: Block | None = None

    def __call__(self, block: Block, check_running: CheckRunning) -> Block:
        return self._operator(block, check_running)

    @property
    def bad_rows(self) -> list[BadRow]:
        return sorted(self._found.copy().values())

    @property
    def knows_row_bytes(self) -> bool:
        return self._operator.knows_row_bytes

    def row_bytes(self, block: Block) -> float:
        return self._operator.row_bytes(block)

    def run(self, block: Block, workers: Workers) -> Block:
        if isinstance(made := self._attempt(block, workers), Block):
            return made
        is_bad = np.zeros(block.num_rows, bool)
        for row, error in self._failures(block, made, workers):
            is_bad[row] = True
            self._note(int(block.columns[STORED_ROW][row]), error)
        if not is_bad.any():  # It fails only on the rows together.
            raise made
        if not self._pads:
            return (
                Block({}, 0)
                if is_bad.all()
                else self._operator.run(block.take(np.flatnonzero(~is_bad)), workers)
            )
        joined = Block.concat([block, self._padding(workers, made)])
        rows = np.where(is_bad, block.num_rows, np.arange(block.num_rows))
        return self._operator.run(joined.take(rows), workers)

    def _attempt(self, block: Block, workers: Workers) -> Block | Exception:
        try:
            return self._operator.run(block, workers)
        except Exception as error:
            workers.check_running()
            if any(isinstance(each, _NOT_THE_ROWS_FAULT) for each in (error, error.__cause__)):
                raise
            return error

    def _failures(self, block: Block, error: Exception, workers: Workers) -> Iterator[tuple[int, Exception]]:
        """Of a block that has failed. It is halved, since a function of batches does not say which row."""
        if block.num_rows == 1:
            yield 0, error
            return
        middle = block.num_rows // 2
        for first, half in ((0, block.slice(0, middle)), (middle, block.slice(middle))):
            if not isinstance(made := self._attempt(half, workers), Block):
                yield from ((first + row, each) for row, each in self._failures(half, made, workers))

    def _note(self, row_id: int, error: Exception) -> None:
        cause = str(error) if isinstance(error, CellError) else f"{type(error).__name__}: {error}"
        cause = cause.removesuffix(f" {REMEDY}")
        bad = BadRow(*self._source.address(row_id), cause, row_id)
        self._found.setdefault(row_id, bad)
        where = f"Row {bad.row} of {bad.file}"
        if len(self._found) > self._most:
            raise TooManyBadRowsError(
                f"More rows cannot be decoded or transformed than max_bad_rows={self._most}. {where} is one: "
                f"{cause.rstrip('.')}. reader.bad_rows lists them. Mend them, or raise the limit."
            ) from error
        if next(iter(self._found.copy().values())) is bad:
            fate = "replaced by a padding row" if self._pads else "skipped"
            warn_caller(f"{where} is {fate}: {cause.rstrip('.')}. reader.bad_rows lists it, and any others.")

    def _padding(self, workers: Workers, error: Exception) -> Block:
        """The source's first good row. A neighbour would depend on where the chunks were cut."""
        if self._stand_in is None:
            rows = (row for row in self._first_rows() if isinstance(self._attempt(row, workers), Block))
            self._stand_in = next(rows, None)
        if self._stand_in is None:
            raise error
        return self._stand_in

    def _first_rows(self) -> Iterator[Block]:
        units, left = self._source.units, self._most + 1
        for unit in np.flatnonzero(units.rows).tolist():
            size = int(min(units.rows[unit], units.piece_rows[unit]))
            rows = self._source.read(Span(unit, 0, size, is_padding=True))
            for block in rows.blocks() if isinstance(rows, Oversized) else [rows]:
                yield from (block.take(np.array([row])) for row in range(min(block.num_rows, left)))
                if (left := left - block.num_rows) <= 0:
                    return
