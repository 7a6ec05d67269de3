"""Where the windows of a resolved NGram begin."""

from __future__ import annotations

import datetime
from typing import Any

import numpy as np


def window_starts(ngram: Any, timestamps: np.ndarray, ends_series: np.ndarray | None = None) -> np.ndarray:
    """The first row of each window that is kept. `ends_series` is true between two series."""
    steps = ngram.length - 1
    if len(timestamps) <= steps:
        return np.zeros(0, np.int64)
    times = checked_times(ngram, timestamps)
    ends_series = np.zeros(len(times) - 1, bool) if ends_series is None else ends_series
    falls = np.flatnonzero((times[1:] < times[:-1]) & ~ends_series)
    if steps and falls.size:
        raise NotImplementedError(
            f"An NGram needs each row group sorted by {ngram.timestamp_field.name!r}, but "
            f"{times[falls[0] + 1]} follows {times[falls[0]]}. Sort the rows when you write them, or pass "
            "group_by or span_row_groups."
        )
    breaks_before = np.concatenate(
        [[0], np.cumsum(_too_far_apart(times, ngram.delta_threshold) | ends_series)]
    )
    starts = np.flatnonzero(breaks_before[steps:] == breaks_before[: len(times) - steps])
    if ngram.timestamp_overlap:
        return starts
    kept: list[int] = []
    series = np.concatenate([[0], np.cumsum(ends_series)])
    for start in starts.tolist():
        if not kept or series[start] != series[kept[-1]] or times[start] > times[kept[-1] + steps]:
            kept.append(start)
    return np.array(kept, np.int64)


def checked_times(ngram: Any, timestamps: np.ndarray) -> np.ndarray:
    name, times = ngram.timestamp_field.name, np.asarray(timestamps)
    has_none = times.dtype == object and any(time is None for time in times)
    if np.ma.is_masked(timestamps) or has_none or (times != times).any():
        raise ValueError(
            f"An NGram's timestamps cannot be null or NaN, but column {name!r} has some. "
            "Leave those rows out with a predicate or filters."
        )
    if times.dtype == object and isinstance(times[0], datetime.date | np.generic):
        times = np.array([np.datetime64(t) if isinstance(t, datetime.date) else t for t in times])
    if times.ndim != 1 or times.dtype.kind not in "iufmMO" or isinstance(times[0], str | bytes):
        raise ValueError(f"An NGram's timestamps must be numbers or times, but {name!r} holds {times[0]!r}.")
    return times


def _too_far_apart(times: np.ndarray, threshold: Any) -> np.ndarray:
    if times.dtype.kind == "i":
        times = times.astype(np.uint64)  # The gaps of a rising series then cannot overflow.
    gaps = times[1:] - times[:-1]
    if gaps.dtype.kind == "m" and isinstance(threshold, datetime.timedelta):
        threshold = np.timedelta64(threshold)
    elif gaps.dtype.kind == "m" and not isinstance(threshold, np.timedelta64):
        # A bare number counts days for dates and microseconds for times, whatever unit is stored.
        gaps = gaps / np.timedelta64(1, "D" if np.datetime_data(gaps.dtype)[0] == "D" else "us")
    return gaps > threshold
