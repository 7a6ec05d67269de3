"""Watches a tf.data.Dataset from inside its graph."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from petastorm_repeat._adapters.tensorflow import private_api
from petastorm_repeat._adapters.tensorflow.calls import as_written, call_python
from petastorm_repeat._adapters.tensorflow.distribution import REFUSAL, Policy
from petastorm_repeat._validation.frameworks.tf_backlog import Backlog
from petastorm_repeat._validation.recording.iterables import Watch
from petastorm_repeat._validation.recording.recorder import Stream, Values

_ELEMENTS_PER_CALL = 128


def _in_graph(function: Callable[..., int], inputs: list[Any]) -> Any:
    """The call counts as stateless, so that iterators can be checkpointed; it is kept by using its result."""
    (result,) = tf.nest.flatten(call_python(lambda *values: np.int64(function(*values)), inputs, [tf.int64]))
    result.set_shape([])
    return result


class _Iterations:
    """The streams of one watched dataset. Each iterator holds a ticket and its count of elements."""

    def __init__(self, watch: Watch, length: Any):
        self._watch = watch
        self.length = -1 if tf.is_tensor(length) else int(length)  # Negative if it is unknown.
        self._parts, self._has_padding = 0, False
        self._streams: dict[int, Stream] = {}

    def tensors(self, element: Any) -> list[Any]:
        """The key's parts, then the padding flags and the labels if there are any."""
        parts, padding, labels = self._watch.found_in(element)
        self._parts, self._has_padding = len(parts), padding is not None
        others = [tf.convert_to_tensor(each) for each in (padding, labels) if each is not None]
        return [*map(_key_tensor, parts), *others]

    def begin(self, _: Any, length: Any) -> int:
        self._watch.recorder.catch_up()
        # Random, so that an iterator restored from another process's checkpoint is not taken for one of ours.
        ticket = secrets.randbits(63)
        self._streams[ticket] = self._watch.stream(int(length) if length >= 0 else None)
        return ticket

    def add(self, ticket: Any, position: Any, *arrays: Any) -> int:
        ticket, position = int(ticket), int(position)
        stream = self._streams.get(ticket)
        if stream is None or position != stream.position:
            # A later prefetch may have read on between the iterator's checkpoint and the validator's state.
            if self._watch.recorder.has_loaded(position):
                return position + 1
            stream = self._streams[ticket] = self._watch.stream(None, resumed=True)
        padding = arrays[self._parts] if self._has_padding else None
        parts = self._watch.key.of_samples(arrays[: self._parts])
        with self._watch.recorder.lock:  # So that a state's position agrees with its keys.
            stream.add(Values(parts, padding, arrays[-1] if self._watch.label else None))
            stream.position = position + 1
            if stream.position == self.length:
                stream.end()
        return position + 1

    def next_heads(self, ticket: Any, start: Any) -> np.ndarray:
        """The ticket and the position of each of the next elements. An iterator without a ticket gets one."""
        self._watch.recorder.catch_up()
        tickets = np.full(_ELEMENTS_PER_CALL, ticket or self.begin(None, self.length), np.int64)
        return np.stack([tickets, start + np.arange(_ELEMENTS_PER_CALL)], axis=1)

    def end(self, ticket: Any, _: Any) -> int:
        self._watch.recorder.catch_up()
        if int(ticket) in self._streams:
            self._streams.pop(int(ticket)).end()
        return 0


def _recorded_one_by_one(source: Any, iterations: _Iterations, ticket: Any) -> Any:
    def record(position: Any, element: Any) -> Any:
        return _in_graph(iterations.add, [ticket, position, *iterations.tensors(element)]), element

    # Unlike map, scan is never made parallel, so keys are recorded in the order of delivery.
    return source.scan(np.int64(0), as_written(record))


