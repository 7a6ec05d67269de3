"""What a row group's footer proves about a condition, without its rows being read."""

from __future__ import annotations

import json
import math
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from petastorm_repeat._operators.predicates.conditions import Condition
from petastorm_repeat._operators.predicates.value_set import TEXTUAL, domain_of_type
from petastorm_repeat._sources.parquet.old_calendar import allowing_for_old_calendar

_UNITS = {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}
# Arrow's writer was "parquet-cpp version 1.x" until Arrow 4, and has borne Arrow's version since.
_ARROW_WRITER = re.compile(r"parquet-cpp(?:-arrow)? version (\d+)")
_COUNTS_NULLS_OF_CATEGORIES_SINCE = 6  # ARROW-12513
_ORDERS_DECIMALS_SINCE = 4  # PARQUET-1655
_STORED_AS_THEY_ARE = (
    pa.types.is_signed_integer,
    pa.types.is_float32,
    pa.types.is_float64,
    pa.types.is_boolean,
    pa.types.is_date32,
)


class Bounds(NamedTuple):
    values: pa.Array  # Two, between which all others lie but for NaN.
    may_have_nulls: bool


def judge(
    condition: Condition,
    chunk: pq.ColumnChunkMetaData,
    stored: pa.DataType,
    delivered: pa.DataType,
    created_by: str | None,
) -> bool | None:
    """True if every row passes, False if none does, None if the statistics cannot tell."""
    known = chunk.statistics
    if known is None or condition.parses_text(delivered):
        return None
    nulls = known.null_count if known.has_null_count else None
    if nulls == chunk.num_values:
        return condition.passes_null
    if pa.types.is_dictionary(stored) and _is_arrow_before(_COUNTS_NULLS_OF_CATEGORIES_SINCE, created_by):
        nulls = None
    is_decimal_in_bytes = pa.types.is_decimal(stored) and known.physical_type.endswith("BYTE_ARRAY")
    if is_decimal_in_bytes and _is_arrow_before(_ORDERS_DECIMALS_SINCE, created_by):
        return None
    bounds = _bounds(known, stored, delivered)
    if bounds is None:
        return None
    return judge_bounds(condition, Bounds(bounds, nulls != 0), pa.types.is_floating(stored))


def judge_bounds(condition: Condition, bounds: Bounds, may_have_nan: bool) -> bool | None:
    outcomes = _outcomes_between(condition, bounds.values)
    if bounds.may_have_nulls:
        outcomes.add(condition.passes_null)
    if may_have_nan:
        outcomes.add(bool(condition.passes(pa.array([math.nan], bounds.values.type))[0]))
    return outcomes.pop() if len(outcomes) == 1 else None


def _is_arrow_before(version: int, created_by: str | None) -> bool:
    writer = _ARROW_WRITER.match(created_by or "")
    return writer is not None and int(writer[1]) < version


def _outcomes_between(condition: Condition, bounds: pa.Array) -> set[bool]:
    """What the condition may give for values from the lower bound to the upper one."""
    at_bounds = set(condition.passes(bounds).tolist())
    if condition.operator in ("<", "<=", ">", ">=") or bounds[0] == bounds[1]:
        return at_bounds
    return {True, False} if condition.names_value_within(bounds) else at_bounds


def _bounds(known: pq.Statistics, stored: pa.DataType, delivered: pa.DataType) -> pa.Array | None:
    """The least and the greatest value, in the type that rows are compared in; None where not trusted."""
    if not known.has_min_max:
        return None
    stored = stored.value_type if pa.types.is_dictionary(stored) else stored
    raw = [known.min_raw, known.max_raw]
    try:
        if pa.types.is_unsigned_integer(stored):
            bounds = pa.array([value % 2**stored.bit_width for value in raw], stored)
        elif pa.types.is_timestamp(stored) and known.physical_type == "INT64":
            unit = _UNITS[json.loads(known.logical_type.to_json())["timeUnit"]]
            bounds = pa.array(raw, pa.timestamp(unit, stored.tz))
        elif pa.types.is_decimal(stored):
            bounds = pa.array([known.min, known.max], stored)
        elif known.physical_type in ("FLOAT", "DOUBLE") and np.isnan(raw).any():
            return None
        elif any(is_kind(stored) for is_kind in _STORED_AS_THEY_ARE):
            bounds = pa.array(raw, stored)
        elif known.physical_type == "BYTE_ARRAY" and domain_of_type(delivered) in TEXTUAL:
            bounds = pa.array(raw, pa.binary())
        else:
            return None
        return allowing_for_old_calendar(bounds).cast(delivered)
    except (pa.ArrowException, ValueError, TypeError, KeyError, ArithmeticError):
        # A text bound may have been cut in the middle of a character, for one.
        return None
