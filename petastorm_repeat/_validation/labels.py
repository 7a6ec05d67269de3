"""Keeps the labels of a few batches, and tells how near their variety comes to a full shuffle's."""

from __future__ import annotations

import datetime
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from petastorm_repeat._validation import keys

_BATCHES_KEPT = 64
_LEAST_BATCH, _LARGEST_BATCH = 32, 1024  # Smaller batches are joined, and larger ones are cut.
_QUANTILES = 16


def label_column(value: Any) -> np.ndarray:
    value = keys.as_numpy(value)
    return np.asarray(value, object if isinstance(value, list | tuple) else None).ravel()


@dataclass(frozen=True, eq=False)
class LabelSample:
    """Which batches are kept depends only on their numbers, so all workers keep those of the same steps."""

    batch_size: int
    count: int = 0  # Of all labels so far.
    batches: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def for_batches_of(cls, size: int) -> LabelSample:
        return cls(min(size * math.ceil(_LEAST_BATCH / size), _LARGEST_BATCH))

    def extended(self, labels: np.ndarray) -> LabelSample:
        size, end = self.batch_size, self.count + len(labels)
        touched = range(self.count // size, math.ceil(end / size))
        # Fibonacci hashing spreads the kept batches evenly, however many there will be.
        chosen = sorted({*self.batches, *touched}, key=lambda n: (n + 1) * 0x9E3779B9 % 2**32)[:_BATCHES_KEPT]
        batches = {number: self.batches.get(number, np.zeros(0)) for number in chosen}
        for number in filter(touched.__contains__, chosen):
            new = labels[max(number * size - self.count, 0) : (number + 1) * size - self.count]
            batches[number] = np.concatenate([batches[number], _as_numbers(new)])
        return replace(self, count=end, batches=batches)


def _as_numbers(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind in "biufmM":
        return labels.astype(np.float64)
    return np.array([_as_number(label) for label in labels.tolist()], np.float64)


def _as_number(label: Any) -> float:
    if isinstance(label, str | bytes):
        return zlib.crc32(label.encode() if isinstance(label, str) else label)
    if isinstance(label, datetime.date):
        return label.timestamp() if isinstance(label, datetime.datetime) else label.toordinal()
    try:
        return float(np.asarray(keys.as_numpy(label)).astype(np.float64))  # None becomes NaN.
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"A label must be one number, date or text, but got {label!r:.80}. "
            "Pass a function as `label`, such as one that finds the class of a one-hot vector."
        ) from error


def label_mixing(samples: Sequence[LabelSample]) -> float | None:
    """The workers' batches of one step count as one batch, since they make one gradient."""
    steps = sorted(set.intersection(*(set(sample.batches) for sample in samples))) if samples else []
    if len(steps) < 2:
        return None
    batches = [np.concatenate([sample.batches[step] for sample in samples]) for step in steps]
    _, classes, counts = np.unique(np.concatenate(batches), return_inverse=True, return_counts=True)
    # Numbers that are all different may still be close together, so they are also judged by their quantile.
    quantiles = ((np.cumsum(counts) - counts) * _QUANTILES // len(classes))[classes]
    sizes, shuffle = np.array(list(map(len, batches))), np.random.RandomState(0).permutation(len(classes))
    pairs = [(_variety(each, sizes), _variety(each[shuffle], sizes)) for each in (classes, quantiles)]
    return min((min(found / best, 1.0) for found, best in pairs if best > 0), default=None)


def _variety(classes: np.ndarray, sizes: np.ndarray) -> float:
    """How many classes a batch holds beyond one, on average, where a rare one counts for less."""
    perplexities = []
    for batch in np.split(classes, np.cumsum(sizes)[:-1]):
        shares = np.unique(batch, return_counts=True)[1] / len(batch)
        perplexities.append(np.exp(-shares @ np.log(shares)))
    return float(np.average(perplexities, weights=sizes)) - 1
