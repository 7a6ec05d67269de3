"""Runs jobs ahead of their consumer, in order, within a limit on bytes."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from petastorm_repeat._runtime.pool import Pool

T = TypeVar("T")

_BYTES_PER_THREAD = 12 << 20


class Job(NamedTuple):
    work: Callable[[], object]
    nbytes: int = 0  # an estimate of its result
    measure: Callable[[Any], int] | None = None  # Tells what the result really takes.
    is_guess: bool = False  # The estimate may be far off, so few such jobs start before one has ended.


class Ready(NamedTuple):
    """A result that needs no work, but keeps its place among the others."""

    value: object


class _Finished(Exception):
    pass


@dataclass
class _Charge:
    nbytes: int = 0


class _Ledger:
    """What the queued jobs take. Workers write to it, and it does not keep the queue alive."""

    def __init__(self) -> None:
        # Taken directly, since Ctrl-C could strike inside a Condition's own methods.
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.nbytes = self.unmeasured = self.measured = 0
        self.growth = 1.0  # of the latest result over its estimate

    def charge(self, charge: _Charge, nbytes: int) -> None:
        with self.lock:
            self.nbytes, charge.nbytes = self.nbytes + nbytes - charge.nbytes, nbytes

    def run(self, job: Job, charge: _Charge) -> object:
        result = job.work()
        if job.measure is not None:
            self.charge(charge, made := job.measure(result))
            self.growth = made / job.nbytes if job.nbytes else self.growth
        return result

    def note_end(self, _: Future) -> None:
        with self.lock:
            self.unmeasured, self.measured = self.unmeasured - 1, self.measured + 1
            self.changed.notify_all()


class ReadAhead(Generic[T]):
    """An iterator over the jobs' results. After an error it raises that error again, and never skips on.

    A pump draws jobs until the queue is full and then returns, so no thread waits on an idle consumer and an
    abandoned iterator is simply garbage.
    """

    def __init__(
        self, pool: Pool, jobs: Iterator[Job | Ready], max_jobs: int, ceiling: int, more_bytes: int = 0
    ):
        """It holds `more_bytes`, and up to `ceiling` more to keep the workers busy. Two jobs always fit."""
        self._pool, self._jobs = pool, jobs
        self._max_bytes = min(pool.threads * _BYTES_PER_THREAD, ceiling) + more_bytes
        self._max_jobs, self._ceiling = max_jobs, ceiling
        self._queue: deque[tuple[Future[T], _Charge]] = deque()
        self._ledger = _Ledger()
        self._lock, self._changed = self._ledger.lock, self._ledger.changed
        self._is_guessing = False
        self._is_pumping = self._is_closed = self._has_drawn_all = False

    def __iter__(self) -> ReadAhead[T]:
        return self

    def __next__(self) -> T:
        head = self._run_here() if self._pool.kind == "dummy" else self._await_head()
        error = head.exception()
        if isinstance(error, _Finished):
            raise StopIteration
        if isinstance(error, StopIteration):  # It would read as the end of the data.
            raise RuntimeError("A transform or a predicate raised StopIteration.") from error
        result = head.result()
        with self._lock:
            if self._queue:
                self._ledger.charge(self._queue.popleft()[1], 0)
            if self._pool.kind != "dummy":
                self._wake_pump()
        return result

    @property
    def queued(self) -> int:
        return len(self._queue)

    def start(self) -> None:
        """Fill the queue before anything is asked of it."""
        with self._lock:
            self._wake_pump()

    def close(self) -> None:
        with self._lock:
            # A pump may be inside the jobs' generator, so that is left to close when it is let go of.
            jobs, self._jobs, self._is_closed = self._jobs, iter(()), True
            for future, _ in self._queue:
                future.cancel()
            self._queue.clear()
            self._changed.notify_all()
        del jobs

    def _await_head(self) -> Future[T]:
        with self._lock:
            self._wake_pump()
            self._changed.wait_for(lambda: self._queue or self._is_closed)
            if self._is_closed:
                raise RuntimeError("This iteration has been closed.")
            return self._queue[0][0]

    def _run_here(self) -> Future[T]:
        entry = self._queue.popleft() if self._queue else self._draw()
        self._queue.append(entry)
        return entry[0]

    def _has_room(self) -> bool:
        if self._is_closed or self._has_drawn_all or len(self._queue) >= self._max_jobs:
            return False
        if self._ledger.nbytes < self._max_bytes:
            return True
        # Large jobs get more room, or threads would stand idle.
        jobs = sum(charge.nbytes > 0 for _, charge in self._queue)
        return jobs < 2 or (jobs < self._pool.threads and self._ledger.nbytes < self._ceiling)

    def _may_start_another(self) -> bool:
        """Enough to keep the workers busy. Each could turn out much larger than it was charged for."""
        ledger, most = self._ledger, self._pool.threads + 1
        return ledger.unmeasured < (min(most, ledger.measured + 1) if self._is_guessing else most)

    def _wake_pump(self) -> None:
        if not self._is_pumping and self._has_room():
            self._pool.start_pump(self._pump)
            self._is_pumping = True

    def _pump(self) -> None:
        while True:
            with self._lock:
                self._changed.wait_for(lambda: self._may_start_another() or not self._has_room())
                if not self._has_room():
                    self._is_pumping = False
                    return
            entry = self._draw()
            with self._lock:
                if not self._is_closed:
                    self._queue.append(entry)
                    self._changed.notify_all()

    def _draw(self) -> tuple[Future, _Charge]:
        done: Future = Future()
        try:
            job = next(self._jobs, None)
            if job is None:
                raise _Finished
            if isinstance(job, Job):
                return self._start(job)
            done.set_result(job.value)
        except BaseException as error:
            self._has_drawn_all = True
            done.set_exception(_Finished() if isinstance(error, _Finished) else error)
        return done, _Charge()

    def _start(self, job: Job) -> tuple[Future, _Charge]:
        ledger, charge = self._ledger, _Charge()
        ledger.charge(charge, int(job.nbytes * ledger.growth))
        future = self._pool.submit(partial(ledger.run, job, charge))
        if job.measure is not None:
            with self._lock:
                ledger.unmeasured, self._is_guessing = ledger.unmeasured + 1, job.is_guess
            future.add_done_callback(ledger.note_end)
        return future, charge
