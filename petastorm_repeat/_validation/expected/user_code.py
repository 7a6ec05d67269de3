"""Runs a caller's predicate, key function and NGram rules over stored rows, in the plainest way."""

from __future__ import annotations

import copy
import datetime
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat import _columns
from petastorm_repeat._validation import keys
from petastorm_repeat._validation.expected.stored import StoredRows
from petastorm_repeat._validation.fields import Key

# How code that was written for one row fails on many, and the other way round.
_OTHER_FORM = (TypeError, ValueError, AttributeError, IndexError)
_TRIAL_ROWS = 4


def predicate_mask(predicate: Any, rows: StoredRows, *, batched: bool) -> np.ndarray:
    names = sorted(predicate.get_fields())
    if batched and (mask := _ask_about_frame(predicate, rows, names)) is not None:
        return mask
    try:
        cells = zip(*map(rows.cells, names), strict=True)
        return np.array(
            [bool(predicate.do_include(dict(zip(names, row, strict=True)))) for row in cells], bool
        )
    except _OTHER_FORM:
        if not batched or type(predicate).__name__ not in ("in_negate", "in_reduce"):
            raise
    return _ask_with_parts_answered(predicate, rows)


def _ask_about_frame(predicate: Any, rows: StoredRows, names: list[str]) -> np.ndarray | None:
    import pandas as pd

    columns, fields = zip(*map(rows.decoded, names), strict=True)
    frame = _columns.to_frame(_columns.Block(dict(zip(names, columns, strict=True)), len(rows)), fields)
    try:
        answer = predicate.do_include(frame)
    except _OTHER_FORM:
        return None
    if np.shape(answer) != (len(rows),):
        return None
    return pd.Series(answer).sort_index().astype("boolean").to_numpy(bool, na_value=False)


def _ask_with_parts_answered(predicate: Any, rows: StoredRows) -> np.ndarray:
    """The mask of a combination that takes single rows, although its parts take only frames."""
    combination = copy.copy(predicate)

    def answered(part: Any) -> Any:
        return SimpleNamespace(do_include=predicate_mask(part, rows, batched=True).item)

    # The validator may not import the predicates, so it finds the parts by their attributes' fixed names.
    held = vars(combination)
    if "_predicates" in held:
        held["_predicates"] = [answered(part) for part in held["_predicates"]]
    else:
        held["_predicate"] = answered(held["_predicate"])
    return np.array([bool(combination.do_include(row)) for row in range(len(rows))], bool)


class _Element:
    """Stands for a pipeline's element, whose fields may be attributes or items."""

    def __init__(self, value_of: Callable[[str], Any], rows: StoredRows):
        self.__value_of, self.__rows = value_of, rows

    def __getitem__(self, name: str) -> Any:
        if name not in self.__rows:
            raise KeyError(name)
        return self.__value_of(name)

    def __getattr__(self, name: str) -> Any:
        if name not in self.__rows:
            raise AttributeError(f"there is no stored column {name!r}")
        return self.__value_of(name)


def function_keys(key: Key, rows: StoredRows) -> pa.Table:
    """Call the function once for all rows if that gives what it gives row by row, or if only that works."""
    cells = functools.cache(rows.cells)
    failures: list[Exception] = []

    def keys_of(value_of: Callable[[str], Any], count: int) -> pa.Table | None:
        try:
            table = keys.key_table(key.parts(_Element(value_of, rows)))
        except Exception as error:  # Any framework's, since this may be the form that it was not written for.
            failures.append(error)
            return None
        return table if table.num_rows == count else None

    def one_by_one(count: int) -> pa.Table | None:
        tables = []
        for row in range(count):
            if (table := keys_of(lambda name, row=row: cells(name)[row], 1)) is None:  # type: ignore[misc]
                return None
            tables.append(table)
        return keys.join(tables).combine_chunks()

    at_once = keys_of(lambda name: _columns.to_batch(*rows.decoded(name), ragged=True), len(rows))
    trial = one_by_one(min(_TRIAL_ROWS, len(rows)))
    if at_once is not None and (
        trial is None or keys.digest(trial) == keys.digest(at_once[: trial.num_rows])
    ):
        return at_once
    if (table := one_by_one(len(rows))) is not None:
        return table
    reason = f"it raised {failures[-1]!r}" if failures else "it gave another number of keys"
    raise ValueError(
        f"To be used with a URL or a reader, a key function must give a stored row's key, but {reason}. "
        "Pass the key's field name instead, or the expected keys as a collection."
    ) from (failures[-1] if failures else None)


def series_keys(
    ngram: Any,
    key_steps: Mapping[str, int],
    groups: Sequence[tuple[Any, ...]],
    touching: np.ndarray | None = None,
) -> pa.Table:
    """The keys of an NGram's windows. A group is its number and file, and its rows' series, times, keys.

    `touching` is a mask of rows, and keeps only the windows that have one of them.
    """
    windows = _windows(ngram, groups, ngram.span_row_groups)
    numbers = np.repeat([group[0] for group in groups], [len(group[3]) for group in groups])
    if ngram.span_row_groups is None and all(numbers[each[0]] == numbers[each[-1]] for each in windows):
        windows = _windows(ngram, groups, False)
    places = np.array(sorted(windows), np.int64).reshape(-1, ngram.length)
    places = (places if touching is None else places[touching[places].any(axis=1)])[
        :, list(key_steps.values())
    ]
    stored = keys.join([group[-1] for group in groups])
    return keys.key_table([column.take(at) for column, at in zip(stored.columns, places.T, strict=False)])


def _windows(ngram: Any, groups: Sequence[tuple[Any, ...]], spans: bool | None) -> list[list[int]]:
    """The rows of each. With `spans` None, a series runs on into its file's next group if the times do."""
    runs: dict[Any, list[tuple[str, list[tuple[Any, int]]]]] = {}
    rows = itertools.count()
    for _, path, series, times, _ in groups:
        members: dict[Any, list[tuple[Any, int]]] = {}
        for time, *name in zip(times, *series, strict=True):
            members.setdefault(tuple(name), []).append((time, next(rows)))
        for key, own in members.items():
            own.sort()
            earlier = runs.setdefault(key, [])
            follows = earlier and earlier[-1][0] == path and earlier[-1][1][-1] < own[0]
            if earlier and (follows if spans is None else spans):
                earlier[-1][1].extend(own)
            else:
                earlier.append((path, own))
    return [
        [row for _, row in own[start : start + ngram.length]]
        for own in (sorted(run) for series in runs.values() for _, run in series)
        for start in window_starts(ngram, [time for time, _ in own])
    ]


def window_starts(ngram: Any, cells: Sequence[Any]) -> np.ndarray:
    """The first row of each window that the NGram keeps."""
    times = [int(t) if isinstance(t, np.integer) else t for t in cells]
    limit, starts, run = ngram.delta_threshold, [], 0
    if times and isinstance(times[0], np.datetime64) and not isinstance(limit, np.timedelta64):
        is_date = np.datetime_data(times[0].dtype)[0] == "D"
        unit = datetime.timedelta(days=1) if is_date else datetime.timedelta(microseconds=1)
        limit = np.timedelta64(limit if isinstance(limit, datetime.timedelta) else unit * limit)
    last_end = None
    for row, time in enumerate(times):
        run = run + 1 if row and time - times[row - 1] <= limit else 1
        start = row - ngram.length + 1
        if run >= ngram.length and (ngram.timestamp_overlap or last_end is None or times[start] > last_end):
            starts.append(start)
            last_end = time
    return np.array(starts, np.int64)
