"""A log as one Parquet file.

Each row is a key: `run` says whose (-1 for the expected keys, then the passes in order), `position` where
in that run, and `key_0`, `key_1`, ... hold its parts. All else is JSON in the footer. Only what was recorded
is saved, so a report is computed anew from the file, and a merge of files is the merge of their reports.

Version 2 is written only for digests, labels, bad rows and mixtures. Arrays are the rows of run -2, in the
column `data`.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from petastorm_repeat._checks import one_of, optional_whole_number, whole_number
from petastorm_repeat._sources.parquet.chunks import check_chunks, chunk_statistics
from petastorm_repeat._sources.stores.urls import resolve
from petastorm_repeat._validation import keys
from petastorm_repeat._validation.digest import Digest
from petastorm_repeat._validation.log import (
    KEEPS,
    ExpectedKeys,
    Kept,
    Log,
    MixtureSources,
    Pass,
    Run,
    WorkerLog,
)
from petastorm_repeat._validation.reports import saved_arrays
from petastorm_repeat._writing.part_files import PAGE_CHECKSUMS

VERSIONS = (1, 2)
EXPECTED_RUN, _ARRAYS_RUN = -1, -2
_DESCRIPTION, _CHECKSUM = b"petastorm_repeat.epoch_report", b"petastorm_repeat.epoch_report.sha256"
_GROUP_ROWS = 1 << 20
_MOST_DESCRIPTION_BYTES = 64 << 20
_KEY_TYPES = (pa.int64(), pa.uint64(), keys.TEXT, keys.BYTES)


@contextlib.contextmanager
def replacing(url: Any) -> Iterator[Any]:
    """A stream whose bytes appear under `url` only once they are all written."""
    filesystem, path = resolve(url)
    folder, _, name = path.rpartition("/")
    if filesystem.type_name == "local" and folder:
        filesystem.create_dir(folder)
    draft = f"{folder}/.{name}.{secrets.token_hex(4)}"
    is_moving = False
    try:
        with filesystem.open_output_stream(draft, compression=None) as stream:
            yield stream
        is_moving = True
        filesystem.move(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            # On HDFS a move deletes its target first, so the draft may be the only copy.
            if not is_moving or filesystem.get_file_info(path).type != pafs.FileType.NotFound:
                filesystem.delete_file(draft)
        raise


def save_log(log: Log, url: Any) -> None:
    with replacing(url) as stream:
        write_log(log, stream)


def write_log(log: Log, stream: Any) -> None:
    runs = dict(enumerate(one.keys for worker in log.workers for one in worker.passes))
    if log.expected:
        runs[EXPECTED_RUN] = log.expected.keys
    arrays: list[bytes] = []
    described = _describe(log, arrays)
    description = json.dumps(described).encode()
    metadata = {_DESCRIPTION: description, _CHECKSUM: hashlib.sha256(description).hexdigest().encode()}
    data = [("data", pa.large_binary())] if described["version"] > 1 else []
    schema = pa.schema([("run", pa.int32()), ("position", pa.int64()), *log.schema, *data], metadata)
    options: dict[str, Any] = {
        "use_dictionary": ["run"],
        "write_statistics": schema.names[: 2 + len(log.schema)],
        "column_encoding": {"position": "DELTA_BINARY_PACKED"},
        **PAGE_CHECKSUMS,  # For Spark, which cannot check our own digests.
    }
    with pq.ParquetWriter(stream, schema, compression="zstd", **options) as writer:

        def write(number: int, table: pa.Table) -> None:
            for start in range(0, table.num_rows, _GROUP_ROWS):
                part = table.slice(start, _GROUP_ROWS)
                places = [np.full(part.num_rows, number, np.int32), np.arange(start, start + part.num_rows)]
                others = [
                    part[field.name] if field.name in part.column_names else pa.nulls(len(part), field.type)
                    for field in list(schema)[2:]
                ]
                writer.write_table(pa.table([*places, *others], schema=schema), _GROUP_ROWS)

        for number, run in runs.items():
            if isinstance(run, Run):
                write(number, keys.join([run.table()], log.schema))
        write(_ARRAYS_RUN, pa.table({"data": pa.array(arrays, pa.large_binary())}))


def _describe(log: Log, arrays: list[bytes]) -> dict[str, Any]:
    """Appends to `arrays` what is too large for the footer."""

    def run(one: Kept) -> dict[str, Any]:
        own = saved_arrays.describe_digest(one, arrays) if isinstance(one, Digest) else {}
        return {"count": one.count, "digest": one.digest, **own}

    def one_pass(one: Pass) -> dict[str, Any]:
        labels = {"labels": saved_arrays.describe_labels(one.labels, arrays)} if one.labels else {}
        return {**run(one.keys), "number": one.number, "batch_size": one.batch_size, **labels}

    expected = log.expected
    described = {
        "version": 1,
        "key": log.key_names,
        "merged": log.merged,
        "expected": expected
        and {
            **run(expected.keys),
            "digest_in_any_order": expected.keys.digest_in_any_order,
            "dataset": expected.dataset,
            "left_out": expected.left_out,
            "padded": expected.padded,
            "transformed": expected.transformed,
            **({"share": expected.share} if expected.share else {}),
            **({"sources": expected.sources} if expected.sources else {}),
        },
        "workers": [
            {
                "shard": worker.shard,
                "shard_rows": worker.shard_rows,
                "allow_missing": worker.allow_missing,
                **({"whole_batches": worker.whole_batches} if worker.whole_batches else {}),
                **({"ranks": worker.ranks} if worker.ranks > 1 else {}),
                **(
                    {}
                    if worker.bad_keys is None
                    else {"bad": saved_arrays.describe_keys(worker.bad_keys, arrays)}
                ),
                "passes": list(map(one_pass, worker.passes)),
            }
            for worker in log.workers
        ],
    }
    return (
        described | {"version": 2, "keep": log.keep}
        if arrays or log.keep != "samples" or log.sources
        else described
    )


class _File:
    def __init__(self, url: Any, content: bytes | None):
        self.url, self._content = str(url), content
        if content is None:
            self.filesystem, self.path = resolve(url)
            if not self.filesystem.get_file_info(self.path).is_file:
                raise FileNotFoundError(
                    f"There is no report file at {self.url}. Pass the path that save() was given."
                )
        with self.naming_damage(), self._open() as handle:
            self.footer = pq.read_metadata(handle)
            check_chunks(self.footer)
            self.schema = pa.schema([f for f in self.footer.schema.to_arrow_schema() if f.name != "data"])

    def _open(self) -> Any:
        if self._content is None:
            return self.filesystem.open_input_file(self.path)
        return pa.BufferReader(self._content)

    def read(self, groups: list[int], columns: list[str]) -> pa.Table:
        with self._open() as handle:
            table = pq.ParquetFile(handle).read_row_groups(groups, columns)
        table.validate(full=True)
        return table

    @contextlib.contextmanager
    def naming_damage(self) -> Iterator[None]:
        try:
            yield
        except PermissionError:
            raise
        except (OSError, pa.ArrowException, ValueError, TypeError, LookupError, RecursionError) as error:
            raise damaged(self.url, f"{type(error).__name__}: {error}") from error


def damaged(url: str, detail: str) -> ValueError:
    return ValueError(
        f"{url} is damaged, or is not an epoch report ({detail.strip()}). Pass a file written by "
        "EpochReport.save(), or save the report again."
    )


class SavedRun(Run):
    """Keys that are read from their file, and checked, when they are first needed."""

    def __init__(self, file: _File, number: int, groups: list[int], described: dict[str, Any]):
        self.file, self.number, self._groups = file, number, groups
        self.count = whole_number("count", described["count"], minimum=0)
        if self.count != sum(file.footer.row_group(group).num_rows for group in groups):
            raise ValueError(f"run {number} does not have the {self.count} keys that the footer names")
        self.digest = str(described["digest"])
        if number == EXPECTED_RUN:
            self.digest_in_any_order = str(described["digest_in_any_order"])
        self._loaded: pa.Table | None = None

    def table(self) -> pa.Table:
        if self._loaded is None:
            file = self.file
            with file.naming_damage():
                table = file.read(self._groups, file.schema.names[2:])
                if keys.digest(table) != self.digest:
                    raise ValueError("its keys do not match their checksum")
            self._loaded = table.replace_schema_metadata()
        return self._loaded


def open_log(url: Any, content: bytes | None = None) -> Log:
    """Reads no keys yet. If the file's `content` is given, `url` only names it in errors."""
    file = _File(url, content)
    with file.naming_damage():
        metadata = file.footer.metadata or {}
        if _DESCRIPTION not in metadata:
            raise ValueError("it is a Parquet file of another kind")
        text = metadata[_DESCRIPTION]
        if len(text) > _MOST_DESCRIPTION_BYTES:
            raise ValueError(f"its description has more than {_MOST_DESCRIPTION_BYTES:,} bytes")
        if hashlib.sha256(text).hexdigest().encode() != metadata.get(_CHECKSUM):
            raise ValueError("its description does not match its checksum")
        described = json.loads(text)
        if described["version"] in VERSIONS:
            return _rebuild(file, described)
    raise ValueError(
        f"{url} is a report of format version {described['version']!r}, but this release reads up to "
        f"version {VERSIONS[-1]}. Upgrade petastorm_repeat."
    )


