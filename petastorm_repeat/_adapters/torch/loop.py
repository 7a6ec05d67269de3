"""One loop over a cursor, for a loader or for one process of a ReaderDataset."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.cursor import Cursor

_MOST_AHEAD = 2  # Lightning may hold a batch that it has prefetched, and the one whose step was interrupted.


class Loop:
    """With `gives_rows`, the cursor's batches are lists of rows, which are given one at a time."""

    def __init__(self, cursor: Cursor, generation: int, *, gives_rows: bool = False):
        self.cursor, self.generation, self._gives_rows = cursor, generation, gives_rows
        self.rows = replace(cursor.pipeline, batch=None).length(cursor.state)
        self.batches = 0  # that it has given
        self.is_open = True  # Its consumer has elements left to take, and has not left it.
        self._ends = deque([0], _MOST_AHEAD + 1)  # of its latest batches
        self._rows_held = 0  # that the cursor has given, and we have not

    @property
    def is_peek(self) -> bool:
        return self.cursor.begin().is_peek

    @property
    def epoch(self) -> int:
        return self.cursor.state.epoch

    def elements(self) -> Generator[Any, None, None]:
        cursor = self.cursor
        try:
            for batch in cursor:
                self.batches += 1
                self._ends.append(cursor.rows)
                if self._gives_rows:
                    *others, batch = batch
                    for given, row in enumerate(others):
                        self._rows_held = len(others) - given
                        yield row
                    self._rows_held = 0
                if cursor.rows == self.rows:  # A trainer that knows the length never reads the end.
                    self.is_open, cursor.begin().is_whole, cursor.begin().is_over = False, True, True
                yield batch
        finally:
            self.is_open = False
            cursor.abandon()

    def rest_before(self, batches: int) -> State:
        """What is left, as if that many of the latest batches had not been given."""
        if batches:
            return self.cursor.rest(self._ends[max(len(self._ends) - 1 - batches, 0)])
        return self.cursor.rest(self.cursor.rows - self._rows_held if self._rows_held else None)
