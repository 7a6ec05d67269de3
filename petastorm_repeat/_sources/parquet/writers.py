"""What pandas notes in a footer, beside the columns."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

_NOT_AS_EXPECTED = (ValueError, TypeError, KeyError, AttributeError, OverflowError)
# Integers are left out: they are int64, whichever type pandas gave them.
_PANDAS_TYPES = {
    "bool": pa.bool_(),
    "uint64": pa.uint64(),
    "float16": pa.float16(),
    "float32": pa.float32(),
    "float64": pa.float64(),
    "unicode": pa.large_string(),
    "bytes": pa.large_binary(),
    "date": pa.date32(),
}


class RangeIndex(NamedTuple):
    """An index of evenly spaced integers, for which pandas stores no column."""

    name: str
    values: range | None  # None if the file holds only some of the frame's rows

    def column(self, start: int, rows: int) -> pa.Array:
        assert self.values is not None
        return pa.array(self.values.start + self.values.step * np.arange(start, start + rows, dtype=np.int64))


def range_index(notes: Mapping[bytes, bytes], rows: int) -> RangeIndex | None:
    """The index, if it has a name. One with none only counts the rows."""
    text = notes.get(b"pandas", b"")
    # Most files have none, and are spared the parsing.
    if b'"range"' not in text or b'"kind": "range", "name": null' in text:
        return None
    with contextlib.suppress(*_NOT_AS_EXPECTED):
        (index,) = json.loads(text)["index_columns"]
        if index["kind"] == "range" and index["name"] is not None:
            values = range(index["start"], index["stop"], index["step"])
            return RangeIndex(str(index["name"]), values if len(values) == rows else None)
    return None


def pandas_types(notes: Mapping[bytes, bytes]) -> dict[str, pa.DataType]:
    """The types of the frame's columns, also of those that became folders. A categorical's is not noted."""
    with contextlib.suppress(*_NOT_AS_EXPECTED):
        types = {
            column["field_name"]: _pandas_type(column) for column in json.loads(notes[b"pandas"])["columns"]
        }
        return {name: kind for name, kind in types.items() if kind is not None}
    return {}


def _pandas_type(column: Mapping[str, Any]) -> pa.DataType | None:
    dtype, details = column["numpy_type"], column["metadata"] or {}
    if time := re.match(r"(datetime64|timestamp|timedelta64|duration)\[(s|ms|us|ns)\b", dtype):
        is_moment = time[1] in ("datetime64", "timestamp")
        return pa.timestamp(time[2], details.get("timezone")) if is_moment else pa.duration(time[2])
    if dtype.startswith(("str", "large_string")):
        return pa.large_string()
    if column["pandas_type"] == "decimal" and "precision" in details:
        return (pa.decimal128 if details["precision"] <= 38 else pa.decimal256)(
            details["precision"], details["scale"]
        )
    return _PANDAS_TYPES.get(column["pandas_type"])
