"""Calls from TensorFlow's threads into Python."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

# AutoGraph has nothing to convert in our functions, and converting is most of the cost of tracing.
as_written = tf.autograph.experimental.do_not_convert

_EXIT_WAIT_SECONDS = 10


class _Gate:
    """A process hangs if it exits while a prefetching thread is inside Python, so exit waits for them."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside = 0
        self._is_closed = False

    def __enter__(self) -> None:
        with self._changed:
            if self._is_closed:
                raise RuntimeError("Python is exiting, so the reader cannot be read.")
            self._inside += 1

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._inside -= 1
            self._changed.notify_all()
        _forget_foreign_thread()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._inside, _EXIT_WAIT_SECONDS)


_gate = _Gate()
atexit.register(_gate.close)


def _forget_foreign_thread() -> None:
    """Before 3.13, Python lists a thread that it did not start for ever, once that thread has started one."""
    listed = getattr(threading, "_active", {})
    if isinstance(listed.get(threading.get_ident()), threading._DummyThread):
        del listed[threading.get_ident()]


def call_python(function: Callable[..., Any], inputs: Sequence[tf.Tensor], dtypes: Any) -> Any:
    """The call is declared stateless, which lets its iterator be checkpointed: its inputs fix its result."""

    def gated(*values: Any) -> Any:
        with _gate:
            return function(*values)

    return tf.numpy_function(gated, inputs, dtypes, stateful=False)
