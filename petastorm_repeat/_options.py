"""A reader's arguments, checked once."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from petastorm_repeat._checks import one_of, optional_whole_number, whole_number
from petastorm_repeat._order.options import Shard, Shuffle
from petastorm_repeat._schema.images import MAX_IMAGE_PIXELS
from petastorm_repeat._schema.pack import Pack

PoolType = Literal["thread", "process", "dummy"]
OnBadRow = Literal["raise", "skip", "pad"]
RaggedFormat = Literal["rows", "offsets"]
TimeUnit = Literal["ns", "us", "ms"]
_MOST_VIRTUAL_SHARDS = 1 << 16
DEFAULT_SHUFFLE_BYTES = 128 << 20  # Part of a seed's order.
DEFAULT_MEMORY_LIMIT, _LEAST_MEMORY_LIMIT = 2 << 30, 1 << 20


class Bytes(int):
    """A shuffle_buffer_size that becomes a number of rows once the size of a row is known."""


@dataclass(frozen=True)
class ReaderOptions:
    batched: bool = False
    schema_fields: Any = None
    ngram: Any = None
    num_epochs: int | None = 1
    seed: int | None = None
    shuffle: Shuffle = field(default_factory=Shuffle)
    shard: Shard = field(default_factory=Shard)
    require_non_empty: bool = True
    predicate: Any = None
    filters: Any = None
    rowgroup_selector: Any = None
    transform_spec: Any = None
    row_id_field: str | None = None
    fill_nulls: Mapping[str, Any] = field(default_factory=dict)
    ragged_fields: tuple[str, ...] = ()
    ragged_format: RaggedFormat = "rows"
    stack_fields: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    group_by: tuple[str, ...] = ()
    pack: Pack | None = None
    int96_unit: TimeUnit = "ns"
    decode_codecs: bool = True
    decode_images: Mapping[str, Any] = field(default_factory=dict)
    max_image_pixels: int = MAX_IMAGE_PIXELS
    on_bad_row: OnBadRow = "raise"
    max_bad_rows: int = 100
    batch_size: int | None = None
    drop_final_batch: bool = False
    pool_type: PoolType = "thread"
    workers_count: int | None = 10
    memory_limit: int = DEFAULT_MEMORY_LIMIT
    results_queue_size: int = 50

    def __post_init__(self) -> None:
        checked = {
            "num_epochs": optional_whole_number(
                "num_epochs", self.num_epochs, minimum=1, remedy="Pass None for endless epochs."
            ),
            "seed": optional_whole_number("seed", self.seed, remedy="Pass None to have one drawn."),
            "batch_size": optional_whole_number(
                "batch_size", self.batch_size, minimum=1, remedy="Pass None for one batch per row group."
            ),
            "results_queue_size": whole_number("results_queue_size", self.results_queue_size, minimum=1),
            "max_bad_rows": whole_number("max_bad_rows", self.max_bad_rows, minimum=0),
            "memory_limit": whole_number(
                "memory_limit",
                self.memory_limit,
                minimum=_LEAST_MEMORY_LIMIT,
                remedy="It counts bytes: 4 << 30 is 4 GiB.",
            ),
            "ragged_fields": _names("ragged_fields", self.ragged_fields),
            "group_by": _names("group_by", self.group_by),
            "stack_fields": _stacks(self.stack_fields),
            "decode_images": _image_sizes(self.decode_images),
            "max_image_pixels": whole_number("max_image_pixels", self.max_image_pixels, minimum=1),
        }
        one_of("on_bad_row", self.on_bad_row, ("raise", "skip", "pad"))
        one_of("reader_pool_type", self.pool_type, ("thread", "process", "dummy"))
        one_of("ragged_format", self.ragged_format, ("rows", "offsets"))
        one_of("int96_unit", self.int96_unit, ("ns", "us", "ms"))
        if self.pool_type != "dummy":
            checked["workers_count"] = optional_whole_number(
                "workers_count",
                self.workers_count,
                minimum=1,
                remedy="For none, pass reader_pool_type='dummy'.",
            )
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        self._check_combinations()
        if self.shard.virtual:
            self._check_virtual_shards()
        if self.pack is not None:
            self._check_pack()

    def _check_pack(self) -> None:
        if not isinstance(self.pack, Pack):
            raise ValueError(
                f"pack must be a Pack, such as Pack('input_ids', 2048), but got {self.pack!r:.200}."
            )
        unfit = {
            "a transform_spec, since packs are planned from the stored lengths; tokenize once, into Parquet, "
            "and change packs in a collate_fn or a map": self.transform_spec is not None,
            "on_bad_row, since a pack's tokens are planned; leave bad rows out with filters": (
                self.on_bad_row != "raise"
            ),
            "an NGram or group_by, which make samples of their own": self.ngram is not None or self.group_by,
            "ragged_fields or stack_fields, since all its fields have one length": (
                self.ragged_fields or self.stack_fields
            ),
        }
        for what in filter(unfit.get, unfit):
            raise ValueError(f"pack cannot be combined with {what}.")

    def _check_virtual_shards(self) -> None:
        if self.shard.count > 1 and self.seed is None:
            raise ValueError(
                "virtual_shards on several workers needs a seed, so that all make the same order, but got "
                "seed=None. Pass the same seed to every worker."
            )
        unfit = {
            "reshard_each_epoch, since every step draws on all virtual shards already": self.shard.each_epoch,
            "shuffle_rows, since it reads a row group bit by bit; shuffle_buffer_size shuffles rows": (
                self.shuffle.rows and not self.shuffle.joins_groups
            ),
        }
        for what in filter(unfit.get, unfit):
            raise ValueError(f"virtual_shards cannot be combined with {what}. Leave one of them out.")

    @property
    def has_padding(self) -> bool:
        return "pad" in (self.shard.remainder, self.on_bad_row)

    @property
    def transforms_batches(self) -> bool:
        spec = self.transform_spec
        return getattr(spec, "func", None) is not None and bool(
            self.batched or getattr(spec, "batch_format", None)
        )

    @property
    def has_filters(self) -> bool:
        """An expression of pyarrow's has no truth value."""
        try:
            return bool(self.filters)
        except (TypeError, ValueError):
            return True  # An expression has no truth value. Any but pyarrow's is refused when it is parsed.

    def _check_combinations(self) -> None:
        if self.drop_final_batch and self.batch_size is None:
            raise ValueError("drop_final_batch=True needs a batch size, but got none. Pass batch_size too.")
        if self.shard.each_epoch and self.seed is None:
            raise ValueError(
                "reshard_each_epoch=True needs a seed, so that all workers make the same shards, but got "
                "seed=None. Pass the same seed to every worker."
            )
        if self.row_id_field is not None and not (isinstance(self.row_id_field, str) and self.row_id_field):
            raise ValueError(
                f"row_id_field must be a field name, such as 'row', but got {self.row_id_field!r}."
            )
        if not isinstance(self.fill_nulls, Mapping):
            raise ValueError(
                f"fill_nulls must map column names to values, such as {{'age': -1}}, but got "
                f"{self.fill_nulls!r}."
            )
        if self.transform_spec is not None and not hasattr(self.transform_spec, "edit_fields"):
            raise ValueError(
                f"transform_spec must be a TransformSpec, but got {self.transform_spec!r:.200}. "
                "To apply a function, pass TransformSpec(function)."
            )
        if self.ngram is not None and self.batched:
            raise ValueError("An NGram needs a row reader, but was given to a batch reader. Use make_reader.")
        if self.ngram is not None and (self.group_by or self.stack_fields):
            raise ValueError(
                "An NGram cannot be combined with the reader's group_by or stack_fields. To tell series "
                "apart, give group_by to the NGram. To stack columns, use a TransformSpec."
            )
        if self.on_bad_row == "skip" and self.group_by:
            raise ValueError("on_bad_row='skip' would leave groups incomplete. Use on_bad_row='pad'.")
        if self.on_bad_row == "skip" and self.shard.needs_lengths:
            raise ValueError(
                "on_bad_row='skip' makes the length unknown, but make_parquet_loader, virtual_shards and a "
                "shard_remainder of 'drop' or 'pad' need it. Use on_bad_row='pad'."
            )
        if self.ngram is not None and self.on_bad_row == "skip":
            raise ValueError(
                "on_bad_row='skip' would change an NGram's windows. Use on_bad_row='pad', or leave bad rows "
                "out with a predicate."
            )


