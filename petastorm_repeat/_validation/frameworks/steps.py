"""Records the training steps of all of PyTorch's ranks, on each of them.

Every so often the ranks exchange their latest batches, and each records whole steps. So all ranks reach the
same verdict, and one rank's state resumes on any number of ranks. All must make the same calls.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np

from petastorm_repeat._validation import keys
from petastorm_repeat._validation.recording.iterables import Watch
from petastorm_repeat._validation.recording.recorder import Stream, Values

_STEPS_PER_EXCHANGE = 100


def _gather(value: Any) -> list[Any]:
    from torch import distributed

    if not (distributed.is_available() and distributed.is_initialized()):
        return [value]
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


class Steps:
    def __init__(self, validator: Any, make_watch: Callable[..., Watch]):
        self._validator, self._make_watch = validator, make_watch
        self._waiting: list[Any] = []
        self._stream: Stream | None = None
        self._watch = make_watch(None)

    def begin(self, state: dict[str, Any] | None, *, resumed: bool, loader: Any = None) -> None:
        """An epoch that is resumed without a state has a start that was not seen."""
        self._watch = self._make_watch(_gather, loader)
        if state is not None:
            self._validator.load_state_dict(state)
        self._waiting, self._stream = [], self._watch.stream(None, resumed=resumed and state is None)

    def read(self, batch: Any) -> Any:
        """A copy of what is to be recorded, which is safe from a step that changes its batch."""
        parts, padding, labels = self._watch.values(batch)
        piece, padding, labels = Values(keys.key_table(parts).columns, padding, labels).plain()
        return piece, np.zeros(len(piece), bool) if padding is None else padding, labels

    def add(self, read: Any) -> None:
        """`read` is None for a step without a batch."""
        self._waiting.append(read)
        if len(self._waiting) >= _STEPS_PER_EXCHANGE:
            self.exchange()

    def exchange(self) -> None:
        waiting, self._waiting = self._waiting, []
        steps, bad_keys = zip(*_gather((waiting, self._watch.bad_keys())), strict=True)
        self._watch.recorder.note_bad([table for tables in bad_keys for table in tables])
        for step in zip_longest(*steps):
            if batches := [batch for batch in step if batch is not None]:
                tables, flags, labels = zip(*batches, strict=True)
                joined = None if labels[0] is None else np.concatenate(labels)
                self._stream = self._stream or self._watch.stream(None)
                self._stream.add(Values(keys.join(tables).columns, np.concatenate(flags), joined))

    def end_epoch(self, *, was_stopped: bool = False) -> None:
        """An epoch that the trainer has stopped early stays open, since a resumed run goes on with it."""
        self.exchange()
        if self._stream is not None and not was_stopped:
            self._stream.end()
            self._stream = None

    def state(self) -> dict[str, Any]:
        self.exchange()
        return self._validator.state_dict()
