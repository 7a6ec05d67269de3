"""The ranks of a torch.distributed job compare what they have opened.

They do so in the store behind the process group, where the first to come leaves its values for the others.
No rank waits for another, so a loader that one rank makes alone cannot hang.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from petastorm_repeat._formats.fingerprints import digest

_made: Counter[str] = Counter()
_prefixes: dict[Any, str | None] = {}  # by process group. None for one that a fork has copied.


def place_in_process_group() -> tuple[int, int]:
    """The rank, and the number of ranks."""
    group = _group()
    return (0, 1) if group is None else (group.rank(), group.size())


class Agreement:
    """Links the ranks that have come the same way to the same line of the program, and as often.

    Only that tells one loader with different options from two loaders, of which a rank makes one alone.
    """

    def __init__(self) -> None:
        lines = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
        _made[site := digest(repr(lines))] += 1
        self._name = f"{site}/{_made[site]}"

    def first(self, topic: str, mine: Any) -> Any:
        """The value of the first rank to come, as JSON gives it back."""
        text = json.dumps(mine, default=repr)
        with self._store() as (store, key):
            text = store.compare_set(f"{key}/{topic}", "", text) if store else text
        return json.loads(text)

    def compare(self, described: Mapping[str, Any], shard: int) -> None:
        """Raises unless the ranks have described the same rows, and each has a shard of its own."""
        rank, mine = place_in_process_group()[0], json.loads(json.dumps(described, default=repr))
        other, theirs = self.first("options", [rank, mine])
        if differing := [name for name in mine | theirs if mine.get(name) != theirs.get(name)]:
            details = "; ".join(
                f"{name} is {theirs.get(name)!r:.100} on rank {other} "
                f"and {mine.get(name)!r:.100} on rank {rank}"
                for name in differing
            )
            self.refuse(
                f"The ranks share one epoch, so they need the same seed, options and files, but {details}. "
                "Pass the same on every rank. Each gets other rows by its rank alone."
            )
        if (other := self.first(f"shard {shard}", rank)) != rank:
            self.refuse(
                f"Every rank needs a shard of its own, but ranks {other} and {rank} both have "
                f"cur_shard={shard}. Pass each its rank."
            )
        self.check()

    def exchange(self, topic: str, mine: Any) -> dict[int, Any]:
        """Replaces this rank's value, and returns those that its two neighbours have left, by rank."""
        (rank, ranks), theirs = place_in_process_group(), {}
        with self._store() as (store, key):
            if store:
                store.set(f"{key}/{topic}/{rank}", json.dumps(mine))
                for other in {(rank - 1) % ranks, (rank + 1) % ranks}:
                    theirs[other] = _read(store, f"{key}/{topic}/{other}")
        return theirs

    def is_second_to_read(self, rows: Any) -> bool:
        rank = place_in_process_group()[0]
        return bool(self.first(f"reader of {digest(repr(rows))}", rank) != rank)

    def refuse(self, problem: str) -> None:
        """The other ranks raise it at their next `check`."""
        self.first("problem", problem)
        raise ValueError(problem)

    def check(self) -> None:
        with self._store() as (store, key):
            if store and (problem := _read(store, f"{key}/problem")):
                raise ValueError(problem)

    @contextlib.contextmanager
    def _store(self) -> Iterator[tuple[Any, str]]:
        group, store, prefix = _group(), None, None
        # The rank that serves the store may have finished, which leaves nobody to differ from.
        with contextlib.suppress(RuntimeError):
            if group is not None and group.size() > 1:
                store = sys.modules["torch.distributed.distributed_c10d"]._get_default_store()  # noqa: SLF001
                if group not in _prefixes:  # A store may outlive a restart.
                    life = store.add(f"petastorm_repeat/lives/{group.rank()}", 1)
                    _prefixes[group] = (
                        f"petastorm_repeat/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{life}"
                    )
                prefix = _prefixes[group]
        with contextlib.suppress(RuntimeError):
            yield prefix and store, f"{prefix}/{self._name}"


def _read(store: Any, key: str) -> Any:
    """The key's value, or None if it has not been set. The store's own `get` would wait for it."""
    return json.loads(store.compare_set(key, "", "") or "null")


def _group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    is_up = distributed is not None and distributed.is_available() and distributed.is_initialized()
    return distributed.group.WORLD if distributed and is_up else None


def _leave_the_parents_store() -> None:
    """A forked child must not use the store, since it shares the socket with its parent."""
    if (group := _group()) is not None:
        _prefixes[group] = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_parents_store)
