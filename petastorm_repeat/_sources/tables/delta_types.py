"""The types in a Delta table's schema, and the values that its log holds as text."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from petastorm_repeat._sources.layouts.partitions import parse_values
from petastorm_repeat._sources.tables.columns import Column, delivered_field

_TYPES = {
    **{"byte": pa.int8(), "short": pa.int16(), "integer": pa.int32(), "long": pa.int64()},
    **{"float": pa.float32(), "double": pa.float64(), "boolean": pa.bool_(), "void": pa.null()},
    **{"string": pa.string(), "char": pa.string(), "varchar": pa.string(), "binary": pa.binary()},
    **{"date": pa.date32(), "timestamp": pa.timestamp("us", "UTC"), "timestamp_ntz": pa.timestamp("us")},
    **{"interval year": pa.int32(), "interval month": pa.int32()},
    **{f"interval {unit}": pa.int64() for unit in ("day", "hour", "minute", "second")},
}
_VARIANT: Any = {
    "type": "struct",
    "fields": [{"name": name, "type": "binary"} for name in ("metadata", "value")],
}
_LAST_ZONE_WITH_SECONDS = 94_694_400 * 10**6  # It ended before 1973.


class UnknownTypeError(ValueError):
    """A type that this reader lacks. The message is the type's name."""


def column_of(declared: Mapping[str, Any], mapping_mode: str) -> Column:
    name, kind = declared["name"], declared["type"]
    while isinstance(kind, Mapping) and kind["type"] == "udt":
        kind = kind["sqlType"]
    kind, parts = _VARIANT if kind == "variant" else kind, []
    if isinstance(kind, str):
        stored = _plain_type(kind)
    elif kind["type"] == "struct":
        parts = [column_of(each, mapping_mode) for each in kind["fields"]]
        stored = pa.struct([each.field for each in parts])
    elif kind["type"] in ("array", "map"):
        roles = ["element"] if kind["type"] == "array" else ["key", "value"]
        parts = [column_of({"name": role, "type": kind[f"{role}Type"]}, mapping_mode) for role in roles]
        stored = (pa.list_ if kind["type"] == "array" else pa.map_)(*(each.field.type for each in parts))
    else:
        raise UnknownTypeError(kind["type"])
    notes = {} if mapping_mode == "none" else declared.get("metadata") or {}
    return Column(
        delivered_field(pa.field(name, stored, declared.get("nullable", True))),
        tuple(parts),
        notes.get("delta.columnMapping.id") if mapping_mode == "id" else None,
        (notes.get("delta.columnMapping.physicalName") or name,),
        ignores_case=True,
    )


def _plain_type(name: str) -> pa.DataType:
    if decimal := re.fullmatch(r"decimal\((\d+), *(\d+)\)", name):
        return pa.decimal128(int(decimal[1]), int(decimal[2]))
    if (kind := _TYPES.get(re.sub(r"\(\d+\)$| to \w+$", "", name))) is None:
        raise UnknownTypeError(name)
    return kind


def partition_value(text: str | None, kind: pa.DataType) -> Any:
    if not text:
        return None
    if kind == pa.large_binary() and re.fullmatch(r"(\\u00[0-9A-F]{2})+", text):  # as deltalake writes them
        return bytes.fromhex(text.replace("\\u00", ""))
    return parse_values([text], kind)[0].as_py()


def trusted_bounds(least: Any, greatest: Any, kind: pa.DataType) -> pa.Array | None:
    """A column's bounds from the log's JSON, widened so that they hold for every known writer, or None."""
    if least is None or greatest is None:
        return None
    with contextlib.suppress(ValueError, TypeError, OverflowError, AttributeError, pa.ArrowException):
        if kind == pa.large_string():
            # Text is cut to a prefix. Spark may add a character that is too low, or cut one in half.
            return pa.array([least, greatest.rstrip("\x7f\ufffd?") + "\U0010ffff"], kind)
        if pa.types.is_timestamp(kind):
            texts = [each if kind.tz else each.removesuffix("Z") for each in (least, greatest)]
            least, greatest = pa.array(texts).cast(kind).cast(pa.int64()).to_pylist()
            # Times are cut to milliseconds, and a zone's offset to minutes.
            below, above = (60 * 10**6 * (each < _LAST_ZONE_WITH_SECONDS) for each in (least, greatest))
            return pa.array([least - below, greatest + above + 1000], kind)
        if pa.types.is_date(kind):
            return pa.array([least, greatest], pa.string()).cast(kind)
        if pa.types.is_floating(kind):
            return pa.array([float(least), float(greatest)], kind)
        if (pa.types.is_integer(kind) or kind == pa.bool_()) and not isinstance(least + greatest, float):
            return pa.array([least, greatest], kind)
    return None  # Decimals are among these: writers round them as floats.
