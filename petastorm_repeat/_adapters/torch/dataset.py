"""A reader as a PyTorch dataset."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from petastorm_repeat._adapters.torch.callers import objects_calling
from petastorm_repeat._adapters.torch.dataset_loop import DatasetLoop, Process
from petastorm_repeat._adapters.torch.loops import (
    batched,
    in_storage_order,
    load,
    loop_length,
    widened_capacity,
)
from petastorm_repeat._adapters.torch.ranks import (
    Ranks,
    check_accelerate,
    check_not_filled,
    step_together,
    when_trained_on,
)
from petastorm_repeat._agreement import place_in_process_group
from petastorm_repeat._checks import optional_whole_number, whole_number
from petastorm_repeat._opening import fit_to_state, runtime_of
from petastorm_repeat._order.maps.shards import Part, part_bounds
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.pipeline import Pipeline
from petastorm_repeat._runtime.runtime import Runtime, StateDict
from petastorm_repeat._sources.foreign import AnyReader

_ROWS_AT_ONCE = 32


class ReaderDataset(IterableDataset):
    """A reader's rows for `torch.utils.data.DataLoader`, divided among that loader's workers.

    Every loop is exact, and is a new epoch, with any number of workers, forked or spawned, persistent or
    not. Each worker reads only its own rows. If the reader has a loaded state, the first loop is its rest.
    torchdata's `StatefulDataLoader` saves and restores its place.

    Args:
        reader: A reader from `make_reader` or `make_batch_reader`.
        batch_size: None makes each element a row's dict. A number makes it a dict of tensors of that many
            rows, which is much faster; the DataLoader's own `batch_size` must then be None.
        shuffling_queue_capacity: How many rows are shuffled at once in each worker.

    Raises:
        TypeError: `reader` is another kind of reader.
        ValueError: Another argument is not valid.

    Attributes:
        batch_size: As it was given.
    """

    def __init__(
        self, reader: AnyReader, batch_size: int | None = None, shuffling_queue_capacity: int = 0
    ) -> None:
        if runtime_of(reader) is None:
            raise TypeError(
                "ReaderDataset needs a reader from make_reader or make_batch_reader, whose rows can be "
                f"divided, but got {reader!r}. Use this package's DataLoader for other readers."
            )
        self._reader: Any = reader
        self.batch_size = optional_whole_number("batch_size", batch_size, minimum=1)
        self._capacity = whole_number("shuffling_queue_capacity", shuffling_queue_capacity, minimum=0)
        self._loops_in_worker, self._ranks, self._is_shuffled = 0, Ranks(), True
        # What the main process has seen, which spawned workers cannot see for themselves.
        self._rank_count, self._is_divided, self._has_gradients = 1, False, True
        self._latest: DatasetLoop | None = None
        self._own_in_worker: State | None = None
        self._share()

    def __getstate__(self) -> dict[str, Any]:
        self._share()
        seen = {"_rank_count": self._count_ranks(), "_has_gradients": torch.is_grad_enabled()}
        return {**vars(self), "_latest": None, **seen}

    def __len__(self) -> int:
        """The number of elements in a whole loop, over all workers. A TypeError where it is not known."""
        self._share()
        pipeline = self._pipeline if self.batch_size else replace(self._pipeline, batch=None)
        length = loop_length(pipeline, self._runtime.clock.upcoming(pipeline.passes))
        if not self.batch_size:
            _check_short_batches(length)
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        info, worker = get_worker_info(), Process()
        if info is not None:
            # Counted here, since every worker gets this call for every loop, even one that is never read.
            self._loops_in_worker += 1
            self._runtime.pool.meter.enter_worker(info.id)
            own, self._own_in_worker = self._own_in_worker, None
            worker = Process(info.id, info.num_workers, (info.seed - info.id, self._loops_in_worker), own)
        if worker.number == 0:
            self._check_accelerate()
            # A worker process cannot see the optimizer.
            if info and not self._is_divided and self._has_gradients and torch.is_grad_enabled():
                self._ranks.check_training()
        self._latest = DatasetLoop(self._runtime, self._pipeline, worker, gives_rows=not self.batch_size)
        elements = self._latest.elements()
        if info is not None:
            return elements
        if not self._is_divided:
            return self._ranks.check_loop(self._runtime, elements)
        rows, wrappers = self._reader.num_rows, objects_calling("accelerate")
        count = rows and -(-rows // (self.batch_size or 1))
        return when_trained_on(
            elements, partial(check_not_filled, wrappers, rows, count, self._count_ranks())
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop, in persistent workers too.

        A loaded state of that same epoch is kept, and one of an earlier epoch is forgotten.

        Args:
            epoch: The epoch's number, from 0.

        Raises:
            ValueError: A loaded state lies inside a later epoch. Or the reader is sharded among the ranks,
                and accelerate would divide it again.
        """
        self._check_accelerate()
        self._share()
        loaded = self._runtime.clock.loaded
        if (
            loaded
            and loaded.remaining
            and not self._runtime.loaded_in(epoch)
            and epoch < loaded.opening_epoch
        ):
            raise ValueError(
                f"set_epoch({epoch}) would discard the loaded rest of epoch {loaded.opening_epoch}. To "
                "resume it, begin with that epoch's number, on accelerate's loader too if there is one. To "
                "go back, call reader.reset() first."
            )
        self._reader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the latest loop stands in this process, as values that JSON can hold.

        Raises:
            ValueError: That loop ran in worker processes, and this is not one of them.
        """
        runtime, latest, is_worker = self._runtime, self._latest, get_worker_info() is not None
        if runtime.clock.ran_in_workers and not is_worker:
            raise ValueError(
                "state_dict() cannot see into the worker processes that made the latest loop. Use "
                "torchdata's StatefulDataLoader, and save its state. Between epochs, call "
                "set_epoch(next_epoch) first."
            )
        if latest and (is_worker or (latest.has_begun and latest.generation == runtime.clock.generation)):
            return runtime.save(latest.rest(), self._widened)
        return runtime.save(
            runtime.clock.loaded or runtime.clock.upcoming(self._pipeline.passes), self._widened
        )

    def load_state_dict(self, state: StateDict | Sequence[StateDict]) -> None:
        """Make the next loop the rest of the saved one. A reader with no seed takes the state's.

        Args:
            state: What `state_dict` returned. Or the list of all ranks' states, whatever their number was,
                of which this dataset takes a balanced share.

        Raises:
            ValueError: The state is damaged, or was saved with other data or options.
        """
        fit_to_state(self._reader, state)
        self._share()
        rest = self._runtime.parse(state, self._widened, is_in_step=step_together(self._runtime))
        if get_worker_info() is None:
            load(self._runtime, rest)
        else:
            self._own_in_worker = replace(rest, has_ended=False)

    @property
    def _runtime(self) -> Runtime:
        runtime = runtime_of(self._reader)
        assert runtime is not None
        return runtime

    @property
    def _pipeline(self) -> Pipeline:
        pipeline = batched(self._runtime.pipeline, self.batch_size or _ROWS_AT_ONCE, self._capacity)
        return pipeline if self._is_shuffled else in_storage_order(pipeline)

    @property
    def _widened(self) -> int:
        return widened_capacity(self._runtime, self._pipeline, self._capacity)

    def _share(self) -> None:
        """With the worker processes to come, which cannot reach the other ranks."""
        self._runtime.clock.share_with_workers()
        self._runtime.pool.meter.share_with_workers()
        self._ranks.compare(self._runtime)

    def _count_ranks(self) -> int:
        return max(self._rank_count, place_in_process_group()[1])

    def _check_accelerate(self) -> None:
        self._is_divided |= check_accelerate(self._runtime, self._pipeline.order, self._count_ranks())


def unshuffled(dataset: ReaderDataset) -> ReaderDataset:
    """The same rows in the order of storage."""
    twin = copy.copy(dataset)
    twin._is_shuffled = False  # noqa: SLF001
    return twin


def _check_short_batches(rows: int) -> None:
    """PyTorch's loader divides our length by its batch size, as if only the last batch could be short."""
    loader = next((each for each in objects_calling("torch") if isinstance(each, DataLoader)), None)
    if loader is None or not loader.batch_size:
        return
    workers, size = max(loader.num_workers, 1), loader.batch_size
    bounds = [part_bounds(rows, Part(number, workers, _ROWS_AT_ONCE)) for number in range(workers)]
    up = 0 if loader.drop_last else size - 1
    if sum((stop - start + up) // size for start, stop in bounds) != (rows + up) // size:
        # A trainer takes a TypeError for "no length", and then reads to the end.
        raise TypeError(
            f"Several of this DataLoader's {workers} workers end on a short batch, so it cannot tell its "
            f"length. Pass batch_size={size} to the ReaderDataset, and batch_size=None to the DataLoader."
        )
