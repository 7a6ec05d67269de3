"""A ParquetLoader's rows for Trainer's evaluation and prediction: each once, in the order of storage.

Trainer joins the ranks' results step by step. So every rank reads all rows, and takes its part of each step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import recursively_apply

from petastorm_repeat._adapters.hugging_face.batches import Arguments, Inputs
from petastorm_repeat._adapters.hugging_face.gathering import gather_uneven, gathering_with
from petastorm_repeat._adapters.torch.base import loops_of
from petastorm_repeat._adapters.torch.loops import in_storage_order
from petastorm_repeat._adapters.torch.parquet_loader import ParquetLoader
from petastorm_repeat._columns import Block
from petastorm_repeat._operators.batch import Batch
from petastorm_repeat._operators.drop_short_batch import DropShortBatch
from petastorm_repeat._order.maps.shards import share
from petastorm_repeat._runtime.cursor import Cursor
from petastorm_repeat._runtime.pipeline import Pipeline


class EvaluationLoader(DataLoaderStateMixin):
    dataset = None

    def __init__(
        self,
        loader: ParquetLoader,
        inputs_for: Callable[[Pipeline], Inputs],
        trainer: Any,
        place: tuple[int, int],
    ):
        loops, (self._rank, self._ranks) = loops_of(loader), place
        self._runtime, self._inputs, self._step_rows = (
            loops.runtime,
            inputs_for(loops.pipeline),
            loader.batch_size * self._ranks,
        )
        pipeline = in_storage_order(loops.pipeline)
        order = replace(pipeline.order, shard=replace(pipeline.order.shard, index=0, count=1))
        dropping = (DropShortBatch(self._step_rows),) if loader.options.drop_last else ()
        self._pipeline = replace(pipeline, order=order, operators=dropping, batch=Batch(self._step_rows))
        self._start = loops.runtime.clock.at_epoch(0, 1)
        self._accelerator, self._loss_copies = trainer.accelerator, trainer.args.eval_batch_size
        self.gradient_state, self.rows = (
            trainer.accelerator.gradient_state,
            self._pipeline.plan(self._start).rows,
        )

    def __len__(self) -> int:
        return -(-self.rows // self._step_rows)

    def __iter__(self) -> Iterator[Arguments]:
        cursor = Cursor(
            self._runtime,
            self._pipeline,
            _Parts(self._part, self._step_rows, self._inputs),
            self._start,
            uses_clock=False,
        )
        self.begin()
        self.remainder = 0
        try:
            for number, (batch, rows) in enumerate(cursor, 1):
                self.end_of_dataloader = number == len(self)
                with gathering_with(self._accelerator, partial(self._gather, rows)):
                    yield batch
        finally:
            self.end()
            cursor.abandon()

    def _part(self, step: Block) -> tuple[Arguments, int]:
        """This rank's batch and its rows. A rank with none evaluates another's row, dropped later."""
        real = self._inputs.real_rows(step)
        mine = real.slice(*share(real.num_rows, self._rank, self._ranks))
        return self._inputs.of(mine if mine.num_rows else step.slice(0, 1)), mine.num_rows

    def _gather(self, rows: int, data: Any) -> Any:
        def trimmed(tensor: torch.Tensor) -> torch.Tensor:
            # Trainer repeats a batch's loss for a full batch of its own size, to weight the mean.
            if tensor.ndim == 1 and len(tensor) == self._loss_copies != rows:
                return tensor[:1].repeat(rows)
            return tensor if rows else torch.atleast_1d(tensor)[:0]

        data = recursively_apply(trimmed, data)
        return gather_uneven(data) if self._ranks > 1 else data


class _Parts:
    def __init__(self, part: Callable[[Block], Any], step_rows: int, inputs: Inputs):
        self._part, self._step_rows, self.max_rows = part, step_rows, inputs.max_rows
        self.writes_in_place = inputs.writes_in_place

    def __call__(self, block: Block) -> list[Any]:
        return block.map_batches(self._part, self._step_rows)
