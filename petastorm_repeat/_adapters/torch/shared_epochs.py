"""Epoch numbers on which the workers of a `torch.utils.data.DataLoader` agree.

Such a loader calls a dataset's `__iter__` only in its workers, on copies, so a plain counter would give
every loop the same order. The count therefore lives in shared memory. The workers of one loop know each
other by a key: PyTorch's base seed, and how many loops the worker has run before.
"""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
from collections.abc import Iterator
from multiprocessing.context import get_spawning_popen
from typing import Any

_REMEMBERED_LOOPS = 256
_LOCK_TIMEOUT_S = 60

Key = tuple[int, int]


class _Loop(ctypes.Structure):
    _fields_ = (
        ("key", ctypes.c_uint64 * 2),
        ("epoch", ctypes.c_int64),
        ("generation", ctypes.c_int64),
        ("awaited", ctypes.c_int64),  # workers that have not asked yet
        ("is_current", ctypes.c_bool),
    )


class _Count(ctypes.Structure):
    _fields_ = (
        ("generation", ctypes.c_int64),  # of the reader's counter, when the count was last set from it
        ("next_epoch", ctypes.c_int64),
        ("has_finished", ctypes.c_bool),
        ("loops", ctypes.c_int64),
        ("recent", _Loop * _REMEMBERED_LOOPS),
    )


class SharedEpochs:
    def __init__(self) -> None:
        # A lock of the spawn context works after a fork too; the reverse is an error.
        self._shared: Any = multiprocessing.get_context("spawn").Value(_Count)
        with self._locked() as count:
            count.generation = -1

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is not None:
            return _joined, (self._shared,)
        with self._locked() as count:  # A plain pickle or copy counts on its own from here.
            return _copied, (bytes(count),)

    def follow(self, generation: int, epoch: int) -> None:
        """Count on from `epoch` if the reader's counter has been set since."""
        with self._locked() as count:
            if generation > count.generation:
                count.generation, count.next_epoch, count.has_finished = generation, epoch, False
                for loop in count.recent:
                    # A loop that still expects workers must give them what it gave the others.
                    loop.is_current = loop.is_current and loop.awaited > 0

    def reserve(self, key: Key | None, workers: int, epochs: int) -> tuple[int, int]:
        """The first epoch and the generation of the loop with this key. A new one uses `epochs` numbers."""
        with self._locked() as count:
            loop = next((old for old in count.recent if old.is_current and tuple(old.key) == key), None)
            if loop is None:
                loop = _Loop(key or (0, 0), count.next_epoch, count.generation, workers, True)
                count.next_epoch += epochs
                if key is not None:
                    place, count.loops = count.loops % _REMEMBERED_LOOPS, count.loops + 1
                    count.recent[place] = loop
                    loop = count.recent[place]
            loop.awaited -= 1
            return loop.epoch, loop.generation

    @property
    def has_finished(self) -> bool:
        """Whether a loop has been read to its end since the count was set."""
        return self._shared.get_obj().has_finished

    def mark_finished(self) -> None:
        self._shared.get_obj().has_finished = True

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Any]:
        lock = self._shared.get_lock()
        if not lock.acquire(timeout=_LOCK_TIMEOUT_S):
            raise RuntimeError("A worker was killed while it numbered an epoch. Make a new ReaderDataset.")
        try:
            yield self._shared.get_obj()
        finally:
            lock.release()


def _joined(shared: Any) -> SharedEpochs:
    epochs = SharedEpochs.__new__(SharedEpochs)
    epochs._shared = shared
    return epochs


def _copied(data: bytes) -> SharedEpochs:
    epochs = SharedEpochs()
    ctypes.memmove(ctypes.addressof(epochs._shared.get_obj()), data, min(len(data), ctypes.sizeof(_Count)))
    return epochs