def _recorded_in_bulk(source: Any, iterations: _Iterations, ticket: Any, backlog: Backlog, name: Any) -> Any:
    """With no `ticket`, each iterator gets one with its first element."""

    def next_heads(held: Any, start: Any) -> Any:
        (heads,) = tf.nest.flatten(call_python(iterations.next_heads, [held, start], [tf.int64]))
        heads.set_shape([None, 2])
        return heads[0, 0], heads

    def record(head: Any, element: Any) -> Any:
        # A restored iterator has heads with its old ticket, but its end is announced with a new one.
        backlog.put(head if ticket is None else tf.stack([ticket, head[1]]), iterations.tensors(element))
        return element

    starts = tf.data.Dataset.range(0, 2**62, _ELEMENTS_PER_CALL)
    first = np.int64(0) if ticket is None else ticket
    # The prefetch moves Python's work to another thread. The source itself is not read ahead.
    heads = starts.scan(first, as_written(next_heads), name=name).prefetch(1).unbatch(name=name)
    numbered = tf.data.Dataset.zip((heads, source))
    # A map that has state is never made parallel. Dataset.map would hand each call to another thread.
    mapped = numbered.map(as_written(record))
    function = private_api.traced_function(mapped)
    return private_api.apply_raw_op(
        tf.raw_ops.MapDataset,
        numbered,
        mapped,
        f=function,
        other_arguments=function.captured_inputs,
        use_inter_op_parallelism=False,
        preserve_cardinality=True,
    )


def watch_dataset(dataset: Any, watch: Watch, *, in_bulk: bool) -> Any:
    """`in_bulk` is cheaper, but is another chain of ops, so the two cannot share a checkpoint."""
    # Our own dataset may reorder later calls; the recording must stay where the caller put it.
    source = private_api.plain(dataset)
    kind = tf.compat.v1.data.Dataset if isinstance(source, tf.compat.v1.data.Dataset) else tf.data.Dataset
    length = _cardinality(source)
    iterations = _Iterations(watch, length)
    options = _options(source)
    # When tf.distribute refuses to shard, it quotes one of our ops, whose name must be the remedy.
    is_refused = options.experimental_distribute.auto_shard_policy == Policy.FILE
    name = REFUSAL if is_refused and source is not dataset else None
    backlog = None
    if in_bulk and tf.executing_eagerly() and kind is tf.data.Dataset and not private_api.missing_members():
        backlog = Backlog(iterations.add)
        watch.recorder.backlogs.append(backlog.drain)
        options = backlog.allowing_checkpoints(options)

    def one_iteration(ticket: Any) -> Any:
        if backlog is None:
            recorded = _recorded_one_by_one(source, iterations, ticket)
        else:
            recorded = _recorded_in_bulk(source, iterations, ticket, backlog, name)
        never = kind.range(1).filter(as_written(lambda one: _in_graph(iterations.end, [ticket, one]) > 0))
        return recorded.concatenate(never.flat_map(as_written(lambda _: source)))

    if backlog is not None and iterations.length > 0:
        # Its end needs no watching, and each iterator starts sooner without the flat_map.
        watched = _recorded_in_bulk(source, iterations, None, backlog, name)
    else:
        # Fed with the range's element, `begin` runs at the first next(), not when an iterator is made.
        watched = kind.range(1, name=name).flat_map(
            as_written(lambda one: one_iteration(_in_graph(iterations.begin, [one, length])))
        )
    return _with_cardinality(watched, length).with_options(options)


def _key_tensor(part: Any) -> Any:
    tensor = tf.convert_to_tensor(getattr(part, "flat_values", part))
    if not (tensor.dtype.is_integer or tensor.dtype in (tf.string, tf.bool)):
        raise TypeError(
            f"Keys must be integers, text or bytes, but got a tensor of {tensor.dtype.name}. "
            "Choose another key, or have the reader number the rows with row_id_field."
        )
    return tensor


def _cardinality(dataset: Any) -> Any:
    """An int where it can be known now, otherwise a tensor."""
    if tf.is_symbolic_tensor(tf.data.experimental.to_variant(dataset)):
        return dataset.cardinality()
    with tf.init_scope():
        return np.int64(dataset.cardinality())


def _with_cardinality(dataset: Any, length: Any) -> Any:
    def counted() -> Any:
        return dataset.apply(tf.data.experimental.assert_cardinality(length))

    if tf.is_tensor(length):
        chosen = tf.cond(
            tf.not_equal(length, tf.data.UNKNOWN_CARDINALITY),
            lambda: tf.data.experimental.to_variant(counted()),
            lambda: tf.data.experimental.to_variant(dataset),
        )
        either = tf.data.experimental.from_variant(chosen, dataset.element_spec)
        return private_api.as_version_1(either) if isinstance(dataset, tf.compat.v1.data.Dataset) else either
    return dataset if length == tf.data.UNKNOWN_CARDINALITY else counted()


def _options(dataset: Any) -> Any:
    """flat_map does not hand on the options of the datasets inside it, the sharding policy among them."""
    if tf.is_symbolic_tensor(tf.data.experimental.to_variant(dataset)):
        return private_api.options_of(dataset)
    with tf.init_scope():
        return dataset.options()
