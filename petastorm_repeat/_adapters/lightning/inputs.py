"""One of the loaders that Lightning was given, with those of ours that it is or holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch

from petastorm_repeat._adapters.torch.base import LoopingLoader, loops_of, ranks_of
from petastorm_repeat._adapters.torch.dataset import ReaderDataset
from petastorm_repeat._adapters.torch.loop import Loop
from petastorm_repeat._adapters.torch.parquet_loader import ParquetLoader
from petastorm_repeat._adapters.torch.ranks import check_replicas
from petastorm_repeat._formats.fingerprints import WEIGHTS, digest
from petastorm_repeat._formats.reader_state import VERSION
from petastorm_repeat._opening import runtime_of
from petastorm_repeat._order.global_state import reweighted
from petastorm_repeat._order.maps.mixture import Quotas
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.runtime import Runtime

Ours = LoopingLoader | ReaderDataset
_DEEPEST = 3


class Input:
    """It resumes from a state if its batches are those of one loader of ours, or if its own is right.

    Anything else is read again from the start of its epoch, and the batches that were done are dropped.
    """

    def __init__(self, outer: Any):
        self.outer = outer
        found = {id(each): each for each in _ours_in(outer, _DEEPEST)}.values()
        self.ours = [each for each in found if _runtime(each).pipeline.source.is_seekable]
        is_one_loader = len(self.ours) == 1 and isinstance(self.ours[0], LoopingLoader)
        self._loader: Any = self.ours[0] if is_one_loader else None
        self._loop: Loop | None = None  # of that loader, from which Lightning has fetched last
        self._start: State | None = None  # of that loop
        self._batches_before = 0  # that the loader had given, less those that Lightning had fetched
        self._is_one_for_one = is_one_loader

    def check_ranks(self, strategy: Any) -> None:
        replicas = (getattr(strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas")
        for each in self.ours:
            if isinstance(each, ParquetLoader) and each.options.place is None and replicas is not None:
                check_replicas("The strategy", replicas, each.num_ranks)
            ranks_of(each).compare(runtime_of(getattr(each, "reader", each)) or _runtime(each))
            ranks_of(each).check_training()

    def start_epoch(
        self, number: int, place: dict[str, Any] | None = None, *, keeps_state: bool = False
    ) -> None:
        """The `place` of an earlier run gives the seed, and where a mixture's sources stand."""
        self._is_one_for_one = self._loader is not None
        origins = (
            place["origins"] if place and len(place["origins"]) == len(self.ours) else [None] * len(self.ours)
        )
        for runtime, origin in zip(map(_runtime, self.ours), origins, strict=True):
            if keeps_state and runtime.clock.loaded is not None:
                continue
            state, order = runtime.clock.at_epoch(runtime.first_epoch_of(number), 0), runtime.pipeline.order
            if origin and runtime.clock.given_seed is None and order.shard.count == 1:
                state = replace(state, seed=origin["seed"])
            if origin and origin["quotas"] and origin["rows"] == _rows_digest(runtime):
                state = reweighted(order, replace(state, quotas=Quotas(*map(tuple, origin["quotas"]))))
            runtime.set(state, resume=False)

    def resume(self, number: int, done: int, place: dict[str, Any] | None, state: Any) -> Any:
        """Resumes inside an epoch. Returns a stand-in for the loader, if it has to be read from the start.

        `state` is what Lightning itself has saved of the loader, if anything.
        """
        if place is None and state is None and self.ours:
            raise _cannot_resume("holds no place of this loader")
        if place is not None and place["step_rows"] != self._step_rows():
            raise _cannot_resume(
                f"has steps of {place['step_rows']} rows over all ranks, and this run has {self._step_rows()}"
            )
        if place is None or place["state"] is not None or place["has_own_state"]:
            if state is not None:
                self.outer.load_state_dict(state)
            if place and place["state"] is not None:
                self._loader.load_state_dict(place["state"])
            return None
        self.start_epoch(number, place)
        if place["origins"] != self._origins():
            raise _cannot_resume(
                "is of a loader that must be read again from the start of that epoch, which needs the same "
                "data, options and number of ranks, and on several ranks a seed"
            )
        self._is_one_for_one = False
        return Skipping(self.outer, done)

    def follow(self, fetched: int, ahead: Callable[[], int]) -> None:
        """Starts to track the loader, just before Lightning makes its iterator, `fetched` batches in."""
        self._loop = None
        if self._loader is not None:
            loops = loops_of(self._loader)
            self._start, self._batches_before = loops.upcoming().state, loops.batches - fetched
            loops.place_of_trainer = partial(self._state, ahead)

    def note_batch(self, fetched: int) -> None:
        """Notes which loop Lightning trains on, since the loader may serve validation or a peek too."""
        if self._loader is not None:
            loops = loops_of(self._loader)
            self._loop = loops.latest
            self._is_one_for_one &= (
                self._loader is self.outer or loops.batches - self._batches_before == fetched
            )

    def release(self) -> None:
        if self._loader is not None:
            loops_of(self._loader).place_of_trainer = None

    def place(self, ahead: Callable[[], int]) -> dict[str, Any]:
        state = None
        if self._is_one_for_one:
            loops = loops_of(self._loader)
            before, loops.place_of_trainer = loops.place_of_trainer, partial(self._state, ahead)
            try:
                state = self._loader.state_dict()
            finally:
                loops.place_of_trainer = before
        is_stateful = isinstance(self.outer, torch.utils.data.DataLoader) and hasattr(
            self.outer, "state_dict"
        )
        return {
            "state": state,
            "has_own_state": is_stateful and not ahead(),
            "step_rows": self._step_rows(),
            "origins": self._origins(),
        }

    def _state(self, ahead: Callable[[], int]) -> State:
        assert self._start is not None
        return self._start if self._loop is None else self._loop.rest_before(ahead() * self._is_one_for_one)

    def _step_rows(self) -> list[int]:
        sizes = (
            getattr(each, "batch_size", None) or getattr(self.outer, "batch_size", None) for each in self.ours
        )
        return [
            (size or 1) * _runtime(each).pipeline.order.shard.count
            for each, size in zip(self.ours, sizes, strict=True)
        ]

    def _origins(self) -> list[dict[str, Any]]:
        """All that the order of an epoch follows from."""
        origins = []
        for runtime in map(_runtime, self.ours):
            state = runtime.clock.upcoming(0)
            quotas = runtime.pipeline.order.quotas(state)
            origins.append(
                {
                    "seed": state.seed,
                    "quotas": quotas and list(map(list, quotas)),
                    "rows": _rows_digest(runtime),
                    "shards": runtime.pipeline.order.shard.count,
                    "workers": getattr(self.outer, "num_workers", 0),
                }
            )
        return origins


