"""The loader of `make_parquet_loader`: one order on any number of ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from petastorm_repeat._adapters.torch.base import LoaderBase
from petastorm_repeat._adapters.torch.batches import BatchConverter
from petastorm_repeat._adapters.torch.loops import Loops, load, loop_length, open_reader
from petastorm_repeat._adapters.torch.ranks import place_in_process_group, warn_if_unsharded
from petastorm_repeat._checks import whole_number
from petastorm_repeat._formats.reader_state import table_version_of, virtual_shards_of
from petastorm_repeat._operators.batch import Batch
from petastorm_repeat._operators.bucket import BucketInRuns, bucket_field
from petastorm_repeat._operators.drop_short_batch import DropShortBatch
from petastorm_repeat._runtime.runtime import StateDict

_PREFERRED_VIRTUAL_SHARDS = (32, 24, 48)


@dataclass(frozen=True)
class LoaderOptions:
    batch_size: int
    shuffle: bool
    drop_last: bool
    collate_fn: Callable[[list[Any]], Any] | None
    pin_memory: bool
    pad_value: Any
    bucket_by: str | None
    place: tuple[int, int] | None  # The rank and their number; None asks torch.distributed.
    virtual_shards: int | None
    table_version: Any


class ParquetLoader(LoaderBase):
    """What `make_parquet_loader` returns. Each loop is one epoch, and every rank makes the same steps.

    Args:
        open_at: Opens the reader for a rank, a number of ranks, virtual shards and a table's version.
        options: The arguments of `make_parquet_loader`.

    Attributes:
        reader: The reader beneath it. Another takes its place when torch.distributed is set up, or when a
            state needs other virtual shards or another version of the table.
        batch_size: The rows in each of this rank's batches.
    """

    def __init__(self, open_at: Callable[[int, int, int, Any], Any], options: LoaderOptions):
        self._open_at, self._options, self.batch_size = open_at, options, options.batch_size
        self._loaded: StateDict | Sequence[StateDict] | None = None
        self.reader: Any = None
        self._open(None, options.table_version)

    def __len__(self) -> int:
        """The number of batches in a whole epoch, even while a loaded state makes the next loop shorter."""
        loops = self._current_loops()
        return int(loops.pipeline.length(loops.runtime.clock.upcoming(1)) or 0)

    def __iter__(self) -> Iterator[Any]:
        loops = self._current_loops()
        warn_if_unsharded(loops.runtime, place_in_process_group()[1])
        yield from loops

    @property
    def sampler(self) -> ParquetLoader:
        """The loader itself, since trainers call `loader.sampler.set_epoch`."""
        return self

    @property
    def epoch(self) -> int:
        """The epoch of the next loop. After `load_state_dict`, that is the epoch to resume."""
        clock = self._current_loops().runtime.clock
        return (clock.loaded or clock.upcoming(1)).opening_epoch

    @property
    def batches_left(self) -> int:
        """The number of batches in the next loop: a whole epoch's, or those that a loaded state has left."""
        loops = self._current_loops()
        return loop_length(loops.runtime, loops.pipeline)

    @property
    def num_ranks(self) -> int:
        """The number of ranks that share each epoch."""
        return self._current_loops().pipeline.order.shard.count

    @property
    def has_padding(self) -> bool:
        """Whether a batch may hold a padding row: on several ranks, or once a bad row has been met."""
        pipeline = self._current_loops().pipeline
        return pipeline.output.padding_field is not None and (self.num_ranks > 1 or bool(pipeline.bad_rows))

    @property
    def collate_fn(self) -> Callable[[list[Any]], Any] | None:
        """As it was given."""
        return self._options.collate_fn

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. A loaded state of that same epoch is kept.

        Args:
            epoch: The epoch's number, from 0.
        """
        epoch, runtime = whole_number("epoch", epoch, minimum=0), self._current_loops().runtime
        if runtime.clock.loaded is None or runtime.clock.loaded.opening_epoch != epoch:
            runtime.set(runtime.clock.at_epoch(epoch, 0), resume=False)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Where the latest loop stands, as values that JSON can hold. One rank's state serves all.

        Args:
            consumed: None means after the last batch that the loop gave. A number means that many of this
                rank's rows into the loop. Use it behind anything that reads ahead.
        """
        loops = self._current_loops()
        return loops.runtime.save(loops.rest(consumed))

    def load_state_dict(self, state: StateDict | Sequence[StateDict]) -> None:
        """Make the next loop the rest of the saved epoch, on any number of ranks that divides its shards.

        Args:
            state: What `state_dict` returned on any rank, or the list of all ranks' states.

        Raises:
            ValueError: The state is damaged, or was saved with other data or options. Or it is inside an
                epoch with `bucket_by`, and the number of ranks has changed.
        """
        loops = self._current_loops()
        first = state[0] if isinstance(state, list | tuple) and state else state
        opened = shards, version = loops.pipeline.order.shard.virtual, self.reader.table_version
        if self._options.virtual_shards is None:
            shards = virtual_shards_of(first) or shards
        if self._options.table_version is None and version is not None:
            version = version if (saved := table_version_of(first)) is None else saved
        if (shards, version) != opened:
            self._open(shards, version)
        runtime, operators = self._loops.runtime, self._loops.pipeline.operators
        load(runtime, runtime.parse(state, operators=operators))
        self._loaded = state

    def _current_loops(self) -> Loops:
        """A loader is often made before a trainer sets up torch.distributed."""
        if self._place != (self._options.place or place_in_process_group()):
            clock = self._loops.runtime.clock
            self._open(None, self.reader.table_version)
            if clock.loaded is not None and self._loaded is not None:
                self.load_state_dict(self._loaded)
            else:
                self.set_epoch(clock.upcoming(1).epoch)
        return self._loops

    def _open(self, virtual_shards: int | None, table_version: Any) -> None:
        options, size = self._options, self._options.batch_size
        rank, ranks = place = options.place or place_in_process_group()
        chosen = options.virtual_shards or virtual_shards or _virtual_shards_for(ranks, options.shuffle)
        reader = self._open_at(rank, ranks, chosen, table_version)
        runtime = open_reader(reader, size)
        pipeline = replace(runtime.pipeline, batch=Batch(size))
        if options.drop_last:
            pipeline = pipeline.adding(DropShortBatch(size))
        if options.bucket_by is not None:
            field = bucket_field(options.bucket_by, pipeline.output.mixed_fields)
            pipeline = pipeline.adding(BucketInRuns(field, size, options.shuffle))
        if options.drop_last and not pipeline.length(runtime.clock.upcoming(1)):
            raise ValueError(
                f"drop_last=True needs a full batch on every rank, but each has {reader.num_rows} rows and "
                f"batch_size is {size}. Lower batch_size, or keep the last batch."
            )
        convert = BatchConverter(
            pipeline.output, size, options.collate_fn, options.pad_value, options.pin_memory
        )
        if self.reader is not None:
            self.reader.stop()
        self.reader, self._place, self._loops = reader, place, Loops(runtime, pipeline, convert)


def loader_of_mixture(mixture: Any, options: LoaderOptions) -> ParquetLoader:
    pipeline = open_reader(mixture, options.batch_size).pipeline
    shard = pipeline.order.shard
    if pipeline.passes != 1 or (shard.remainder == "keep" and pipeline.order.units.total_rows % shard.count):
        raise ValueError(
            "Each loop is one epoch, of the same length on all ranks, so a mixture's readers need "
            f"num_epochs=1 and a shard_remainder of 'drop' or 'pad', but have {pipeline.passes} and "
            f"{shard.remainder!r}."
        )
    options = replace(options, place=(shard.index, shard.count), virtual_shards=shard.virtual)
    return ParquetLoader(partial(_already_open, mixture), options)


def _already_open(reader: Any, *_: Any) -> Any:
    return reader


def _virtual_shards_for(ranks: int, shuffle: bool) -> int:
    if not shuffle:
        return ranks  # A single rank then reads in the order of storage.
    fitting = (count for count in _PREFERRED_VIRTUAL_SHARDS if count % ranks == 0)
    return next(fitting, ranks * math.ceil(_PREFERRED_VIRTUAL_SHARDS[0] / ranks))
