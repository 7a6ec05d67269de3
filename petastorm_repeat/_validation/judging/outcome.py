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


class Outcome:
    def __init__(
        self,
        passes: tuple[Pass, ...],
        schema: pa.Schema,
        tally: Tally,
        *,
        complete: bool,
        expected_count: int | None,
        allow_missing: int,
        same_order: bool | None,
        has_positions: bool,
        bad_keys: set[Any],
        most_unnamed_bad: int,
        wrong_share: str | None,
    ):
        self.number = passes[0].number
        self.complete = complete
        self.count = sum(one.keys.count for one in passes)
        self.expected_count = expected_count
        self.same_order = same_order
        self.passes, self.schema, self.tally = passes, schema, tally
        self._allow_missing, self._has_positions, self.wrong_share = allow_missing, has_positions, wrong_share
        self.faults_named = tally.naming is Naming.ALL
        self.has_too_many_faults = complete and tally.naming is Naming.TOO_MANY
        self.may_overlap = tally.naming is Naming.NO_STANDARD

        seen, wanted = (tally.faults.column(name).to_numpy() for name in ("seen", "wanted"))
        self.repeated = self._faults((seen > wanted) & (wanted > 0), seen - wanted)
        is_absent, is_bad = (seen < wanted) & complete, np.zeros(len(seen), bool)
        if bad_keys:
            is_bad[:] = [key in bad_keys for key in keys.Keys(tally.faults.select(range(len(schema))))]
        self.missing = self._faults(is_absent & ~is_bad, wanted - seen)
        self.bad = self._faults(is_absent & is_bad, wanted - seen)
        self._shortfall = max((expected_count or 0) - self.count, 0) if complete else 0
        self.bad_count = max(self.bad.total, min(most_unnamed_bad, self._shortfall))
        self.unexpected = self._faults(wanted == 0, seen)

    def _faults(self, chosen: np.ndarray, amounts: np.ndarray) -> Faults:
        return Faults(self.tally.faults.filter(pa.array(chosen)), amounts[chosen], len(self.schema))

    @property
    def ok(self) -> bool:
        is_miscounted = self.lost > self._allow_missing or self._surplus or self.wrong_share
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
        if not self._has_positions:
            return None
        counts, tally = [one.keys.count for one in self.passes], self.tally
        return storage_mixing(counts, tally.delivered_at, tally.stored_at, tally.wanted)

    @cached_property
    def label_mixing(self) -> float | None:
        return label_mixing([one.labels for one in self.passes if one.labels])

    @property
    def name(self) -> str:
        return "An abandoned pass" if self.number is None else f"Epoch {self.number}"
