"""All the private members of Lightning that this package uses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def check_version(trainer: Any) -> None:
    if not hasattr(trainer.fit_loop, "is_resuming"):
        raise RuntimeError(
            "Exact epochs need Lightning 2.5.3 or later, whose checkpoints tell where an epoch stands, but "
            "this one is older. Upgrade it."
        )


def loaders_of(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def batches_fetched(trainer: Any) -> int:
    """This epoch's fetched batches. Without a length Lightning fetches one ahead, to know the last."""
    return trainer.fit_loop._data_fetcher.fetched


def batches_trained(trainer: Any) -> int:
    """This epoch's trained batches. A `training_step` that takes an iterator may take any number."""
    if type(trainer.fit_loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher":
        return batches_fetched(trainer)
    return trainer.fit_loop.epoch_loop.batch_progress.current.processed


def is_epoch_over(trainer: Any) -> bool:
    progress, fetcher = trainer.fit_loop.epoch_loop.batch_progress, trainer.fit_loop._data_fetcher
    has_trained_all = progress.current.processed == progress.current.ready
    return has_trained_all and (
        progress.is_last_batch or (fetcher.done and not getattr(fetcher, "batches", ()))
    )


def batches_restored(trainer: Any) -> int:
    """How many batches of its first epoch a starting `fit` takes to be done."""
    loop = trainer.fit_loop.epoch_loop
    count = loop.batch_progress.current
    if not loop.restarting:
        return 0
    if loop.restarted_on_train_batch_end:
        return 0 if count.processed >= trainer.num_training_batches else count.processed
    return count.completed


def has_restored_last_batch(trainer: Any) -> bool:
    return trainer.fit_loop.epoch_loop.batch_progress.is_last_batch


def makes_new_iterators(trainer: Any) -> bool:
    """Whether Lightning will, for the epoch that is starting."""
    return trainer.current_epoch > 0 and not (trainer.fit_loop.restarting or trainer.fit_loop.is_resuming)


def end_iterators(trainer: Any) -> None:
    combined = trainer.fit_loop._combined_loader
    iterators = combined._iterator
    trainer.fit_loop._data_fetcher.teardown()
    combined._iterator = (
        iterators  # It is empty now. Without it, Lightning could not clean up after an error.
    )


def make_iterators(trainer: Any, stand_ins: Mapping[int, Any]) -> None:
    """The first iterators of some loaders come from their stand-ins."""
    loaders = trainer.fit_loop._combined_loader.flattened
    originals = list(loaders)
    loaders[:] = [loader if stand_ins.get(n) is None else stand_ins[n] for n, loader in enumerate(originals)]
    try:
        iter(trainer.fit_loop._data_fetcher)
    finally:
        loaders[:] = originals
