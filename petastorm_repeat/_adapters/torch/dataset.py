"""A reader as a PyTorch dataset."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from petastorm_repeat._adapters.torch.callers import lightning_calls, objects_calling, shares_one_state
from petastorm_repeat._adapters.torch.dataset_loop import DatasetLoop, Worker
from petastorm_repeat._adapters.torch.loops import batched, load, loop_length, widened_capacity
from petastorm_repeat._adapters.torch.ranks import check_accelerate, place_in_process_group, warn_if_unsharded
from petastorm_repeat._checks import optional_whole_number, warn_caller, whole_number
from petastorm_repeat._opening import runtime_of
from petastorm_repeat._order.shards import Part, part_bounds
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.runtime import StateDict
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
        shuffling_queue_capacity: How many rows are mixed at once in each worker.

    Raises:
        TypeError: `reader` is another kind of reader.
        ValueError: Another argument is not valid.
    """

    def __init__(
        self, reader: AnyReader, batch_size: int | None = None, shuffling_queue_capacity: int = 0
    ) -> None:
        if (runtime := runtime_of(reader)) is None:
            raise TypeError(
                "ReaderDataset needs a reader from make_reader or make_batch_reader, whose rows can be "
                f"divided, but got {reader!r}. Use this package's DataLoader for other readers."
            )
        self._reader: Any = reader
        self._runtime, self._batch_size = runtime, optional_whole_number("batch_size", batch_size, minimum=1)
        capacity = whole_number("shuffling_queue_capacity", shuffling_queue_capacity, minimum=0)
        self._pipeline = batched(runtime.pipeline, self._batch_size or _ROWS_AT_ONCE, capacity)
        self._workers = runtime.clock.share_with_workers()
        runtime.pool.meter.share_with_workers()
        self._capacity = widened_capacity(runtime, self._pipeline, capacity)
        self._loops_in_worker = 0
        # What has been seen of the trainer, which worker processes cannot see for themselves.
        self._ranks, self._is_divided, self._is_under_lightning = 1, False, False
        self._latest: DatasetLoop | None = None
        self._loaded: State | None = None  # by this dataset, rather than by its reader
        self._own_in_worker: State | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker is in no process group."""
        return {**vars(self), "_latest": None, "_ranks": self._count_ranks()}

    def __len__(self) -> int:
        """The number of elements in a loop, over all workers. A TypeError where only reading would tell.

        A state that was loaded into the reader shortens it. One that was loaded into the dataset does not.
        """
        pipeline = self._pipeline if self._batch_size else replace(self._pipeline, batch=None)
        self._is_under_lightning |= (is_lightning := lightning_calls())
        try:
            length = loop_length(self._runtime, pipeline, whole=self._has_own_state or is_lightning)
        except TypeError:
            if is_lightning:
                warn_caller(
                    "This dataset's length is not known, so Lightning reads a batch ahead, which is lost on "
                    "resuming inside an epoch. Use make_parquet_loader, or give the reader num_epochs=1 and "
                    "virtual_shards, with which filters are counted first."
                )
            raise
        if not self._batch_size:
            _warn_of_short_batches(length)
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        info, worker = get_worker_info(), Worker()
        if info is not None:
            # Counted here, since every worker gets this call for every loop, even one that is never read.
            self._loops_in_worker += 1
            self._runtime.pool.meter.enter_worker(info.id)
            own, self._own_in_worker = self._own_in_worker, None
            worker = Worker(info.id, info.num_workers, (info.seed - info.id, self._loops_in_worker), own)
        if worker.number == 0:
            self._check_accelerate()
            if not self._is_divided:
                warn_if_unsharded(self._runtime, self._count_ranks())
        self._latest = DatasetLoop(self._runtime, self._pipeline, worker, gives_rows=not self._batch_size)
        return self._elements(self._latest)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop, in persistent workers too.

        It forgets a loaded state, except one of that same epoch from this dataset's `load_state_dict`.

        Args:
            epoch: The epoch's number, from 0.

        Raises:
            ValueError: The reader is sharded among the ranks, and accelerate would divide it again.
        """
        self._check_accelerate()
        if self._loaded is not None and self._has_own_state:
            if self._loaded.opening_epoch == epoch:
                return
            if self._loaded.remaining:
                warn_caller(
                    f"set_epoch({epoch}) discards the loaded rest of epoch {self._loaded.opening_epoch}. To "
                    "resume it, begin with that epoch's number, on accelerate's loader too if there is one."
                )
        self._reader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the latest loop stands in this process, as values that JSON can hold.

        Raises:
            ValueError: That loop ran in worker processes, and this is not one of them.
        """
        runtime, latest, is_worker = self._runtime, self._latest, get_worker_info() is not None
        if runtime.ran_in_workers and not is_worker:
            raise ValueError(
                "state_dict() cannot see into the worker processes that made the latest loop. Use "
                "torchdata's StatefulDataLoader, and save its state. Between epochs, call "
                "set_epoch(next_epoch) first."
            )
        if latest and (is_worker or (latest.has_begun and latest.generation == runtime.clock.generation)):
            return runtime.save(latest.rest(), self._capacity)
        upcoming = runtime.clock.at_epoch(self._workers.next_epoch, self._pipeline.passes)
        return runtime.save(runtime.clock.loaded or upcoming, self._capacity)

    def load_state_dict(self, state: StateDict | Sequence[StateDict]) -> None:
        """Make the next loop the rest of the saved one. A reader with no seed takes the state's.

        Args:
            state: What `state_dict` returned. Or the list of all ranks' states, whatever their number was,
                of which this dataset takes a balanced share.

        Raises:
            ValueError: The state is damaged, or was saved with other data or options.
        """
        rest = self._runtime.parse(state, self._capacity, is_in_step=shares_one_state())
        if get_worker_info() is None:
            load(self._runtime, rest)
            self._loaded = self._runtime.clock.loaded
        else:
            self._own_in_worker = replace(rest, has_ended=False)

    def _elements(self, loop: DatasetLoop) -> Iterator[Any]:
        yield from loop.elements()
        # After the last step of an epoch, Lightning trains the next on the iterator that it has restored.
        if self._is_under_lightning and loop.is_empty_rest:
            yield from self

    @property
    def _has_own_state(self) -> bool:
        return self._loaded is not None and self._loaded is self._runtime.clock.loaded

    def _count_ranks(self) -> int:
        return max(self._ranks, place_in_process_group()[1])

    def _check_accelerate(self) -> None:
        self._is_divided |= check_accelerate(self._runtime, self._count_ranks())


def _warn_of_short_batches(rows: int) -> None:
    """PyTorch's loader divides our length by its batch size, as if only the last batch could be short."""
    loader = next((each for each in objects_calling("torch") if isinstance(each, DataLoader)), None)
    if loader is None or not loader.batch_size:
        return
    workers, size = loader.num_workers, loader.batch_size
    bounds = [part_bounds(rows, Part(number, workers, _ROWS_AT_ONCE)) for number in range(workers)]
    if (short := sum((stop - start) % size > 0 for start, stop in bounds)) > 1:
        warn_caller(
            f"{short} of this DataLoader's {workers} workers end on a short batch, so its length may be "
            f"wrong, and a trainer that trusts it loses rows. Pass batch_size={size} to the ReaderDataset, "
            "and batch_size=None to the DataLoader."
        )
