"""Checks that the ranks of a job get each row once between them, whoever divides the rows."""

from __future__ import annotations

import torch.distributed

from petastorm_repeat._adapters.torch.callers import objects_calling
from petastorm_repeat._checks import warn_caller
from petastorm_repeat._runtime.runtime import Runtime

_FIRST_RANK_READS, _EVERY_RANK_READS = "DataLoaderDispatcher", "IterableDatasetShard"


def place_in_process_group() -> tuple[int, int]:
    """The rank, and the number of ranks."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def warn_if_unsharded(runtime: Runtime, ranks: int) -> None:
    if ranks > 1 and not runtime.pipeline.order.shard.is_given:
        warn_caller(
            f"torch.distributed has {ranks} ranks, but this reader is not sharded, so each rank gets all of "
            "its rows. Use make_parquet_loader, or give the reader cur_shard and shard_count. If each rank "
            "should read it all, pass cur_shard=0 and shard_count=1."
        )


def check_accelerate(runtime: Runtime, ranks: int) -> bool:
    """Whether accelerate, which is also behind Hugging Face's Trainer, divides a dataset among the ranks."""
    wrappers, order = objects_calling("accelerate"), runtime.pipeline.order
    kinds = {type(wrapper).__name__ for wrapper in wrappers}
    divides = ranks > 1 and bool(kinds & {_FIRST_RANK_READS, _EVERY_RANK_READS})
    if divides and order.shard.count > 1:
        problem = (
            f"The reader is shard {order.shard.index} of {order.shard.count}, and accelerate divides it "
            f"again among {ranks} ranks, so rows of the dataset are never trained on. Leave out cur_shard "
            "and shard_count, or use make_parquet_loader with petastorm_repeat.accelerate.prepare_loader "
            "or petastorm_repeat.transformers.Trainer."
        )
        if order.shard.count == ranks:
            raise ValueError(problem)
        warn_caller(problem)  # It may be meant as a sample.
    skips = any(vars(wrapper).get("skip_batches") for wrapper in wrappers)
    if (skips or _EVERY_RANK_READS in kinds) and order.shuffle.is_random and runtime.clock.given_seed is None:
        warn_caller(
            "accelerate skips the rows that another rank or an earlier run has had, but the reader has no "
            "seed, so their orders differ, and rows are lost and repeated. Give the reader a seed."
        )
    return divides
