"""One data file's bytes, for pyarrow's decoder, with proof that it is still the file that was listed."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pyarrow as pa

from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.retries import in_parallel, refuses_keys
from petastorm_repeat.errors import DataReadError

# A request costs about as much time as a megabyte of transfer, and one connection is slower than several.
_LARGEST_GAP = 1 << 20
_LARGEST_MERGE = 32 << 20
_REQUESTS_AT_ONCE = 8


@dataclass(frozen=True)
class DataFile:
    path: str
    relative_path: str
    size: int
    mtime_ns: int | None
    # Unescaped folder text, or the values in a table's log.
    partition: dict[str, Any] = field(default_factory=dict, hash=False)
    after_change: ClassVar[str] = (
        "after the dataset was listed. A dataset must not change while it is read: write new data to a new "
        "folder, and make a new reader."
    )


class ResizedError(DataReadError):
    size: int


def _resized(file: DataFile, size: int) -> ResizedError:
    error = ResizedError(*changed(file, f"changed from {file.size} to {size} bytes").args)
    error.size = size
    return error


def changed(file: DataFile, how: str) -> DataReadError:
    return DataReadError(f"{file.path} was {how} {file.after_change}")


def unreachable(place: str, error: Exception) -> DataReadError:
    hint = " If keys have expired, storage_options may be a function that gives new ones."
    return DataReadError(
        f"Cannot read {place}: {in_words(error)}. Check that the store can be reached and the file may be "
        f"read.{hint if refuses_keys(error) else ''}"
    )


def in_words(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if merged and start - merged[-1][1] <= _LARGEST_GAP and stop - merged[-1][0] <= _LARGEST_MERGE:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return merged


class LocalSource:
    stamp = None
    fetch_failed = False

    def __init__(self, file: DataFile):
        self._file = file
        self.stream = pa.OSFile(file.path)

    def read_range(self, start: int, stop: int) -> bytes:
        return self.stream.read_at(stop - start, start)

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """The decoder reads a local file's column chunks directly."""

    def check_unchanged(self) -> None:
        now = os.stat(self._file.path)
        if now.st_size != self._file.size:
            raise _resized(self._file, now.st_size)
        # pyarrow's listing has whole seconds on some systems.
        if self._file.mtime_ns not in (None, now.st_mtime_ns, now.st_mtime_ns // 10**9 * 10**9):
            raise changed(self._file, "rewritten")

    def close(self) -> None:
        self.stream.close()


class RemoteSource:
    """It reads from what was prefetched, or else from the store."""

    fetch_failed = False

    def __init__(self, store: Store, file: DataFile, stamp: Hashable):
        self._store, self._file, self.stamp = store, file, stamp
        self._starts: list[int] = []
        self._pieces: list[pa.Buffer] = []
        self._has_unchecked_bytes = False

    @classmethod
    def first_open(cls, store: Store, file: DataFile) -> RemoteSource:
        size, stamp = store.version(file.path)
        if size != file.size:
            raise _resized(file, size)
        return cls(store, file, stamp)

    @property
    def stream(self) -> pa.NativeFile:
        return pa.PythonFile(_RemoteFile(self, self._file.size), mode="r")

    def read_range(self, start: int, stop: int) -> bytes:
        return self._fetch(start, stop).to_pybytes()

    def _fetch(self, start: int, stop: int) -> pa.Buffer:
        self._has_unchecked_bytes = True
        try:
            return self._store.read(self._file.path, start, stop)
        except Exception:
            self.fetch_failed = True
            raise

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        # A damaged footer may point anywhere; the decoder reports that.
        merged = merge_ranges(span for span in ranges if 0 <= span[0] < span[1] <= self._file.size)
        pieces = in_parallel(lambda span: self._fetch(*span), merged, _REQUESTS_AT_ONCE)
        self._starts, self._pieces = [start for start, _ in merged], pieces

    def check_unchanged(self) -> None:
        """Asked after the bytes have come, so that no rewrite can slip in between question and read."""
        if self._has_unchecked_bytes:
            if self._store.version(self._file.path) != (self._file.size, self.stamp):
                raise changed(self._file, "rewritten")
            self._has_unchecked_bytes = False

    def close(self) -> None:
        self._starts, self._pieces = [], []

    def read_buffer(self, start: int, stop: int) -> pa.Buffer:
        index = bisect_right(self._starts, start) - 1
        if index >= 0 and stop <= self._starts[index] + self._pieces[index].size:
            return self._pieces[index].slice(start - self._starts[index], stop - start)
        return self._fetch(start, stop) if stop > start else pa.py_buffer(b"")


class _RemoteFile:
    """The Python file that one decoder reads."""

    closed = False

    def __init__(self, source: RemoteSource, size: int):
        self._source, self._size, self._position = source, size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read_buffer(self, size: int) -> pa.Buffer:
        start, self._position = self._position, max(self._position, min(self._position + size, self._size))
        return self._source.read_buffer(start, self._position)

    def read(self, size: int) -> bytes:
        return self.read_buffer(size).to_pybytes()

    def close(self) -> None:
        """The source is closed by its owner."""


Source = LocalSource | RemoteSource


def first_open(store: Store, file: DataFile) -> Source:
    return LocalSource(file) if store.is_local else RemoteSource.first_open(store, file)


def reopen(store: Store, file: DataFile, stamp: Hashable) -> Source:
    return LocalSource(file) if store.is_local else RemoteSource(store, file, stamp)
