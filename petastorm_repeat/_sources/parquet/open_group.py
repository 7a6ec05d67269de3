"""A row group that is read from its start to its end, one span after another."""

from __future__ import annotations

import contextlib
import pickle
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future

from petastorm_repeat._columns import Block

NO_ROWS = Block({}, 0)


class OpenGroup:
    def __init__(self, group: int, blocks: Iterator[Block]):
        self.group, self.position = group, 0
        self._blocks, self._held = blocks, NO_ROWS
        self._requests: deque[tuple[tuple[int, int, int], Future[Block | None]]] = deque()
        self._lock = threading.Lock()

    def rows(self, start: int, stop: int, most_bytes: int) -> Block | None:
        """None if they are too large to hold."""
        parts, nbytes = [], 0
        while self.position < stop:
            if not self._held.num_rows:
                if (following := next(self._blocks, None)) is None:
                    break
                self._held = following
            used = min(self._held.num_rows, stop - self.position)
            if self.position + used > start:
                parts.append(self._held.slice(max(start - self.position, 0), used))
            self._held, self.position = self._held.slice(used), self.position + used
            if parts and self.position < stop and (nbytes := nbytes + parts[-1].nbytes) > most_bytes:
                return None
        return Block.concat(parts or [NO_ROWS])

    def rows_later(self, start: int, stop: int, most_bytes: int) -> Callable[[], Block | None]:
        """For any worker to call. It first serves earlier requests, so it never waits for a job to start."""
        mine: Future[Block | None] = Future()
        self._requests.append(((start, stop, most_bytes), mine))

        def serve() -> Block | None:
            with self._lock:
                while not mine.done():
                    arguments, result = self._requests.popleft()
                    try:
                        result.set_result(self.rows(*arguments))
                    except Exception as error:
                        result.set_exception(error)
            return mine.result()

        return serve


def spilled(blocks: Generator[Block, None, None], first: int, last: int) -> Iterator[Block]:
    """Decodes rows `first` to `last` at once, and holds them in a temporary file instead of the decoder."""
    with tempfile.TemporaryFile() as file:
        position = count = 0
        with contextlib.closing(blocks):
            for block in blocks:
                position, count = position + block.num_rows, count + 1
                try:
                    pickle.dump(block if position > first else Block({}, block.num_rows), file, 5)
                except OSError as error:
                    raise OSError(
                        f"With virtual_shards, large row groups wait in {tempfile.gettempdir()}, but writing "
                        f"there failed: {error}. Set TMPDIR to a disk with room, or use fewer virtual shards."
                    ) from error
                if position >= last:
                    break
        block = NO_ROWS  # Or the last would stay in memory.
        file.seek(0)
        for _ in range(count):
            yield pickle.load(file)
