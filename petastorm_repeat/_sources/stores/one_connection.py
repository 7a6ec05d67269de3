"""Clients that have one connection, on which two threads would take each other's answers and hang."""

from __future__ import annotations

import os
import threading
from typing import Any

PROTOCOLS = frozenset({"sftp", "ssh", "ftp"})

# One for all, since fsspec hands the same client to every reader and writer.
_turn = threading.RLock()


class OneAtATime:
    """Stands for a client, or a file that it has opened, and lets one thread at a time call it."""

    def __init__(self, target: Any):
        self._target = target

    def __reduce__(self) -> tuple[Any, ...]:
        return OneAtATime, (self._target,)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if not callable(member):
            return member

        def call(*arguments: Any, **options: Any) -> Any:
            with _turn:
                result = member(*arguments, **options)
            return OneAtATime(result) if name == "open" else result

        return call


def _free_the_turn() -> None:
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_the_turn)
