"""Points out poor mixing, and names the remedy."""

from __future__ import annotations

from collections.abc import Sequence

from petastorm_repeat._validation.judging.outcome import Outcome
from petastorm_repeat._validation.log import Log

POOR_LABEL_MIXING, _POOR_MIXING = 0.9, 0.5
_LEAST_SAMPLES = 1000  # Of fewer, a score is too rough to be brought up unasked.
REMEDY = (
    "Open the reader with virtual_shards, such as 32, or with more of them for many labels or a rare one. "
    "If that is not enough, rewrite the data in random order."
)


def has_labels(epochs: Sequence[Outcome]) -> bool:
    return any(one.labels for epoch in epochs for one in epoch.passes)


def poor_mixing(log: Log, epochs: Sequence[Outcome]) -> str | None:
    """Advice on a low mixing score. One shard alone, or a log with no labels or stored order, gets none."""
    if log.lone_shard or not (log.expected or has_labels(epochs)):
        return None
    judged = [epoch for epoch in epochs if epoch.complete and epoch.count >= _LEAST_SAMPLES]
    return _worst(POOR_LABEL_MIXING if has_labels(epochs) else _POOR_MIXING, judged)


def score_below(least: float, log: Log, epochs: Sequence[Outcome]) -> str | None:
    complete = [epoch for epoch in epochs if epoch.complete]
    if not _scores(complete):
        return (
            f"min_mixing={least} cannot be checked, since no mixing was measured. Pass `label`, and watch "
            "at least two batches with different labels."
        )
    found = _worst(least, complete)
    alone = " This is one worker's part of each step, so merge the workers' reports first."
    return found and f"{found} min_mixing is {least}.{alone if log.lone_shard else ''}"


def _scores(epochs: Sequence[Outcome]) -> dict[str, float]:
    by_label = has_labels(epochs)
    scores = {epoch.name.lower(): epoch.label_mixing if by_label else epoch.mixing for epoch in epochs}
    return {name: score for name, score in scores.items() if score is not None}


def _worst(least: float, epochs: Sequence[Outcome]) -> str | None:
    score, name = min(((score, name) for name, score in _scores(epochs).items()), default=(1.0, ""))
    if score >= least:
        return None
    if has_labels(epochs):
        return (
            f"Poor mixing: label_mixing is {score:.2f} in {name}, so batches hold less varied labels than in "
            f"a full shuffle, which can ruin the model. {REMEDY}"
        )
    return (
        f"Poor mixing: mixing is {score:.2f} in {name}, so batches draw on little of the storage. That does "
        f"harm only if the data is stored sorted, which `label` measures. {REMEDY}"
    )
