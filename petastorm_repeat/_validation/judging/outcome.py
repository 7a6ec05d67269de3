"""How one pass differs from what was expected: what the diagnosis, the table and the page are made from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._validation import keys
from petastorm_repeat._validation.judging.mixing_score import storage_mixing
from petastorm_repeat._validation.judging.tally import Naming, Tally
from petastorm_repeat._validation.labels import label_mixing
from petastorm_repeat._validation.log import Pass


@dataclass(frozen=True)
class Faults:
    """The keys with one kind of fault, and how many samples each is off by."""

    table: pa.Table
    amounts: np.ndarray
    key_parts: int

    def __bool__(self) -> bool:
        return bool(len(self.amounts))

    @property
    def total(self) -> int:
        return int(self.amounts.sum())

    @property
    def keys(self) -> keys.Keys:
        return keys.Keys(self.table.select(range(self.key_parts)))

    def column(self, name: str) -> np.ndarray:
        return self.table.column(name).to_numpy()

    def each_sample(self) -> list[Any]:
        return [
            key for key, amount in zip(self.keys, self.amounts.tolist(), strict=True) for _ in range(amount)
        ]


@dataclass(eq=False, repr=False, kw_only=True)
class Outcome:
    passes: tuple[Pass, ...]
    schema: pa.Schema
    tally: Tally
    complete: bool
    expected_count: int | None
    allow_missing: int
    same_order: bool | None
    has_positions: bool
    bad_keys: set[Any]
    most_unnamed_bad: int
    wrong_share: str | None

    def __post_init__(self) -> None:
        tally, complete, bad_keys = self.tally, self.complete, self.bad_keys
        self.number, self.count = self.passes[0].number, sum(one.keys.count for one in self.passes)
        self.faults_named = tally.naming is Naming.ALL
        self.has_too_many_faults = complete and tally.naming is Naming.TOO_MANY
        self.may_overlap = tally.naming is Naming.NO_STANDARD

        seen, wanted = (tally.faults.column(name).to_numpy() for name in ("seen", "wanted"))
        self.repeated = self._faults((seen > wanted) & (wanted > 0), seen - wanted)
        is_absent, is_bad = (seen < wanted) & complete, np.zeros(len(seen), bool)
        if bad_keys:
            is_bad[:] = [key in bad_keys for key in keys.Keys(tally.faults.select(range(len(self.schema))))]
        self.missing = self._faults(is_absent & ~is_bad, wanted - seen)
        self.bad = self._faults(is_absent & is_bad, wanted - seen)
        self._shortfall = max((self.expected_count or 0) - self.count, 0) if complete else 0
        self.bad_count = max(self.bad.total, min(self.most_unnamed_bad, self._shortfall))
        self.unexpected = self._faults(wanted == 0, seen)
        kinds = {"repeated": self.repeated, "missing": self.missing, "unexpected": self.unexpected}
        self.faults_by_kind = {kind: faults for kind, faults in kinds.items() if faults}

    def _faults(self, chosen: np.ndarray, amounts: np.ndarray) -> Faults:
        return Faults(self.tally.faults.filter(pa.array(chosen)), amounts[chosen], len(self.schema))

    @property
    def ok(self) -> bool:
        is_miscounted = self.lost > self.allow_missing or self._surplus or self.wrong_share
        is_unknown = self.has_too_many_faults or self.may_overlap
        return not (self.repeated or self.unexpected or is_miscounted or is_unknown)

    @property
    def lost(self) -> int:
        """A lone shard knows how many samples it lacks, though not which."""
        return max(self.missing.total, self._shortfall - self.bad_count)

    @property
    def _surplus(self) -> int:
        return 0 if self.expected_count is None else max(0, self.count - self.expected_count)

    @cached_property
    def mixing(self) -> float | None:
        if not self.has_positions:
            return None
        counts, tally = [one.keys.count for one in self.passes], self.tally
        return storage_mixing(counts, tally.delivered_at, tally.stored_at, tally.wanted)

    @cached_property
    def label_mixing(self) -> float | None:
        return label_mixing([one.labels for one in self.passes if one.labels])

    @property
    def name(self) -> str:
        return "An abandoned pass" if self.number is None else f"Epoch {self.number}"
