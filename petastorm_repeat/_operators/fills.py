"""The columns that the keys of `fill_nulls` stand for, and the types that they have once filled."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from petastorm_repeat._columns import check_fill, infer_field
from petastorm_repeat._columns.nulls.fill import has_nan
from petastorm_repeat._columns.types.fields import declared_dtype, declared_shape, split_lists
from petastorm_repeat._schema.unischema import UnischemaField

_TYPES = (float, int, str, list)
_TYPE_OF_KIND: dict[str, type] = {"f": float, "i": int, "u": int, "U": str}


def fills_by_name(
    given: Mapping[Any, Any],
    known: Mapping[str, UnischemaField],
    arrow_schema: pa.Schema,
    matching: Callable[[str], list[str]],
) -> dict[str, Any]:
    """A name beats a pattern, an earlier pattern a later one, and a pattern beats a type."""
    if unfit := [key for key in given if not isinstance(key, str) and key not in _TYPES]:
        raise ValueError(
            f"A key of fill_nulls must be a name, a pattern, or one of the types float, int, str and list, "
            f"but got {unfit}. Name those columns."
        )
    fills = {key: value for key, value in given.items() if key in known}
    for key, value in given.items():
        if isinstance(key, str) and key not in known:
            fills = dict.fromkeys(matching(key), value) | fills
    for column in arrow_schema:
        if column.name in known and (key := _type_of(known[column.name], column)) in given:
            fills.setdefault(column.name, given[key])
    return fills


def filled_schema(arrow_schema: pa.Schema, fills: Mapping[str, Any]) -> pa.Schema:
    """A column of nothing but nulls takes the type of its fill, and NaN makes floats of integers."""

    def filled(column: pa.Field) -> pa.Field:
        name = column.name
        if name in fills and (has_nan(fills[name]) or pa.types.is_null(split_lists(column.type)[1])):
            with contextlib.suppress(ValueError):  # A misfit matters only if the column is named or read.
                return column.with_type(check_fill(fills[name], column.type, name))
        return column

    return pa.schema(map(filled, arrow_schema))


def filled_field(field: UnischemaField, column: pa.Field) -> UnischemaField:
    """A stored schema's integers follow their column, if NaN has made floats of it."""
    stored = infer_field(column)
    is_changed = declared_dtype(field).kind in "iu" and declared_dtype(stored).kind == "f"
    return field._replace(numpy_dtype=stored.numpy_dtype) if is_changed else field


def _type_of(field: UnischemaField, column: pa.Field) -> type | None:
    if not field.shape:
        return _TYPE_OF_KIND.get(declared_dtype(field).kind)
    return list if declared_shape(field)[0] is None and infer_field(column).shape else None
