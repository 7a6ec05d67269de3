"""One process's share of one loop over a ReaderDataset."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from petastorm_repeat._adapters.torch.converter import TorchConverter
from petastorm_repeat._checks import warn_caller
from petastorm_repeat._order.shards import Part
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.cursor import Cursor
from petastorm_repeat._runtime.pipeline import Pipeline
from petastorm_repeat._runtime.runtime import Runtime
from petastorm_repeat._runtime.worker_clock import Key, Loop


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
        self._workers, self.generation = runtime.clock.share_with_workers(), runtime.clock.generation
        self._begun: tuple[Cursor, Loop] | None = None
        self._rows_held, self._is_finished = 0, False  # rows that the cursor has given, and we have not
        rest = worker.state or (runtime.clock.loaded if worker.key is None else None)
        if rest is not None and not rest.has_pass:
            # A trainer does not ask for a rest of nothing, so the next epoch would get it.
            self._finish(had_nothing_left=True)

    @property
    def has_begun(self) -> bool:
        return self._begun is not None

    @property
    def is_empty_rest(self) -> bool:
        """Whether it was loaded with nothing left, in every worker."""
        return self._begin()[1].with_nothing_left == self._worker.of

    def elements(self) -> Iterator[Any]:
        cursor, loop = self._begin()
        state = cursor.state
        # A trainer that knows the length never reads the end, and an endless loop has none.
        last = replace(cursor.pipeline, batch=None).length(state)
        rest_passes = max(len(state.remaining), 1) if state.passes is None and loop.is_resumed else math.inf
        try:
            for batch in cursor:
                elements = batch if self._gives_rows else [batch]
                for given, element in enumerate(elements, 1):
                    self._rows_held = len(elements) - given
                    if not self._rows_held and (
                        cursor.rows == last or cursor.state.pass_number >= rest_passes
                    ):
                        self._finish()
                    yield element
            self._finish()
        finally:
            cursor.close()

    def rest(self) -> State:
        cursor, _ = self._begin()
        return cursor.rest(cursor.rows - self._rows_held if self._rows_held else None)

    def _begin(self) -> tuple[Cursor, Loop]:
        if self._begun is not None:
            return self._begun
        pipeline, clock, (number, count, key, own) = self._pipeline, self._runtime.clock, self._worker
        state, loop = clock.begin_in_worker(key, count, pipeline.passes, own)
        self.generation = clock.generation
        if pipeline.order.reassigns and number == 0 and self._workers.has_finished:
            warn_caller(
                f"reshard_each_epoch=True, but epoch {state.epoch} is used again, with the same rows and "
                "order. Call dataset.set_epoch(epoch) on every trainer before each epoch."
            )
        if count > 1:
            # The others go on with the slices that were cut then, whatever the batch size is now.
            saved = own.parts[-1] if own is not None and own.parts else None
            pipeline = replace(pipeline, worker_slice=saved or Part(number, count, self._size))
        convert = TorchConverter(pipeline.output, "rows" if self._gives_rows else "tensors", self._size)
        self._begun = Cursor(self._runtime, pipeline, convert, state, is_counted=False), loop
        return self._begun

    def _finish(self, *, had_nothing_left: bool = False) -> None:
        if not self._is_finished:
            (cursor, loop), self._is_finished = self._begin(), True
            passes = 1 if cursor.state.passes is None else cursor.state.passes
            next_epoch = 0 if self._runtime.clock.counts_peeks else cursor.state.epoch + passes
            self._workers.finish(loop, next_epoch, had_nothing_left=had_nothing_left)
