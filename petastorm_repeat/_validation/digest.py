"""Any number of keys in a fixed size: an invertible Bloom lookup table.

Each key is added to one cell in each of three rows. A cell holds sums modulo 2^64: of ones, of the keys'
hashes, and of each word of the keys. So tables add and subtract, and where a difference leaves one key alone
in a cell, that key can be read off and taken out of its other cells.

A wrong epoch passes only if the hashes in each row add up to the expected total. For a key that is off by
an odd number, one of the 2^64 values of its hash does that; by a multiple of 2^k, up to 2^k do. The hash
has fixed constants, so it guards against accidents and not against chosen keys. Naming d keys fails with a
probability of about d^2 / (2 * 2048^3), when two share all three cells.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from petastorm_repeat._validation import hashing, keys

ROWS, _CELL_BITS = 3, 11
CELLS = 1 << _CELL_BITS
MOST_NAMED = 4000  # Three rows can be peeled while there are under 0.81 keys to a cell, which is 4,900.
_ONES, _CHECKS = -2, -1  # The other sums go by the place of their word.
_KEYS_AT_ONCE = 1 << 16  # Each NumPy call hands over the GIL, which is slow beside a busy reader.

_Sums: TypeAlias = dict[int, np.ndarray]  # Each of ROWS by CELLS. One that is absent is all zero.


@dataclass(frozen=True, eq=False)
class Digest:
    """What keep="digest" keeps."""

    sums: _Sums = field(default_factory=dict)
    count: int = 0
    order: int = 0  # The sum of each key's hash times (2 * its position + 1).
    schema: pa.Schema | None = None  # None while there are no keys.

    @classmethod
    def of(cls, table: pa.Table) -> Digest:
        sums: _Sums = {}
        order = 0
        for start in range(0, table.num_rows, _KEYS_AT_ONCE):
            some = table.slice(start, _KEYS_AT_ONCE)
            words = hashing.to_words(some)
            cells, checks = _cells_and_checks(words, some.num_rows)
            _scatter(sums, cells, {_ONES: np.uint64(1), _CHECKS: checks, **words})
            order += int(checks @ np.arange(2 * start + 1, 2 * (start + len(checks)), 2, dtype=np.uint64))
        return cls(sums, table.num_rows, order % 2**64, table.schema if table.num_rows else None)

    @classmethod
    def joined(cls, parts: Iterable[Any]) -> Digest:
        sums: _Sums = {}
        count = order = 0
        schemas = set()
        for part in parts:
            if part.count:
                sums.update({name: sums.get(name, 0) + cells for name, cells in part.sums.items()})
                order += part.order + 2 * count * int(part.sums[_CHECKS][0].sum())
                count += part.count
                schemas.add(part.schema)
        return cls(sums, count, order % 2**64, keys.common_schema(schemas) if count else None)

    @classmethod
    def without_overlap(cls, parts: Sequence[Digest]) -> Digest | None:
        """Each key as often as any one part has it, in no order. None if a part has too many to read off."""
        whole, most = cls.joined(parts), dict[int, int]()
        if sum(bool(part.count) for part in parts) < 2:
            return whole
        sums, count = whole.sums, whole.count
        for part in parts:
            if (found := _read_off({name: cells.copy() for name, cells in part.sums.items()})) is None:
                return None
            for words, times in found:
                cells, checks = _cells_and_checks(words, len(times))
                before = np.array([most.get(check, 0) for check in checks.tolist()], np.int64)
                most.update(zip(checks.tolist(), np.maximum(before, times).tolist(), strict=True))
                again = np.minimum(before, times).view(np.uint64)
                values = {_ONES: np.uint64(1), _CHECKS: checks, **words}
                _scatter(sums, cells, {name: -again * value for name, value in values.items()})
                count -= int(again.sum())
        return cls(sums, count, 0, whole.schema)

    def table(self) -> pa.Table:
        raise ValueError("A digest does not hold the samples. Make the validator with keep='samples'.")

    def typed(self) -> pa.Table:
        schema = self.schema or pa.schema([])
        return pa.table([pa.nulls(1, kind) for kind in schema.types], schema=schema)

    @property
    def digest(self) -> str:
        return f"{self.order:016x}"

    @property
    def digest_in_any_order(self) -> str:
        return hashlib.sha256(self.sums[_CHECKS].tobytes() if self.count else b"").hexdigest()[:32]

    def less(self, other: Digest, schema: pa.Schema) -> tuple[pa.Table, np.ndarray] | None:
        """The keys that differ, and how many more of each are here. None if there are too many to name."""
        zero = np.zeros((ROWS, CELLS), np.uint64)
        names = {_ONES, _CHECKS, *self.sums, *other.sums}
        sums = {name: self.sums.get(name, zero) - other.sums.get(name, zero) for name in names}
        if (found := _read_off(sums)) is None:
            return None
        tables = [hashing.from_words(words, len(times), schema) for words, times in found]
        return keys.join(tables, schema), np.concatenate([np.zeros(0, np.int64), *(n for _, n in found)])


def _read_off(sums: _Sums) -> list[tuple[hashing.Words, np.ndarray]] | None:
    """Empties the table, and gives its keys with their numbers. None if there are too many."""
    found: list[tuple[hashing.Words, np.ndarray]] = []
    # Each key that is taken out leaves a cell empty, so there cannot be more keys than cells.
    while any(cells.any() for cells in sums.values()):
        words, times = _take_out_lone_keys(sums)
        if not len(times) or sum(len(each) for _, each in found) > ROWS * CELLS:
            return None
        found.append((words, times))
    return found


def _cells_and_checks(words: hashing.Words, count: int) -> tuple[list[np.ndarray], np.ndarray]:
    checks = hashing.hashes(words, count)
    return [checks.view(np.int64) >> (row * _CELL_BITS) & (CELLS - 1) for row in range(ROWS)], checks


def _scatter(sums: _Sums, cells: list[np.ndarray], values: dict[int, np.ndarray | np.uint64]) -> None:
    for name, value in values.items():
        if name not in sums:
            sums[name] = np.zeros((ROWS, CELLS), np.uint64)
        for row, chosen in zip(sums[name], cells, strict=True):
            np.add.at(row, chosen, value)


def _take_out_lone_keys(sums: _Sums) -> tuple[hashing.Words, np.ndarray]:
    """A cell that holds one key n times has n times its words, and n times the hash of those."""
    used = np.flatnonzero(sums[_ONES])
    held = {name: cells.ravel()[used] for name, cells in sums.items()}
    ones, summed_checks = held.pop(_ONES), held.pop(_CHECKS)
    words = {
        name: (word.view(np.int64) // ones.view(np.int64)).view(np.uint64) for name, word in held.items()
    }
    cells, checks = _cells_and_checks(words, len(used))
    lone = np.flatnonzero(checks * ones == summed_checks)
    lone = lone[np.unique(checks[lone], return_index=True)[1]]  # A key may be alone in several cells.
    words = {name: word[lone] for name, word in words.items()}
    values = {_ONES: np.uint64(1), _CHECKS: checks[lone], **words}
    _scatter(
        sums, [row[lone] for row in cells], {name: -ones[lone] * value for name, value in values.items()}
    )
    return words, ones[lone].view(np.int64)
