"""Refuses each of Trainer's arguments that a loader would not follow, by name."""

from __future__ import annotations

import inspect
from typing import Any

from petastorm_repeat._adapters.torch.parquet_loader import ParquetLoader
from petastorm_repeat._adapters.torch.ranks import check_replicas
from petastorm_repeat._columns.conversion.flat import ADDED
from petastorm_repeat._schema.pack import POSITIONS, SEGMENTS, Pack


def check_training(loader: ParquetLoader, trainer: Any, batch_size: int, replicas: int) -> None:
    args, options = trainer.args, loader.options
    strategy = getattr(args, "train_sampling_strategy", "random")
    strategy = "group_by_length" if getattr(args, "group_by_length", False) else strategy
    follows = {"random": True, "sequential": not options.shuffle, "group_by_length": bool(options.bucket_by)}
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if getattr(parallelism, "sp_size", 1) > 1:
        raise ValueError(
            "Sequence parallelism (sp_size) makes several steps of each batch, so the loader's place could "
            "not be saved. Use cp_size, or leave it out."
        )
    check_replicas("Trainer", replicas, loader.num_ranks)
    if args.accelerator_config.split_batches and replicas > 1:
        raise ValueError(
            "split_batches would have the ranks share one batch, but the loader makes each rank's own. Leave "
            "it out, and divide the batch size."
        )
    if loader.batch_size != batch_size:
        raise ValueError(
            f"Trainer expects {batch_size} rows on each rank, but the loader gives {loader.batch_size}. Make "
            "its batch_size equal args.train_batch_size."
        )
    if args.dataloader_drop_last and not options.drop_last:
        raise _no_effect("dataloader_drop_last", "drop_last=True")
    if args.data_seed not in (None, loader.reader.seed):
        raise _no_effect("data_seed", f"seed={args.data_seed}")
    if not follows.get(strategy):
        remedy = "shuffle=False for 'sequential', or bucket_by for 'group_by_length'"
        raise _no_effect(f"the sampling strategy {strategy!r}", remedy)


def check_packs(pack: Pack, batch_size: int, model: Any, has_collator: bool) -> None:
    """Refuses what would let a pack's documents attend to each other."""
    if has_collator:
        raise ValueError(
            "A Pack makes the batches and their labels, so a data_collator has no use. Leave it out."
        )
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None) or ""
    if "flash" in attention and batch_size > 1 and not pack.flatten:
        raise ValueError(
            f"{attention} keeps documents apart only in a batch of one row, but batch_size is {batch_size}. "
            "Pass flatten=True to the Pack."
        )


def pack_arguments(model: Any) -> set[str]:
    """What the model takes of the arguments that keep documents apart."""
    parameters = inspect.signature(model.forward).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return {POSITIONS, "use_cache"}
    if not parameters.keys() & {POSITIONS, SEGMENTS, *ADDED}:
        raise ValueError(
            f"A model needs {POSITIONS} or {SEGMENTS} to keep a pack's documents apart, but its forward "
            f"takes only {list(parameters)}. Add one of them."
        )
    return set(parameters)


def _no_effect(argument: str, remedy: str) -> ValueError:
    return ValueError(
        f"The loader makes the batches, so {argument} would have no effect. Leave it out, or give "
        f"make_parquet_loader {remedy}."
    )
