"""A ParquetLoader in the form that Trainer takes, and skips batches of when it resumes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from petastorm_repeat._adapters.torch.base import loops_of
from petastorm_repeat._adapters.torch.parquet_loader import ParquetLoader, converter_for
from petastorm_repeat._columns import Block
from petastorm_repeat._operators.fields import PADDING_FIELD
from petastorm_repeat._runtime.pipeline import Pipeline

Arguments = dict[str, Any]


class Inputs:
    """Makes the model's arguments. As in Trainer, unused columns go before the collator sees the rows."""

    def __init__(
        self,
        loader: ParquetLoader,
        pipeline: Pipeline,
        collate_fn: Callable[[list[Any]], Any] | None,
        columns: Collection[str] | None,
        fixed: Arguments,
    ):
        self._fixed = fixed
        convert = converter_for(pipeline, loader.options, collate_fn)
        self._convert = convert if columns is None else convert.only({*columns, PADDING_FIELD})
        self._size, self._flag = loader.batch_size, pipeline.output.padding_field
        if self._flag is not None and (ngram := pipeline.output.ngram) is not None:
            self._flag = f"{min(ngram.fields)}/{self._flag}"
        self.max_rows, self.writes_in_place = convert.max_rows, convert.writes_in_place

    def __call__(self, block: Block) -> list[Arguments]:
        if self._flag is None or not block.columns[self._flag].any():
            return list(map(self._arguments, self._convert(block)))
        return block.map_batches(self._without_padding, self._size)

    def real_rows(self, block: Block) -> Block:
        return block if self._flag is None else block.take(np.flatnonzero(~block.columns[self._flag]))

    def of(self, block: Block) -> Arguments:
        (batch,) = self._convert(block)
        return self._arguments(batch)

    def _without_padding(self, block: Block) -> Arguments:
        """A rank must take part in the step, so a batch that is all padding stays, with the flag."""
        real = self.real_rows(block)
        return self.of(real) if real.num_rows else {**self.of(block), PADDING_FIELD: True}

    def _arguments(self, batch: Any) -> Arguments:
        if not isinstance(batch, Mapping):
            raise ValueError(
                f"Under Trainer, collate_fn must return a dict of the model's arguments, but it returned "
                f"{batch!r:.200}."
            )
        inputs = {name: each for name, each in batch.items() if name != PADDING_FIELD}
        if "label" in inputs and "labels" not in inputs:  # As Trainer's collators do.
            inputs["labels"] = inputs.pop("label")
        return inputs | self._fixed


def collate_lists(collator: Callable[[list[Any]], Any], rows: list[dict[str, Any]]) -> Any:
    """Trainer's collators are written for the lists of `datasets`. On an array, their `+` would add."""

    def plain(cell: Any) -> Any:
        return cell.tolist() if isinstance(cell, np.ndarray) and cell.ndim == 1 else cell

    return collator([{name: plain(cell) for name, cell in row.items()} for row in rows])


class TrainerLoader(DataLoader):
    def __init__(self, loader: ParquetLoader, inputs_for: Callable[[Pipeline], Inputs]):
        super().__init__(_Batches(loader, inputs_for), batch_size=None, collate_fn=_as_it_is)
        self.loader = loader

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)


class _Batches(IterableDataset):
    def __init__(self, loader: ParquetLoader, inputs_for: Callable[[Pipeline], Inputs]):
        self._loader, self._inputs_for = loader, inputs_for

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Arguments | None]:
        # Trainer throws away as many batches as it has done, so those need not be read.
        done, loops = len(self._loader) - self._loader.batches_left, loops_of(self._loader)
        return itertools.chain(itertools.repeat(None, done), loops.run(self._inputs_for(loops.pipeline)))


def _as_it_is(batch: Arguments | None) -> Arguments | None:
    return batch
