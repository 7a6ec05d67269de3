"""Hugging Face's Trainer, with the loader of `make_parquet_loader` as its `train_dataset`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from petastorm_repeat._adapters.transformers.batches import TrainerLoader
from petastorm_repeat._adapters.transformers.saving import ParquetLoaderState
from petastorm_repeat._checks import warn_caller
from petastorm_repeat._opening import runtime_of
from petastorm_repeat._operators.fields import PADDING_FIELD
from petastorm_repeat.pytorch import ParquetLoader, ReaderDataset

__all__ = ["Trainer"]

_IGNORED_LABEL = -100


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, whose `train_dataset` may be what `make_parquet_loader` returns.

    Every epoch is then exact, and padding rows are not trained on. A checkpoint holds the loader's state, and
    resumes without reading the earlier batches, on any number of ranks that makes the same total batch.
    For another kind of trainer, list this class first: `class Mine(Trainer, transformers.Seq2SeqTrainer)`.

    Args:
        *args: As for `transformers.Trainer`.
        **kwargs: The same. The loader makes the batches, so a `data_collator` serves evaluation alone, and is
            an error unless the loader has a `collate_fn`. The `dataloader_` arguments are not used.
    """

    compute_loss: Callable[..., Any]

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self._has_own_collator = kwargs.get("data_collator", args[2] if len(args) > 2 else None) is not None
        self.add_callback(ParquetLoaderState())

    def get_train_dataloader(self) -> Any:
        """The batches of `train_dataset`.

        Raises:
            ValueError: The loader does not make the batches that Trainer's arguments describe.
        """
        loader, args = self.train_dataset, self.args
        if not isinstance(loader, ParquetLoader):
            return super().get_train_dataloader()
        theirs = self.get_total_train_batch_size(args) // args.gradient_accumulation_steps
        if loader.batch_size * loader.num_ranks != theirs:
            raise ValueError(
                f"Trainer expects {theirs} rows from all ranks at once, but the loader gives "
                f"{loader.batch_size} to each of {loader.num_ranks}. Make its batch_size equal "
                "args.train_batch_size."
            )
        if self._has_own_collator and loader.collate_fn is None:
            raise ValueError(
                "The loader makes the batches, so the data_collator, a "
                f"{type(self.data_collator).__name__}, would not be used in training. Pass it to "
                "make_parquet_loader as collate_fn too."
            )
        if args.dataloader_drop_last or args.data_seed is not None:
            warn_caller(
                "The loader makes the batches, so dataloader_drop_last and data_seed do not affect training. "
                "Give make_parquet_loader drop_last and seed."
            )
        without_unused = self._get_collator_with_removed_columns(lambda rows: rows[0], "training")
        return TrainerLoader(loader, lambda batch: without_unused([batch]))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """As in `transformers.Trainer`.

        Args:
            eval_dataset: A dataset, such as a `ReaderDataset`, or the name of one. None takes the trainer's.

        Raises:
            TypeError: It is a loader.
        """
        own: Any = self.eval_dataset
        _check_is_dataset(own[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset or own)
        return _with_true_length(super().get_eval_dataloader(eval_dataset))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """As in `transformers.Trainer`.

        Args:
            test_dataset: A dataset, such as a `ReaderDataset`.

        Raises:
            TypeError: It is a loader.
        """
        _check_is_dataset(test_dataset)
        runtime = runtime_of(test_dataset) if isinstance(test_dataset, ReaderDataset) else None
        if runtime and runtime.pipeline.order.shuffle.is_random:
            warn_caller(
                "The reader shuffles, so the predictions are not in the order of the stored rows. Open it "
                "with shuffle_row_groups=False and no other shuffle."
            )
        return _with_true_length(super().get_test_dataloader(test_dataset))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """As in `transformers.Trainer`. The labels of a padding row do not count in the loss's mean.

        Args:
            epoch_iterator: The epoch's batches.
            *args: As for `transformers.Trainer.get_batch_samples`.
            **kwargs: The same.
        """
        if not isinstance(self.train_dataset, ParquetLoader):
            return super().get_batch_samples(epoch_iterator, *args, **kwargs)
        batches: list[Any] = []

        def for_counting(batch: Any) -> Any:
            batches.append(batch)
            if PADDING_FIELD not in batch:
                return batch
            names = [name for name in ("labels", "shift_labels") if torch.is_tensor(batch.get(name))]
            return {**batch, **{name: torch.full(batch[name].shape, _IGNORED_LABEL) for name in names}}

        _, count = super().get_batch_samples(map(for_counting, epoch_iterator), *args, **kwargs)
        # The padding row's loss is still computed, and must not be divided by zero.
        return batches, None if count is None else count + (count == 0)

    def num_examples(self, dataloader: Any) -> int:
        """The rows of an epoch, over all ranks.

        Args:
            dataloader: What `get_train_dataloader` or one of its like has returned.
        """
        if isinstance(dataloader, TrainerLoader):
            return dataloader.loader.reader.num_rows * dataloader.loader.num_ranks
        return super().num_examples(dataloader)

    def training_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """As in `transformers.Trainer`. A rank that has only a padding row takes part, with a loss of zero.

        Args:
            model: The model to train.
            inputs: Its arguments.
            *args: As for `transformers.Trainer.training_step`.
            **kwargs: The same.
        """
        is_ours = isinstance(self.train_dataset, ParquetLoader)
        # The validator's callback sees the model's arguments, which no longer have the flag.
        self.state.is_padding = is_ours and inputs.pop(PADDING_FIELD, None) is not None
        if not self.state.is_padding:
            return super().training_step(model, inputs, *args, **kwargs)
        compute_loss = self.compute_loss  # A subclass may have its own, which does not call ours.
        self.compute_loss = lambda *args, **kwargs: compute_loss(*args, **kwargs) * 0
        try:
            return super().training_step(model, inputs, *args, **kwargs)
        finally:
            del self.compute_loss


def _with_true_length(loader: Any) -> Any:
    """accelerate's shard of a dataset has one rank's length, rounded up, so repeated rows would be kept."""
    if isinstance(dataset := getattr(loader.dataset, "dataset", None), ReaderDataset):
        with contextlib.suppress(TypeError):  # Its length is not known.
            loader.dataset.total_dataset_length = len(dataset)
    return loader


def _check_is_dataset(dataset: Any) -> None:
    if isinstance(dataset, ParquetLoader):
        raise TypeError(
            "Trainer puts the ranks' predictions together, so it must divide the rows itself, but it got a "
            "loader to evaluate on. Pass ReaderDataset(make_reader(url)), with no cur_shard."
        )
