"""What every trainer's callback does with the report."""

from __future__ import annotations

from typing import Any

from petastorm_repeat._checks import one_of, warn_caller, whole_number
from petastorm_repeat._validation.reports.advice import POOR_LABEL_MIXING


class Check:
    def __init__(self, validator: Any, on_fault: str, allow_missing: int):
        one_of("on_fault", on_fault, ("warn", "stop", "raise"))
        self._validator, self._on_fault = validator, on_fault
        self._allow_missing = whole_number("allow_missing", allow_missing, minimum=0)
        self.begin()

    def begin(self) -> None:
        self._faults_told, self._mixing_told = 0, False

    def after_epoch(self) -> bool:
        """Whether to stop. A pass may last several of a trainer's epochs, so it may be unfinished."""
        report = self._validator.report(allow_missing=self._allow_missing)
        faulty = sum(not each.ok for each in report.epochs)
        if faulty > self._faults_told:
            self._faults_told = faulty
            self._tell(report)
            return self._on_fault == "stop"
        # Without labels, nothing shows that poor mixing does harm.
        score = next((each.label_mixing for each in reversed(report.epochs) if each.complete), None)
        is_poor = score is not None and score < POOR_LABEL_MIXING
        if is_poor and not self._mixing_told and (advice := report.to_dict()["poor_mixing"]):
            self._mixing_told = True
            warn_caller(advice)
        return False

    def after_training(self) -> None:
        report = self._validator.report(allow_missing=self._allow_missing)
        if not report.ok and not self._faults_told:
            self._tell(report)

    def _tell(self, report: Any) -> None:
        try:
            report.assert_exact()
        except AssertionError as error:
            if self._on_fault == "raise":
                raise
            warn_caller(f"{error}\nTraining is stopped." if self._on_fault == "stop" else str(error))
