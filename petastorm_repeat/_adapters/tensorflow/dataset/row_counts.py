"""Tells whether a function of a batch returns as many rows as it is given, by working out its shapes anew."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow import private_api

# Stands for a batch size that is not known, and is no size that a function would name.
_SOME_ROWS = 1_000_003


def keeps_rows(mapped: tf.data.Dataset, takes: Any) -> bool:
    """False if the shapes do not show it. One result is enough, since the others belong to the same rows."""
    shapes = [spec.shape for spec in tf.nest.flatten(takes) if isinstance(spec, tf.TensorSpec)]
    rows = next((shape[0] for shape in shapes if shape.rank and shape[0]), _SOME_ROWS)
    graph = private_api.traced_function(mapped).graph
    with tf.Graph().as_default():
        inputs = [_like(tensor) for tensor in graph.inputs]
        for tensor in inputs[: len(inputs) - len(graph.internal_captures)]:
            if tensor.shape.rank and tensor.shape[0] is None:
                tensor.set_shape([rows, *tensor.shape[1:]])
        return any(result.shape.rank and result.shape[0] == rows for result in _copied(graph, inputs))


def _copied(graph: tf.Graph, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The graph's results, made again of these inputs."""
    copies = {old.name: new for old, new in zip(graph.inputs, inputs, strict=True)}
    for op in graph.get_operations():
        if op.outputs and op.outputs[0].name not in copies:
            results = _results(op, [copies[tensor.name] for tensor in op.inputs])
            copies.update(zip((tensor.name for tensor in op.outputs), results, strict=True))
    return [copies[tensor.name] for tensor in graph.outputs]


def _results(op: tf.Operation, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    try:
        if op.type.endswith("PartitionedCall") and (called := private_api.called_graph(op)):
            return _copied(called, inputs)[: len(op.outputs)]
        attributes = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
        copy, dtypes = tf.compat.v1.get_default_graph(), [tensor.dtype for tensor in op.outputs]
        results = copy.create_op(op.type, inputs, dtypes, attrs=attributes).outputs
        for new, old in zip(results, op.outputs, strict=True):
            new.set_shape(old.shape)
        return results
    except ValueError:  # It does not take so many rows.
        return [_like(tensor) for tensor in op.outputs]


def _like(tensor: tf.Tensor) -> tf.Tensor:
    return tf.compat.v1.placeholder(tensor.dtype, tensor.shape)
