"""Which loop over a ReaderDataset a process joins, and when that loop is used up."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from petastorm_repeat._adapters.torch.converter import TorchConverter
from petastorm_repeat._adapters.torch.loop import Loop
from petastorm_repeat._order.maps.shards import Part
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.clock import Key, Turn
from petastorm_repeat._runtime.cursor import Cursor
from petastorm_repeat._runtime.pipeline import Pipeline
from petastorm_repeat._runtime.runtime import Runtime

# PyTorch's loader takes this much for a peek, where its workers prefetch or it batches our rows itself.
_PEEK_BATCHES, _PEEK_ROWS = 4, 256


class Process(NamedTuple):
    number: int = 0
    of: int = 1
    key: Key | None = None  # None in the main process
    state: State | None = None  # what it has left of the loop, if it has loaded that itself


class DatasetLoop:
    def __init__(self, runtime: Runtime, pipeline: Pipeline, worker: Process, *, gives_rows: bool):
        assert pipeline.batch is not None and pipeline.batch.size is not None
        self._runtime, self._pipeline, self._worker = runtime, pipeline, worker
        self._size, self._gives_rows = pipeline.batch.size, gives_rows
        self.generation = runtime.clock.generation
        self._begun: tuple[Loop, Turn] | None = None
        if worker.state is not None:  # The next loop must follow this one, even if that is never read.
            self._begin()

    @property
    def has_begun(self) -> bool:
        return self._begun is not None

    def elements(self) -> Iterator[Any]:
        (loop, turn), clock, key = self._begin(), self._runtime.clock, self._worker.key
        peek = self._peek_elements(loop.rows)
        with contextlib.closing(loop.elements()) as elements:
            for given, element in enumerate(elements, 1):
                yield element
                if given == peek:
                    clock.use_up(turn)
        if key is None:
            clock.use_up(turn)
        else:
            clock.end_in_worker(key, turn)

    def rest(self) -> State:
        return self._begin()[0].rest_before(0)

    def _peek_elements(self, rows: float | None) -> float:
        if self._gives_rows:
            return _PEEK_ROWS if self._worker.key else max(min(rows or math.inf, 2 * _PEEK_ROWS) // 2, 1)
        return 1 if self._worker.key is None else _PEEK_BATCHES

    def _begin(self) -> tuple[Loop, Turn]:
        if self._begun is not None:
            return self._begun
        pipeline, clock, (number, count, key, own) = self._pipeline, self._runtime.clock, self._worker
        # Where a peek cannot be told from a short loop it takes an epoch, unless ranks must agree on that.
        counts_peek = (self._gives_rows or key is not None) and not pipeline.order.shard.virtual
        if key is None:
            turn = clock.begin(pipeline.passes, clock.loaded, (), counts_peek=counts_peek)
        else:
            turn = clock.begin_in_worker(key, count, pipeline.passes, own, counts_peek=counts_peek)
        self.generation = clock.generation
        if count > 1:
            # The others go on with the slices that were cut then, whatever the batch size is now.
            saved = own.parts[-1] if own is not None and own.parts else None
            pipeline = replace(pipeline, worker_slice=saved or Part(number, count, self._size))
        convert = TorchConverter(pipeline.output, "rows" if self._gives_rows else "tensors", self._size)
        cursor = Cursor(self._runtime, pipeline, convert, turn.start, uses_clock=False)
        self._begun = Loop(cursor, self.generation, gives_rows=self._gives_rows), turn
        return self._begun
