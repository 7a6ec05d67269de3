"""All the private members of CPython that this package uses."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  Its exit hook must be registered first, to run after ours.
import multiprocessing.context
import threading
from collections.abc import Callable


def before_threads_are_joined(callback: Callable[[], None]) -> None:
    """Call it at exit, before Python waits for thread pools. The latest callback runs first."""
    if threading.main_thread().is_alive():
        threading._register_atexit(callback)  # type: ignore[attr-defined]


def forget_foreign_thread() -> None:
    """Before 3.13, Python lists a thread that it did not start for ever, once that thread has started one."""
    listed = threading._active  # type: ignore[attr-defined]
    if isinstance(listed.get(threading.get_ident()), threading._DummyThread):
        del listed[threading.get_ident()]


def is_starting_a_process() -> bool:
    """Whether a pickle is being made for a child process, which may share memory with this one."""
    return multiprocessing.context.get_spawning_popen() is not None
