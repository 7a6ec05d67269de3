"""A queue in which a graph leaves each element's keys, for Python to fetch many at once.

It outlives the iterators, so a report also finds the last elements of a pass that was abandoned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf


class Backlog:
    def __init__(self, add: Callable[..., Any]):
        self._add = add
        self._queue: Any = None

    @staticmethod
    def allowing_checkpoints(options: tf.data.Options) -> tf.data.Options:
        """tf.data refuses to save an iterator that uses a queue, though nothing in this one needs saving."""
        if options.experimental_external_state_policy is not None:
            return options
        lenient = tf.data.Options()
        lenient.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.WARN
        return options.merge(lenient)

    def put(self, head: Any, tensors: Sequence[Any]) -> None:
        """Queues one element's keys, inside the graph. `head` is a ticket and a position.

        The queue pads what it hands out, so the lengths go in too.
        """
        vectors = [each if each.shape.rank == 1 else tf.reshape(each, [-1]) for each in tensors]
        components = [head, *vectors, *(tf.size(each) for each in vectors)]
        if self._queue is None:
            with tf.init_scope(), tf.device("CPU"):
                self._queue = tf.queue.PaddingFIFOQueue(
                    -1, [each.dtype for each in components], [[None] * each.shape.rank for each in components]
                )
        self._queue.enqueue(components)

    def drain(self) -> None:
        """Calls `add` with each ticket, position and arrays, in order. One thread may drain at a time."""
        with tf.init_scope():
            size = 0 if self._queue is None else int(self._queue.size())
            if not size:
                return
            heads, *columns = (each.numpy() for each in self._queue.dequeue_many(size))
        padded, lengths = columns[: len(columns) // 2], columns[len(columns) // 2 :]
        for row, (ticket, position) in enumerate(heads.tolist()):
            self._add(
                ticket, position, *(each[row, : n[row]] for each, n in zip(padded, lengths, strict=True))
            )
