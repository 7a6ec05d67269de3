"""Calls of tf.data's own that are made anew for each epoch, with their functions traced only once.

A second trace would repeat a function's Python side effects, and would see the later values of its closure.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow import private_api

Apply = Callable[[tf.data.Dataset], tf.data.Dataset]


def repeatable(call: str, arguments: Mapping[str, Any], source: tf.data.Dataset, made: Any) -> Apply:
    """`made` is the call's result on a dataset like `source`, or None if it has not been made yet."""
    if call == "snapshot":
        raise ValueError(
            "snapshot() cannot follow several epochs: it may mix them, so each would repeat some rows and "
            "lose others. Use a one-epoch reader, and call repeat() after snapshot()."
        )
    if call == "interleave":
        return _interleave(source.interleave(**arguments) if made is None else made, arguments)
    traced = {name: _traced(name, value) if callable(value) else value for name, value in arguments.items()}
    return lambda dataset: getattr(dataset, call)(**traced)


def _traced(name: str, function: Callable[..., Any]) -> Any:
    if name in ("key_func", "window_size_func"):  # tf.function would make an int32 of a Python integer.
        return tf.function(lambda *parts: tf.convert_to_tensor(function(*parts), tf.int64))
    return tf.function(lambda *parts: function(*parts))


def _interleave(made: tf.data.Dataset, arguments: Mapping[str, Any]) -> Apply:
    """Inside a tf.function, the sources that its function opens would keep it from being checkpointed."""
    function, raw_op = private_api.traced_function(made), tf.raw_ops.InterleaveDataset
    numbers = {"cycle_length": tf.data.AUTOTUNE, "block_length": 1}
    attributes = {"f": function, "other_arguments": function.captured_inputs}
    if arguments.get("num_parallel_calls") is not None:
        raw_op, deterministic = tf.raw_ops.ParallelInterleaveDatasetV4, arguments.get("deterministic")
        numbers |= dict.fromkeys(
            ["num_parallel_calls", "buffer_output_elements", "prefetch_input_elements"], tf.data.AUTOTUNE
        )
        attributes["deterministic"] = "default" if deterministic is None else str(bool(deterministic)).lower()
    for name, default in numbers.items():
        attributes[name] = tf.cast(default if arguments.get(name) is None else arguments[name], tf.int64)
    return lambda dataset: private_api.apply_raw_op(raw_op, dataset, made, **attributes)
