"""One process's share of one loop over a ReaderDataset."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from petastorm_repeat._adapters.torch.converter import TorchConverter
from petastorm_repeat._order.maps.shards import Part
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.clock import Key, Loop
from petastorm_repeat._runtime.cursor import Cursor
from petastorm_repeat._runtime.pipeline import Pipeline
from petastorm_repeat._runtime.runtime import Runtime

# PyTorch's loader takes this much for a peek, where its workers prefetch or it batches our rows itself.
_PEEK_BATCHES, _PEEK_ROWS = 4, 256


class Worker(NamedTuple):
    number: int = 0
    of: int = 1
    key: Key | None = None  # None in the main process
    state: State | None = None  # what it has left of the loop, if it has loaded that itself


class DatasetLoop:
    def __init__(self, runtime: Runtime, pipeline: Pipeline, worker: Worker, *, gives_rows: bool):
        assert pipeline.batch is not None and pipeline.batch.size is not None
        self._runtime, self._pipeline, self._worker = runtime, pipeline, worker
        self._size, self._gives_rows = pipeline.batch.size, gives_rows
        self.generation = runtime.clock.generation
        self._begun: tuple[Cursor, Loop] | None = None
        self._rows_held = 0  # that the cursor has given, and we have not
        if worker.state is not None:  # The next loop must follow this one, even if that is never read.
            self._begin()

    @property
    def has_begun(self) -> bool:
        return self._begun is not None

    def elements(self) -> Iterator[Any]:
        (cursor, loop), clock, key = self._begin(), self._runtime.clock, self._worker.key
        last = replace(cursor.pipeline, batch=None).length(cursor.state)
        peek = self._peek_elements(last)
        try:
            for batch in cursor:
                elements = batch if self._gives_rows else [batch]
                for given, element in enumerate(elements, 1):
                    self._rows_held = len(elements) - given
                    if not self._rows_held and cursor.rows == last:  # A trainer need not read the end.
                        cursor.begin().is_whole = True
                    yield element
                    if not (peek := peek - 1):
                        clock.use_up(loop)
            if key is None:
                clock.use_up(loop)
            else:
                clock.end_in_worker(key, loop)
        finally:
            cursor.abandon()

    def rest(self) -> State:
        cursor, _ = self._begin()
        return cursor.rest(cursor.rows - self._rows_held if self._rows_held else None)

    def _peek_elements(self, rows: float | None) -> float:
        if self._gives_rows:
            return _PEEK_ROWS if self._worker.key else max(min(rows or math.inf, 2 * _PEEK_ROWS) // 2, 1)
        return 1 if self._worker.key is None else _PEEK_BATCHES

    def _begin(self) -> tuple[Cursor, Loop]:
        if self._begun is not None:
            return self._begun
        pipeline, clock, (number, count, key, own) = self._pipeline, self._runtime.clock, self._worker
        # Where a peek cannot be told from a short loop it takes an epoch, unless ranks must agree on that.
        counts_peek = (self._gives_rows or key is not None) and not pipeline.order.shard.virtual
        if key is None:
            loop = clock.begin(pipeline.passes, clock.loaded, (), counts_peek=counts_peek)
        else:
            loop = clock.begin_in_worker(key, count, pipeline.passes, own, counts_peek=counts_peek)
        self.generation = clock.generation
        if count > 1:
            # The others go on with the slices that were cut then, whatever the batch size is now.
            saved = own.parts[-1] if own is not None and own.parts else None
            pipeline = replace(pipeline, worker_slice=saved or Part(number, count, self._size))
        convert = TorchConverter(pipeline.output, "rows" if self._gives_rows else "tensors", self._size)
        self._begun = Cursor(self._runtime, pipeline, convert, loop.start, uses_clock=False), loop
        return self._begun
