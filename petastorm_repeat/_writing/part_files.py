"""Turns a stream of encoded rows into Parquet files, in bounded memory."""

from __future__ import annotations

import contextlib
import math
import numbers
import posixpath
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from petastorm_repeat._writing.files import flush_to_disk, make_folder, naming

MAX_OPEN_FILES = 64
MAX_FILE_BYTES = 2**30
MAX_GROUPS_PER_FILE = 1000  # A file's footer grows in memory until the file is closed.
MIN_BUDGET_BYTES = 64 * 2**20
_ROWS_AS_OBJECTS = 1024
_OBJECT_BYTES = 64
PAGE_CHECKSUMS = {"write_page_checksum": True} if int(pa.__version__.split(".")[0]) >= 15 else {}


def row_group_bytes(size_mb: Any) -> int:
    if (
        isinstance(size_mb, bool)
        or not isinstance(size_mb, numbers.Real)
        or not 0 < float(size_mb) < math.inf
    ):
        raise ValueError(f"row_group_size_mb must be a positive number or None, but got {size_mb!r}.")
    return math.ceil(float(size_mb) * 2**20)


@dataclass
class _Buffer:
    """The rows of one folder that are not yet a row group."""

    rows: list[Sequence[Any]] = field(default_factory=list)
    batches: list[pa.RecordBatch] = field(default_factory=list)
    size: int = 0


@dataclass
class _OpenFile:
    name: str
    stream: pa.NativeFile
    writer: pq.ParquetWriter


class PartFiles:
    """Within one folder, rows are stored in the order in which they were added."""

    def __init__(self, filesystem: pafs.FileSystem, root: str, schema: pa.Schema, group_bytes: int):
        self.group_counts: dict[str, int] = {}  # By path from the root.
        self._filesystem, self._root, self._schema, self._group_bytes = filesystem, root, schema, group_bytes
        self._budget = max(4 * group_bytes, MIN_BUDGET_BYTES)
        self._held = 0
        self._buffers: dict[str, _Buffer] = {}
        self._open: dict[str, _OpenFile] = {}  # Least recently written first.
        self._token = uuid.uuid4().hex[:12]

    def add(self, folder: str, cells: Sequence[Any]) -> None:
        buffer = self._buffers.get(folder) or self._buffers.setdefault(folder, _Buffer())
        size = sum(map(_size, cells))
        buffer.rows.append(cells)
        buffer.size += size
        self._held += size + _OBJECT_BYTES * len(cells)
        if buffer.size >= self._group_bytes:
            self._write_group(folder)
        elif len(buffer.rows) >= _ROWS_AS_OBJECTS:
            self._pack(buffer)
        if self._held > self._budget:
            for largest in sorted(self._buffers, key=lambda name: -self._buffers[name].size):
                self._write_group(largest)
                if self._held <= self._budget * 3 // 4:
                    break

    def finish(self) -> None:
        for folder in list(self._buffers):
            self._write_group(folder)
            self._close(folder)
        for folder in list(self._open):
            self._close(folder)

    def write_empty(self, schema: pa.Schema) -> None:
        """A dataset of no rows still needs a file that says what its columns are."""
        self._start("", schema)
        self._close("")

    def abandon(self) -> None:
        for file in self._open.values():
            for closable in (file.writer, file.stream):
                with contextlib.suppress(Exception):
                    closable.close()
            file.writer.is_open = False  # Or it tries again when it is collected, and prints the error.
        self._open.clear()

    def _pack(self, buffer: _Buffer) -> None:
        if buffer.rows:
            columns = list(map(_column, zip(*buffer.rows, strict=True), self._schema))
            buffer.batches.append(pa.RecordBatch.from_arrays(columns, schema=self._schema))
            self._held -= _OBJECT_BYTES * len(self._schema) * len(buffer.rows)
            buffer.rows = []

    def _write_group(self, folder: str) -> None:
        buffer = self._buffers.pop(folder)
        self._pack(buffer)
        self._held -= buffer.size
        table = pa.Table.from_batches(buffer.batches)
        if folder not in self._open:
            self._start(folder, self._schema)
        file = self._open[folder] = self._open.pop(folder)
        with naming(posixpath.join(self._root, file.name)):
            # Arrow would cut a longer group by itself, and the count would be wrong.
            for start in range(0, table.num_rows, 2**26):
                file.writer.write_table(table.slice(start, 2**26), row_group_size=2**26)
                self.group_counts[file.name] += 1
        if file.stream.tell() >= MAX_FILE_BYTES or self.group_counts[file.name] >= MAX_GROUPS_PER_FILE:
            self._close(folder)

    def _start(self, folder: str, schema: pa.Schema) -> None:
        if len(self._open) >= MAX_OPEN_FILES:
            self._close(next(iter(self._open)))
        name = posixpath.join(folder, f"part-{len(self.group_counts):08d}-{self._token}.parquet")
        path = posixpath.join(self._root, name)
        # Encoded arrays and images neither repeat nor have a useful order.
        small = [column.name for column in schema if not pa.types.is_binary(column.type)]
        with naming(path), contextlib.ExitStack() as on_error:
            make_folder(self._filesystem, posixpath.dirname(path))
            stream = on_error.enter_context(self._filesystem.open_output_stream(path, compression=None))
            writer = pq.ParquetWriter(
                stream, schema, use_dictionary=small, write_statistics=small, **PAGE_CHECKSUMS
            )
            on_error.pop_all()
        self._open[folder] = _OpenFile(name, stream, writer)
        self.group_counts[name] = 0

    def _close(self, folder: str) -> None:
        if (file := self._open.get(folder)) is not None:
            path = posixpath.join(self._root, file.name)
            with naming(path):
                file.writer.close()
                file.stream.close()
                flush_to_disk(self._filesystem, path)
            del self._open[folder]


def _size(cell: Any) -> int:
    if isinstance(cell, str | bytes | bytearray):
        return 4 + len(cell)
    return 4 + sum(map(_size, cell)) if isinstance(cell, list) else 8


def _column(cells: Sequence[Any], column: pa.Field) -> pa.Array:
    try:
        return pa.array(cells, column.type)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise ValueError(
            f"Field {column.name!r} is stored as {column.type}, but a value does not fit: {error}. "
            "Convert the values, or declare another type."
        ) from error
