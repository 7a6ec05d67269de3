"""Replays a Delta table's log, by the protocol.

The libraries that read such logs share one kernel, which refuses every table with a user-defined type.
"""

from __future__ import annotations

import contextlib
import datetime
import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.file_bytes import in_words, unreachable
from petastorm_repeat._sources.stores.retries import in_parallel
from petastorm_repeat._sources.tables.snapshot import VACUUMED
from petastorm_repeat.errors import DataReadError

Action: TypeAlias = dict[str, Any]

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10})|\.([0-9a-fA-F-]{36}))?\.(parquet|json)")
_CHECKPOINT_COLUMNS = [
    *("protocol", "metaData", "sidecar.path", "add.path", "add.partitionValues", "add.size"),
    *("add.modificationTime", "add.deletionVector", "add.stats", "add.stats_parsed"),
]
_FILES_AT_ONCE = 256
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc)


class Add(NamedTuple):
    uri: str
    size: int
    modified: int
    partition: dict[str, str | None]
    vector: Action | None
    statistics: str | None  # JSON


@dataclass
class TableState:
    """A table at one version."""

    protocol: Action = field(default_factory=dict)
    metadata: Action = field(default_factory=dict)
    files: dict[tuple[Any, ...], Add] = field(default_factory=dict)

    def apply(self, actions: Sequence[Action]) -> None:
        """Applies the actions of one commit, which have no order, or of one part of a checkpoint."""
        for action in actions:
            if removed := action.get("remove"):
                self.files.pop(_key(removed), None)
        for action in actions:
            self.protocol = action.get("protocol") or self.protocol
            self.metadata = action.get("metaData") or self.metadata
            if add := action.get("add"):
                self.files[_key(add)] = Add(
                    add["path"],
                    int(add["size"]),
                    int(add["modificationTime"]),
                    dict(add.get("partitionValues") or ()),
                    add.get("deletionVector"),
                    add.get("stats") or json.dumps(add.get("stats_parsed"), default=_as_in_json),
                )


class Log:
    def __init__(self, store: Store, root: str):
        self._store, self._root, self._folder = store, root, f"{root}/_delta_log"
        store.forget_listings()
        with self._reading(self._folder):
            if (
                store.is_local
            ):  # Unlike ours, pyarrow's walk passes over files that a writer has just removed.
                entries = store.filesystem.get_file_info(
                    pafs.FileSelector(self._folder, allow_not_found=True)
                )
            else:
                entries = store.entries(self._folder, recursive=False) or []
        self._commits = {
            int(name[1]): each for each in entries if (name := _COMMIT.fullmatch(each.base_name))
        }
        self._checkpoints = _whole_checkpoints(entries)
        if not self._commits and not self._checkpoints:
            raise DataReadError(
                f"{self._folder} holds no commit. Check the path, and that the table has been written. If a "
                "catalog manages its commits (catalogManaged), export it to plain Parquet."
            )
        self.newest = max([*self._commits, *self._checkpoints])

    def state_at(self, version: int) -> TableState:
        if not 0 <= version <= self.newest:
            raise DataReadError(
                f"Cannot open version {version} of the Delta table {self._root}: its versions go from 0 to "
                f"{self.newest}. Pass one of those as table_version, or leave it out for the newest."
            )
        start = max((each for each in self._checkpoints if each <= version), default=-1)
        numbers = range(start + 1, version + 1)
        if (missing := self.first_missing(numbers)) is not None:
            raise DataReadError(
                f"Cannot open version {version} of the Delta table {self._root}: its log lacks the "
                f"commit {missing}. {VACUUMED}"
            )
        state = TableState()
        for part in self._checkpoints.get(start, ()):
            self._apply_checkpoint(state, part)
        for file, actions in self.commits(numbers):
            with parsing(file):
                state.apply(actions)
        return state

    def first_missing(self, numbers: range) -> int | None:
        for number in (each for each in numbers if each not in self._commits):
            with self._reading(self._folder):  # A listing may miss a commit, and show the one after it.
                (found,) = self._store.infos([f"{self._folder}/{number:020}.json"])
            if not found.is_file:
                return number
            self._commits[number] = found
        return None

    def commits(self, numbers: range) -> Iterator[tuple[pafs.FileInfo, list[Action]]]:
        """Each one's file and actions. None may be missing."""
        for first in range(0, len(numbers), _FILES_AT_ONCE):
            files = [self._commits[each] for each in numbers[first : first + _FILES_AT_ONCE]]
            for file, data in zip(files, in_parallel(self._fetch, files, self._store.threads), strict=True):
                with parsing(file):
                    actions = _json_actions(data)
                yield file, actions

    def version_at(self, time: datetime.datetime) -> int:
        """The last version that was committed by that time."""
        oldest = 0 if 0 in self._commits else min(self._checkpoints, default=0)
        numbers = sorted(each for each in self._commits if each >= oldest)
        wanted = (time - _EPOCH) // datetime.timedelta(milliseconds=1)
        # A commit's own time survives a copy, unlike its file's. A table may have begun to note it later.
        if numbers and self._own_time(numbers[-1]) is not None:
            numbers = numbers[: bisect_right(numbers, wanted, key=lambda each: self._own_time(each) or 0)]
            if numbers and self._own_time(numbers[-1]) is not None:
                return numbers[-1]
        chosen = None
        for number in numbers:
            if (written := self._commits[number].mtime_ns) is None:
                raise ValueError(
                    f"table_version={time} needs the times of the files in {self._folder}, which this store "
                    "does not tell. Pass a version's number."
                )
            if written // 10**6 > wanted:
                break
            chosen = number
        if chosen is None:
            raise ValueError(
                f"table_version={time} is before the oldest version of {self._root}, which is {oldest}. Pass "
                "a later time, or a version's number."
            )
        return chosen

    def _own_time(self, version: int) -> int | None:
        data = self._fetch(file := self._commits[version])
        with parsing(file):
            first = _json_actions(data, most=1)
            time = (first[0].get("commitInfo") or {}).get("inCommitTimestamp") if first else None
            return None if time is None else int(time)

    def _apply_checkpoint(self, state: TableState, file: pafs.FileInfo) -> None:
        data, sidecars = self._fetch(file), []
        with parsing(file):
            for actions in [_json_actions(data)] if file.path.endswith(".json") else _parquet_actions(data):
                state.apply([action for action in actions if not action.get("remove")])
                sidecars += [action["sidecar"]["path"] for action in actions if action.get("sidecar")]
        paths = [f"{self._folder}/_sidecars/{unquote(each.rpartition('/')[2])}" for each in sidecars]
        with self._reading(self._folder):
            found = self._store.infos(paths)
        for sidecar in found:
            self._apply_checkpoint(state, sidecar)

    def _fetch(self, file: pafs.FileInfo) -> pa.Buffer:
        with self._reading(file.path):
            if not file.is_file:
                raise FileNotFoundError(file.path)
            return self._store.read(file.path, 0, file.size) if file.size else pa.py_buffer(b"")

    @contextlib.contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        try:
            yield
        except DataReadError:
            raise
        except FileNotFoundError as error:
            raise DataReadError(f"{path} is missing from the Delta table's log. {VACUUMED}") from error
        except Exception as error:  # Each client has errors of its own.
            raise unreachable(path, error) from error


