"""Shuffles elements that run on through epochs, as batches do, and keeps every row in its epoch.

An element that spans two epochs stays where it is. Others are shuffled in windows that end with an epoch.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow import private_api
from petastorm_repeat._adapters.tensorflow.calls import as_written

# An element's number lies below this, and above it lies a number that is drawn for each iteration.
_NUMBERS, _DRAWS = 1 << 48, 1 << 14


class Spacing(NamedTuple):
    """Where the epochs end among a dataset's elements."""

    epoch_rows: int
    element_rows: int = 1
    skipped_rows: int = 0

    def inside_epoch_of(self, number: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The start and the stop of the elements that lie wholly in the epoch in which this one begins."""
        rows, size, skipped = self
        first_row = (skipped + number * size) // rows * rows - skipped
        return tf.maximum(-(-first_row // size), 0), (first_row + rows) // size


def shuffled(
    dataset: tf.data.Dataset, spacing: Spacing, size: int, seed: Any, reshuffles: bool
) -> tf.data.Dataset:
    def window_of(mark: tf.Tensor, _: Any) -> tf.Tensor:
        """The mark of its first element."""
        number = mark % _NUMBERS
        start, stop = spacing.inside_epoch_of(number)
        return tf.where(number < stop, mark - (number - start) % size, mark)

    def length_of(window: tf.Tensor) -> tf.Tensor:
        number = window % _NUMBERS
        return tf.clip_by_value(spacing.inside_epoch_of(number)[1] - number, 1, size)

    def shuffled(window: tf.Tensor, marked: tf.data.Dataset) -> tf.data.Dataset:
        # Dataset.shuffle holds a resource, which cannot be checkpointed inside a function.
        attributes = {"buffer_size": length_of(window), "seed": window, "seed2": 1}
        return private_api.apply_raw_op(tf.raw_ops.ShuffleDataset, marked, marked, **attributes)

    # A one-shot iterator could not capture Dataset.random.
    draw = tf.data.Dataset.range(_DRAWS).shuffle(_DRAWS, seed, reshuffles).take(1)
    marks = draw.flat_map(as_written(lambda n: tf.data.Dataset.range(n * _NUMBERS, tf.int64.max)))
    result = (
        tf.data.Dataset.zip((marks, dataset))
        .group_by_window(as_written(window_of), as_written(shuffled), window_size_func=as_written(length_of))
        .map(as_written(lambda _, element: element))
        .shuffle(1)  # It moves nothing. By it ResumeEpoch knows an order that the reader cannot make again.
    )
    length = tf.get_static_value(dataset.cardinality())
    if length in (None, tf.data.UNKNOWN_CARDINALITY):
        return result
    return result.apply(tf.data.experimental.assert_cardinality(length))
