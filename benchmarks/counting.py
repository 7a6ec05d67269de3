"""Consumers that return the number of rows, the sum of their ids, and the time of the last."""

import time

import numpy as np


def in_graph(dataset):
    import tensorflow as tf

    @tf.autograph.experimental.do_not_convert
    def add(totals, batch):
        ids = batch["id"] if isinstance(batch, dict) else batch.id
        return totals[0] + tf.size(ids, tf.int64), totals[1] + tf.reduce_sum(ids), tf.timestamp()

    # The clock stops at the last batch, since tf.data may then wait half a second for its tuning thread.
    rows, total, end = dataset.reduce((np.int64(0), np.int64(0), np.float64(0)), add)
    return int(rows), int(total), float(end)


def in_python(id_batches):
    rows = total = 0
    for ids in id_batches:
        rows, total = rows + len(ids), total + int(np.sum(ids))
    return rows, total, time.time()