@contextlib.contextmanager
def parsing(file: pafs.FileInfo) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, pa.ArrowException) as error:
        raise DataReadError(
            f"{file.path} is damaged ({type(error).__name__}: {in_words(error)}). Restore it, or open an "
            "earlier table_version."
        ) from error


def _whole_checkpoints(entries: Sequence[pafs.FileInfo]) -> dict[int, list[pafs.FileInfo]]:
    """The files of each version's checkpoint. One that lacks parts is being written, or has failed."""
    found = defaultdict(list)
    for entry in entries:
        if (name := _CHECKPOINT.fullmatch(entry.base_name)) and entry.size:
            found[name.groups()].append(entry)
    return {int(name[0]): files for name, files in found.items() if len(files) == int(name[1] or 1)}


def _key(file: Action) -> tuple[Any, ...]:
    """Writers escape a path in different ways, and give a local one with or without its scheme."""
    vector = file.get("deletionVector") or {}
    path = re.sub("^file:/+", "/", unquote(file["path"]))
    return path, vector.get("storageType"), vector.get("pathOrInlineDv"), vector.get("offset")


def _json_actions(data: pa.Buffer, most: int | None = None) -> list[Action]:
    return [json.loads(line) for line in data.to_pybytes().splitlines()[:most] if line.strip()]


def _parquet_actions(data: pa.Buffer) -> Iterator[list[Action]]:
    file = pq.ParquetFile(pa.BufferReader(data), coerce_int96_timestamp_unit="us")
    for batch in file.iter_batches(1 << 13, columns=_CHECKPOINT_COLUMNS, use_threads=False):
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            present = column.drop_null()
            try:
                values = present.to_pylist()
            except OverflowError:  # A bound is a time that Python cannot hold.
                others = [each for each in present.type if each.name != "stats_parsed"]
                members = [present.field(each.name) for each in others]
                values = pa.StructArray.from_arrays(members, fields=others).to_pylist()
            yield [{name: value} for value in values]


def _as_in_json(bound: Any) -> str:
    is_naive = isinstance(bound, datetime.datetime) and bound.tzinfo is None
    return f"{bound}Z" if is_naive else str(bound)