def _rebuild(file: _File, described: dict[str, Any]) -> Log:
    schema = pa.schema([(field.name, field.type) for field in file.schema][2:])
    names = ["run", "position", *(f"key_{part}" for part in range(max(len(schema), 1)))]
    if file.schema.names != names or not all(kind in _KEY_TYPES for kind in schema.types):
        raise ValueError(f"it has the columns {file.schema.names} of types {file.schema.types}")
    groups: dict[int, list[int]] = {}
    for group in range(file.footer.num_row_groups):
        statistics = chunk_statistics(file.footer, group, 0)
        groups.setdefault(getattr(statistics, "min", -3), []).append(group)
    numbers = iter(range(1 << 31))
    keep = described.get("keep", "samples")
    one_of("keep", keep, KEEPS)
    arrays = file.read(groups[_ARRAYS_RUN], ["data"])["data"].to_pylist() if _ARRAYS_RUN in groups else []

    def run(number: int, entry: dict[str, Any]) -> Kept:
        if keep == "digest":
            return saved_arrays.rebuild_digest(entry, arrays, schema)
        return SavedRun(file, number, groups.get(number, []), entry)

    def pair(value: Any) -> tuple[int, int] | None:
        return (whole_number("shard", value[0]), whole_number("shard", value[1])) if value else None

    def count(entry: dict[str, Any], name: str) -> Any:
        return optional_whole_number(name, entry[name], minimum=0)

    def one_pass(entry: dict[str, Any]) -> Pass:
        labels = saved_arrays.rebuild_labels(entry["labels"], arrays) if "labels" in entry else None
        return Pass(count(entry, "number"), run(next(numbers), entry), count(entry, "batch_size"), labels)

    def worker(entry: dict[str, Any]) -> WorkerLog:
        return WorkerLog(
            tuple(map(one_pass, entry["passes"])),
            pair(entry["shard"]),
            count(entry, "shard_rows"),
            count(entry, "allow_missing") or 0,
            optional_whole_number("whole_batches", entry.get("whole_batches"), minimum=1),
            saved_arrays.rebuild_keys(entry["bad"], arrays) if "bad" in entry else None,
            whole_number("ranks", entry.get("ranks", 1), minimum=1),
        )

    expected = None
    if (entry := described["expected"]) is not None:
        flags = bool(entry["padded"]), bool(entry["transformed"]), pair(entry.get("share"))
        expected = ExpectedKeys(
            run(EXPECTED_RUN, entry), entry["dataset"], count(entry, "left_out") or 0, *flags
        )
        if "sources" in entry:
            names, rows, shares, since = entry["sources"]
            expected = replace(
                expected, sources=MixtureSources(tuple(names), tuple(rows), tuple(shares), since)
            )
    if not described["workers"]:
        raise ValueError("it names no worker")
    workers = tuple(map(worker, described["workers"]))
    return Log(tuple(map(str, described["key"])), schema, expected, workers, bool(described["merged"]), keep)
