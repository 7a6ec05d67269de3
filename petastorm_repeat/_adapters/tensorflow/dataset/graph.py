"""Builds the tf.data graph of a chain. Only shapes whose iterators restore rightly are used.

A checkpoint names each op by its place in the graph, so the ops and their order are a stored format.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow.calls import as_written, call_python
from petastorm_repeat._adapters.tensorflow.dataset import vectorizing
from petastorm_repeat._adapters.tensorflow.dataset.chain import Chain
from petastorm_repeat._adapters.tensorflow.dataset.feed import UNSTARTED, Feed
from petastorm_repeat._adapters.tensorflow.dataset.operations import KEEP_THE_ORDER, Operation
from petastorm_repeat._adapters.tensorflow.distribution import REFUSAL, hides_length, own_options

_EMPTY_PASSES_BY_CHANCE = 100
# The graph refers to Python functions by name alone. This attribute keeps them and the reader alive.
_KEPT = "_petastorm_repeat_kept"


def build(chain: Chain, why_not_resumable: str | None = None) -> tf.data.Dataset:
    operations = chain.operations
    reasons = [chain.pipeline.why_not_resumable, *(_why_not_resumable(op, chain) for op in operations)]
    pipeline = replace(chain.pipeline, why_not_resumable=next(filter(None, reasons), why_not_resumable))
    feed = Feed(chain, pipeline)

    on_chunks = vectorizing.on_chunks(chain)
    start = partial(elements if on_chunks is None else opened_chunks, chain)
    operations = on_chunks or operations

    # The operations up to the last that needs an epoch's bounds are made anew for each pass.
    bounded = [op.within_pass or (pipeline.passes is None and op.may_empty_a_pass) for op in operations]
    inner = max((number + 1 for number, needs_bounds in enumerate(bounded) if needs_bounds), default=0)
    callers: list[tf.data.Dataset] = []  # Newer TensorFlow forgets a Python function with its dataset.
    if inner:
        dataset = _pass_by_pass(chain, feed, start, operations[:inner], callers)
    else:
        dataset = start(feed.read, tf.constant(UNSTARTED), callers)
    for operation in operations[inner:]:
        dataset = operation.apply(dataset)

    cardinality = chain.cardinality()
    if cardinality == tf.data.INFINITE_CARDINALITY and chain.loaded is None:
        dataset = dataset.repeat()  # Declares it endless, yet lets one that turns out empty end.
    elif cardinality != tf.data.UNKNOWN_CARDINALITY and not hides_length(chain.is_sharded, cardinality):
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(cardinality))
    dataset = dataset.with_options(own_options(chain.is_sharded, chain.is_random, chain.options))
    setattr(dataset, _KEPT, (chain, callers))
    weakref.finalize(dataset, feed.close).atexit = False
    return dataset


def chain_of(dataset: tf.data.Dataset) -> Chain | None:
    """If `build` has made this very dataset."""
    return vars(dataset).get(_KEPT, [None])[0]


def _why_not_resumable(operation: Operation, chain: Chain) -> str | None:
    """If a count of consumed rows no longer tells where the reader stands."""
    is_ordered = operation.deterministic
    if is_ordered is None:
        is_ordered = all(options.deterministic is not False for options in chain.options)
    drops_rows = operation.drops_short is not None and chain.pipeline.passes != 1
    return (
        None if operation.name in KEEP_THE_ORDER and is_ordered and not drops_rows else f"{operation.name}()"
    )


def _watched_passes(chain: Chain, operations: Sequence[Operation]) -> range:
    """Like tf.data's repeat(), an endless dataset ends if these are all empty. Watching costs time."""
    if chain.pipeline.passes is not None or not any(operation.may_empty_a_pass for operation in operations):
        return range(0)
    first = 1 + len(chain.loaded.remaining if chain.loaded else ())
    varies = chain.pipeline.order.shard.each_epoch or any(operation.is_stateful for operation in operations)
    return range(first, first + (_EMPTY_PASSES_BY_CHANCE if varies else 1))


def _counting() -> tf.data.Dataset:
    return tf.data.Dataset.range(tf.int64.max)


def elements(chain: Chain, read: Callable[[bytes], Any], state: tf.Tensor, callers: list) -> tf.data.Dataset:
    unpacked = chain.packer().elements(opened_chunks(chain, read, state, callers), chain.arrange)
    return tf.data.experimental.from_variant(tf.data.experimental.to_variant(unpacked), chain.source_spec())


def opened_chunks(
    chain: Chain, read: Callable[[bytes], Any], state: tf.Tensor, callers: list
) -> tf.data.Dataset:
    """`read` gives the next state and a packed chunk for the last state, which is `state` at first."""
    packer = chain.packer()

    def step(state: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tuple]:
        state, *chunk = call_python(read, [state], [tf.string, *packer.dtypes])
        return tf.ensure_shape(state, []), packer.open(chunk, chain.arrange)

    steps = _counting().scan(state, as_written(step))
    callers.append(steps)
    return steps.take_while(as_written(packer.has_elements), name=REFUSAL)


def _pass_by_pass(
    chain: Chain,
    feed: Feed,
    start: Callable[..., tf.data.Dataset],
    operations: Sequence[Operation],
    callers: list,
) -> tf.data.Dataset:
    shuffles = [operation.shuffle for operation in operations if operation.shuffle is not None]
    ignores_errors = any(operation.name == "ignore_errors" for operation in operations)
    read, watched = partial(feed.read_pass, ignores_errors), _watched_passes(chain, operations)

    def open_pass(state: tf.Tensor, number: tf.Tensor) -> tuple[tf.Tensor, tuple]:
        dtypes = [tf.string, tf.bool, tf.int64, tf.bool]
        results = call_python(partial(feed.open_pass, shuffles, watched), [state, number], dtypes)
        state, exists, seeds, is_watched = map(tf.ensure_shape, results, [[], [], [len(shuffles), 2], []])
        return state, (exists, state, seeds, is_watched)

    def one_pass(
        exists: tf.Tensor, state: tf.Tensor, seeds: tf.Tensor, is_watched: tf.Tensor
    ) -> tf.data.Dataset:
        dataset, unused_seeds = start(read, state, callers), tf.unstack(seeds)
        for operation in operations:
            arguments = [] if operation.shuffle is None else [unused_seeds.pop(0)]
            dataset = operation.apply(dataset, *arguments)
        return _reporting_first(dataset, is_watched, feed, state, callers) if watched else dataset

    passes = _counting().scan(tf.constant(UNSTARTED), as_written(open_pass))
    callers.append(passes)
    passes = passes.take_while(as_written(lambda exists, *_: exists), name=REFUSAL)
    return passes.flat_map(as_written(one_pass))


def _reporting_first(
    dataset: tf.data.Dataset, is_watched: tf.Tensor, feed: Feed, state: tf.Tensor, callers: list
) -> tf.data.Dataset:
    def report(index: tf.Tensor, _: Any) -> tf.Tensor:
        reported = tf.cond(index > 0, lambda: True, lambda: call_python(feed.note_element, [state], tf.bool))
        return tf.ensure_shape(reported, [])

    reporting = dataset.enumerate().filter(as_written(report))
    callers.append(reporting)
    reporting = reporting.map(as_written(lambda index, element: element))
    variants = [tf.data.experimental.to_variant(choice) for choice in (reporting, dataset)]
    return tf.data.experimental.from_variant(
        tf.cond(is_watched, lambda: variants[0], lambda: variants[1]), dataset.element_spec
    )
