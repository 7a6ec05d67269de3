"""Records what Lightning's training step gets, and checks each epoch."""

from __future__ import annotations

from typing import Any

import lightning

from petastorm_repeat._validation.frameworks.check import Check
from petastorm_repeat._validation.frameworks.steps import Steps


class EpochCheck(lightning.Callback):
    def __init__(self, steps: Steps, check: Check):
        self._steps, self._check = steps, check
        self._loaded: dict[str, Any] | None = None
        self._batch: Any = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._steps.begin(self._loaded, resumed=trainer.global_step > 0, loader=trainer.train_dataloader)
        self._loaded = None
        self._check.begin()

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self._batch = self._steps.read(batch)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self._steps.add(self._batch)
        self._batch = None
        # A checkpoint of this step may resume without the end of its epoch being announced.
        if index + 1 == trainer.num_training_batches:
            self._steps.end_epoch()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        is_stopping = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        self._steps.end_epoch(was_stopped=is_stopping and not trainer.is_last_batch)
        if self._check.after_epoch():
            trainer.should_stop = True

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._check.after_training()

    def state_dict(self) -> dict[str, Any]:
        """Lightning calls this on every rank."""
        return self._loaded or self._steps.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict
