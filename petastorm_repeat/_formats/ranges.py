"""Ranges, and the operators in them, as JSON. Reader states and TensorFlow checkpoints hold these."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from petastorm_repeat._formats.numbers import flag, integer
from petastorm_repeat._operators.base import PassOperator
from petastorm_repeat._operators.bucket import Bucket, BucketInRuns
from petastorm_repeat._operators.drop_short_batch import DropShortBatch
from petastorm_repeat._operators.shuffle import SlidingShuffle
from petastorm_repeat._order.order import Order
from petastorm_repeat._order.ranges import (
    PADDING,
    GlobalEpoch,
    PassContext,
    Range,
    Reordered,
    ShardEpoch,
    Stretches,
)
from petastorm_repeat._order.shards import Part


def write_range(each: Range) -> dict[str, Any]:
    order, place = each.order, {"start": each.start, "stop": each.stop, "skip": each.skip}
    if order is None:
        return {"padding": True}
    if isinstance(order, Reordered):
        return {
            **place,
            "ranges": list(map(write_range, order.ranges)),
            "operators": list(map(write_operator, order.operators)),
            "seed": order.context.seed,
            "epoch": order.context.epoch,
        }
    within = {
        "shard": [order.shard_index, order.shard_count],
        "seed": order.seed,
        "epoch": order.epoch,
        "shuffle_buffer_size": order.buffer_size,
    }
    if isinstance(order, GlobalEpoch):
        mixture = {} if order.stretches is None else {"stretches": order.stretches}
        return {**place, **within, "first": order.first, **mixture}
    return {**place, **within, "deal": order.assignment, "parts": write_parts(order.parts)}


def read_range(values: Mapping[str, Any], order: Order, own: Sequence[PassOperator] = ()) -> Range:
    """`own` are the consumer's operators."""
    if "padding" in values:
        integer(order.units.total_rows, 1)
        return PADDING
    seed, epoch, stop = integer(values["seed"], None), integer(values["epoch"]), integer(values["stop"], 1)
    within: ShardEpoch | GlobalEpoch | Reordered
    if "ranges" in values:
        ranges = tuple(read_range(each, order, own) for each in values["ranges"])
        operators = tuple(_read_operator(each, own) for each in values["operators"])
        within = Reordered(ranges, operators, PassContext(seed, epoch))
    elif order.shard.virtual:
        buffer_size, first = integer(values["shuffle_buffer_size"]), integer(values["first"])
        stretches = _read_stretches(*values["stretches"]) if "stretches" in values else None
        within = GlobalEpoch(*read_shard(values["shard"]), seed, epoch, buffer_size, first, stretches)
    else:
        index, count = read_shard(values["shard"])
        integer(stop, 1, order.shard_rows(index, count))
        assignment, buffer_size = integer(values["deal"]), integer(values["shuffle_buffer_size"])
        within = ShardEpoch(index, count, seed, epoch, assignment, buffer_size, read_parts(values["parts"]))
    return Range(within, integer(values["start"], 0, stop - 1), stop, integer(values["skip"]))


def read_integers(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(integer(each, None) for each in values)


def _read_stretches(starts: Sequence[Any], counts: Sequence[Any]) -> Stretches:
    return Stretches(read_integers(starts), tuple((integer(at), read_integers(each)) for at, each in counts))


def upgrade_range(values: Sequence[Any], buffer_size: int) -> dict[str, Any]:
    """From version 1, in which a range was a list."""
    index, count, seed, epoch, deal, start, stop, skip, is_padding = values
    if flag(is_padding):
        return {"padding": True}
    within = {"shard": [index, count], "seed": seed, "epoch": epoch, "deal": deal, "parts": []}
    return {**within, "shuffle_buffer_size": buffer_size, "start": start, "stop": stop, "skip": skip}


def read_shard(values: Sequence[Any]) -> tuple[int, int]:
    index, count = values
    return integer(index, 0, integer(count, 1) - 1), integer(count)


def write_parts(parts: Sequence[Part]) -> list[list[Any]]:
    return [[part.number, part.of, part.batch_size, part.drops_short] for part in parts]


def read_parts(values: Sequence[Any]) -> tuple[Part, ...]:
    return tuple(
        Part(*read_shard([number, of]), None if size is None else integer(size, 1), flag(drops_short))
        for number, of, size, drops_short in values
    )


def write_operator(op: PassOperator) -> dict[str, Any]:
    """A checkpoint's fingerprint takes these values in this order, and version 1 named the kinds."""
    if isinstance(op, SlidingShuffle):
        return {
            "kind": "ShuffleStage",
            "size": op.size,
            "seed": op.seed,
            "reshuffle": op.reshuffle,
            "salt": op.salt,
        }
    if isinstance(op, DropShortBatch):
        cut = {"rows_done": op.rows_done} if op.rows_done else {}
        return {"kind": "TrimStage", "batch_size": op.batch_size, **cut}
    if isinstance(op, Bucket):
        sizes = {"batch_size": op.batch_size, "batches_per_sort": op.batches_per_sort}
        options = {"shuffle": op.shuffle, "spans_passes": op.spans_passes}
        return {"kind": "BucketStage", "field": op.field.name, **sizes, **options}
    if isinstance(op, BucketInRuns):
        return {
            "kind": "BucketInRuns",
            "field": op.field.name,
            "batch_size": op.batch_size,
            "shuffle": op.shuffle,
        }
    raise TypeError(f"{op!r} has no stored form.")


class OtherOperator(Exception):
    """The state is sound, but only a consumer like the one that saved it can go on from it."""


def _read_operator(values: Mapping[str, Any], own: Sequence[PassOperator]) -> PassOperator:
    """No state holds a Bucket, whose dataset owns its reader."""
    if values["kind"] == "BucketInRuns":
        for operator in (each for each in own if write_operator(each) == values):
            return operator
        raise OtherOperator(
            f"The state is inside an epoch of a loader with bucket_by={values['field']!r:.100} and "
            f"batch_size={values['batch_size']!r:.20}. Make the loader as it was then, or start an epoch "
            "with set_epoch()."
        )
    if values["kind"] == "ShuffleStage":
        seed = None if values["seed"] is None else integer(values["seed"], None)
        return SlidingShuffle(
            integer(values["size"], 1), seed, flag(values["reshuffle"]), integer(values["salt"])
        )
    if values["kind"] == "TrimStage":
        return DropShortBatch(integer(values["batch_size"], 1), integer(values.get("rows_done", 0)))
    raise ValueError(f"the operator {values['kind']!r:.50} is unknown")
