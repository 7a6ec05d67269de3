"""Keeps Python's garbage collector from running again and again while a chunk's tensors are made.

Tensors wait in the read-ahead, so they outlive the young collections that their own making sets off. That
sets off full collections, which cost more than all the rest where each row has a tensor.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

# Still finite, so that garbage is collected even if some thread is always inside.
_RAISED_THRESHOLD = 500_009
_usual_threshold = 0
_threads_inside: list[None] = []  # A list needs no lock, which a fork could leave held.


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    """The last thread to leave puts the threshold back, unless the program has set another meanwhile."""
    global _usual_threshold
    _threads_inside.append(None)
    try:
        if 0 < (threshold := gc.get_threshold()[0]) < _RAISED_THRESHOLD:
            _usual_threshold = threshold
            gc.set_threshold(_RAISED_THRESHOLD)
        yield
    finally:
        _threads_inside.pop()
        if not _threads_inside and gc.get_threshold()[0] == _RAISED_THRESHOLD:
            gc.set_threshold(_usual_threshold)
