"""Ties the epochs of our loaders to those of one `fit`, through its checkpoints too."""

from __future__ import annotations

import math
from typing import Any

from petastorm_repeat._adapters.lightning import private_api
from petastorm_repeat._adapters.lightning.checkpoints import VERSION
from petastorm_repeat._adapters.lightning.inputs import Input, Skipping


class Fit:
    """Lightning makes its first iterators before it has restored its counts, so they are made again."""

    def __init__(self, trainer: Any, checkpoint: dict[str, Any] | None):
        self._trainer, self._epoch = trainer, trainer.current_epoch
        self._inputs: list[Input] = []
        self._last_place: dict[str, Any] | None = None
        trainer.fit_loop.setup_data()  # It would load other loaders after this, if they are due.
        self._find_loaders()
        if not self._is_ours:
            return
        saved, states = (checkpoint["ours"], checkpoint["states"]) if checkpoint else (None, [])
        places = saved["loaders"] if saved and len(saved["loaders"]) == len(self._inputs) else None
        done = private_api.batches_restored(trainer) if checkpoint else 0
        # Lightning may still have to close an epoch whose batches are all done. It then asks for another.
        is_over = done and private_api.has_restored_last_batch(trainer) and (saved or done == self._length)
        stand_ins = {}
        for number, each in enumerate(self._inputs):
            place = places[number] if places else None
            state = states.pop(0) if states and hasattr(each.outer, "load_state_dict") else None
            if done and not is_over:
                stand_ins[number] = each.resume(self._number, done, place, state)
                continue
            if state is not None and not each.ours and trainer.fit_loop.restarting:
                each.outer.load_state_dict(state)
            each.start_epoch(self._number, place, keeps_state=checkpoint is None)
            stand_ins[number] = Skipping(each.outer, None) if is_over else None
        self._check_length()
        self._follow(done)
        private_api.make_iterators(trainer, stand_ins)

    def begin_epoch(self) -> None:
        if self._epoch == self._trainer.current_epoch:
            return
        self._epoch = self._trainer.current_epoch
        are_new = self._find_loaders()
        for each in self._inputs:
            each.start_epoch(self._number)
        self._follow(0)
        if are_new and self._is_ours and not private_api.makes_new_iterators(self._trainer):
            private_api.make_iterators(self._trainer, {})

    def note_batch(self) -> None:
        for each in self._inputs:
            each.note_batch(private_api.batches_fetched(self._trainer))

    def place(self) -> dict[str, Any] | None:
        """Lightning drops its iterators when `fit` ends, but a checkpoint may follow."""
        if self._last_place is not None or not self._is_ours:
            return self._last_place
        return {
            "version": VERSION,
            "is_over": private_api.is_epoch_over(self._trainer),
            "has_length": self._length != math.inf,
            "loaders": [each.place(self._ahead) if each.ours else None for each in self._inputs],
        }

    def release(self) -> None:
        self._last_place = self.place()
        for each in self._inputs:
            each.release()
        self._inputs = []

    @property
    def _is_ours(self) -> bool:
        return any(each.ours for each in self._inputs)

    @property
    def _length(self) -> float:
        return self._trainer.num_training_batches

    @property
    def _number(self) -> int:
        """To overfit is to train on the same batches each time."""
        return 0 if self._trainer.overfit_batches else self._epoch

    def _ahead(self) -> int:
        """The batches that Lightning has taken and not trained on."""
        return max(private_api.batches_fetched(self._trainer) - private_api.batches_trained(self._trainer), 0)

    def _find_loaders(self) -> bool:
        """Returns whether they are new. Then their iterators are ended, lest a worker take an epoch."""
        loaders, trainer = private_api.loaders_of(self._trainer), self._trainer
        if list(map(id, loaders)) == [id(each.outer) for each in self._inputs]:
            return False
        for each in self._inputs:
            each.release()
        self._inputs = list(map(Input, loaders))
        if self._is_ours:
            private_api.check_version(trainer)
            private_api.end_iterators(trainer)
            for each in self._inputs:
                each.check_ranks(trainer.strategy)
        return True

    def _check_length(self) -> None:
        limit, (first, *others) = self._trainer.limit_train_batches, self._inputs
        is_whole = isinstance(limit, float) and limit == 1 and not others and self._length != math.inf
        if is_whole and (length := len(first.outer)) != self._length:
            raise ValueError(
                f"Lightning has counted {self._length} batches in an epoch, but with its state loaded the "
                f"loader has {length}. If it reads a table, pass the table_version that the run had."
            )

    def _follow(self, done: int) -> None:
        for each in self._inputs:
            each.follow(done, self._ahead)
