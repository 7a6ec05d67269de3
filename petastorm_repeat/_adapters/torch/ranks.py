"""Checks that the ranks of a job get each row once between them, whoever divides the rows."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from petastorm_repeat._adapters.torch.callers import objects_calling
from petastorm_repeat._agreement import Agreement, place_in_process_group
from petastorm_repeat._formats.reader_state import VERSION
from petastorm_repeat._order.order import Order
from petastorm_repeat._runtime.runtime import Runtime

_FIRST_RANK_READS, _EVERY_RANK_READS = "DataLoaderDispatcher", "IterableDatasetShard"
_HAS_LOADED = "has loaded a state"
# These change the order of a plain shard, and not which rows it has.
_OWN_OPTIONS = ("shuffle", "file_shuffle", "num_epochs", "drop_final_batch", "seed", "the sources' seeds")


class Ranks:
    """One loader's dealings with those of the other ranks."""

    def __init__(self) -> None:
        self.agreement, self._has_compared, self._has_loaded = Agreement(), False, False
        self.is_read_twice = False  # Another rank has the same reader, and neither is sharded.

    def compare(self, runtime: Runtime, **options: Any) -> None:
        """Raises if a rank that shares the epoch has opened something else."""
        shard, ranks = runtime.pipeline.order.shard, place_in_process_group()[1]
        if ranks == 1 or runtime.describe is None:
            return
        if not shard.is_given or (shard.count == ranks and not self._has_compared):
            described = {**runtime.describe(VERSION), "seed": runtime.clock.given_seed, **options}
            of_rows = {name: each for name, each in described.items() if not name.startswith(_OWN_OPTIONS)}
            if shard.is_given:
                seed = {"seed": described["seed"]} if shard.each_epoch else {}
                self.agreement.compare(described if shard.virtual else of_rows | seed, shard.index)
                self._has_compared = True
            else:
                self.is_read_twice = self.agreement.is_second_to_read(of_rows)
        self.agreement.check()

    def note_load(self) -> None:
        """Withdraws what this rank has told the others about loading a state, since that has now changed."""
        self._has_loaded = True
        self.agreement.exchange(_HAS_LOADED, None)

    def check_loads(self) -> None:
        """Raises if only some ranks have loaded a state. Call it after a step, when all have had the time."""
        if self._has_compared:
            for other, theirs in self.agreement.exchange(_HAS_LOADED, self._has_loaded).items():
                if theirs not in (None, self._has_loaded):
                    self.agreement.refuse(
                        f"The ranks share one epoch, but of the ranks {other} and "
                        f"{place_in_process_group()[0]} only one has loaded a state. Call load_state_dict() "
                        "on every rank."
                    )

    def check_training(self) -> None:
        """Every rank may well evaluate on all rows, but not train on them unasked."""
        if self.is_read_twice:
            self.agreement.refuse(
                "Several ranks of torch.distributed read this data, but the reader is not sharded, so each "
                "row comes once on every rank. Give make_parquet_loader the location, or give each reader "
                "cur_shard and shard_count, in a mixture too. "
                "If each rank should read it all, pass cur_shard=0 and shard_count=1."
            )

    def check_loop(self, runtime: Runtime, elements: Iterator[Any]) -> Iterator[Any]:
        self.compare(runtime)
        return when_trained_on(elements, self.check_training) if self.is_read_twice else elements


def when_trained_on(elements: Iterator[Any], call: Callable[[], None]) -> Generator[Any, None, None]:
    """Makes the call if an optimizer steps between two elements, which tells training from evaluation."""
    stepped: set[int] = set()
    with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.add(id(optimizer))):
        for element in elements:
            if stepped and torch.is_grad_enabled():
                call()
            stepped.clear()
            yield element


def step_together(runtime: Runtime) -> bool:
    """Whether the shards are the ranks of a process group, so that one's place tells the others'."""
    return 1 < runtime.pipeline.order.shard.count <= place_in_process_group()[1]


def check_accelerate(runtime: Runtime, order: Order, ranks: int) -> bool:
    """Whether accelerate, which is also behind Hugging Face's Trainer, divides a dataset among the ranks."""
    wrappers = objects_calling("accelerate")
    kinds = {type(wrapper).__name__ for wrapper in wrappers}
    divides = ranks > 1 and bool(kinds & {_FIRST_RANK_READS, _EVERY_RANK_READS})
    if divides and order.shard.count == ranks:
        raise ValueError(
            f"The reader is shard {order.shard.index} of {order.shard.count}, and accelerate divides it "
            f"again among {ranks} ranks, so rows of the dataset are never trained on. Leave out cur_shard "
            "and shard_count, or use make_parquet_loader with petastorm_repeat.accelerate.prepare_loader "
            "or petastorm_repeat.transformers.Trainer."
        )
    skips = any(vars(wrapper).get("skip_batches") for wrapper in wrappers)
    if (skips or _EVERY_RANK_READS in kinds) and order.shuffle.is_random and runtime.clock.given_seed is None:
        raise ValueError(
            "accelerate skips the rows that another rank or an earlier run has had, but the reader has no "
            "seed, so their orders differ, and rows would be lost and repeated. Give the reader a seed."
        )
    return divides


def check_replicas(trainer: str, replicas: int, loader_ranks: int) -> None:
    """Ranks that share one copy of the model, as in tensor parallelism, must get the same rows."""
    if replicas != loader_ranks:
        raise ValueError(
            f"{trainer} has {replicas} copies of the model, each on rows of its own, but the loader divides "
            f"the rows among {loader_ranks}. Pass the data-parallel rank and size as cur_shard and "
            "shard_count: to make_parquet_loader, or to a mixture's readers."
        )


def check_not_filled(wrappers: list[Any], rows: int | None, elements: int | None, ranks: int) -> None:
    """Checks a dataset that accelerate divides for training. Evaluation leaves repeated rows out itself."""
    remedy = "with petastorm_repeat.accelerate.prepare_loader, or give PyTorch's DataLoader drop_last=True"
    for each in wrappers:
        if (kind := type(each).__name__) == _FIRST_RANK_READS and not each._drop_last:  # noqa: SLF001
            check_whole_steps("accelerate", rows, ranks, remedy)
        elif kind == _EVERY_RANK_READS and not each.drop_last:
            step = each.batch_size * (1 if each.split_batches else ranks)
            check_whole_steps("accelerate", elements, step, remedy)


def check_whole_steps(trainer: str, count: int | None, step: int, remedy: str) -> None:
    if count and count % step:
        raise ValueError(
            f"{trainer} fills an epoch's last step with rows that it has used already, since {count} is no "
            f"multiple of {step}. Use make_parquet_loader {remedy}."
        )
