"""Hugging Face's Trainer, with the loader of `make_parquet_loader` as a dataset."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers

from petastorm_repeat._adapters.hugging_face.arguments import check_packs, check_training, pack_arguments
from petastorm_repeat._adapters.hugging_face.batches import Inputs, TrainerLoader, collate_lists
from petastorm_repeat._adapters.hugging_face.evaluation import EvaluationLoader
from petastorm_repeat._adapters.hugging_face.saving import ParquetLoaderState
from petastorm_repeat._adapters.torch.base import LoaderBase, loops_of
from petastorm_repeat._adapters.torch.dataset import unshuffled
from petastorm_repeat._adapters.torch.ranks import check_whole_steps
from petastorm_repeat._operators.fields import PADDING_FIELD
from petastorm_repeat._runtime.pipeline import Pipeline
from petastorm_repeat._schema.pack import IGNORED_LABEL, POSITIONS
from petastorm_repeat.pytorch import ParquetLoader, ReaderDataset

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, whose datasets may be what `make_parquet_loader` returns.

    Every epoch is then exact. A checkpoint holds the loader's state, and resumes without reading the earlier
    batches, on any number of ranks that makes the same total batch. Evaluation and prediction get each row
    once, in the order of storage. For `Seq2SeqTrainer`, list this class first among the bases of your own.

    Args:
        *args: As for `transformers.Trainer`.
        **kwargs: The same. The `data_collator` makes the batches of a loader that has neither a `collate_fn`
            nor a `pad_value` or a `pack`. The arguments for PyTorch's workers and pinning are not used.
    """

    compute_loss: Callable[..., Any]

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self._has_own_collator = kwargs.get("data_collator", args[2] if len(args) > 2 else None) is not None
        self.add_callback(ParquetLoaderState())
        for dataset in (self.train_dataset, self.eval_dataset):
            if isinstance(dataset, LoaderBase) and not isinstance(dataset, ParquetLoader):
                raise TypeError(
                    f"Trainer takes a loader from make_parquet_loader, but got a {type(dataset).__name__}. "
                    "Give that function the location, or pass ReaderDataset(reader)."
                )

    def get_train_dataloader(self) -> Any:
        """The batches of `train_dataset`.

        Raises:
            ValueError: The loader does not make the batches that Trainer's arguments describe.
        """
        loader, args = self.train_dataset, self.args
        if isinstance(loader, ReaderDataset) and args.world_size > 1 and not args.dataloader_drop_last:
            step, remedy = self._train_batch_size * args.world_size, "or pass dataloader_drop_last=True"
            with contextlib.suppress(TypeError):  # Its length is not known.
                check_whole_steps("Trainer", len(loader), step, remedy)
        if not isinstance(loader, ParquetLoader):
            return super().get_train_dataloader()
        if args.auto_find_batch_size:
            loader.batch_size = self._train_batch_size
        else:  # Some versions take it from the checkpoint, which may be of another number of ranks.
            self._train_batch_size: int = args.train_batch_size
        check_training(loader, self, self._train_batch_size, self._count_replicas())
        return TrainerLoader(loader, self._inputs_of(loader))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """As in `transformers.Trainer`.

        Args:
            eval_dataset: A loader or a dataset, or the name of one. None takes the trainer's.
        """
        own: Any = self.eval_dataset
        dataset = own[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if isinstance(dataset := own if dataset is None else dataset, ParquetLoader):
            return self._for_evaluation(dataset)
        return _with_true_length(super().get_eval_dataloader(eval_dataset))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """As in `transformers.Trainer`. The rows of a loader or a `ReaderDataset` come in storage order.

        Args:
            test_dataset: A loader or a dataset.
        """
        if isinstance(test_dataset, ParquetLoader):
            return self._for_evaluation(test_dataset)
        dataset = unshuffled(test_dataset) if isinstance(test_dataset, ReaderDataset) else test_dataset
        return _with_true_length(super().get_test_dataloader(dataset))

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
            return {**batch, **{name: torch.full(batch[name].shape, IGNORED_LABEL) for name in names}}

        _, count = super().get_batch_samples(map(for_counting, epoch_iterator), *args, **kwargs)
        # The padding row's loss is still computed, and must not be divided by zero.
        return batches, None if count is None else count + (count == 0)

    def num_examples(self, dataloader: Any) -> int:
        """The rows of an epoch, over all ranks.

        Args:
            dataloader: What `get_train_dataloader` or one of its like has returned.
        """
        if isinstance(dataloader, TrainerLoader):
            return loops_of(dataloader.loader).pipeline.order.units.total_rows
        return (
            dataloader.rows if isinstance(dataloader, EvaluationLoader) else super().num_examples(dataloader)
        )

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

    def _count_replicas(self) -> int:
        """The ranks that train on different rows."""
        total = self.get_total_train_batch_size(self.args)
        return total // (self._train_batch_size * self.args.gradient_accumulation_steps)

    def _inputs_of(self, loader: ParquetLoader) -> Callable[[Pipeline], Inputs]:
        collate_fn, collator = loader.collate_fn, self.data_collator
        if (pack := loops_of(loader).pipeline.output.pack) is not None:
            check_packs(pack, loader.batch_size, self.model, self._has_own_collator)
        elif collate_fn is None and collator is not transformers.default_data_collator:
            if loader.options.pad_value is None:
                collate_fn = partial(collate_lists, collator)
            elif self._has_own_collator:
                raise ValueError(
                    f"The loader's pad_value makes the batches, so the data_collator, a "
                    f"{type(collator).__name__}, would not be used. Leave one of them out."
                )
        self._set_signature_columns_if_needed()
        # A window's fields are no arguments of the model until its collate_fn has made them so.
        removes = self.args.remove_unused_columns and loader.reader.ngram is None
        columns = self._signature_columns if removes else None
        fixed = {}
        if pack is not None:
            taken = pack_arguments(self.model)
            columns = columns and [*columns, *(taken & {POSITIONS})]
            # With a cache, transformers' models do not look for the documents in a pack.
            fixed = dict.fromkeys(taken & {"use_cache"}, False)
        return partial(Inputs, loader, collate_fn=collate_fn, columns=columns, fixed=fixed)

    def _for_evaluation(self, loader: ParquetLoader) -> EvaluationLoader:
        args = self.args
        if args.eval_use_gather_object:
            raise ValueError(
                "eval_use_gather_object would gather rows that a rank evaluates only to keep in step. Leave "
                "it out, or pass a ReaderDataset."
            )
        # Ranks that share a copy of the model need the same rows.
        place = (args.process_index, args.world_size) if self._count_replicas() == args.world_size else (0, 1)
        return EvaluationLoader(loader, self._inputs_of(loader), self, place)


def _with_true_length(loader: Any) -> Any:
    """accelerate's shard of a dataset has one rank's length, rounded up, so repeated rows would be kept."""
    if isinstance(dataset := getattr(loader.dataset, "dataset", None), ReaderDataset):
        with contextlib.suppress(TypeError):  # Its length is not known.
            loader.dataset.total_dataset_length = len(dataset)
    return loader
