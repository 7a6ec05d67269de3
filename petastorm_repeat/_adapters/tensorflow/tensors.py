"""Petastorm's interface for TensorFlow 1 graphs: one element for each `session.run`."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

QUEUE_SIZE_OP = "random_shuffling_queue_size"


def next_tensors(dataset: tf.data.Dataset, capacity: int, min_after_dequeue: int, is_batched: bool) -> Any:
    if tf.executing_eagerly():
        raise RuntimeError(
            "tf_tensors builds a TensorFlow 1 graph, but eager execution is on. "
            "Call it inside `with tf.Graph().as_default():`, or use make_petastorm_dataset."
        )
    if capacity > 0:
        if is_batched:
            raise ValueError(
                f"shuffling_queue_capacity={capacity} would shuffle whole batches of a batch reader, not "
                "rows. Pass shuffle_buffer_size to the reader instead."
            )
        if min_after_dequeue > capacity:
            raise ValueError(
                f"min_after_dequeue must be at most shuffling_queue_capacity, but got {min_after_dequeue} "
                f"and {capacity}. Lower it."
            )
        # The buffer is kept full, which satisfies any minimum, and is emptied at the end of each epoch.
        dataset = dataset.shuffle(capacity)
        tf.constant(capacity, name=QUEUE_SIZE_OP)
    return tf.compat.v1.data.make_one_shot_iterator(dataset).get_next()
