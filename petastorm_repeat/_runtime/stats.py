"""Where a reader's time has gone, and what to do about it."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from petastorm_repeat._meter import Work
from petastorm_repeat._runtime.mixture import sources_of
from petastorm_repeat._runtime.pipeline import Pipeline
from petastorm_repeat._runtime.pool import Pool

_KEEPS_UP_BELOW = 0.1  # of the time, spent waiting
_MOSTLY_IDLE_BELOW = 0.3  # of a step's seconds, spent on a core
_REMEDIES = {
    "read": "select fewer columns with schema_fields, filter on partitions, or give it more cores",
    "store": "raise workers_count, or keep a copy with cache_type='local-disk'",
    "reread": "row groups are decoded several times, so raise memory_limit, or use fewer virtual_shards",
    "spill": "raise memory_limit, or use fewer virtual_shards",
    "mix": "select fewer columns in each source with schema_fields",
    "shuffle": "select fewer columns with schema_fields, or use a smaller shuffle buffer",
    "decode": "store smaller images or arrays, or give it more cores",
    "transform": "make the function faster, or pass reader_pool_type='process' if it holds the GIL",
    "transform in processes": "make the function faster, or give it more cores and a higher workers_count",
    "ngram": "take fewer fields at each step, or give it more cores",
    "stack": "stack fewer columns, or give it more cores",
    "group": "select fewer columns with schema_fields, or give it more cores",
    "pack": "pack fewer columns with schema_fields, or give it more cores",
    "convert": "take larger batches in place of rows, or make a collate_fn faster",
}


@dataclass(frozen=True)
class Stats:
    """What a reader has done so far, for all its consumers. `print` shows it as a table.

    Attributes:
        steps: The `rows`, `bytes`, `seconds` and `cpu_seconds` of each step that has run, by name. They
            include what has been read ahead, and the seconds are summed over the workers.
        rows: How many the consumer has been given. They are counted a chunk of many at a time.
        seconds: How long the consumer's loops have run.
        waited_seconds: How much of that they spent waiting for the reader.
        limit: The step that holds the loop back, or "consumer" if the reader keeps up. None if too little
            has been read to tell.
        advice: Names the limit and the remedy, any temporary file that has been written, and groups whose
            rows are scattered.
    """

    steps: Mapping[str, Work]
    rows: int
    seconds: float
    waited_seconds: float
    limit: str | None
    advice: str

    def __str__(self) -> str:
        lines = [f"{'step':<10}{'rows':>14}{'MB':>10}{'seconds':>10}{'on a core':>11}"]
        lines += [
            f"{name:<10}{w.rows:>14,}{w.bytes / 1e6:>10,.1f}{w.seconds:>10.2f}{w.cpu_seconds:>11.2f}"
            for name, w in self.steps.items()
        ]
        waited = f"waited {self.waited_seconds:.2f} of {self.seconds:.2f} seconds"
        return "\n".join([*lines, f"The consumer took {self.rows:,} rows, and {waited}.", self.advice])

    def to_dict(self) -> dict[str, Any]:
        """The same, as values that JSON can hold."""
        return vars(self) | {"steps": {name: work._asdict() for name, work in self.steps.items()}}


def stats_of(pool: Pool, pipeline: Pipeline) -> Stats:
    stats = _timed(pool)
    notes = dict.fromkeys(each.samples.advice for each in sources_of(pipeline) if each.samples is not None)
    return replace(stats, advice=" ".join(filter(None, [stats.advice, *notes])))


def _timed(pool: Pool) -> Stats:
    steps, (rows, returns, waited, away) = pool.meter.steps, pool.meter.consumer
    share = waited / (waited + away) if returns else 1
    if not rows or not returns or (not steps and share >= _KEEPS_UP_BELOW):
        return Stats(steps, rows, waited + away, waited, None, "Too little has been read to name a limit.")
    if share < _KEEPS_UP_BELOW:
        limit = "consumer"
        advice = (
            f"The reader keeps up, as your loop waits for only {share:.0%} of its time, so speed up what "
            "follows it: the model, a DataLoader's collate_fn, or tf.data calls (see dataset.explain())."
        )
    else:
        limit = max(steps, key=lambda name: steps[name].seconds)
        advice = f"Your loop waits for {share:.0%} of its time, and the limit is the {limit} step: "
        advice += f"{_remedy(limit, steps[limit], pool)}."
    if "spill" in steps and limit != "spill":
        advice += (
            f" Row groups have waited in a temporary file in {tempfile.gettempdir()}: {_REMEDIES['spill']}."
        )
    return Stats(steps, rows, waited + away, waited, limit, advice)


def _remedy(step: str, work: Work, pool: Pool) -> str:
    if pool.kind == "dummy":
        return "nothing is read ahead, so use this package's reader with reader_pool_type='thread'"
    if step == "read" and work.cpu_seconds < _MOSTLY_IDLE_BELOW * work.seconds:
        return _REMEDIES["store"]
    return _REMEDIES["transform in processes" if step == "transform" and pool.kind == "process" else step]
