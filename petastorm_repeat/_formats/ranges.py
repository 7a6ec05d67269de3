"""Ranges, and the operators in them, as JSON. Reader states and TensorFlow checkpoints hold these."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from petastorm_repeat._checks import flag, integer
from petastorm_repeat._operators.base import PassOperator
from petastorm_repeat._operators.drop_short_batch import DropShortBatch
from petastorm_repeat._operators.shuffle import SlidingShuffle
from petastorm_repeat._order.maps.shuffle import ShardEpoch
from petastorm_repeat._order.maps.stride import GlobalEpoch
from petastorm_repeat._order.order import Order
from petastorm_repeat._order.ranges import PADDING, PassContext, Range, Reordered

_OPERATORS: dict[str, Any] = {"ShuffleStage": SlidingShuffle, "TrimStage": DropShortBatch}


def write_range(each: Range) -> dict[str, Any]:
    order, place = each.order, {"start": each.start, "stop": each.stop, "skip": each.skip}
    if order is None:
        return {"padding": True}
    if not isinstance(order, Reordered):
        return {**place, **order.stored()}
    return {
        **place,
        "ranges": list(map(write_range, order.ranges)),
        "operators": [operator.stored() for operator in order.operators],
        "seed": order.context.seed,
        "epoch": order.context.epoch,
    }


def read_range(values: Mapping[str, Any], order: Order, own: Sequence[PassOperator] = ()) -> Range:
    """`own` are the consumer's operators."""
    if "padding" in values:
        integer(order.units.total_rows, 1)
        return PADDING
    stop = integer(values["stop"], 1)
    within: ShardEpoch | GlobalEpoch | Reordered
    if "ranges" in values:
        ranges = tuple(read_range(each, order, own) for each in values["ranges"])
        operators = tuple(_read_operator(each, own) for each in values["operators"])
        within = Reordered(
            ranges, operators, PassContext(integer(values["seed"], None), integer(values["epoch"]))
        )
    elif order.shard.virtual:
        within = GlobalEpoch.restored(values)
    else:
        within = ShardEpoch.restored(values)
        integer(stop, 1, order.shard_rows(within.shard_index, within.shard_count))
    return Range(within, integer(values["start"], 0, stop - 1), stop, integer(values["skip"]))


def upgrade_range(values: Sequence[Any], buffer_size: int) -> dict[str, Any]:
    """From version 1, in which a range was a list."""
    index, count, seed, epoch, deal, start, stop, skip, is_padding = values
    if flag(is_padding):
        return {"padding": True}
    within = {"shard": [index, count], "seed": seed, "epoch": epoch, "deal": deal, "parts": []}
    return {**within, "shuffle_buffer_size": buffer_size, "start": start, "stop": stop, "skip": skip}


class OtherOperator(Exception):
    """The state is sound, but only a consumer like the one that saved it can go on from it."""


def _read_operator(values: Mapping[str, Any], own: Sequence[PassOperator]) -> PassOperator:
    """No state holds a Bucket, whose dataset owns its reader."""
    if values["kind"] == "BucketInRuns":
        for operator in (each for each in own if each.stored() == values):
            return operator
        raise OtherOperator(
            f"The state is inside an epoch of a loader with bucket_by={values['field']!r:.100} and "
            f"batch_size={values['batch_size']!r:.20}. Make the loader as it was then, or start an epoch "
            "with set_epoch()."
        )
    if values["kind"] not in _OPERATORS:
        raise ValueError(f"the operator {values['kind']!r:.50} is unknown")
    return _OPERATORS[values["kind"]].restored(values)
