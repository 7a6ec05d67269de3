"""The padding-free form of a batch of packs, made in the graph."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from petastorm_repeat._columns.conversion.flat import ADDED
from petastorm_repeat._schema.pack import POSITIONS, SEGMENTS


def flattened(packs: dict[str, Any]) -> dict[str, Any]:
    is_token = packs[SEGMENTS] > 0
    batch = {
        name: tf.boolean_mask(values, is_token)[tf.newaxis] if values.shape.rank > 1 else values
        for name, values in packs.items()
        if name != SEGMENTS
    }
    is_first = tf.equal(batch[POSITIONS][0], 0)
    edges = tf.concat([tf.cast(tf.where(is_first)[:, 0], tf.int32), tf.shape(is_first)], 0)
    numbers, longest = tf.cumsum(tf.cast(is_first, tf.int32)) - 1, tf.reduce_max(edges[1:] - edges[:-1])
    return batch | dict(zip(ADDED, (numbers[tf.newaxis], edges, edges, longest, longest), strict=True))
