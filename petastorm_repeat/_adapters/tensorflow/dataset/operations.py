"""tf.data calls, recorded so that they can be made again beneath an epoch's bounds.

A user's function is traced once, when the call is made. Making the call again reuses that trace: a second one
would repeat the function's Python side effects, and would see the later values of its closure.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow import private_api
from petastorm_repeat._adapters.tensorflow.dataset.row_functions import RowFunction
from petastorm_repeat._operators.shuffle import SlidingShuffle
from petastorm_repeat._runtime.pipeline import Count

KEEP_THE_ORDER = ("map", "prefetch", "unbatch", "batch", "rebatch", "padded_batch", "ragged_batch")
# For each call that takes a function, its op and that op's name for the function.
_RAW_OPS = {
    "map": (tf.raw_ops.MapDataset, "f"),
    "flat_map": (tf.raw_ops.FlatMapDataset, "f"),
    "filter": (tf.raw_ops.FilterDataset, "predicate"),
    "take_while": (tf.raw_ops.TakeWhileDataset, "predicate"),
}


@dataclass(frozen=True)
class Operation:
    name: str
    apply: Callable[..., tf.data.Dataset]  # of a dataset, and for a shuffle also of its two seeds
    count: Callable[[Count], Count]
    within_pass: bool = False  # It must not see the elements of two epochs.
    shuffle: SlidingShuffle | None = None
    drops_short: int | None = None  # It drops a short last batch of this many source rows; 0 if unknown.
    deterministic: bool | None = True  # Whether it keeps the order; None leaves that to the options.
    is_stateful: bool = False  # It may treat the same element differently in each pass.
    function: RowFunction | None = None  # of a map or a filter
    is_vectorized: bool = False  # It was called on rows, and runs on batches.

    @property
    def may_empty_a_pass(self) -> bool:
        return self.name in ("filter", "flat_map", "ignore_errors") or self.drops_short is not None


def method_operation(
    name: str, count: Callable[[Count], Count], within_pass: bool, /, *args: Any, **kwargs: Any
) -> Operation:
    return Operation(name, lambda dataset: getattr(dataset, name)(*args, **kwargs), count, within_pass)


def function_operation(call: str, made: tf.data.Dataset, arguments: Mapping[str, Any]) -> Operation:
    """A map, filter or flat_map, from the dataset that the call has made."""
    is_parallel = arguments.get("num_parallel_calls") is not None
    return Operation(
        call,
        replay(call, made, arguments),
        lambda count: Count(count.elements if call == "map" else None),
        within_pass=is_parallel,  # It may be allowed to reorder elements.
        deterministic=arguments.get("deterministic") if is_parallel else True,
        is_stateful=private_api.is_stateful(made),
    )


def shuffle_operation(buffer_size: Any, operator: SlidingShuffle) -> Operation:
    def apply(dataset: tf.data.Dataset, seeds: tf.Tensor) -> tf.data.Dataset:
        # Dataset.shuffle holds a resource, which cannot be checkpointed inside flat_map.
        attributes = {"buffer_size": tf.cast(buffer_size, tf.int64), "seed": seeds[0], "seed2": seeds[1]}
        raw_op = tf.raw_ops.ShuffleDataset
        return private_api.apply_raw_op(
            raw_op, dataset, dataset, reshuffle_each_iteration=False, **attributes
        )

    return Operation("shuffle", apply, lambda count: count, within_pass=True, shuffle=operator)


def replay(call: str, made: tf.data.Dataset, arguments: Mapping[str, Any]) -> Callable[..., tf.data.Dataset]:
    """Makes the same call on another dataset."""
    if call not in _RAW_OPS:
        return lambda dataset: getattr(dataset, call)(**arguments)
    (raw_op, parameter), function = _RAW_OPS[call], private_api.traced_function(made)
    attributes = {parameter: function, "other_arguments": function.captured_inputs}
    if call == "map":
        attributes |= {"preserve_cardinality": True, **private_api.map_hints(made)}
    if (calls := arguments.get("num_parallel_calls")) is not None:
        raw_op, deterministic = tf.raw_ops.ParallelMapDatasetV2, arguments.get("deterministic")
        attributes["num_parallel_calls"] = tf.cast(calls, tf.int64)
        attributes["deterministic"] = "default" if deterministic is None else str(bool(deterministic)).lower()
    return lambda dataset: private_api.apply_raw_op(raw_op, dataset, made, **attributes)
