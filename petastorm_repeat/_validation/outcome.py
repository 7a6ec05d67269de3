"""How one pass differs from what was expected: what the diagnosis, the table and the page are made from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._validation import keys
from petastorm_repeat._validation.labels import label_mixing
from petastorm_repeat._validation.log import Pass
from petastorm_repeat._validation.mixing import storage_mixing
from petastorm_repeat._validation.tally import Naming, Tally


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
        sets_the_standard: bool,
    ):
        self.number = passes[0].number
        self.complete = complete
        self.count = sum(one.keys.count for one in passes)
        self.expected_count = expected_count
        self.same_order = same_order
        self.passes, self.schema, self.tally = passes, schema, tally
        self._allow_missing, self._sets_the_standard = allow_missing, sets_the_standard
        self.faults_named = tally.naming is Naming.ALL
        self.has_too_many_faults = complete and tally.naming is Naming.TOO_MANY

        seen, wanted = (tally.faults.column(name).to_numpy() for name in ("seen", "wanted"))
        self.repeated = self._faults((seen > wanted) & (wanted > 0), seen - wanted)
        self.missing = self._faults((seen < wanted) & complete, wanted - seen)
        self.unexpected = self._faults(wanted == 0, seen)

    def _faults(self, chosen: np.ndarray, amounts: np.ndarray) -> Faults:
        return Faults(self.tally.faults.filter(pa.array(chosen)), amounts[chosen], len(self.schema))

    @property
    def ok(self) -> bool:
        is_miscounted = self.lost > self._allow_missing or self._surplus
        return not (self.repeated or self.unexpected or is_miscounted or self.has_too_many_faults)

    @property
    def lost(self) -> int:
        """A lone shard knows how many samples it lacks, though not which."""
        is_counted = self.complete and self.expected_count is not None
        return max(self.missing.total, (self.expected_count or 0) - self.count if is_counted else 0)

    @property
    def _surplus(self) -> int:
        return 0 if self.expected_count is None else max(0, self.count - self.expected_count)

    @cached_property
    def mixing(self) -> float | None:
        if self._sets_the_standard:
            return None
        counts, tally = [one.keys.count for one in self.passes], self.tally
        return storage_mixing(counts, tally.delivered_at, tally.stored_at, tally.wanted)

    @cached_property
    def label_mixing(self) -> float | None:
        return label_mixing([one.labels for one in self.passes if one.labels])

    @property
    def name(self) -> str:
        return "An abandoned pass" if self.number is None else f"Epoch {self.number}"
