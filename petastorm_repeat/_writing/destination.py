"""Puts a finished dataset in the place of what a folder held, or leaves the folder as it was.

Object stores cannot rename a folder, so files are moved one by one. Meanwhile a marker lies among them.
Our readers look for it, and other Parquet readers fail on it, so none reads a part of a dataset.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import uuid
from collections.abc import Iterable, Sequence
from functools import partial

import pyarrow.fs as pafs

from petastorm_repeat._sources.layouts.commits import MARKER, sink_logs
from petastorm_repeat._sources.layouts.discovery import Found, files_in, relative_to
from petastorm_repeat._sources.layouts.table_formats import if_allowed
from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._writing.claim import claimed, other_writer
from petastorm_repeat._writing.files import delete_if_present, make_folder, naming, vanished, write_file
from petastorm_repeat._writing.sidecar import COMMON_METADATA, SUMMARY_METADATA

_STAND_IN = "stand-in"


class Destination:
    def __init__(self, filesystem: pafs.FileSystem, root: str, overwrite: bool):
        self._filesystem, self._root, self._overwrite = filesystem, root, overwrite
        token = uuid.uuid4().hex
        self.staging = posixpath.join(root, f"_temporary-{token}")
        self._retired = posixpath.join(root, f"_replaced-{token}")
        self._store = Store(filesystem)
        try:
            found = files_in(self._store, root)
        except FileNotFoundError as error:  # A file was moved during the listing.
            raise other_writer(root) from error
        self._is_new = found is None
        with if_allowed():
            if self._is_new and filesystem.get_file_info(root).is_file:
                raise FileExistsError(f"A dataset is a folder, but {root} is a file. Choose another path.")
        self._at_start = set(self._files_to_replace(found))

    def commit(self) -> None:
        """Move the staged files into place."""
        with claimed(self._filesystem, self._root):
            found = files_in(self._store, self._root)
            if found is None:
                raise vanished(self._root)
            old = self._files_to_replace(found)
            if not self._at_start.issuperset(old):
                raise other_writer(self._root)
            self._exchange(old)

    def _exchange(self, old: Sequence[str]) -> None:
        new = self._files_under(self.staging)
        advice = (
            "A write stopped while it was moving files. Run it again with overwrite=True. Files of the "
            f"earlier dataset that are missing from here are in {posixpath.basename(self._retired)}.\n"
        )
        for name in (MARKER, _STAND_IN):
            with naming(path := posixpath.join(self.staging, name)):
                write_file(self._filesystem, path, advice.encode())
        started = []
        try:
            for move in self._moves(old, new):
                started.append(move)
                self._move(*move)
        except BaseException:
            # If going back fails too, the marker stays, and so do the retired files.
            for source, target in reversed(started):
                self._move_back(source, target)
            self._tidy([self._retired], new)
            raise
        self._tidy([self._retired, self.staging], old)

    def discard(self) -> None:
        self._tidy([self.staging], [])
        if self._is_new:
            with contextlib.suppress(OSError):
                self._delete_if_empty(self._root)

    def _files_to_replace(self, found: Found | None) -> list[str]:
        if found is None:
            return []
        if logs := sink_logs(found.entries):
            raise FileExistsError(
                f"{self._root} holds the output of a Spark stream, of which only the files that {logs[0]} "
                "lists are read. Choose another folder."
            )
        names = [*found.sidecars, *(relative_to(self._root, info.path) for info in found.data)]
        if names and not self._overwrite:
            raise FileExistsError(
                f"{self._root} already holds {names[0]}. Pass overwrite=True to replace the dataset there, "
                "or choose another folder."
            )
        for info in found.data:
            if not _is_dataset_file(self._store, info):
                raise FileExistsError(
                    f"overwrite=True replaces a dataset and nothing else, but {info.path} is not Parquet. "
                    "Move it away, or choose another folder."
                )
        if not names:
            return []
        present = {relative_to(self._root, entry.path) for entry in found.entries if entry.is_file}
        extras = [COMMON_METADATA, SUMMARY_METADATA, "_SUCCESS"]
        checksums = [
            posixpath.join(folder, f".{name}.crc") for folder, name in map(posixpath.split, names + extras)
        ]
        return list(dict.fromkeys(name for name in names + extras + checksums if name in present))

    def _files_under(self, folder: str) -> list[str]:
        entries = self._store.entries(folder, recursive=True)
        if entries is None:
            raise vanished(folder)
        return sorted(relative_to(folder, info.path) for info in entries if info.is_file)

    def _moves(self, old: Sequence[str], new: Sequence[str]) -> list[tuple[str, str]]:
        staged, live, retired = (
            partial(posixpath.join, f) for f in (self.staging, self._root, self._retired)
        )
        moves = [] if MARKER in old else [(staged(MARKER), live(MARKER))]
        if COMMON_METADATA in old:
            moves.append((live(COMMON_METADATA), retired(COMMON_METADATA)))
        # Another library's reader may skip the marker with the partitions, but it does open the metadata.
        moves.append((staged(_STAND_IN), live(COMMON_METADATA)))
        moves += [(live(name), retired(name)) for name in old if name not in (MARKER, COMMON_METADATA)]
        moves += [(staged(name), live(name)) for name in new if name != COMMON_METADATA]
        return [
            *moves,
            (live(COMMON_METADATA), retired(_STAND_IN)),
            (staged(COMMON_METADATA), live(COMMON_METADATA)),
            (live(MARKER), retired(MARKER)),
        ]

    def _move(self, source: str, target: str) -> None:
        with naming(target):
            make_folder(self._filesystem, posixpath.dirname(target))
            self._filesystem.move(source, target)

    def _move_back(self, source: str, target: str) -> None:
        if self._filesystem.get_file_info(source).type == pafs.FileType.NotFound:
            self._move(target, source)
        else:  # It failed before it began, or between an object store's copy and its delete.
            delete_if_present(self._filesystem, target)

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
        if self._store.is_local:
            os.rmdir(folder)  # In one step, since another writer may be starting there.
        elif not self._filesystem.get_file_info(pafs.FileSelector(folder)):
            self._filesystem.delete_dir(folder)


def _is_dataset_file(store: Store, info: pafs.FileInfo) -> bool:
    if info.base_name == MARKER or info.base_name.endswith(".parquet"):
        return True
    return info.size >= 4 and store.read(info.path, 0, 4) == b"PAR1"
