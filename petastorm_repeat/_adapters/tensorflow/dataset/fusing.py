"""Does a user's calls on columns, where that gives what tf.data would. Each returns None where it cannot."""

from __future__ import annotations

from dataclasses import replace

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow.dataset.chain import Chain
from petastorm_repeat._operators.batch import Batch
from petastorm_repeat._operators.drop_short_batch import DropShortBatch
from petastorm_repeat._operators.shuffle import SlidingShuffle
from petastorm_repeat._order.maps.shards import Part


def shuffle_operator(chain: Chain, size: int, seed: int | None, reshuffle: bool) -> SlidingShuffle:
    number = len(chain.shuffles)
    if seed is None and chain.runtime.clock.given_seed is None:
        # tf.random.set_seed makes tf.data's own shuffle repeatable, so it does ours.
        global_seed = tf.compat.v1.random.get_seed(None)[0]
        global_seed = tf.get_static_value(global_seed) if tf.is_tensor(global_seed) else global_seed
        seed = None if global_seed is None else int(global_seed) + (number << 32)
    return SlidingShuffle(size, seed, reshuffle, number)


def shuffle(chain: Chain, operator: SlidingShuffle) -> Chain | None:
    # A map treats rows one by one, so shuffling them before it gives the same result.
    if chain.pipeline.batch is not None or not chain.has_only("map", "prefetch"):
        return None
    return replace(chain, pipeline=chain.pipeline.adding(operator))


def unbatch(chain: Chain) -> Chain | None:
    if chain.pipeline.batch is None:
        return None
    return _regrouped(chain, replace(chain.with_pipeline(batch=None), static_batch_size=None))


def batched(chain: Chain, size: int, drop_remainder: bool) -> Chain:
    """Over several epochs a batch may span two, and only the very last is dropped."""
    pipeline = chain.pipeline
    if pipeline.passes != 1:
        pipeline = replace(pipeline, batch=Batch(size, spans_passes=True, drops_last=drop_remainder))
    else:
        pipeline = replace(
            pipeline.adding(DropShortBatch(size)) if drop_remainder else pipeline, batch=Batch(size)
        )
    return replace(chain, pipeline=pipeline, static_batch_size=size if drop_remainder else None)


def batch(chain: Chain, size: int, drop_remainder: bool) -> Chain | None:
    return (
        None if chain.pipeline.batch is not None else _regrouped(chain, batched(chain, size, drop_remainder))
    )


def rebatch(chain: Chain, size: int, drop_remainder: bool) -> Chain | None:
    rows = unbatch(chain)
    batches = None if rows is None else batch(rows, size, drop_remainder)
    if batches is not None and chain.static_batch_size and chain.static_batch_size % size == 0:
        return replace(batches, static_batch_size=size)
    return batches


def shard(chain: Chain, count: int, index: int) -> Chain | None:
    pipeline, order, size = chain.pipeline, chain.pipeline.order, chain.rows_per_element
    # Rows that a reader drops or adds to even out its shards have no fixed storage position,
    # and virtual shards are divided among workers by the reader alone.
    if (
        not pipeline.source.is_seekable
        or order.shard.virtual
        or (order.shard.remainder != "keep" and order.shard.count > 1)
    ):
        return None
    dropped = [op.batch_size for op in pipeline.operators if isinstance(op, DropShortBatch)]
    dropped += [op.drops_short for op in chain.operations if op.drops_short is not None]
    # Unless they are given whole batches, the shards would each drop a short one of their own.
    if dropped and (set(dropped) != {size} or not pipeline.counts_are_known):
        return None
    parts = (*order.parts, Part(index, count, size, drops_short=bool(dropped)))
    loaded = chain.loaded and chain.runtime.clock.loaded_for(parts)
    return replace(chain.with_pipeline(order=replace(order, parts=parts)), loaded=loaded)


def _regrouped(before: Chain, after: Chain) -> Chain | None:
    """The cursor reads ahead itself, so a prefetch of the old elements is dropped."""
    if not before.has_only("prefetch") or not (before.is_dense and after.is_dense):
        return None
    return replace(after, operations=())
