"""The loader of `make_parquet_loader`: one order on any number of ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from petastorm_repeat._adapters.torch.base import LoopingLoader
from petastorm_repeat._adapters.torch.callers import objects_calling
from petastorm_repeat._adapters.torch.converter import TorchConverter
from petastorm_repeat._adapters.torch.loops import Loops, load, open_reader
from petastorm_repeat._adapters.torch.ranks import Ranks
from petastorm_repeat._agreement import place_in_process_group
from petastorm_repeat._checks import whole_number
from petastorm_repeat._formats.reader_state import described, described_number
from petastorm_repeat._opening import with_larger_windows
from petastorm_repeat._operators.batch import Batch
from petastorm_repeat._operators.bucket import BucketInRuns, bucket_field
from petastorm_repeat._operators.drop_short_batch import DropShortBatch
from petastorm_repeat._operators.fields import PADDING_FIELD
from petastorm_repeat._options import DEFAULT_SHUFFLE_BYTES, Bytes
from petastorm_repeat._order.options import Remainder
from petastorm_repeat._runtime.pipeline import Pipeline
from petastorm_repeat._runtime.runtime import StateDict

_FROM_A_STATE = ("virtual_shards", "shuffle_buffer_size", "table_version")  # if they were left unset


@dataclass(frozen=True)
class LoaderOptions:
    """None stands for an option that was left unset."""

    batch_size: int
    shuffle: bool
    drop_last: bool
    collate_fn: Callable[[list[Any]], Any] | None
    pin_memory: bool
    pad_value: Any
    bucket_by: str | None
    place: tuple[int, int] | None  # The rank and their number; None asks torch.distributed.
    virtual_shards: int | None
    shuffle_buffer_size: int | None
    table_version: Any
    shard_remainder: Remainder | None
    has_flag: bool  # Batches have `is_padding` even if nothing pads, so a program runs on any setup.


class Chosen(NamedTuple):
    """The reader's arguments that the loader chooses, or takes from a state."""

    cur_shard: int
    shard_count: int
    virtual_shards: int | None  # None takes as many as fit.
    shuffle_buffer_size: Any  # This and the version may be dicts, by the names of a mixture's sources.
    table_version: Any
    shard_remainder: Remainder


