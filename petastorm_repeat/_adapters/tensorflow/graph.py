"""Builds the tf.data graph of a pipeline. Only shapes whose iterators restore rightly are used."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow.calls import as_written, call_python
from petastorm_repeat._adapters.tensorflow.distribution import REFUSAL, hides_length, own_options
from petastorm_repeat._adapters.tensorflow.feed import UNSTARTED, Feed
from petastorm_repeat._adapters.tensorflow.operations import Operation, with_spec
from petastorm_repeat._adapters.tensorflow.packing import Packer
from petastorm_repeat._adapters.tensorflow.pipeline import Pipeline
from petastorm_repeat._adapters.tensorflow.seeking import seeking

_KEEP_THE_ORDER = ("map", "prefetch", "unbatch", "batch", "rebatch", "padded_batch", "ragged_batch")


def build(pipeline: Pipeline) -> tf.data.Dataset:
    operations, packer = pipeline.operations, pipeline.packer()
    obstacle = next((f"{op.name}()" for op in operations if op.name not in _KEEP_THE_ORDER), None)
    recipe = replace(pipeline.recipe, obstacle=obstacle)
    feed = Feed(pipeline.source, recipe, packer, pipeline.passes, pipeline.resumed_iteration)

    # The operations up to the last that needs an epoch's bounds are made anew for each pass.
    inner = max((number + 1 for number, op in enumerate(operations) if op.within_pass), default=0)
    callers: list[tf.data.Dataset] = []  # Newer TensorFlow forgets a Python function with its dataset.
    if inner:
        dataset = _pass_by_pass(pipeline, packer, feed, operations[:inner], callers)
    else:
        read = seeking(feed, pipeline.source, feed.read)
        dataset = _elements(pipeline, packer, read, tf.constant(UNSTARTED), callers)
    for operation in operations[inner:]:
        dataset = operation.apply(dataset)

    cardinality = pipeline.cardinality()
    if cardinality != tf.data.UNKNOWN_CARDINALITY and not hides_length(pipeline.is_sharded, cardinality):
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(cardinality))
    dataset = dataset.with_options(own_options(pipeline.is_sharded, pipeline.is_random, pipeline.options))
    # The graph refers to Python functions by name alone. These keep them and the reader alive.
    dataset._petastorm_repeat_pipeline, dataset._petastorm_repeat_callers = pipeline, callers
    weakref.finalize(dataset, feed.close).atexit = False
    return dataset


def _counting() -> tf.data.Dataset:
    return tf.data.Dataset.range(tf.int64.max)


def _elements(
    pipeline: Pipeline, packer: Packer, read: Callable[[bytes], Any], mark: tf.Tensor, callers: list
) -> tf.data.Dataset:
    def step(mark: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tuple]:
        mark, exists, *parcel = call_python(read, [mark], [tf.string, tf.bool, *packer.dtypes])
        return tf.ensure_shape(mark, []), (tf.ensure_shape(exists, []), tuple(parcel))

    steps = _counting().scan(mark, as_written(step))
    callers.append(steps)
    parcels = steps.take_while(as_written(lambda exists, parcel: exists), name=REFUSAL)
    elements = packer.elements(parcels.map(as_written(lambda exists, parcel: parcel)), pipeline.arrange)
    return with_spec(tf.data.experimental.to_variant(elements), pipeline.source_spec())


def _pass_by_pass(
    pipeline: Pipeline, packer: Packer, feed: Feed, operations: Sequence[Operation], callers: list
) -> tf.data.Dataset:
    shuffles = [operation.shuffle for operation in operations if operation.shuffle is not None]
    ignores_errors = any(operation.name == "ignore_errors" for operation in operations)
    read = feed.read_pass_deferring_errors if ignores_errors else feed.read_pass
    read = seeking(feed, pipeline.source, read)

    def open_pass(mark: tf.Tensor, number: tf.Tensor) -> tuple[tf.Tensor, tuple]:
        dtypes = [tf.string, tf.bool, tf.int64]
        mark, exists, seeds = call_python(partial(feed.open_pass, shuffles), [mark, number], dtypes)
        mark = tf.ensure_shape(mark, [])
        return mark, (tf.ensure_shape(exists, []), mark, tf.ensure_shape(seeds, [len(shuffles), 2]))

    def one_pass(exists: tf.Tensor, mark: tf.Tensor, seeds: tf.Tensor) -> tf.data.Dataset:
        dataset, unused_seeds = _elements(pipeline, packer, read, mark, callers), tf.unstack(seeds)
        for operation in operations:
            arguments = [] if operation.shuffle is None else [unused_seeds.pop(0)]
            dataset = operation.apply(dataset, *arguments)
        return dataset

    passes = _counting().scan(tf.constant(UNSTARTED), as_written(open_pass))
    callers.append(passes)
    passes = passes.take_while(as_written(lambda exists, mark, seeds: exists), name=REFUSAL)
    return passes.flat_map(as_written(one_pass))
