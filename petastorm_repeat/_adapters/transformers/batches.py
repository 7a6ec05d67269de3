"""A ParquetLoader in the form that Trainer takes, and skips batches of when it resumes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from petastorm_repeat._adapters.torch.parquet_loader import ParquetLoader
from petastorm_repeat._operators.fields import PADDING_FIELD

Batch = dict[str, Any]


class TrainerLoader(DataLoader):
    def __init__(self, loader: ParquetLoader, without_unused: Callable[[Batch], Batch]):
        super().__init__(_Batches(loader, without_unused), batch_size=None, collate_fn=_as_it_is)
        self.loader = loader

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)


class _Batches(IterableDataset):
    def __init__(self, loader: ParquetLoader, without_unused: Callable[[Batch], Batch]):
        self._loader, self._without_unused = loader, without_unused

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch | None]:
        # Trainer throws away as many batches as it has done, so those need not be read.
        done = len(self._loader) - self._loader.batches_left
        return itertools.chain(itertools.repeat(None, done), map(self._inputs, self._loader))

    def _inputs(self, batch: Any) -> Batch:
        """The model's arguments. Only a batch that is all padding keeps that, and its flag."""
        if not isinstance(batch, Mapping) or (self._loader.has_padding and PADDING_FIELD not in batch):
            raise ValueError(
                "Under Trainer, collate_fn must return a dict, and where there is padding it must keep the "
                f"rows' {PADDING_FIELD!r}, but it returned {batch!r:.200}. Return that too, or pass "
                "drop_last=True."
            )
        inputs = dict(batch)
        padding = torch.as_tensor(inputs.pop(PADDING_FIELD, [False]), dtype=torch.bool).cpu()
        if "label" in inputs and "labels" not in inputs:  # As Trainer's default collator does.
            inputs["labels"] = inputs.pop("label")
        inputs = self._without_unused(inputs)
        if padding.all():
            return {**inputs, PADDING_FIELD: padding}
        return _kept(inputs, ~padding) if padding.any() else inputs


def _kept(values: Any, is_kept: torch.Tensor) -> Any:
    if isinstance(values, Mapping):
        return {name: _kept(each, is_kept) for name, each in values.items()}
    if (
        not isinstance(values, list | torch.Tensor)
        or getattr(values, "ndim", 1) == 0
        or len(values) != len(is_kept)
    ):
        raise ValueError(
            "To leave out a padding row, each input must be a tensor or a list with an entry for each of "
            f"the batch's {len(is_kept)} rows, but got {values!r:.200}. Pass drop_last=True."
        )
    return list(itertools.compress(values, is_kept)) if isinstance(values, list) else values[is_kept]


def _as_it_is(batch: Batch | None) -> Batch | None:
    return batch