class ParquetLoader(LoopingLoader):
    """What `make_parquet_loader` returns. Each loop is one epoch, and every rank makes the same steps.

    Args:
        open_reader: Opens the reader, given the arguments that the loader chooses.
        options: The arguments of `make_parquet_loader`.

    Attributes:
        reader: The reader beneath it. Another takes its place when torch.distributed is set up, or when a
            state needs other virtual shards, another shuffle or another version of the table.
        batch_size: The rows in each of this rank's batches.
        options: The arguments of `make_parquet_loader` that shape its batches.
    """

    def __init__(self, open_reader: Callable[..., Any], options: LoaderOptions):
        self._open_reader, self.options, self._ranks = open_reader, options, Ranks()
        self.batch_size = options.batch_size
        self._loaded: StateDict | Sequence[StateDict] | None = None
        self.reader: Any = None
        self._open(self._choose(options.table_version))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`accelerator.prepare` asks nothing else of what it passes over, so only this can refuse it."""
        if objects_calling("accelerate", "prepare"):
            raise TypeError(
                "accelerator.prepare would pass over this loader, so its checkpoints would lack the place in "
                "the data. Use petastorm_repeat.accelerate.prepare_loader(accelerator, loader)."
            )
        return type(self)

    @property
    def epoch(self) -> int:
        """The epoch of the next loop. After `load_state_dict`, that is the epoch to resume."""
        return self._current_loops().upcoming().state.opening_epoch

    @property
    def num_ranks(self) -> int:
        """The number of ranks that share each epoch."""
        return self._current_loops().pipeline.order.shard.count

    @property
    def has_padding(self) -> bool:
        """Whether a batch may hold a padding row: to even out the ranks, or once a bad row has been met."""
        pipeline = self._current_loops().pipeline
        return _pads_a_rank(pipeline) or (
            pipeline.output.padding_field is not None and bool(pipeline.bad_rows)
        )

    @property
    def collate_fn(self) -> Callable[[list[Any]], Any] | None:
        """As it was given."""
        return self.options.collate_fn

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. A loaded state of that same epoch is kept.

        Args:
            epoch: The epoch's number, from 0.
        """
        self._current_loops().runtime.set_epoch(whole_number("epoch", epoch, minimum=0))

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Where the latest loop stands, as values that JSON can hold. One rank's state serves all.

        Args:
            consumed: None means after the last batch that the loop gave. A number means that many of this
                rank's rows into the loop. Use it behind anything that reads ahead.

        Raises:
            ValueError: It cannot be told which of two loops is meant.
        """
        loops = self._current_loops()
        return loops.runtime.save(loops.rest(consumed), order=loops.pipeline.order)

    def load_state_dict(self, state: StateDict | Sequence[StateDict]) -> None:
        """Make the next loop the rest of the saved epoch, on any number of ranks that divides its shards.

        Args:
            state: What `state_dict` returned on any rank, or the list of all ranks' states.

        Raises:
            ValueError: The state is damaged, or was saved with other data or options. Or the number of ranks
                has changed inside an epoch with `bucket_by`, or is more than the rows that are left.
        """
        self._current_loops()
        options, chosen, own = (
            self.options,
            self._chosen,
            self._loops.runtime.save(self._loops.runtime.clock.upcoming(1)),
        )
        opened = chosen = chosen._replace(**{name: _saved(own, name) for name in _FROM_A_STATE})
        for name in (name for name in _FROM_A_STATE if getattr(options, name) is None):
            ours, theirs = getattr(opened, name), _saved(state, name)
            is_alike = type(ours) is type(theirs) and (
                not isinstance(ours, dict) or ours.keys() == theirs.keys()
            )
            chosen = chosen._replace(**{name: theirs if is_alike else ours})
        if options.shard_remainder is None and described(state, "shard_remainder") == "pad":
            chosen = chosen._replace(shard_remainder="pad")
        if (shards := chosen.virtual_shards) and shards % chosen.shard_count:
            fitting = [count for count in range(1, shards + 1) if shards % count == 0]
            raise ValueError(
                f"The state's run has {shards} virtual shards, which the number of ranks must divide, but "
                f"there are {chosen.shard_count}. Resume on one of {fitting} ranks. To have more choice, "
                "start a run with a virtual_shards of your own."
            )
        if chosen != opened:
            self._open(chosen)
        runtime, pipeline = self._loops.runtime, self._loops.pipeline
        is_list = isinstance(state, list | tuple) and len(state) > 0
        one = state[0] if is_list and options.bucket_by and chosen.shard_remainder == "keep" else state  # type: ignore[index]
        load(runtime, runtime.parse(one, pipeline=pipeline))
        self._loaded = state
        self._ranks.note_load()

    def _finish(self, batch: Any) -> Any:
        if self._must_keep_flag and not _has_flag(batch):
            raise ValueError(
                "With batch_size=1, a rank that is a row short gets a padding row, but collate_fn leaves out "
                f"{PADDING_FIELD!r}. Return it in a dict, or pass drop_last=True. If you deal with that row "
                "in another way, pass shard_remainder='pad'."
            )
        return batch

    def _current_loops(self) -> Loops:
        """A loader is often made before a trainer sets up torch.distributed, or tunes its batch size."""
        has_moved = self._chosen[:2] != (self.options.place or place_in_process_group())
        if has_moved or self._loops.pipeline.batch != Batch(self.batch_size):
            clock = self._loops.runtime.clock
            version = _saved(self._loops.runtime.save(clock.upcoming(1)), "table_version")
            if has_moved and self.options.table_version is None and version is not None:
                version = self._ranks.agreement.first("table_version", version)
            self._open(self._choose(version))
            if clock.loaded is not None and self._loaded is not None:
                self.load_state_dict(self._loaded)
            else:
                self._loops.runtime.set(clock.upcoming(0), resume=False)
        return self._loops

    def _choose(self, table_version: Any) -> Chosen:
        options, size = self.options, whole_number("batch_size", self.batch_size, minimum=1)
        rank, ranks = options.place or place_in_process_group()
        # With no shuffle, a single rank then reads in the order of storage.
        shards = options.virtual_shards or (None if options.shuffle else ranks)
        buffer_size = options.shuffle_buffer_size
        if buffer_size is None:
            buffer_size = Bytes(DEFAULT_SHUFFLE_BYTES) if options.shuffle else 0
        remainder = options.shard_remainder or ("pad" if size == 1 and ranks > 1 else "keep")
        return Chosen(rank, ranks, shards, buffer_size, table_version, remainder)

    def _open(self, chosen: Chosen) -> None:
        options, size = self.options, self.batch_size
        reader = self._open_reader(**chosen._asdict())
        runtime = open_reader(reader, size)
        self._ranks.compare(
            runtime, batch_size=size, drop_last=options.drop_last, bucket_by=options.bucket_by
        )
        pipeline = with_larger_windows(replace(runtime.pipeline, batch=Batch(size)))
        order, shard = pipeline.order, pipeline.order.shard
        if shard.remainder == "keep":
            if size == 1 and order.units.total_rows % shard.count:
                raise ValueError(
                    "With batch_size=1, a rank that is a row short has no batch to split, so it would miss a "
                    "step. Pass a shard_remainder of 'pad' or 'drop', in a mixture to its readers."
                )
            pipeline = replace(pipeline, order=replace(order, step_rows=size))
        if options.drop_last:
            pipeline = pipeline.adding(DropShortBatch(size))
        if options.bucket_by is not None:
            field = bucket_field(options.bucket_by, pipeline.output.shuffled_fields)
            pipeline = pipeline.adding(BucketInRuns(field, size, options.shuffle))
        if options.drop_last and order.units.total_rows and not pipeline.length(runtime.clock.upcoming(1)):
            raise ValueError(
                f"drop_last=True needs a full batch on every rank, but each has {reader.num_rows} rows and "
                f"batch_size is {size}. Lower batch_size, or keep the last batch."
            )
        convert = converter_for(pipeline, options, options.collate_fn)
        if self.reader is not None and self.reader is not reader:
            self.reader.stop()
        self.reader, self._chosen, self._loops = (
            reader,
            chosen,
            Loops(runtime, pipeline, convert, reads_on=options.shuffle),
        )
        self._must_keep_flag = size == 1 and options.shard_remainder is None and _pads_a_rank(pipeline)


def converter_for(
    pipeline: Pipeline, options: LoaderOptions, collate_fn: Callable[[list[Any]], Any] | None
) -> TorchConverter:
    assert pipeline.batch is not None and pipeline.batch.size is not None
    return TorchConverter(
        pipeline.output,
        "tensors" if collate_fn is None else "rows",
        pipeline.batch.size,
        keeps_bools=True,
        collate_fn=collate_fn,
        pad_value=options.pad_value,
        pins=options.pin_memory,
        adds_flag=options.has_flag,
    )


def loader_of_mixture(mixture: Any, options: LoaderOptions) -> ParquetLoader:
    pipeline = open_reader(mixture, options.batch_size).pipeline
    shard = pipeline.order.shard
    is_uneven = shard.remainder == "keep" and pipeline.order.units.total_rows % shard.count
    if pipeline.passes != 1 or (options.drop_last and is_uneven):
        raise ValueError(
            "Each loop is one epoch, of the same length on all ranks, so a mixture's readers need "
            f"num_epochs=1, and with drop_last shard_remainder='drop', but have {pipeline.passes} and "
            f"{shard.remainder!r}."
        )
    shuffles = {name: open_reader(each, 1).pipeline.order.shuffle for name, each in mixture.readers.items()}
    unshuffled = [name for name, each in shuffles.items() if not (each.rows or each.joins_groups)]
    if options.shuffle and unshuffled:
        raise ValueError(
            f"A mixture's readers shuffle its rows, but {unshuffled} keep them in the order of storage. Give "
            "them a shuffle_buffer_size, or pass shuffle=False."
        )
    options = replace(
        options,
        place=(shard.index, shard.count),
        virtual_shards=shard.virtual,
        shuffle_buffer_size=0,
        table_version={},
        shard_remainder=shard.remainder,
        has_flag=False,
    )
    return ParquetLoader(partial(_already_open, mixture), options)


def _saved(state: Any, name: str) -> Any:
    """A number in a state's description, or a dict of a mixture's sources' numbers. None if it has none."""
    sources = described(state, "mixture")
    if name == "virtual_shards" or not isinstance(sources, list):
        return described_number(state, name)
    numbers = {str(source): described_number(state, f"{name} of {source!r}") for source in sources}
    return {source: number for source, number in numbers.items() if number is not None} or None


def _has_flag(batch: Any) -> bool:
    """An NGram's batch has it in each step."""
    return isinstance(batch, Mapping) and (PADDING_FIELD in batch or any(map(_has_flag, batch.values())))


def _already_open(reader: Any, **_: Any) -> Any:
    return reader


def _pads_a_rank(pipeline: Pipeline) -> bool:
    shard = pipeline.order.shard
    return shard.remainder == "pad" and pipeline.order.units.total_rows % shard.count > 0
