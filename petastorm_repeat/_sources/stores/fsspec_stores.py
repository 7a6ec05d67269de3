"""An fsspec filesystem as a pyarrow one, without the habits of fsspec that lose or mistake files.

fsspec hides a failed listing, answers from a cache, reads megabytes ahead, and takes a path that it is to
move or delete for a glob.
"""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Hashable, Iterator, Mapping
from datetime import datetime
from glob import has_magic
from typing import Any

import pyarrow.fs as pafs

from petastorm_repeat._sources.stores import one_connection

_STAMP_KEYS = (
    *("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "updated", "created"),
    *("blob_id", "modificationTime", "modify"),  # the Hugging Face Hub, WebHDFS, FTP
)
_TYPES = {"file": pafs.FileType.File, "directory": pafs.FileType.Directory}


class FsspecHandler(pafs.FSSpecHandler):
    def __init__(self, fs: Any):
        takes_turns = not fs.async_impl and one_connection.PROTOCOLS.intersection(protocols(fs))
        super().__init__(one_connection.OneAtATime(fs) if takes_turns else fs)

    def get_file_info_selector(self, selector: pafs.FileSelector) -> list[pafs.FileInfo]:
        folder = selector.base_dir
        try:
            kind = self.fs.info(folder)["type"]  # isdir() would answer False to any fault
        except FileNotFoundError:
            if selector.allow_not_found:
                return []
            raise
        if kind != "directory":
            raise NotADirectoryError(folder)
        return list(self._all_below(folder)) if selector.recursive else self._children(folder)

    def move(self, src: str, dest: str) -> None:
        if not self.fs.async_impl and not _is_inherited(self.fs, "mv"):
            self.fs.mv(src, dest)  # a true rename; SFTP's takes no keyword
        elif has_magic(src):
            self.fs.cp_file(src, dest)
            self.fs.rm_file(src)
        else:
            super().move(src, dest)

    def delete_file(self, path: str) -> None:
        if has_magic(path):
            self.fs.rm_file(path)
        else:
            super().delete_file(path)

    def delete_dir(self, path: str) -> None:
        if not has_magic(path):
            super().delete_dir(path)
            return
        for entry in self._children(path):
            (self.delete_dir if entry.type == pafs.FileType.Directory else self.delete_file)(entry.path)
        with contextlib.suppress(FileNotFoundError):  # an object store's folder goes with its last file
            self.fs.rmdir(path)

    def _children(self, folder: str) -> list[pafs.FileInfo]:
        return _below(folder, {each["name"]: each for each in self.fs.ls(folder, detail=True)})

    def _all_below(self, folder: str) -> Iterator[pafs.FileInfo]:
        """find() shows a folder that it failed to list as empty, so those are listed again by ls()."""
        found = _below(folder, self.fs.find(folder, withdirs=True, detail=True))
        yield from found
        filled = {posixpath.dirname(entry.path.strip("/")) for entry in found}
        folders = [entry.path for entry in found if entry.type == pafs.FileType.Directory]
        for path in folders if found else [folder]:
            is_needed = not any(map(is_hidden_folder, relative_to(folder, path).split("/")))
            if is_needed and path.strip("/") not in filled:
                for child in self._children(path):
                    yield child
                    if child.type == pafs.FileType.Directory:
                        yield from self._all_below(child.path)


def fsspec_behind(filesystem: pafs.FileSystem) -> Any:
    """The fsspec filesystem that `filesystem` wraps, or None."""
    handler: Any = getattr(filesystem, "handler", None)
    return handler.fs if type(handler) in (FsspecHandler, pafs.FSSpecHandler) else None


def protocols(filesystem: Any) -> tuple[str, ...]:
    return (filesystem.protocol,) if isinstance(filesystem.protocol, str) else tuple(filesystem.protocol)


def current_version(filesystem: Any, path: str) -> tuple[int, Hashable]:
    if "hf" in protocols(filesystem):
        # With its cache dropped, this client would list the whole folder to answer.
        details = filesystem.info(path, refresh=True, expand_info=True)
    else:
        filesystem.invalidate_cache(path)
        filesystem.invalidate_cache(posixpath.dirname(path))
        details = filesystem.info(path)
    return details["size"], next((str(details[key]) for key in _STAMP_KEYS if details.get(key)), None)


def read_range(filesystem: Any, path: str, start: int, stop: int) -> bytes:
    # fsspec's own cat_file() opens a file, which reads ahead unless it is told not to.
    options = {"cache_type": "none"} if _is_inherited(filesystem, "cat_file") else {}
    return filesystem.cat_file(path, start=start, end=stop, **options)


def relative_to(folder: str, path: str) -> str:
    # Some fsspec filesystems list paths with a leading slash that they were not given.
    return path.lstrip("/")[len(folder.strip("/")) :].lstrip("/")


def is_hidden_folder(name: str) -> bool:
    """Such a folder holds no data, so it does not matter if it cannot be listed."""
    return name.startswith((".", "_")) and "=" not in name


def _is_inherited(filesystem: Any, method: str) -> bool:
    from fsspec import AbstractFileSystem

    return getattr(getattr(filesystem, method), "__func__", None) is getattr(AbstractFileSystem, method)


def _time_in(details: Mapping[str, Any]) -> datetime | None:
    """The time of a file's last change, under the names that s3fs and adlfs give it."""
    time = details.get("LastModified") or details.get("last_modified")
    return time if isinstance(time, datetime) else None


def _below(folder: str, listed: Mapping[str, Mapping[str, Any]]) -> list[pafs.FileInfo]:
    return [
        pafs.FileInfo(
            path,
            _TYPES.get(details["type"], pafs.FileType.Unknown),
            size=None if details["type"] == "directory" else details["size"],
            mtime=details.get("mtime") or _time_in(details),
        )
        for path, details in listed.items()
        if path.strip("/") != folder.strip("/")
    ]
