"""Compares one epoch's keys with the expected ones, in this process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._validation import keys
from petastorm_repeat._validation.judging.mixing_score import run_positions
from petastorm_repeat._validation.log import Run

# After a fault's key. A position that does not exist is -1.
FAULT_COLUMNS = ("seen", "wanted", "stored_at", "first_at", "last_at", "workers")
_PLOTTED_POINTS = 3000


class Naming(Enum):
    """Which of the faulty keys a tally has."""

    ALL = auto()
    TOO_MANY = auto()  # There are some, but it has none.
    NOT_COMPARED = auto()
    NO_STANDARD = auto()  # Nothing was expected, and the workers' digests cannot show whether they overlap.


@dataclass(frozen=True)
class Tally:
    faults: pa.Table  # In key order: each key that came too often, or, if `cover` was asked for, too seldom.
    wanted: int  # The number of expected samples.
    # The samples at `sampled_positions`, without the keys that are not stored exactly once.
    delivered_at: np.ndarray
    stored_at: np.ndarray
    naming: Naming = Naming.ALL


def plotted_positions(count: int) -> np.ndarray:
    """The stride is odd, to be out of step with batches."""
    return np.arange(0, count, count // _PLOTTED_POINTS | 1)


def sampled_positions(counts: Sequence[int]) -> np.ndarray:
    """The positions that are plotted, and those at which the mixing score is measured."""
    return np.union1d(plotted_positions(sum(counts)), run_positions(counts))


@dataclass(frozen=True)
class _Counted:
    values: np.ndarray  # Sorted and distinct.
    counts: np.ndarray

    @classmethod
    def of(cls, ordered: np.ndarray) -> _Counted:
        starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(ordered)])
        return cls(ordered[starts], np.diff(starts, append=len(ordered)))

    def count(self, values: np.ndarray) -> np.ndarray:
        if not len(self.values):
            return np.zeros(len(values), np.int64)
        places = np.minimum(np.searchsorted(self.values, values), len(self.values) - 1)
        return np.where(self.values[places] == values, self.counts[places], 0)


class Reference:
    """The expected keys. Given in several pieces, a key is wanted as often as any one piece has it."""

    def __init__(self, pieces: Sequence[Run], schema: pa.Schema):
        self.pieces, self.schema = tuple(pieces), schema

    @cached_property
    def _table(self) -> pa.Table:
        return keys.join([piece.table() for piece in self.pieces], self.schema)

    def tally(self, runs: Sequence[Run], *, cover: bool) -> Tally:
        delivered = keys.join([run.table() for run in runs], self.schema)
        wanted_codes, codes = key_codes(self._table, delivered)
        wanted = self._in_order(wanted_codes)
        ordered = np.sort(codes)
        if np.array_equal(wanted, ordered):
            faulty = times_seen = times_wanted = codes[:0]
        else:
            faulty, times_seen, times_wanted = _differences(_Counted.of(ordered), _Counted.of(wanted), cover)

        stored_at, _, _ = _locate(faulty, wanted_codes, [len(wanted_codes)])
        first_at, last_at, workers = _locate(faulty, codes, [run.count for run in runs])
        rows = np.where(first_at >= 0, first_at + len(wanted_codes), stored_at)
        faults = _take(pa.concat_tables([self._table, delivered]), rows)
        for name, column in zip(
            FAULT_COLUMNS, (times_seen, times_wanted, stored_at, first_at, last_at, workers), strict=True
        ):
            faults = faults.append_column(name, pa.array(column.astype(np.int64)))
        points = _points(sampled_positions([run.count for run in runs]), codes, wanted_codes, wanted)
        return Tally(keys.in_key_order(faults), len(wanted), *points)

    def _in_order(self, codes: np.ndarray) -> np.ndarray:
        if len(self.pieces) <= 1:
            return np.sort(codes)
        ends = np.cumsum([piece.count for piece in self.pieces])
        values = _Counted.of(np.sort(codes)).values
        most = np.zeros(len(values), np.int64)
        for piece in np.split(codes, ends[:-1]):
            counted = _Counted.of(np.sort(piece))
            places = np.searchsorted(values, counted.values)
            most[places] = np.maximum(most[places], counted.counts)
        return np.repeat(values, most)


def _take(table: pa.Table, rows: np.ndarray) -> pa.Table:
    # Arrow joins all the chunks first, even to take nothing.
    return table.take(rows) if len(rows) else table.schema.empty_table()


def key_codes(wanted: pa.Table, delivered: pa.Table) -> list[np.ndarray]:
    """An integer for each row of both tables, equal exactly where the keys are equal."""
    if keys.is_plain(wanted) and keys.is_plain(delivered):
        return [table.column(0).to_numpy() for table in (wanted, delivered)]
    both = pa.concat_tables([wanted, delivered])
    codes = np.zeros(both.num_rows, np.int64)
    for part, column in enumerate(both.columns):
        if part > 1:  # Renumbered, so that the product below cannot overflow.
            codes = np.unique(codes, return_inverse=True)[1]
        encoded = pc.dictionary_encode(column.combine_chunks(), null_encoding="encode")
        codes = codes * len(encoded.dictionary) + encoded.indices.to_numpy()
    return np.split(codes, [wanted.num_rows])


def _differences(seen: _Counted, wanted: _Counted, cover: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    faulty = seen.values[seen.counts > wanted.count(seen.values)]
    if cover:
        faulty = np.sort(np.concatenate([faulty, wanted.values[wanted.counts > seen.count(wanted.values)]]))
    return faulty, seen.count(faulty), wanted.count(faulty)


def _locate(values: np.ndarray, codes: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    """For each of the sorted values: its first and last position in `codes`, and how many pieces hold it."""
    first, last, pieces = np.full(len(values), -1), np.full(len(values), -1), np.zeros(len(values), np.int64)
    if not len(values):
        return [first, last, pieces]
    found = pc.index_in(pa.array(codes), value_set=pa.array(values))
    positions = np.flatnonzero(found.is_valid().to_numpy(zero_copy_only=False))
    which = found.drop_null().to_numpy()
    order = np.argsort(which, kind="stable")
    which, positions = which[order], positions[order]
    starts, ends = np.diff(which, prepend=-1) != 0, np.diff(which, append=-1) != 0
    first[which[starts]], last[which[ends]] = positions[starts], positions[ends]
    piece = np.searchsorted(np.cumsum(sizes), positions, side="right")
    enters_piece = starts | (np.diff(piece, prepend=-1) != 0)
    return [first, last, np.bincount(which[enters_piece], minlength=len(values))]


def _points(
    positions: np.ndarray, codes: np.ndarray, wanted_codes: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    sample = codes[positions]
    is_single = np.searchsorted(wanted, sample, side="right") - np.searchsorted(wanted, sample) == 1
    values, which = np.unique(sample[is_single], return_inverse=True)
    return positions[is_single], _locate(values, wanted_codes, [len(wanted_codes)])[0][which]
