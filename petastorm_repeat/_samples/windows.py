"""An NGram's windows as samples. The timestamps and series of all rows tell every window."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from petastorm_repeat._columns import Block, to_batch
from petastorm_repeat._columns.blocks.buffers import runs
from petastorm_repeat._operators.base import Workers
from petastorm_repeat._operators.decode import Decode
from petastorm_repeat._operators.fields import PADDING_FIELD, check_names
from petastorm_repeat._operators.ngram.definition import timestamp_name
from petastorm_repeat._operators.ngram.operator import windows_at
from petastorm_repeat._operators.ngram.starts import checked_times, window_starts
from petastorm_repeat._samples.base import Samples
from petastorm_repeat._samples.scan import numbered, scan
from petastorm_repeat._sources.parquet.source import ParquetSource


class Windows(Samples):
    step = "ngram"

    def __init__(self, source: ParquetSource, operator: Decode, workers: Workers):
        """`operator` will decode and transform the rows, before they are put in windows."""
        self._fields, ngram = operator.fields, operator.fields.ngram
        self._may_reorder = not operator.keeps_length  # A transform of batches may.
        known = {**self._fields.known, **{field.name: field for field in self._fields.selected}}
        check_names("group_by", ngram.group_by, known)
        # The rows by series and time, and the places in that order at which windows begin.
        self._sorted = self._starts = np.zeros(0, np.int64)
        self._times: np.ndarray | None = None  # as stored, where a transform must not change them
        if source.units.total_rows:
            name = timestamp_name(ngram)
            keys = scan(source, [known[each] for each in dict.fromkeys([name, *ngram.group_by])], workers)
            times = checked_times(ngram, to_batch(keys.columns[name], known[name], ragged=True))
            series = [numbered(keys.columns[each], each) for each in ngram.group_by]
            self._sorted, self._starts = _find(ngram, times, series, source)
            needs_no_check = type(operator) is Decode or (ngram.follows_series and not self._may_reorder)
            self._times = None if needs_no_check else times
        first = lowest = highest = last = self._sorted[self._starts]
        for step in range(1, ngram.length):
            last = self._sorted[self._starts + step]
            lowest, highest = np.minimum(lowest, last), np.maximum(highest, last)
        super().__init__(source.units, first, lowest, highest)
        self.rows_each, self.spans_units = (
            ngram.length,
            bool((self.unit_of(first) != self.unit_of(last)).any()),
        )

    def plan(self, samples: np.ndarray) -> tuple[np.ndarray, Callable[[Block], Block]]:
        # Each place that some window covers, once. A window's rows then stand side by side.
        starts, length = self._starts[samples], self._fields.ngram.length
        rising = np.sort(starts)
        new = np.minimum(np.diff(rising, append=rising[-1] + length), length)
        places = runs(rising, new)
        return self._sorted[places], partial(self._build, places, starts)

    def _build(self, places: np.ndarray, starts: np.ndarray, rows: Block) -> Block:
        fields, starts = self._fields, np.searchsorted(places, starts)
        is_padding = np.zeros(rows.num_rows, bool)
        if PADDING_FIELD in fields.added:
            is_padding |= np.asarray(rows.columns.get(PADDING_FIELD, False))
        if self._times is not None:
            self._check_times(rows, self._times[self._sorted[places]], ~is_padding)
        windows = windows_at(rows, starts, fields)
        if not is_padding.any():
            return windows
        # One row that is padding makes all of its window so.
        before = np.concatenate([[0], np.cumsum(is_padding)])
        flags = before[starts + fields.ngram.length] > before[starts]
        return windows.with_columns({f"{step}/{PADDING_FIELD}": flags.copy() for step in fields.ngram.fields})

    def _check_times(self, rows: Block, stored: np.ndarray, is_real: np.ndarray) -> None:
        name = timestamp_name(ngram := self._fields.ngram)
        field = self._fields.schema.fields.get(name)
        times = field and checked_times(ngram, to_batch(rows.columns[name], field, ragged=True))
        if times is None or not np.array_equal(times[is_real], stored[is_real]):
            if self._may_reorder:
                raise ValueError(
                    "With an NGram, a transform of batches must keep the rows' order and their timestamps, "
                    f"but it changed or removed {name!r}. Keep both, or use a transform of rows."
                )
            raise ValueError(
                f"The transform changes the timestamps {name!r}, but these windows were found by the stored "
                "ones. Give the NGram span_row_groups=True to go by those. Or, on a plain reader, pass "
                "span_row_groups=False to go by the transform's, inside each row group."
            )


def _find(
    ngram: Any, times: np.ndarray, series: list[np.ndarray], source: ParquetSource
) -> tuple[np.ndarray, np.ndarray]:
    units = np.repeat(np.arange(len(source.units.rows)), source.units.rows)
    order = np.argsort(times, kind="stable") if ngram.follows_series else np.arange(len(times))
    for numbers in series if ngram.span_row_groups else [units, *series]:
        order = order[np.argsort(numbers[order], kind="stable")]
    ends_series = np.zeros(len(order) - 1, bool)
    if not ngram.span_row_groups:
        ends_series = np.diff(units[order]) != 0
    if ngram.span_row_groups is None:  # Other groups may hold other series, so no more is joined.
        ends_series &= (np.diff(source.files[units[order]]) != 0) | (times[order[1:]] < times[order[:-1]])
    for numbers in series:
        ends_series |= np.diff(numbers[order]) != 0
    starts = window_starts(ngram, times[order], ends_series)
    return order, starts[np.argsort(order[starts])]
