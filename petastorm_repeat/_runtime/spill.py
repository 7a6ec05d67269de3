"""One temporary file for all the rows that wait on disk. It has no name, so nothing is left behind."""

from __future__ import annotations

import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import IO

from petastorm_repeat._columns import Block
from petastorm_repeat._meter import Timing

_SLOT_BYTES = 32 << 10


class SpillFile:
    """It is cut into slots, which are used again. So it is never larger than what waits at one time."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._lock, self._slots, self._free = threading.Lock(), 0, list[int]()

    def put(self, block: Block) -> Callable[[], Block]:
        """A function that gives the block back. Its slots are free once the function is garbage."""
        with Timing("spill") as timing, self._lock:
            data, slots = memoryview(pickle.dumps(timing.made(block), 5)), []
            try:
                file = self._file = self._file or self._opened()
                for start in range(0, len(data), _SLOT_BYTES):
                    slots.append(self._free.pop() if self._free else self._slots)
                    self._slots = max(self._slots, slots[-1] + 1)
                    file.seek(slots[-1] * _SLOT_BYTES)
                    file.write(data[start : start + _SLOT_BYTES])
                file.flush()
            except OSError as error:
                raise OSError(
                    f"Row groups that do not fit memory_limit wait in {tempfile.gettempdir()}, but writing "
                    f"there failed: {error}. Set TMPDIR to a disk with room, raise memory_limit, or use "
                    "fewer virtual_shards."
                ) from error
        get = partial(self._get, file, slots)
        weakref.finalize(get, self._free.extend, slots).atexit = False
        return get

    def _get(self, file: IO[bytes], slots: list[int]) -> Block:
        with Timing("spill"), self._lock:
            data = bytearray()
            for slot in slots:
                file.seek(slot * _SLOT_BYTES)
                data += file.read(_SLOT_BYTES)
            return pickle.loads(data)

    def _opened(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, getattr(file, "raw", file).close).atexit = False
        return file
