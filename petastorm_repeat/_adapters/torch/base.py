"""What the loaders share."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from petastorm_repeat._adapters.torch.loops import Loops, loop_length
from petastorm_repeat._adapters.torch.ranks import Ranks
from petastorm_repeat._checks import whole_number
from petastorm_repeat._opening import runtime_of

Loader = TypeVar("Loader", bound="LoaderBase")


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


class LoopingLoader(LoaderBase, abc.ABC):
    """A loader of this package."""

    batch_size: int
    _ranks: Ranks

    def __len__(self) -> int:
        """The number of batches in a whole loop. A TypeError where only reading would tell."""
        loops = self._current_loops()
        return loop_length(loops.pipeline, loops.runtime.clock.upcoming(loops.pipeline.passes))

    def __iter__(self) -> Iterator[Any]:
        loops = self._current_loops()
        batches = loops.run()
        if (runtime := runtime_of(self.reader)) is not None:
            batches = self._ranks.check_loop(runtime, batches)
        for number, batch in enumerate(batches):
            if number == 1:
                self._ranks.check_loads()
            yield self._finish(batch)

    @property
    def batches_left(self) -> int:
        """The number of batches in the next loop: a whole loop's, or those that a loaded state has left."""
        loops = self._current_loops()
        return loop_length(loops.pipeline, loops.upcoming().state)

    @property
    def sampler(self) -> Sampler:
        """Trainers number their loops through `loader.sampler.set_epoch`. It keeps a state of that loop."""
        return Sampler(self._number_loop)

    def _number_loop(self, number: int) -> None:
        loops = self._current_loops()
        if loops.place_of_trainer is None and loops.pipeline.source.is_seekable:
            loops.runtime.set_epoch(loops.runtime.first_epoch_of(whole_number("epoch", number, minimum=0)))

    def _finish(self, batch: Any) -> Any:
        """What becomes of a loop's element in the loop's own thread."""
        return batch

    @abc.abstractmethod
    def _current_loops(self) -> Loops: ...


def loops_of(loader: LoopingLoader) -> Loops:
    """For trainers' adapters."""
    return loader._current_loops()  # noqa: SLF001


def ranks_of(loader: Any) -> Ranks:
    """Of a loader or a ReaderDataset, for trainers' adapters."""
    return loader._ranks  # noqa: SLF001