class Skipping:
    """A loader without its first `batches`. With None it gives no batch at all."""

    def __init__(self, loader: Any, batches: int | None):
        self._loader, self._batches = loader, batches

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if self._batches is None:
            return iter(())
        batches = iter(self._loader)
        if (skipped := sum(1 for _ in islice(batches, self._batches))) < self._batches:
            raise _cannot_resume(f"has done {self._batches} batches of it, but a loader ends after {skipped}")
        return batches


def _ours_in(value: Any, depth: int) -> Iterator[Ours]:
    if isinstance(value, LoopingLoader | ReaderDataset):
        yield value
    elif depth and hasattr(type(value), "__iter__") and not isinstance(value, torch.nn.Module):
        if isinstance(value, dict):
            value = list(islice(value.values(), 100))
        parts = (
            value[:100] if isinstance(value, list | tuple) else list(getattr(value, "__dict__", {}).values())
        )
        for part in parts:
            yield from _ours_in(part, depth - 1)


def _runtime(ours: Ours) -> Runtime:
    runtime = loops_of(ours).runtime if isinstance(ours, LoopingLoader) else runtime_of(ours)
    assert runtime is not None
    return runtime


def _rows_digest(runtime: Runtime) -> str:
    described = {} if runtime.describe is None else runtime.describe(VERSION)
    return digest(repr({name: each for name, each in described.items() if name != WEIGHTS}))


def _cannot_resume(problem: str) -> ValueError:
    return ValueError(
        f"The checkpoint lies inside an epoch, and {problem}. Resume as that run was set up, or from a "
        "checkpoint of the end of an epoch."
    )
