"""A filesystem, as the few requests that reading needs."""

from __future__ import annotations

import contextlib
import os
import pickle
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import pyarrow as pa
import pyarrow.fs as pafs

from petastorm_repeat._sources.stores.fsspec_stores import (
    current_version,
    fsspec_behind,
    is_hidden_folder,
    read_range,
)
from petastorm_repeat._sources.stores.retries import (
    Abandoned,
    in_parallel,
    is_refusal,
    refuses_keys,
    with_retries,
)
from petastorm_repeat._sources.stores.s3 import without_retries
from petastorm_repeat.errors import DataReadError

Renew: TypeAlias = Callable[[], pafs.FileSystem]
_Result = TypeVar("_Result")

_UNWRITTEN = bytes.fromhex("9d3be07a51c48ef5")
_RENEWALS = 2  # for one request: the first may bring keys that someone else has kept for too long
_S3_TRIES = 3  # what pyarrow's S3 client would make of each of ours
_inherited: list[Any] = []  # a parent process's clients: closing one would end the parent's connections


class Store:
    """Every request is retried after passing faults. Safe in threads, after a fork and in a pickle.

    `renew` gives a client with new credentials, when the store has refused the present ones.
    """

    def __init__(self, filesystem: pafs.FileSystem, renew: Renew | None = None):
        self._client, self._renew = _Client(filesystem), renew
        self._pid, self._lock = os.getpid(), threading.Lock()
        self.is_local = isinstance(filesystem, pafs.LocalFileSystem)
        self.threads = 8 if self.is_local else 32

    def __reduce__(self) -> tuple[Any, ...]:
        if self._renew is None or self.is_local:
            return Store, (self._client.filesystem,)
        import cloudpickle  # The user's function may be a lambda.

        return _renewing_store, (self._client.filesystem, cloudpickle.dumps(self._renew))

    @property
    def filesystem(self) -> pafs.FileSystem:
        return self._own_client().filesystem

    @property
    def can_renew(self) -> bool:
        return self._renew is not None

    @property
    def lists_folders(self) -> bool:
        """pyarrow's GCS client shows only objects, so a shallow listing there leaves out most folders."""
        filesystem = self.filesystem
        while isinstance(filesystem, pafs.SubTreeFileSystem):
            filesystem = filesystem.base_fs
        return filesystem.type_name != "gcs"

    def forget_listings(self) -> None:
        """fsspec shares a client across the process, and with it every listing that it has made."""
        if (wrapped := fsspec_behind(self.filesystem)) is not None:
            wrapped.invalidate_cache()

    def entries(self, folder: str, *, recursive: bool) -> list[pafs.FileInfo] | None:
        """What a folder holds; None if there is no such folder."""
        if self.is_local:
            return list(_walk(folder, recursive)) if os.path.isdir(folder) else None
        return self._ask(lambda client: client.entries(folder, recursive))

    def infos(self, paths: Sequence[str]) -> list[pafs.FileInfo]:
        if self.is_local:
            return self.filesystem.get_file_info(list(paths))
        return in_parallel(
            lambda path: self._ask(lambda client: client.filesystem.get_file_info(path)), paths, self.threads
        )

    def version(self, path: str) -> tuple[int, Hashable]:
        """The file's size now, and a stamp that changes when it is rewritten. Never from a cache."""
        return self._ask(lambda client: client.version(path), is_reading=True)

    def read(self, path: str, start: int, stop: int) -> pa.Buffer:
        return self._ask(lambda client: client.read(path, start, stop), is_reading=True)

    def open(self, path: str) -> pa.NativeFile:
        """For another library to read. Only the opening is retried here."""
        return self._ask(lambda client: client.filesystem.open_input_file(path))

    def release(self) -> None:
        self._client.handles = {}

    def _ask(self, request: Callable[[_Client], _Result], *, is_reading: bool = False) -> _Result:
        client = self._own_client()
        lacks_retries = is_reading and client.reading is not client.filesystem
        tries = _S3_TRIES if lacks_retries else 1
        # S3 also refuses a machine whose clock is off, and its client learns the time from that.
        left = _RENEWALS if self._renew else int(lacks_retries)
        while True:
            client = self._own_client()
            try:
                result = with_retries(partial(request, client), tries)
            except OSError as error:
                # Keys that have worked for others have just expired, which is worth one more renewal.
                has_expired = self._renew is not None and client.has_worked
                if not refuses_keys(error) or (left := left - 1) < -has_expired:
                    raise
                self._replace(client, error)
            else:
                client.has_worked = True
                return result

    def _replace(self, refused: _Client, refusal: OSError) -> None:
        with self._lock:
            if self._renew is None or self._client is not refused:  # Another thread may have been first.
                return
            try:
                self._client = _Client(with_retries(self._renew))
            except Abandoned:
                raise
            except Exception as error:
                raise DataReadError(
                    f"The store refused its credentials ({refusal}), and asking for new ones failed with "
                    f"{error!r}. Check the function in storage_options, or the table's catalog."
                ) from error

    def _own_client(self) -> _Client:
        """Two processes on one pooled socket would read each other's answers."""
        if self._pid != os.getpid():
            _inherited.append(self._client)
            filesystem = self._client.filesystem
            if not self.is_local:
                # One that cannot be pickled is the user's own Python object, and is kept as it is.
                with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                    filesystem = pickle.loads(pickle.dumps(filesystem))
            self._client, self._lock, self._pid = _Client(filesystem), threading.Lock(), os.getpid()
        return self._client


