"""How much of the storage a run of samples draws on."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

_RUNS, _RUN_SAMPLES, _LEAST_SAMPLES = 32, 128, 3
_REACH = 4  # A sample stands for the storage up to the next, but for at most this many of a shuffle's gaps.


def run_positions(counts: Sequence[int]) -> np.ndarray:
    """One row for each run, in an epoch of workers' passes of these lengths, laid end to end.

    Workers step together, so a run takes a part from each, at the same point of its pass.
    """
    length = -(-min(_RUN_SAMPLES, sum(counts) // 4) // max(len(counts), 1))
    # Spread by the golden ratio, so as not to fall in step with row groups or windows.
    points = np.arange(1, _RUNS + 1)[:, None] * 0.6180339887 % 1
    parts = [np.zeros((_RUNS, 0), np.int64)]
    for offset, count in zip(np.cumsum([0, *counts]), counts, strict=False):
        own = min(length, count)
        parts.append(offset + (points * (count - own + 1)).astype(np.int64) + np.arange(own))
    return np.hstack(parts)


def storage_mixing(
    counts: Sequence[int], delivered_at: np.ndarray, stored_at: np.ndarray, stored: int
) -> float | None:
    """The storage that lies between a run's samples, as a share of that in a full shuffle."""
    drawn_on = shuffled = 0.0
    for run in run_positions(counts):
        places = np.unique(stored_at[np.isin(delivered_at, run)])
        size, room = len(places), stored - len(places)
        if size >= _LEAST_SAMPLES and room > 0:
            reach = min(_REACH / size, 1)
            drawn_on += np.minimum(np.diff(places) - 1, reach * room).sum()
            # A gap between random places is a share of the room that follows Beta(1, size).
            shuffled += room * (size - 1) / (size + 1) * (1 - (1 - reach) ** (size + 1))
    return min(float(drawn_on / shuffled), 1.0) if shuffled else None
