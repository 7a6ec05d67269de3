"""Epoch numbers on which the workers of a `torch.utils.data.DataLoader` agree.

Such a loader calls a dataset's `__iter__` only in its workers, on copies, so a plain counter would give
every loop the same order. The count therefore lives in shared memory. The workers of one loop know each
other by a key: PyTorch's base seed, and how many loops the worker has run before.
"""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import pickle
from collections.abc import Iterator
from typing import Any

from petastorm_repeat._cpython import is_starting_a_process

_REMEMBERED_LOOPS = 256
_LOCK_TIMEOUT_S = 60
_ORIGIN_BYTES = 1 << 16

Key = tuple[int, int]
Origin = tuple[int, Any]  # What all epochs of a run share: its seed, and a mixture's quotas.


class Loop(ctypes.Structure):
    _fields_ = (
        ("key", ctypes.c_uint64 * 2),
        ("epoch", ctypes.c_uint64),
        ("generation", ctypes.c_int64),
        ("is_resumed", ctypes.c_bool),
        ("awaited", ctypes.c_int64),  # workers that have not begun
        ("unfinished", ctypes.c_int64),
        ("with_nothing_left", ctypes.c_int64),  # workers whose loaded rest is empty
        ("is_current", ctypes.c_bool),
        ("times_resumed", ctypes.c_int64),  # Loops that have begun at the loaded state, this one too.
    )


class _Count(ctypes.Structure):
    _fields_ = (
        ("generation", ctypes.c_int64),  # of the reader's clock
        ("next_epoch", ctypes.c_uint64),
        ("is_resuming", ctypes.c_bool),
        ("times_resumed", ctypes.c_int64),
        ("has_finished", ctypes.c_bool),
        ("loops", ctypes.c_int64),
        ("origin", ctypes.c_char * _ORIGIN_BYTES),
        ("recent", Loop * _REMEMBERED_LOOPS),
    )


class WorkerClock:
    def __init__(self) -> None:
        # A lock of the spawn context works after a fork too; the reverse is an error.
        self.shared: Any = multiprocessing.get_context("spawn").Value(_Count)

    def __reduce__(self) -> tuple[Any, ...]:
        if is_starting_a_process():
            return _joined, (self.shared,)
        with self._locked() as count:  # A plain pickle or copy counts on its own from here.
            return _copied, (bytes(count),)

    @property
    def is_resuming(self) -> bool:
        return self.shared.get_obj().is_resuming

    @property
    def has_finished(self) -> bool:
        """Whether a loop has been read to its end since the count was set."""
        return self.shared.get_obj().has_finished

    @property
    def loops(self) -> int:
        """How many loops have begun in worker processes."""
        return self.shared.get_obj().loops

    @property
    def origin(self) -> Origin:
        with self._locked() as count:
            return pickle.loads(count.origin)

    @property
    def next_epoch(self) -> int:
        return self.shared.get_obj().next_epoch

    def set(self, generation: int, origin: Origin, epoch: int, *, is_resuming: bool) -> None:
        with self._locked() as count:
            count.generation, count.next_epoch = generation, epoch
            count.origin = pickle.dumps(origin, 0)  # That protocol is text, with no zeros.
            count.is_resuming, count.has_finished, count.times_resumed = is_resuming, False, 0
            for loop in count.recent:
                # A loop that still expects workers must give them what it gave the others.
                loop.is_current = loop.is_current and loop.awaited > 0

    def move_to(self, epoch: int) -> None:
        with self._locked() as count:
            count.next_epoch = max(count.next_epoch, epoch)

    def stop_resuming(self) -> None:
        with self._locked() as count:
            count.is_resuming = False
            for loop in count.recent:
                # With PyTorch reseeded, the next loop has the last one's key, and must not be a rest too.
                loop.is_current = loop.is_current and (loop.awaited > 0 or not loop.is_resumed)

    def begin(self, key: Key | None, workers: int, epochs: int) -> Loop:
        """The loop with this key. A new one that is whole uses `epochs` numbers."""
        with self._locked() as count:
            loop = next((old for old in count.recent if old.is_current and tuple(old.key) == key), None)
            if loop is None:
                loop = Loop(
                    key or (0, 0),
                    count.next_epoch,
                    count.generation,
                    count.is_resuming,
                    workers,
                    workers,
                    is_current=True,
                )
                if not count.is_resuming:
                    count.next_epoch += epochs
                if key is not None:
                    place, count.loops = count.loops % _REMEMBERED_LOOPS, count.loops + 1
                    count.recent[place] = loop
                    loop = count.recent[place]
            if not loop.awaited:
                loop.awaited, loop.unfinished, loop.with_nothing_left = workers, workers, 0
            if loop.awaited == workers and loop.is_resumed:
                loop.times_resumed = count.times_resumed = count.times_resumed + 1
            loop.awaited -= 1
            return loop

    def resume(self, key: Key, workers: int, epochs: int, origin: Origin, epoch: int) -> Loop:
        """For workers that each bring their own state. The first to come sets the count to their loop."""
        with self._locked() as count:
            if not any(old.is_current and old.awaited and tuple(old.key) == key for old in count.recent):
                self.set(count.generation, origin, epoch, is_resuming=False)
            return self.begin(key, workers, epochs)

    def finish(self, loop: Loop, next_epoch: int = 0, *, had_nothing_left: bool = False) -> None:
        """One worker has delivered its slice. Once all have, the count is at least `next_epoch`."""
        with self._locked() as count:
            loop.unfinished -= 1
            if had_nothing_left:
                loop.with_nothing_left += 1
            if loop.unfinished <= 0 and loop.generation == count.generation:
                count.has_finished, count.next_epoch = True, max(count.next_epoch, next_epoch)
                if loop.is_resumed:
                    self.stop_resuming()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Any]:
        lock = self.shared.get_lock()
        if not lock.acquire(timeout=_LOCK_TIMEOUT_S):
            raise RuntimeError("A worker was killed while it numbered an epoch. Make a new ReaderDataset.")
        try:
            yield self.shared.get_obj()
        finally:
            lock.release()


def _joined(shared: Any) -> WorkerClock:
    clock = WorkerClock.__new__(WorkerClock)
    clock.shared = shared
    return clock


def _copied(data: bytes) -> WorkerClock:
    clock = WorkerClock()
    ctypes.memmove(ctypes.addressof(clock.shared.get_obj()), data, min(len(data), ctypes.sizeof(_Count)))
    return clock
