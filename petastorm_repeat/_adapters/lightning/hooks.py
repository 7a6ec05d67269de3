"""The hooks of a callback that every Trainer gets. Without a loader of ours, they do and import nothing."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from petastorm_repeat._adapters.lightning.fit import Fit

KEY = "petastorm_repeat"  # in a checkpoint


class Hooks:
    _fit: Fit | None = None
    _checkpoint: dict[str, Any] | None = None  # what is needed of the one that `fit` resumes

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and "loops" in checkpoint:
            from petastorm_repeat._adapters.lightning.checkpoints import take_for_resuming

            self._checkpoint = take_for_resuming(checkpoint, checkpoint.get(KEY))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        checkpoint, self._checkpoint = self._checkpoint, None
        self._release()
        self._fit = None
        if "petastorm_repeat._adapters.torch.base" in sys.modules:
            from petastorm_repeat._adapters.lightning.fit import Fit

            self._fit = Fit(trainer, checkpoint)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self._fit is not None:
            self._fit.begin_epoch()

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._fit is not None:
            self._fit.note_batch()

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None and (place := self._fit.place()) is not None:
            checkpoint[KEY] = place

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._release()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._release()

    def _release(self) -> None:
        if self._fit is not None:
            self._fit.release()
