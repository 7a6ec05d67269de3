"""Counts the tokens or the packs of each run of row groups. A scan's result is kept on disk."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from petastorm_repeat._operators.base import Workers

VERSION = (
    1  # Of the JSON file, whose `counts` has a number for each run. It also stands for how packs are cut.
)
_LEAST_KEPT_BYTES = 32 << 20  # Less is scanned in a moment.


def scanned(
    count: Callable[[int], int], runs: Sequence[int], key: str, nbytes: int, workers: Workers
) -> list[int]:
    """`key` is a digest of all that the counts depend on, and `nbytes` the size of the row groups."""
    if nbytes < _LEAST_KEPT_BYTES:
        return workers.map(partial(count, run) for run in runs)
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(home, "petastorm_repeat", f"packs-{key}.json")
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # It is then made again.
        kept = json.loads(path.read_text())
        counts = kept["counts"]
        if kept["version"] == VERSION and len(counts) == len(runs) and all(type(n) is int for n in counts):
            return counts
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    console = Console(stderr=True, quiet=not is_terminal)
    with Progress(console=console, transient=True, disable=not is_terminal) as progress:
        task = progress.add_task("Counting tokens", total=len(runs))

        def counted(run: int) -> int:
            found = count(run)
            progress.advance(task)
            return found

        counts = workers.map(partial(counted, run) for run in runs)
    with contextlib.suppress(OSError):  # A home that cannot be written only costs time.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump({"version": VERSION, "counts": counts}, file)
        os.replace(file.name, path)
    return counts
