"""A value behind a lock: for the threads of one process, or for a process and its children."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import pickle
import threading
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from petastorm_repeat._cpython import is_starting_a_process
from petastorm_repeat._runtime.pool import renew_after_fork

T = TypeVar("T")
_SHARED_BYTES = 1 << 17
_LOCK_TIMEOUT_S = 60


class Variable(Generic[T]):
    """The value must be immutable. Hold the lock from `get` to `set`."""

    def __init__(self, value: T):
        self._value = value
        self._renew_lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.get(),)

    def get(self) -> T:
        return self._value

    def set(self, value: T) -> None:
        self._value = value

    def locked(self) -> contextlib.AbstractContextManager[Any]:
        return self._lock

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()
        renew_after_fork(self, Variable._renew_lock)


class SharedVariable(Variable[T]):
    """Child processes see the same value. A plain pickle or copy gets one of its own."""

    def __init__(self, value: T, memory: Any = None):
        # A lock of the spawn context works after a fork too; the reverse is an error.
        self._memory = memory or multiprocessing.get_context("spawn").Array(ctypes.c_char, _SHARED_BYTES)
        if memory is None:
            self.set(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return (SharedVariable, (None, self._memory)) if is_starting_a_process() else super().__reduce__()

    def get(self) -> T:
        with self.locked():
            return pickle.loads(self._memory.get_obj())

    def set(self, value: T) -> None:
        self._memory.raw = pickle.dumps(value)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        lock = self._memory.get_lock()
        if not lock.acquire(timeout=_LOCK_TIMEOUT_S):
            raise RuntimeError("A worker was killed while it numbered an epoch. Open the reader again.")
        try:
            yield
        finally:
            lock.release()
