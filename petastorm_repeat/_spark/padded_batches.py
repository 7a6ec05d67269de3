"""The converter's TensorFlow dataset, where `pad_value` is given."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow.dataset import fusing
from petastorm_repeat._adapters.tensorflow.dataset.chain import Chain
from petastorm_repeat._adapters.tensorflow.dataset.epoch_dataset import dataset_of
from petastorm_repeat._opening import runtime_of


def padded_batches(reader: Any, size: int, capacity: int, pad_value: Any) -> tf.data.Dataset:
    """The rows in the order of `unbatch().shuffle(capacity).batch(size)`, which itself cannot pad."""
    runtime = runtime_of(reader)
    assert runtime is not None
    rows = Chain.of(runtime, reader).with_pipeline(batch=None)
    if capacity:
        rows = replace(
            rows, pipeline=rows.pipeline.adding(fusing.shuffle_operator(rows, capacity, None, True))
        )
    batches = fusing.batched(rows, size, drop_remainder=False)
    return dataset_of(replace(batches, rows_per_element=size, padding={"pad_value": pad_value}))
