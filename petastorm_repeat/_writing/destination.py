"""Puts a finished dataset in the place of what a folder held, or leaves the folder as it was.

Object stores cannot rename a folder, so files are moved one by one. Meanwhile a marker lies among them.
It is not Parquet, so every Parquet reader refuses the folder rather than read a part of it.
"""

from __future__ import annotations

import contextlib
import posixpath
import uuid
from collections.abc import Iterable, Sequence

import pyarrow.fs as pafs

from petastorm_repeat._store.access import Store
from petastorm_repeat._store.discovery import discover, relative_to
from petastorm_repeat._writing.files import delete_if_present, naming, replace_file
from petastorm_repeat._writing.sidecar import COMMON_METADATA, SUMMARY_METADATA

MARKER = "INCOMPLETE-WRITE.txt"


class Destination:
    def __init__(self, filesystem: pafs.FileSystem, root: str, overwrite: bool):
        self._filesystem, self._root, self._overwrite = filesystem, root, overwrite
        token = uuid.uuid4().hex
        self.staging = posixpath.join(root, f"_temporary-{token}")
        self._retired = posixpath.join(root, f"_replaced-{token}")
        kind = filesystem.get_file_info(root).type
        if kind == pafs.FileType.File:
            raise FileExistsError(f"A dataset is a folder, but {root} is a file. Choose another path.")
        self._is_new = kind == pafs.FileType.NotFound
        self._files_to_replace()

    def commit(self, names: Sequence[str]) -> None:
        """Move the staged files, given by their paths from the root, into place."""
        old = self._files_to_replace()  # Again, since another writer may have finished first.
        moves = [(self._root, self._retired, name) for name in old if name != MARKER]
        moves += [(self.staging, self._root, name) for name in names]
        marker = posixpath.join(self._root, MARKER)
        advice = (
            "A write stopped while it was moving files. Run it again with overwrite=True. Files of the "
            f"earlier dataset that are missing from here are in {posixpath.basename(self._retired)}.\n"
        )
        started = []
        try:
            replace_file(self._filesystem, marker, advice.encode())
            for move in moves:
                started.append(move)
                self._move(*move)
            self._filesystem.delete_file(marker)
        except BaseException:
            # If going back fails too, the marker stays.
            for source, target, name in reversed(started):
                self._move_back(source, target, name)
            if MARKER not in old:
                delete_if_present(self._filesystem, marker)
            self._tidy([self._retired], names)
            raise
        self._tidy([self._retired, self.staging], old)

    def discard(self) -> None:
        self._tidy([self.staging], [])
        if self._is_new:
            with contextlib.suppress(OSError):
                self._delete_if_empty(self._root)

    def _files_to_replace(self) -> list[str]:
        if self._filesystem.get_file_info(self._root).type == pafs.FileType.NotFound:
            return []
        store = Store(self._filesystem)
        (found,) = discover(store, [self._root])
        names = [*found.sidecars, *(relative_to(self._root, info.path) for info in found.data)]
        if names and not self._overwrite:
            raise FileExistsError(
                f"{self._root} already holds {names[0]}. Pass overwrite=True to replace the dataset there, "
                "or choose another folder."
            )
        for info in found.data:
            if not _is_dataset_file(store, info):
                raise FileExistsError(
                    f"overwrite=True replaces a dataset and nothing else, but {info.path} is not Parquet. "
                    "Move it away, or choose another folder."
                )
        if not names:
            return []
        present = {
            relative_to(self._root, info.path) for info in store.entries(self._root, recursive=True) or []
        }
        extras = [COMMON_METADATA, SUMMARY_METADATA, "_SUCCESS"]
        checksums = [
            posixpath.join(folder, f".{name}.crc") for folder, name in map(posixpath.split, names + extras)
        ]
        return list(dict.fromkeys(name for name in names + extras + checksums if name in present))

    def _move(self, source: str, target: str, name: str) -> None:
        path = posixpath.join(target, name)
        with naming(path):
            self._filesystem.create_dir(posixpath.dirname(path))
            self._filesystem.move(posixpath.join(source, name), path)

    def _move_back(self, source: str, target: str, name: str) -> None:
        if self._filesystem.get_file_info(posixpath.join(source, name)).type == pafs.FileType.NotFound:
            self._move(target, source, name)
        else:  # It failed before it began, or between an object store's copy and its delete.
            delete_if_present(self._filesystem, posixpath.join(target, name))

    def _tidy(self, own_folders: Iterable[str], removed: Iterable[str]) -> None:
        """Readers ignore what is left if this fails, so it is no reason to fail the write."""
        for folder in own_folders:
            with contextlib.suppress(OSError):
                delete_if_present(self._filesystem, folder)
        parents = {
            "/".join(parts[:n])
            for parts in (name.split("/") for name in removed)
            for n in range(1, len(parts))
        }
        for parent in sorted(parents, reverse=True):
            with contextlib.suppress(OSError):
                self._delete_if_empty(posixpath.join(self._root, parent))

    def _delete_if_empty(self, folder: str) -> None:
        if not self._filesystem.get_file_info(pafs.FileSelector(folder)):
            self._filesystem.delete_dir(folder)


def _is_dataset_file(store: Store, info: pafs.FileInfo) -> bool:
    if info.base_name == MARKER or info.base_name.endswith(".parquet"):
        return True
    return info.size >= 4 and store.read(info.path, 0, 4) == b"PAR1"
