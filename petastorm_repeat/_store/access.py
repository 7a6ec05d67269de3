"""A filesystem, as the few requests that reading needs."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Hashable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from petastorm_repeat._store.retries import in_parallel, with_retries
from petastorm_repeat._store.urls import fsspec_behind

_STAMP_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "updated", "created")
_inherited: list[Any] = []  # a parent process's clients: closing one would end the parent's connections


class Store:
    """Every request is retried after passing faults. Safe in threads, after a fork and in a pickle."""

    def __init__(self, filesystem: pafs.FileSystem):
        self._filesystem = filesystem
        self._pid = os.getpid()
        self._handles: dict[str, pa.NativeFile] = {}
        self.is_local = isinstance(filesystem, pafs.LocalFileSystem)
        self.threads = 8 if self.is_local else 32

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._filesystem,)

    @property
    def filesystem(self) -> pafs.FileSystem:
        if self._pid != os.getpid():
            self._leave_parents_connections()
        return self._filesystem

    def entries(self, folder: str, *, recursive: bool) -> list[pafs.FileInfo] | None:
        """What a folder holds; None if there is no such folder."""
        selector = pafs.FileSelector(folder, recursive=recursive)
        try:
            return with_retries(lambda: self.filesystem.get_file_info(selector))
        except (FileNotFoundError, NotADirectoryError):
            # A local walk also fails so when a subfolder vanishes under it.
            if self.is_local and os.path.isdir(folder):
                raise
            return None

    def infos(self, paths: Sequence[str]) -> list[pafs.FileInfo]:
        if self.is_local:
            return self.filesystem.get_file_info(list(paths))
        return in_parallel(
            lambda path: with_retries(lambda: self.filesystem.get_file_info(path)), paths, self.threads
        )

    def version(self, path: str) -> tuple[int, Hashable]:
        """The file's size now, and a stamp that changes when it is rewritten. Never from a cache."""
        return with_retries(lambda: self._version(path))

    def read(self, path: str, start: int, stop: int) -> bytes:
        return with_retries(lambda: self._read(path, start, stop))

    def release(self) -> None:
        self._handles = {}

    def _version(self, path: str) -> tuple[int, Hashable]:
        filesystem = self.filesystem
        if filesystem.type_name == "s3":
            # Opening is one HEAD request, and unlike get_file_info it gives the ETag. The handle
            # holds no connection, so it is kept to spare later reads a HEAD of their own.
            handle = self._handles[path] = filesystem.open_input_file(path)
            headers = handle.metadata()
            return handle.size(), headers.get("ETag") or headers.get("Last-Modified")
        wrapped = fsspec_behind(filesystem)
        if wrapped is not None:
            wrapped.invalidate_cache(path)
            details = wrapped.info(path)
            return details["size"], next((str(details[key]) for key in _STAMP_KEYS if details.get(key)), None)
        info = filesystem.get_file_info(path)
        if not info.is_file:
            raise FileNotFoundError(path)
        return info.size, info.mtime_ns

    def _read(self, path: str, start: int, stop: int) -> bytes:
        filesystem = self.filesystem
        if (handle := self._handles.get(path)) is not None:
            data = handle.read_at(stop - start, start)
        elif (wrapped := fsspec_behind(filesystem)) is not None:
            # One request for just these bytes; an open fsspec file would read megabytes ahead.
            data = wrapped.cat_file(path, start=start, end=stop)
        else:
            with filesystem.open_input_file(path) as opened:
                data = opened.read_at(stop - start, start)
        if len(data) != stop - start:
            if self._version(path)[0] < stop:
                raise ValueError("the file has become shorter")
            raise OSError(f"asked for {stop - start} bytes and received {len(data)}")
        return data

    def _leave_parents_connections(self) -> None:
        """Two processes on one pooled socket would read each other's answers."""
        _inherited.append((self._filesystem, self._handles))
        self._handles = {}
        if not self.is_local:
            # One that cannot be pickled is the user's own Python object, and is kept as it is.
            with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                self._filesystem = pickle.loads(pickle.dumps(self._filesystem))
        self._pid = os.getpid()
