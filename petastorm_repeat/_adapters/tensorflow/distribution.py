"""What tf.distribute may do with our datasets."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

Policy = tf.data.experimental.AutoShardPolicy

# When TensorFlow refuses to shard a dataset, its error quotes the name of the dataset's source.
REFUSAL = (
    "a_shuffled_order_cannot_be_sharded_automatically__give_each_workers_reader_cur_shard_and_shard_count"
)


def own_options(is_sharded: bool, is_random: bool, chosen: Sequence[tf.data.Options]) -> tf.data.Options:
    """Automatic sharding gives each worker every k-th batch, which is exact only if all have one order."""
    options = tf.data.Options()
    if hasattr(options, "experimental_warm_start"):
        options.experimental_warm_start = False  # Creating an iterator must consume nothing.
    for users in chosen:
        options = options.merge(users)
    if options.experimental_distribute.auto_shard_policy in (None, Policy.AUTO):
        # There are no files in the graph, so FILE is refused wherever there are several workers.
        policy = Policy.OFF if is_sharded else Policy.FILE if is_random else Policy.AUTO
        options.experimental_distribute.auto_shard_policy = policy
    return options


def shards_by_order(options: tf.data.Options) -> bool:
    return bool(options.experimental_distribute.auto_shard_policy == Policy.DATA)
