"""Checks the recorded passes after each of Keras's epochs."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import keras


class EpochCheck(keras.callbacks.Callback):
    def __init__(self, make_report: Callable[[], Any], on_fault: str):
        super().__init__()
        self._make_report, self._on_fault = make_report, on_fault
        self._faults_told = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._faults_told = 0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # With steps_per_epoch, a pass may last several of Keras's epochs: an unfinished one is no fault.
        report = self._make_report()
        faulty = sum(not each.ok for each in report.epochs)
        if faulty > self._faults_told:
            self._faults_told = faulty
            self._tell(report)

    def on_train_end(self, logs: Any = None) -> None:
        report = self._make_report()
        if not report.ok and not self._faults_told:
            self._tell(report)

    def _tell(self, report: Any) -> None:
        try:
            report.assert_exact()
        except AssertionError as error:
            if self._on_fault == "raise":
                raise
            if self._on_fault == "stop":
                self.model.stop_training = True
            stopping = "\nTraining is stopped." if self._on_fault == "stop" else ""
            warnings.warn(f"{error}{stopping}", UserWarning, stacklevel=2)
