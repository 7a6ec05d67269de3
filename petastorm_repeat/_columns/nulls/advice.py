"""The fills that an error about one null suggests for all columns that have nulls."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from petastorm_repeat._columns.blocks.buffers import is_bytes, is_list, is_text
from petastorm_repeat._columns.nulls.fill import check_fill, stored_fill
from petastorm_repeat._columns.types.normalize import normalized_type
from petastorm_repeat._schema.unischema import UnischemaField


def suggested_fill(field: UnischemaField, stored: pa.DataType, holds_text: bool) -> Any:
    """A fill that fits the column. None if the output holds its nulls, or if no plain value fits."""
    is_encoded = field.codec is not None and field.shape
    value = 0 if is_encoded else _needed(normalized_type(stored), holds_text)
    try:
        if value is not None:
            check_fill(stored_fill(value, field), stored, field.name)
    except (ValueError, NotImplementedError):
        return None
    return value


def advice(fills: Mapping[str, Any], column: str) -> str:
    """What follows the error about `column`."""
    if not (others := [name for name in fills if name != column]):
        return ""
    return (
        f" The files' footers show nulls in {others} too (among lists, they also count empty ones). To "
        f"replace them all, pass fill_nulls={dict(fills)}, or values that suit you better, beside any "
        "fills that you have."
    )


def _needed(kind: pa.DataType, holds_text: bool) -> Any:
    if pa.types.is_struct(kind):
        parts = {part.name: _needed(part.type, holds_text) for part in kind}
        return {name: value for name, value in parts.items() if value is not None}
    if is_list(kind):
        inner = kind.item_type if pa.types.is_map(kind) else kind.value_type
        if (value := _needed(inner, holds_text)) is not None:
            return value
        return _zero(inner) if pa.types.is_map(kind) or pa.types.is_fixed_size_list(kind) else []
    is_held = pa.types.is_floating(kind) or (holds_text and (is_text(kind) or is_bytes(kind)))
    return None if is_held else _zero(kind)


def _zero(kind: pa.DataType) -> Any:
    if is_bytes(kind):
        return bytes(kind.byte_width if pa.types.is_fixed_size_binary(kind) else 0)
    return "" if is_text(kind) else False if pa.types.is_boolean(kind) else 0
