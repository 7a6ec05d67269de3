"""Petastorm's two streaming loaders."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from petastorm_repeat._adapters.torch.base import LoopingLoader
from petastorm_repeat._adapters.torch.collate import decimal_friendly_collate
from petastorm_repeat._adapters.torch.converter import Kind, TorchConverter
from petastorm_repeat._adapters.torch.loops import Loops, batched, load, open_reader, widened_capacity
from petastorm_repeat._adapters.torch.ranks import Ranks, step_together
from petastorm_repeat._adapters.torch.values import map_nested
from petastorm_repeat._checks import whole_number
from petastorm_repeat._opening import fit_to_state, runtime_of
from petastorm_repeat._sources.foreign import AnyReader


class _StreamingLoader(LoopingLoader):
    def __init__(self, reader: AnyReader, batch_size: int, capacity: int | None, pad_value: Any) -> None:
        self.reader, self._ranks, self._pad_value = reader, Ranks(), pad_value
        self._open(batch_size, capacity)

    def _open(self, batch_size: int, capacity: int | None) -> None:
        self.batch_size = whole_number("batch_size", batch_size, minimum=1)
        self.shuffling_queue_capacity = whole_number("shuffling_queue_capacity", capacity or 0, minimum=0)
        if self._pad_value is not None and self._kind() != "tensors":
            raise ValueError("pad_value has no effect with a collate_fn or a transform_fn. Pass only one.")
        self._opened_with = self._arguments()
        runtime = open_reader(self.reader, self.batch_size)
        pipeline = batched(runtime.pipeline, self.batch_size, self.shuffling_queue_capacity)
        self._converter = TorchConverter(
            pipeline.output, self._kind(), self.batch_size, pad_value=self._pad_value
        )
        self._loops = Loops(runtime, pipeline, self._converter)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Where the latest loop stands, as values that JSON can hold.

        Args:
            consumed: None means after the last batch that the loop gave. A number means that many rows
                into the loop. Use it behind anything that reads ahead.

        Raises:
            ValueError: It cannot be told which of two loops is meant.
            NotImplementedError: The reader is not from `make_reader` or `make_batch_reader`.
        """
        loops, capacity = self._resumable_loops()
        return loops.runtime.save(loops.rest(consumed), capacity)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next loop the rest of the saved one, in its order. Later loops are whole again.

        Args:
            state: What `state_dict` returned. Or the list of all workers' states, whatever their number
                was, of which this loader takes a balanced share.

        Raises:
            ValueError: The state is damaged, or was saved with other data or options.
            NotImplementedError: The reader is not from `make_reader` or `make_batch_reader`.
        """
        fit_to_state(self.reader, state)
        loops, capacity = self._resumable_loops()
        load(loops.runtime, loops.runtime.parse(state, capacity, is_in_step=step_together(loops.runtime)))

    @abc.abstractmethod
    def _kind(self) -> Kind: ...

    def _current_loops(self) -> Loops:
        # The constructor's arguments are attributes, and programs change them between loops.
        if self._opened_with != self._arguments():
            self._open(self.batch_size, self.shuffling_queue_capacity)
        return self._loops

    def _arguments(self) -> tuple[Any, ...]:
        return self.batch_size, self._kind(), self.shuffling_queue_capacity, runtime_of(self.reader)

    def _resumable_loops(self) -> tuple[Loops, int]:
        """With the capacity, if that has widened the reader's windows."""
        loops = self._current_loops()
        if not loops.pipeline.source.is_seekable:
            raise NotImplementedError(
                f"A {type(self.reader).__name__} can only be read in sequence, so its loader has no state. "
                "Use a reader from make_reader or make_batch_reader."
            )
        return loops, widened_capacity(loops.runtime, loops.pipeline, self.shuffling_queue_capacity)


class DataLoader(_StreamingLoader):
    """Batches of `batch_size` rows from either kind of reader, as dicts of tensors.

    Every loop is `reader.num_epochs` whole, exact passes, whatever became of earlier loops, and only its
    last batch may be short. `len()` is exact, or a TypeError where only reading would tell.

    Args:
        reader: One of this package's readers, or any iterator of named tuples with a `schema`.
        batch_size: The rows in each batch.
        collate_fn: Makes a batch of a list of row dicts, in the loop's own thread. The default is much
            faster than a function of your own, since it works on whole columns.
        shuffling_queue_capacity: How many rows are shuffled at once, in one epoch, by the reader's seed.
        pad_value: Pads lists of numbers to each batch's longest. A dict gives each column its own value.

    Raises:
        TypeError: `reader` is not a reader.
        ValueError: Another argument is not valid.
    """

    def __init__(
        self,
        reader: AnyReader,
        batch_size: int = 1,
        collate_fn: Callable[[list[Any]], Any] = decimal_friendly_collate,
        shuffling_queue_capacity: int = 0,
        *,
        pad_value: float | Mapping[str, float] | None = None,
    ) -> None:
        self.collate_fn = checked_function("collate_fn", collate_fn, decimal_friendly_collate)
        super().__init__(reader, batch_size, shuffling_queue_capacity, pad_value)

    def _finish(self, batch: Any) -> Any:
        return self.collate_fn(batch) if self._converter.kind == "rows" else batch

    def _kind(self) -> Kind:
        return "tensors" if self.collate_fn is decimal_friendly_collate else "rows"


class BatchedDataLoader(_StreamingLoader):
    """Like `DataLoader`, with `transform_fn` in place of a collate function.

    Args:
        reader: One of this package's readers, or any iterator of named tuples with a `schema`.
        batch_size: The rows in each batch.
        transform_fn: Gets each column of a batch as a NumPy array, in the loop's own thread. None makes
            tensors.
        shuffling_queue_capacity: How many rows are shuffled at once, in one epoch, by the reader's seed.
        pad_value: Pads lists of numbers to each batch's longest. A dict gives each column its own value.

    Raises:
        TypeError: `reader` is not a reader.
        ValueError: Another argument is not valid.
    """

    def __init__(
        self,
        reader: AnyReader,
        batch_size: int = 1,
        transform_fn: Callable[[np.ndarray], Any] | None = None,
        shuffling_queue_capacity: int = 0,
        *,
        pad_value: float | Mapping[str, float] | None = None,
    ) -> None:
        self.transform_fn = checked_function("transform_fn", transform_fn, torch.as_tensor)
        super().__init__(reader, batch_size, shuffling_queue_capacity, pad_value)

    def _finish(self, batch: Any) -> Any:
        return map_nested(self.transform_fn, batch) if self._converter.kind == "arrays" else batch

    def _kind(self) -> Kind:
        return kind_for(self.transform_fn)


def kind_for(transform_fn: Callable[[Any], Any]) -> Kind:
    return "tensors" if transform_fn is torch.as_tensor else "arrays"


def checked_function(name: str, function: Any, default: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if function is not None and not callable(function):
        raise ValueError(f"{name} must be a function or None, but got {function!r}.")
    return default if function is None else function
