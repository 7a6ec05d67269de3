"""The verdict on one pass, as callers see it."""

from __future__ import annotations

from functools import cached_property
from typing import TypeAlias

from petastorm_repeat._validation import keys
from petastorm_repeat._validation.judging.outcome import Outcome

_KeyPart: TypeAlias = int | str | bytes | None
SampleKey: TypeAlias = _KeyPart | tuple[_KeyPart, ...]


class Epoch:
    """What one pass delivered, and how that differs from what was expected. A report makes these.

    Attributes:
        number: The complete epochs are 0, 1, 2, ...; an abandoned pass has None.
        complete: Whether the pass ran to its end. An incomplete one has no `missing` keys.
        count: The number of samples, padding not counted.
        expected_count: The number that it should have, if known.
        same_order: Whether the order is that of the complete epoch before; None if there is none.
        faults_named: Whether `duplicates`, `missing` and `unexpected` hold all the faults. False only for a
            digest: of a part of an epoch, or of an epoch with too many faults to name.
    """

    def __init__(self, _outcome: Outcome):
        self._outcome = _outcome
        self.number: int | None = _outcome.number
        self.complete: bool = _outcome.complete
        self.count: int = _outcome.count
        self.expected_count: int | None = _outcome.expected_count
        self.same_order: bool | None = _outcome.same_order
        self.faults_named: bool = _outcome.faults_named

    @property
    def samples(self) -> keys.Keys:
        """The keys in delivery order, as a read-only sequence. Merged: one worker after another.

        Raises:
            ValueError: Only a digest was kept.
        """
        outcome = self._outcome
        return keys.Keys(keys.join([one.keys.table() for one in outcome.passes], outcome.schema))

    @cached_property
    def duplicates(self) -> dict[SampleKey, int]:
        """Each expected key that came too often, with the number of times that it came."""
        repeated = self._outcome.repeated
        return dict(zip(repeated.keys, repeated.column("seen").tolist(), strict=True))

    @cached_property
    def missing(self) -> list[SampleKey]:
        """The keys that did not come, sorted, and once for each sample lost."""
        return self._outcome.missing.each_sample()

    @cached_property
    def bad_rows(self) -> list[SampleKey]:
        """The keys that did not come since the expected reader skipped or padded their rows. No fault."""
        return self._outcome.bad.each_sample()

    @cached_property
    def unexpected(self) -> list[SampleKey]:
        """The keys that should not have come at all, sorted, and once for each time that they came."""
        return self._outcome.unexpected.each_sample()

    @property
    def ok(self) -> bool:
        """Whether nothing is repeated or unexpected, and no more is missing than is allowed."""
        return self._outcome.ok

    @property
    def mixing(self) -> float | None:
        """How much of the storage a run of samples draws on: 0 in storage order, 1 for a full shuffle.

        None where storage positions are unknown, as in a digest, or there are too few.
        """
        return self._outcome.mixing

    @property
    def label_mixing(self) -> float | None:
        """How varied a batch's labels are: 0 if they are all the same, 1 if as varied as in a full shuffle.

        None without `label`, or if fewer than two batches or two different labels were seen.
        """
        return self._outcome.label_mixing

    def __repr__(self) -> str:
        outcome = self._outcome
        return (
            f"Epoch(number={self.number}, complete={self.complete}, count={self.count}, "
            f"repeated={outcome.repeated.total}, missing={outcome.lost}, "
            f"unexpected={outcome.unexpected.total})"
        )
