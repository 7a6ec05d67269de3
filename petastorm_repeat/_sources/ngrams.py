"""An NGram's windows as a source, for series that run on through row groups and files.

The timestamps and series of all rows are read first. That tells every window, so a unit here is the windows
that begin in one row group, and their number is known.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._columns import Block, contiguous, to_batch
from petastorm_repeat._operators.base import Workers
from petastorm_repeat._operators.decode import Decode, decoded
from petastorm_repeat._operators.fields import Fields
from petastorm_repeat._operators.ngram.definition import timestamp_name
from petastorm_repeat._operators.ngram.operator import windows_at
from petastorm_repeat._operators.ngram.starts import checked_times, window_starts
from petastorm_repeat._order.shards import Units
from petastorm_repeat._order.spans import NOTHING_OMITTED, Span
from petastorm_repeat._sources.base import Read, Source


class NGramSource(Source):
    def __init__(
        self,
        rows: Source,
        keys: Source,
        key_fields: Fields,
        files: np.ndarray,
        operator: Decode,
        workers: Workers,
    ):
        """`keys` has the same rows as `rows`, with only the timestamp and the series. `files` is by unit."""
        self._rows, self._operator, self._workers = rows, operator, workers
        self._times: np.ndarray | None = None  # as stored, where a transform must not change them
        ngram, units = operator.fields.ngram, range(len(rows.units.rows))
        blocks = workers.map(partial(_read_unit, keys, unit, None) for unit in units)
        sizes = np.array([block.num_rows for block in blocks], np.int64)
        self._first_row = np.cumsum(sizes) - sizes
        # The rows by series and time, and the places in that order at which windows begin.
        self._sorted = self._starts = np.zeros(0, np.int64)
        if sizes.any():
            self._sort(decoded(Block.concat(blocks), key_fields.selected), key_fields, files)
        firsts, lasts = (self._unit_of(self._sorted[self._starts + at]) for at in (0, ngram.length - 1))
        counts, self.spans_units = np.bincount(firsts, minlength=len(sizes)), bool((firsts != lasts).any())
        self._first_start, self.units = np.cumsum(counts) - counts, Units(counts, np.maximum(counts, 1))
        self.fingerprint, self.bytes_per_row = rows.fingerprint, rows.bytes_per_row * ngram.length

    def start_reading(self) -> Callable[[Span], Read]:
        return lambda span: (partial(self._read, span), int((span.stop - span.start) * self.bytes_per_row))

    def release(self) -> None:
        self._rows.release()

    def _sort(self, keys: Block, fields: Fields, files: np.ndarray) -> None:
        ngram, by_name = fields.ngram, {field.name: field for field in fields.selected}
        name = timestamp_name(ngram)
        times = checked_times(ngram, to_batch(keys.columns[name], by_name[name], ragged=True))
        series = [_numbered(keys.columns[name], name) for name in ngram.group_by]
        units = self._unit_of(np.arange(len(times)))
        order = np.argsort(times, kind="stable") if ngram.follows_series else np.arange(len(times))
        for numbers in series if ngram.span_row_groups else [units, *series]:
            order = order[np.argsort(numbers[order], kind="stable")]
        ends_series = np.zeros(len(order) - 1, bool)
        if not ngram.span_row_groups:
            ends_series = np.diff(units[order]) != 0
        if ngram.span_row_groups is None:  # Other groups may hold other series, so no more is joined.
            ends_series &= (np.diff(files[units[order]]) != 0) | (times[order[1:]] < times[order[:-1]])
        for numbers in series:
            ends_series |= np.diff(numbers[order]) != 0
        if not ngram.follows_series and type(self._operator) is not Decode:
            self._times = times
        starts = window_starts(ngram, times[order], ends_series)
        self._sorted, self._starts = order, starts[np.argsort(order[starts])]

    def _read(self, span: Span) -> Block:
        length, first = self._operator.fields.ngram.length, int(self._first_start[span.unit])
        starts = self._starts[first + span.start : first + span.stop]
        if span.omitted != NOTHING_OMITTED:
            starts = np.delete(starts, span.omitted - span.start)
        # Each place that some window covers, once. A window's rows then stand side by side.
        rising = np.sort(starts)
        new = np.minimum(np.diff(rising, append=rising[-1] + length), length)
        places = np.repeat(rising - (np.cumsum(new) - new), new) + np.arange(new.sum())
        block = self._gather(self._sorted[places], span)
        with self._rows.locating_errors(block):
            block = self._operator.run(block, self._workers)
        if self._times is not None:
            self._check_times(block, self._times[self._sorted[places]])
        return windows_at(block, np.searchsorted(places, starts), self._operator.fields)

    def _check_times(self, block: Block, stored: np.ndarray) -> None:
        fields = self._operator.fields
        name = timestamp_name(fields.ngram)
        times = checked_times(
            fields.ngram, to_batch(block.columns[name], fields.schema.fields[name], ragged=True)
        )
        if not np.array_equal(times, stored):
            raise ValueError(
                f"The transform changes the timestamps {name!r}, but windows that run on into the next row "
                "group are found by the stored ones. Give the NGram span_row_groups=True to go by those, or "
                "span_row_groups=False to go by the transform's, inside each row group."
            )

    def _gather(self, rows: np.ndarray, span: Span) -> Block:
        units = self._unit_of(rows)
        parts = [
            _read_unit(self._rows, unit, span.order).take(rows[units == unit] - self._first_row[unit])
            for unit in np.unique(units).tolist()
        ]
        return Block.concat(parts).take(np.argsort(np.argsort(units, kind="stable")))

    def _unit_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_row, rows, "right") - 1


def _read_unit(source: Source, unit: int, order: Any) -> Block:
    if not (size := int(source.units.rows[unit])):
        return Block({}, 0)
    block = source.start_reading()(Span(unit, 0, size, order=order))[0]()
    assert isinstance(block, Block), "For an NGram, a source gives its units whole."
    return block


def _numbered(column: Any, name: str) -> np.ndarray:
    """The same number for equal values. Nulls are a series too."""
    try:
        values = pa.array(column) if isinstance(column, np.ndarray) else contiguous(column)
        return pc.dictionary_encode(values, null_encoding="encode").indices.to_numpy()
    except pa.ArrowException:
        raise ValueError(
            f"group_by must name columns of single values, but {name!r} holds lists, arrays or structs."
        ) from None