def _names(argument: str, given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if given is not None and not all(isinstance(name, str) for name in names):
        raise ValueError(f"{argument} must be a column's name or a list of them, but got {given!r:.200}.")
    return () if given is None else tuple(dict.fromkeys(names))


def _stacks(given: Any) -> dict[str, tuple[str, ...]]:
    def is_stack(name: Any, columns: Any) -> bool:
        return isinstance(name, str) and isinstance(columns, str | list | tuple) and bool(name and columns)

    if given is not None and not (isinstance(given, Mapping) and all(map(is_stack, given, given.values()))):
        raise ValueError(
            "stack_fields must map new names to a pattern or a list of columns, such as {'dense': ['age', "
            f"'price']}}, but got {given!r:.200}."
        )
    return {name: _names(f"stack_fields[{name!r}]", columns) for name, columns in (given or {}).items()}


def _image_sizes(given: Any) -> dict[str, tuple[int, ...] | None]:
    def is_size(size: Any) -> bool:
        return size is None or (isinstance(size, tuple | list) and len(size) == 2)

    if not isinstance(given, Mapping) or not all(map(is_size, given.values())):
        raise ValueError(
            "decode_images must map column names to (height, width) or None, such as {'image': (224, "
            f"224)}}, but got {given!r}."
        )
    return {
        name: size and tuple(whole_number("A size in decode_images", each, minimum=1) for each in size)
        for name, size in given.items()
    }


def shuffle_options(row_groups: Any, rows: Any, slices: Any, buffer_size: Any, shift_ratio: Any) -> Shuffle:
    if not isinstance(shift_ratio, numbers.Real) or math.isnan(shift_ratio):
        raise ValueError(f"file_shuffle_shift_ratio must be a number from 0 to 1, but got {shift_ratio!r}.")
    rows_mixed = whole_number("shuffle_buffer_size", buffer_size, minimum=0, remedy="0 turns it off.")
    return Shuffle(
        row_groups=bool(row_groups),
        rows=bool(rows),
        slices=whole_number("shuffle_row_drop_partitions", slices, minimum=1),
        buffer_size=buffer_size if isinstance(buffer_size, Bytes) else rows_mixed,
        shift_ratio=min(max(float(shift_ratio), 0.0), math.nextafter(1.0, 0.0)),
    )


def shard_options(index: Any, count: Any, remainder: Any, each_epoch: Any, virtual: Any) -> Shard:
    one_of("shard_remainder", remainder, ("keep", "drop", "pad"))
    virtual = optional_whole_number("virtual_shards", virtual, minimum=1, remedy="Pass None for none.") or 0
    if virtual > _MOST_VIRTUAL_SHARDS:
        raise ValueError(
            f"virtual_shards must be at most {_MOST_VIRTUAL_SHARDS}, but got {virtual}. Use fewer."
        )
    if index is None and count is None:
        return Shard(remainder=remainder, each_epoch=bool(each_epoch), virtual=virtual, is_given=False)
    remedy = f"Received cur_shard={index!r} and shard_count={count!r}; pass both, or neither."
    count = whole_number("shard_count", count, minimum=1, remedy=remedy)
    index = whole_number("cur_shard", index, minimum=0, remedy=remedy)
    if index >= count:
        raise ValueError(
            f"cur_shard must be below shard_count, but got cur_shard={index} and shard_count={count}. "
            "Shards are numbered from 0."
        )
    if virtual % count:
        raise ValueError(
            f"shard_count must divide virtual_shards={virtual}, but got {count}. Use one of "
            f"{[n for n in range(1, virtual + 1) if virtual % n == 0]} workers, or other virtual_shards."
        )
    return Shard(index, count, remainder, bool(each_epoch), virtual)
