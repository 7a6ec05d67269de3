"""The `key=value` folder of a row, spelled as Spark spells it."""

import datetime as dt
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from petastorm_repeat._sources.layouts.partitions import HIVE_NULL

_SPECIAL = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\\{\[\]^]""")


def check_partition_columns(schema: pa.Schema, partition_by: Sequence[str]) -> None:
    if len(set(partition_by)) < len(partition_by) or any(name not in schema.names for name in partition_by):
        raise ValueError(f"partition_by must be distinct names among {schema.names}, but got {partition_by}.")
    if len(partition_by) == len(schema):
        raise ValueError(f"partition_by={partition_by} leaves no field for the files. Leave one field out.")
    for name in partition_by:
        kind = schema.field(name).type
        if pa.types.is_binary(kind) or pa.types.is_nested(kind) or pa.types.is_duration(kind):
            raise ValueError(
                f"A partition value becomes a folder's name, but field {name!r} is stored as {kind}. "
                "Partition by a number, a string, a boolean or a date."
            )


def partition_folder(names: Sequence[str], cells: Sequence[Any]) -> str:
    return "/".join(f"{_escape(name)}={_text(name, cell)}" for name, cell in zip(names, cells, strict=True))


def _text(name: str, cell: Any) -> str:
    if cell is None:
        return HIVE_NULL
    if cell in ("", HIVE_NULL):
        raise ValueError(
            f"The partition value {cell!r} of {name!r} would be read as null. Use None or other text."
        )
    if isinstance(cell, dt.datetime) and cell.tzinfo is not None:
        cell = cell.astimezone(dt.timezone.utc).replace(tzinfo=None)
    return str(cell).lower() if isinstance(cell, bool) else _escape(str(cell))


def _escape(text: str) -> str:
    return _SPECIAL.sub(lambda match: f"%{ord(match[0]):02X}", text)
