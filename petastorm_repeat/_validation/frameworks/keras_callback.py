"""Checks the recorded passes after each of Keras's epochs."""

from __future__ import annotations

from typing import Any

import keras

from petastorm_repeat._validation.frameworks.check import Check


class EpochCheck(keras.callbacks.Callback):
    def __init__(self, check: Check):
        super().__init__()
        self._check = check

    def on_train_begin(self, logs: Any = None) -> None:
        self._check.begin()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._check.after_epoch():
            self.model.stop_training = True

    def on_train_end(self, logs: Any = None) -> None:
        self._check.after_training()
