"""Hugging Face's Trainer, with the loader of `make_parquet_loader` as its `train_dataset`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import transformers

from petastorm_repeat._adapters.transformers.batches import TrainerLoader
from petastorm_repeat._adapters.transformers.saving import ParquetLoaderState
from petastorm_repeat._operators.fields import PADDING_FIELD
from petastorm_repeat.pytorch import ParquetLoader

__all__ = ["Trainer"]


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
                f"The loader makes the batches, so data_collator={self.data_collator!r:.100} would not be "
                "used in training. Pass it to make_parquet_loader as collate_fn too."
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
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """As in `transformers.Trainer`.

        Args:
            test_dataset: A dataset, such as a `ReaderDataset`.

        Raises:
            TypeError: It is a loader.
        """
        _check_is_dataset(test_dataset)
        return super().get_test_dataloader(test_dataset)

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


def _check_is_dataset(dataset: Any) -> None:
    if isinstance(dataset, ParquetLoader):
        raise TypeError(
            "Trainer puts the ranks' predictions together, so it must divide the rows itself, but it got a "
            "loader to evaluate on. Pass ReaderDataset(make_reader(url)), with no cur_shard."
        )
