"""Conversions between NumPy dtypes that refuse to change a value."""

from __future__ import annotations

import numpy as np

from petastorm_repeat._columns.types.fields import NUMBER_KINDS

_NANOSECONDS = {"W": 604_800 * 10**9, "D": 86_400 * 10**9, "h": 3_600 * 10**9, "m": 60 * 10**9}
_NANOSECONDS.update(s=10**9, ms=10**6, us=10**3, ns=1)


class UnfitValue(Exception):
    """The value at this index of the raveled array has no place in the dtype. Callers know its row."""

    def __init__(self, index: int, problem: str):
        super().__init__(index, problem)
        self.index, self.problem = index, problem


def cast_numbers(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`values` as `dtype`. Floats may round to a narrower float; nothing is truncated or wraps around."""
    if values.dtype == dtype:
        return values
    if not values.size:
        return np.empty(values.shape, dtype)
    if values.dtype.kind not in NUMBER_KINDS or (values.dtype.kind == "c" and dtype.kind != "c"):
        raise unfit(0, values.flat[0], dtype)
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if np.can_cast(values.dtype, dtype):
            return result
        if dtype.kind in "fc":
            changed = np.isinf(result) & np.isfinite(values)
        else:
            changed = (result.astype(values.dtype) != values) | ((result < 0) != (values < 0))
            if values.dtype.kind == "f" and dtype.kind != "b":
                # Where casts saturate, the first float past the range would survive the round trip.
                changed |= values.astype(np.float64, copy=False) >= float(np.iinfo(dtype).max + 1)
    if changed.any():
        index = int(changed.argmax())
        raise unfit(index, values.flat[index], dtype)
    return result


def nanoseconds(times: np.ndarray) -> np.ndarray:
    """Dates and timestamps as int64 nanoseconds since 1970; durations as int64 nanoseconds."""
    if np.datetime_data(times.dtype)[0] in ("Y", "M") and times.dtype.kind == "M":
        times = times.astype("M8[D]")
    unit, step = np.datetime_data(times.dtype)
    ticks = times.view(np.int64)
    if not ticks.size:
        return ticks
    if unit not in _NANOSECONDS:
        raise UnfitValue(0, f"{times.dtype} values cannot be counted in whole nanoseconds")
    factor = _NANOSECONDS[unit] * step
    limit = np.iinfo(np.int64).max // factor
    if ticks.min() < -limit or ticks.max() > limit:
        index = int(((ticks < -limit) | (ticks > limit)).argmax())
        raise UnfitValue(index, f"{times.flat[index]} is outside the range of int64 nanoseconds")
    return ticks if factor == 1 else ticks * factor


def unfit(index: int, value: object, dtype: np.dtype) -> UnfitValue:
    shown = value.item() if isinstance(value, np.generic) and value.dtype.kind not in "Mm" else value
    return UnfitValue(index, f"{shown!r:.80} does not fit {dtype.name}")
