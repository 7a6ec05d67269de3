"""Hive partitions: the values in `key=value` folder names, and their types."""

from __future__ import annotations

import re
from collections.abc import Collection
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.buffers import is_bytes, is_text

PARTITION_MARK = b"petastorm_repeat.partition"  # in a partition field's metadata
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_SQL_NULL = "NULL"  # as DuckDB wrote it at first
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def parse_folders(folders: str) -> dict[str, str | None]:
    values: dict[str, str | None] = {}
    for folder in folders.split("/"):
        escaped_key, equals, text = folder.partition("=")
        if not (escaped_key and equals):
            continue
        key, value = _unescape(escaped_key), None if text == HIVE_NULL else _unescape(text)
        if values.setdefault(key, value) != value:
            raise ValueError(
                f"The folders {folders} give the partition {key!r} two values. Rename one of them."
            )
    return values


def without_sql_null(texts: list[str | None]) -> list[str | None]:
    """Reads "NULL" as a null, for a column that is not text, unless Hive's name for one is there too."""
    return texts if None in texts else [None if text == _SQL_NULL else text for text in texts]


def inferred_values(texts: list[str | None]) -> pa.Array:
    numbers = without_sql_null(texts)
    kind = infer_type([text for text in numbers if text is not None])
    return parse_values(numbers if kind == pa.int64() else texts, kind)


def infer_type(texts: Collection[str]) -> pa.DataType:
    """Integers only where that loses nothing: "007" stays text."""
    if texts and all(_PLAIN_INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63 for text in texts):
        return pa.int64()
    return pa.large_string()


def declared_type(numpy_dtype: Any, texts: Collection[str]) -> pa.DataType:
    """The Arrow type for a stored field. A decimal's scale and a time's unit come from the texts."""
    if numpy_dtype is Decimal:
        return pa.array([Decimal(text) for text in texts] or [Decimal(0)]).type
    dtype = np.dtype(numpy_dtype)
    if dtype.kind == "M":
        return pa.date32() if all(len(text) <= len("2020-01-02") for text in texts) else pa.timestamp("us")
    if dtype.kind in "biuf":
        return pa.from_numpy_dtype(dtype)
    return pa.large_binary() if dtype.kind == "S" else pa.large_string()


def parse_values(texts: list[str | None], kind: pa.DataType) -> pa.Array:
    """Raises ValueError or NotImplementedError if a text is not of that type."""
    is_textual = is_text(kind) or is_bytes(kind)
    column = pa.array(texts if is_textual else without_sql_null(texts), pa.string())
    if pa.types.is_duration(kind):
        column = column.cast(pa.int64())
    if pa.types.is_float16(kind):
        wide = column.cast(pa.float64())
        mask = wide.is_null().to_numpy(zero_copy_only=False)
        return pa.array(wide.to_numpy(zero_copy_only=False).astype(np.float16), mask=mask)
    if pa.types.is_timestamp(kind) and kind.tz:
        try:
            return column.cast(kind)
        except pa.ArrowInvalid:
            column = column.cast(pa.timestamp(kind.unit))
    return column.cast(kind)


def _unescape(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        return text
