"""Which of Keras's steps hold the same rows on any number of workers, given virtual shards."""

from __future__ import annotations

from petastorm_repeat._adapters.tensorflow.dataset.chain import Chain
from petastorm_repeat._adapters.tensorflow.distribution import is_among_workers
from petastorm_repeat._adapters.tensorflow.keras import seeking
from petastorm_repeat._formats.keras_journal import Entry, Run, Sharing
from petastorm_repeat._operators.drop_short_batch import DropShortBatch


def sharing_of(chain: Chain | None, above: tuple) -> Sharing | None:
    """How the workers share each step's rows, or None if a step is no known run of the global order."""
    if chain is None or (found := seeking.batch_size(chain, above)) is None:
        return None
    (size, spans_passes), pipeline = found, chain.pipeline
    workers, passes = pipeline.order.shard.count, pipeline.passes
    keeps_order = all(isinstance(each, DropShortBatch) for each in pipeline.operators)
    if not pipeline.order.shard.virtual or pipeline.order.parts or not keeps_order:
        return None
    # tf.distribute cuts each batch into a step for every worker, and a short batch into short steps.
    steps_per_batch = workers if is_among_workers() else 1
    if size % steps_per_batch:
        return None
    rows, batch_rows = pipeline.order.units.total_rows, size * workers
    if rows % (workers if spans_passes else batch_rows):
        passes = 1  # Where the second begins depends on the number of workers.
    full_steps = None if passes is None else rows * passes // batch_rows * steps_per_batch
    return Sharing(batch_rows // steps_per_batch, full_steps)


def moved(place: Entry, old: Run, new: Run) -> Entry:
    """Where the new workers go on. Raises unless the steps so far hold the same rows on both."""
    change = f"The backup is of {old.workers} workers, but this run has {new.workers}."
    if old.sharing is None or new.sharing is None:
        raise ValueError(
            f"{change} That needs virtual_shards, and ResumeEpoch must be given a dataset that does nothing "
            "but map, batch, repeat and prefetch, with a batch size that the number of workers divides. "
            f"Resume on {old.workers} workers."
        )
    if old.sharing.step_rows != new.sharing.step_rows:
        raise ValueError(
            f"{change} A step took {old.sharing.step_rows} rows over all workers, but now takes "
            f"{new.sharing.step_rows}. Choose the batch size that keeps it the same."
        )
    if old.has_used_up_dataset(place):
        return Entry(place.updates, place.epoch + 1, 0, place.epoch + 1, 0)
    limits = [each.full_steps for each in (old.sharing, new.sharing) if each.full_steps is not None]
    if limits and place.delivered > min(limits):
        raise ValueError(
            f"{change} It was made {place.delivered} steps into the dataset, but only the first "
            f"{min(limits)} hold the same rows on both, since an epoch does not divide into whole batches. "
            f"Resume on {old.workers} workers until a backup is made early in a new iteration."
        )
    return place