def _renewing_store(filesystem: pafs.FileSystem, renew: bytes) -> Store:
    return Store(filesystem, pickle.loads(renew))


class _Client:
    """One set of credentials, in one process. It makes each request once."""

    def __init__(self, filesystem: pafs.FileSystem):
        self.filesystem, self._reading, self.has_worked = filesystem, None, False
        self.handles: dict[str, pa.NativeFile] = {}

    @property
    def reading(self) -> pafs.FileSystem:
        """The client that reads data. Listings keep the other, whose own retries repeat just one page."""
        if self._reading is None:
            self._reading = without_retries(self.filesystem)
        return self._reading

    def entries(self, folder: str, recursive: bool) -> list[pafs.FileInfo] | None:
        filesystem = self.filesystem
        try:
            return filesystem.get_file_info(pafs.FileSelector(folder, recursive=recursive))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            if "NO_SUCH_BUCKET" in str(error):
                return None
            if is_refusal(error):
                raise
            # pyarrow's GCS and HDFS clients raise a bare OSError for a path that is no folder.
            kind = filesystem.get_file_info(folder).type
            # Its HDFS client also answers "not found" to any fault.
            if kind == pafs.FileType.File or (
                kind == pafs.FileType.NotFound and filesystem.type_name != "hdfs"
            ):
                return None
            raise

    def version(self, path: str) -> tuple[int, Hashable]:
        filesystem = self.reading
        if filesystem.type_name == "s3":
            # Opening is one HEAD request, and unlike get_file_info it gives the ETag. The handle
            # holds no connection, so it is kept to spare later reads a HEAD of their own.
            handle = filesystem.open_input_file(path)
            self.handles.setdefault(path, handle)
            headers = handle.metadata()
            return handle.size(), headers.get("ETag") or headers.get("Last-Modified")
        wrapped = fsspec_behind(filesystem)
        if wrapped is not None:
            return current_version(wrapped, path)
        info = filesystem.get_file_info(path)
        if not info.is_file:
            raise FileNotFoundError(path)
        return info.size, info.mtime_ns

    def read(self, path: str, start: int, stop: int) -> pa.Buffer:
        filesystem = self.reading
        if (handle := self.handles.get(path)) is not None:
            data = _read_whole(handle, start, stop)
        elif (wrapped := fsspec_behind(filesystem)) is not None:
            data = pa.py_buffer(read_range(wrapped, path, start, stop))
        else:
            with filesystem.open_input_file(path) as opened:
                data = _read_whole(opened, start, stop)
        if data is None or data.size != stop - start:
            if self.version(path)[0] < stop:
                raise ValueError("the file has become shorter")
            raise OSError(f"the store sent fewer than the {stop - start} bytes that were asked for")
        return data


def _walk(folder: str, recursive: bool) -> Iterator[pafs.FileInfo]:
    """pyarrow's own walk leaves out a broken link, and with it that file's rows, without a word."""
    with os.scandir(folder) as scan:
        entries = list(scan)
    for entry in entries:
        path = f"{folder.rstrip('/')}/{entry.name}"
        if entry.is_dir():
            yield pafs.FileInfo(path, pafs.FileType.Directory)
            if recursive:
                with contextlib.suppress(*[OSError] if is_hidden_folder(entry.name) else []):
                    yield from _walk(path, recursive)
        elif entry.is_file():
            try:
                status = entry.stat()
            except FileNotFoundError:
                if entry.name.startswith((".", "_")):  # a writer's own, which come and go
                    continue
                raise
            yield pafs.FileInfo(path, pafs.FileType.File, size=status.st_size, mtime_ns=status.st_mtime_ns)
        else:
            yield pafs.FileInfo(path, pafs.FileType.Unknown)


def _read_whole(file: pa.NativeFile, start: int, stop: int) -> pa.Buffer | None:
    """The bytes, or None if too few came.

    pyarrow's S3 client reports a full read after a well-formed answer that is too short, and leaves the
    rest of the buffer as it was. So a few bytes more are asked for, which must overwrite a marker. At the
    file's end its last byte must, and if that equals the marker, another marker is tried.
    """
    if stop > file.size():
        return None
    has_room = stop + len(_UNWRITTEN) <= file.size()
    for marker in [_UNWRITTEN] if has_room else [_UNWRITTEN[-1:], _UNWRITTEN[:1]]:
        buffer = pa.allocate_buffer(stop - start + (len(marker) if has_room else 0))
        ending = memoryview(buffer).cast("B")[-len(marker) :]
        ending[:] = marker
        if file.get_stream(start, buffer.size).readinto(buffer) == buffer.size and ending != marker:
            return buffer.slice(0, stop - start)
    return None
