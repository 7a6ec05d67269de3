"""What the loaders share."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from petastorm_repeat._adapters.torch.callers import lightning_calls
from petastorm_repeat._adapters.torch.loops import (
    Loops,
    load,
    loop_length,
)
from petastorm_repeat._adapters.torch.ranks import place_in_process_group, warn_if_unsharded
from petastorm_repeat._order.state import State

Loader = TypeVar("Loader", bound="LoaderBase")

# It keeps that last length for all later epochs, and counts the steps before its checkpoint itself.
_LIGHTNINGS_RESUME = ("len", "load", "iter", "len")


class Sampler(NamedTuple):
    set_epoch: Callable[[int], None]


class LoaderBase:
    """What the loaders share. As a context manager, a loader stops its reader at the end."""

    reader: Any
    batch_sampler = None  # Lightning takes a loader that has a `sampler` to have this too.

    def __bool__(self) -> bool:
        return True

    def __enter__(self: Loader) -> Loader:
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self.reader.stop()
        self.reader.join()
        if hasattr(self.reader, "cleanup_cache"):
            self.reader.cleanup_cache()


class ReaderLoader(LoaderBase, abc.ABC):
    """A loader of Petastorm's, whose length is that of its next loop."""

    _calls: tuple[str, ...] = ()  # the latest few since a batch was asked for

    def __len__(self) -> int:
        """The number of batches in the next loop. A TypeError where only reading would tell."""
        loops = self._current_loops()
        self._note("len")
        if self._calls != _LIGHTNINGS_RESUME:
            return loop_length(loops.runtime, loops.pipeline, whole=lightning_calls())
        if loops.runtime.clock.loaded and not loop_length(loops.runtime, loops.pipeline):
            list(loops)  # Lightning will not ask for a rest of nothing, so the next epoch would get it.
        return loop_length(loops.runtime, loops.pipeline, whole=True)

    def __iter__(self) -> Iterator[Any]:
        self._note("iter")
        return self._batches()

    @property
    def sampler(self) -> Sampler:
        """Lightning tells a loader the epoch through `loader.sampler.set_epoch`."""
        return Sampler(self._current_loops().follow_trainer)

    def _batches(self) -> Iterator[Any]:
        self._calls, loops = (), self._current_loops()
        warn_if_unsharded(loops.runtime, place_in_process_group()[1])
        for batch in loops:
            yield self._finish(batch)

    def _load(self, state: State) -> None:
        load(self._current_loops().runtime, state)
        self._note("load")

    def _note(self, call: str) -> None:
        if self._calls[-1:] != (call,):
            self._calls = (*self._calls[-3:], call)

    @abc.abstractmethod
    def _current_loops(self) -> Loops: ...

    @abc.abstractmethod
    def _finish(self, batch: Any) -> Any:
        """What becomes of a loop's element in the loop's own thread."""
