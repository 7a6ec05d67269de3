"""The verdict on one pass."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._validation import keys
from petastorm_repeat._validation.log import Pass
from petastorm_repeat._validation.tally import Tally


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


class Epoch:
    """What one pass delivered, and how that differs from what was expected.

    Attributes:
        number: The complete epochs are 0, 1, 2, ...; an abandoned pass has None.
        complete: Whether the pass ran to its end. An incomplete one has no `missing` keys.
        count: The number of samples, padding not counted.
        expected_count: The number that it should have, if known.
        same_order: Whether the order is that of the complete epoch before; None if there is none.
    """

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
        self._passes, self._schema, self._tally = passes, schema, tally
        self._allow_missing, self._sets_the_standard = allow_missing, sets_the_standard

        seen, wanted = (tally.faults.column(name).to_numpy() for name in ("seen", "wanted"))
        self._repeated = self._faults((seen > wanted) & (wanted > 0), seen - wanted)
        self._missing = self._faults((seen < wanted) & complete, wanted - seen)
        self._unexpected = self._faults(wanted == 0, seen)

    def _faults(self, chosen: np.ndarray, amounts: np.ndarray) -> Faults:
        return Faults(self._tally.faults.filter(pa.array(chosen)), amounts[chosen], len(self._schema))

    @property
    def samples(self) -> keys.Keys:
        """The keys in delivery order, as a read-only sequence. Merged: one worker after another."""
        return keys.Keys(keys.join([one.keys.table() for one in self._passes], self._schema))

    @cached_property
    def duplicates(self) -> dict[Any, int]:
        """Each expected key that came too often, with the number of times that it came."""
        return dict(zip(self._repeated.keys, self._repeated.column("seen").tolist(), strict=True))

    @cached_property
    def missing(self) -> list[Any]:
        """The keys that did not come, sorted, and once for each sample lost."""
        return self._missing.each_sample()

    @cached_property
    def unexpected(self) -> list[Any]:
        """The keys that should not have come at all, sorted, and once for each time that they came."""
        return self._unexpected.each_sample()

    @property
    def ok(self) -> bool:
        """Whether nothing is repeated or unexpected, and no more is missing than is allowed."""
        return not (self._repeated or self._unexpected or self._lost > self._allow_missing or self._surplus)

    @property
    def _lost(self) -> int:
        """A lone shard knows how many samples it lacks, though not which."""
        is_counted = self.complete and self.expected_count is not None
        return max(self._missing.total, (self.expected_count or 0) - self.count if is_counted else 0)

    @property
    def _surplus(self) -> int:
        return 0 if self.expected_count is None else max(0, self.count - self.expected_count)

    @property
    def mixing(self) -> float | None:
        """How far apart in storage two successive samples lie: 0 for neighbours, about 1 for a full shuffle.

        None where storage positions are unknown, or there are too few.
        """
        stored_at = self._tally.stored_at
        steps = np.abs(np.diff(stored_at))[np.diff(self._tally.delivered_at) == 1]
        span = int(np.ptp(stored_at)) + 1 if len(stored_at) else 0
        if self._sets_the_standard or span < 3 or not len(steps):
            return None
        # Two different rows drawn from `span` lie (span + 1) / 3 apart on average.
        return float(np.clip((steps.mean() - 1) / ((span + 1) / 3 - 1), 0, 1))

    @property
    def _name(self) -> str:
        return "An abandoned pass" if self.number is None else f"Epoch {self.number}"

    def __repr__(self) -> str:
        return (
            f"Epoch(number={self.number}, complete={self.complete}, count={self.count}, "
            f"repeated={self._repeated.total}, missing={self._lost}, unexpected={self._unexpected.total})"
        )
