"""A reader's threads and processes. They start on first use and end with the reader."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from petastorm_repeat._columns.blocks.block import Block
from petastorm_repeat._cpython import before_threads_are_joined
from petastorm_repeat._meter import Meter
from petastorm_repeat._operators.base import CheckRunning
from petastorm_repeat._schema.sending import REDUCERS
from petastorm_repeat._sharing import Crew
from petastorm_repeat._sources.stores.retries import while_running

T = TypeVar("T")

# A thread is made only when none is idle, so this is never reached.
_MAX_PUMPS = 1024
_PARENT_CHECK_SECONDS = 0.2
# How many ranks run on this machine, as torchrun, Open MPI and Slurm say it.
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
_functions_of_this_process: list[Any] = []
_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def stopped_error() -> RuntimeError:
    return RuntimeError(
        "The reader has been stopped, by stop() or by the end of its `with` block, so it cannot be read. "
        "Use it and its datasets inside the block, or open a new reader."
    )


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores_of_this_rank() -> int:
    """The ranks on one machine share its cores, unless their launcher has bound each to its own."""
    counts = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    ranks = next((int(count) for count in counts if count.isdecimal() and int(count)), 1)
    return max(min(usable_cores(), (os.cpu_count() or 1) // ranks), 1)


class Pool:
    """Threads read and convert. `functions`, which hold the user's code, run in them or in processes."""

    _executors: dict[str, Any]

    def __init__(self, kind: str, threads: int, functions: Sequence[Any] = (), meter: Meter | None = None):
        self.meter = meter or Meter()
        self.kind, self.threads, self.stopped = kind, threads, False
        self._is_released = False
        self._functions, self._name = functions, f"petastorm_repeat-{secrets.token_hex(4)}"
        self._forget_executors()
        if kind != "dummy":
            _pools.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, (self.kind, self.threads, self._functions, self.meter)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        if self.kind != "dummy":
            return self._submit("worker", work)
        future: Future[T] = Future()
        future.set_result(work())
        return future

    def map(self, jobs: Iterable[Callable[[], T]]) -> list[T]:
        futures = [self.submit(job) for job in jobs]
        return [future.result() for future in futures]

    def start_pump(self, pump: Callable[[], None]) -> None:
        def run() -> None:
            pump()
            if self._is_released:  # The pump may have made executors anew.
                self.release()

        self._submit("pump", run)

    def run(self, function: Callable[[Block, CheckRunning], T], block: Block) -> T:
        if self.kind != "process":
            return function(block, self.check_running)
        from loky import BrokenProcessPool

        number = next(number for number, each in enumerate(self._functions) if each is function)
        try:
            # A pickled slice would carry the whole array that it was cut from.
            return self._submit("process", _run, number, block.compacted()).result()
        except BrokenProcessPool as error:
            self.check_running()
            self._executors.pop("process", None)
            raise RuntimeError(
                "A worker process of the reader died, perhaps killed for using too much memory, or could not "
                "load the transform or predicate. Lower workers_count, or use reader_pool_type='thread' to "
                f"see the error itself. The pool said: {error}"
            ) from error

    def check_running(self) -> None:
        if self.stopped:
            raise stopped_error()

    def stop(self) -> None:
        with self._lock:
            self.stopped = True
            executors, self._executors = self._executors, {}
        for role, executor in executors.items():
            if role != "process":
                executor.shutdown(wait=False, cancel_futures=role == "worker")
            else:
                executor.shutdown(kill_workers=True)

    def release(self) -> None:
        """An executor that is garbage ends its threads. This takes no lock, since the collector calls it."""
        self._is_released, self._executors = True, {}

    def join(self) -> None:
        for thread in threading.enumerate() if self.stopped else ():
            if thread.name.startswith(self._name) and thread is not threading.current_thread():
                thread.join()

    def _submit(self, role: str, work: Callable[..., T], *args: Any) -> Future[T]:
        with self._lock:
            self.check_running()
            executor = self._executors.get(role)
            if executor is None:
                executor = self._executors[role] = self._new_executor(role)
            if role == "process":
                return executor.submit(work, *args)
            return executor.submit(while_running, self.check_running, self._crew.run, self.submit, work)

    def _new_executor(self, role: str) -> Executor:
        if role != "process":
            threads = self.threads if role == "worker" else _MAX_PUMPS
            return ThreadPoolExecutor(threads, thread_name_prefix=f"{self._name}-{role}")
        import cloudpickle
        from loky import ProcessPoolExecutor

        processes = min(self.threads, usable_cores())
        return ProcessPoolExecutor(
            processes,
            job_reducers=REDUCERS,
            initializer=_install,
            initargs=(cloudpickle.dumps(self._functions), os.getpid()),
        )

    def _forget_executors(self) -> None:
        self._lock = threading.RLock()  # A signal handler may call stop().
        self._executors, self._crew = {}, Crew(self.threads)
        renew_after_fork(self, Pool._forget_executors)


_to_renew: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def renew_after_fork(owner: T, renew: Callable[[T], None]) -> None:
    """A forked child has none of its parent's threads, and a lock that one of them held stays locked."""
    _to_renew[owner] = renew


def _renew_all() -> None:
    for owner, renew in list(_to_renew.items()):
        renew(owner)


with contextlib.suppress(AttributeError):  # Windows has no fork.
    os.register_at_fork(after_in_child=_renew_all)


def _stop_all() -> None:
    """Or Python would wait at exit for all that has been queued to be read ahead."""
    for pool in list(_pools):
        pool.stop()


before_threads_are_joined(_stop_all)


def _install(pickled_functions: bytes, parent: int) -> None:
    import cloudpickle

    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    _functions_of_this_process[:] = cloudpickle.loads(pickled_functions)


def _end_with(parent: int) -> None:
    """A parent that is killed cannot end its workers."""
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(1)


def _run(number: int, block: Block) -> Any:
    return _functions_of_this_process[number](block, lambda: None)
