"""The stored form of digests and label samples: an entry in the footer, and an array that it names."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._checks import whole_number
from petastorm_repeat._validation.digest import CELLS, ROWS, Digest
from petastorm_repeat._validation.labels import LabelSample


def describe_digest(digest: Digest, arrays: list[bytes]) -> dict[str, Any]:
    return {"sums": list(digest.sums), **_put(digest.sums, "<u8", arrays)}


def rebuild_digest(entry: dict[str, Any], arrays: list[bytes], schema: pa.Schema) -> Digest:
    cells = _get(entry, "<u8", arrays).reshape(-1, ROWS, CELLS)
    count = whole_number("count", entry["count"], minimum=0)
    sums = dict(zip(entry["sums"], cells, strict=True))
    return Digest(sums, count, int(entry["digest"], 16), schema if count else None)


def describe_labels(sample: LabelSample, arrays: list[bytes]) -> dict[str, Any]:
    return {
        "batch_size": sample.batch_size,
        "count": sample.count,
        "batches": [[number, len(labels)] for number, labels in sample.batches.items()],
        **_put(sample.batches, "<f8", arrays),
    }


def rebuild_labels(entry: dict[str, Any], arrays: list[bytes]) -> LabelSample:
    numbers, sizes = zip(*entry["batches"], strict=True)
    batches = dict(zip(numbers, np.split(_get(entry, "<f8", arrays), np.cumsum(sizes)[:-1]), strict=True))
    size = whole_number("batch_size", entry["batch_size"], minimum=1)
    return LabelSample(size, whole_number("count", entry["count"], minimum=0), batches)


def describe_keys(table: pa.Table, arrays: list[bytes]) -> dict[str, Any]:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return _put({0: np.frombuffer(sink.getvalue(), "u1")}, "u1", arrays)


def rebuild_keys(entry: dict[str, Any], arrays: list[bytes]) -> pa.Table:
    table = pa.ipc.open_stream(_get(entry, "u1", arrays).tobytes()).read_all()
    table.validate(full=True)
    return table


def _put(parts: dict[int, np.ndarray], dtype: str, arrays: list[bytes]) -> dict[str, Any]:
    arrays.append(b"".join(part.astype(dtype).tobytes() for part in parts.values()))
    return {"array": len(arrays) - 1, "sha256": hashlib.sha256(arrays[-1]).hexdigest()}


def _get(entry: dict[str, Any], dtype: str, arrays: list[bytes]) -> np.ndarray:
    data = arrays[entry["array"]]
    if hashlib.sha256(data).hexdigest() != entry["sha256"]:
        raise ValueError("an array does not match its checksum")
    return np.frombuffer(data, dtype)
