"""The calendar of Spark 2, and of later versions in their LEGACY mode: Julian before 1582-10-15.

Spark reads such a day as the Gregorian day of the same year, month and number.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._columns.blocks.buffers import is_list, null_mask

# From these on, that calendar agrees with everyone else's in every zone.
_FIRST_SAFE_DAY, _FIRST_DAY_OF_SAFE_TIMES = (
    np.array(["1582-10-15", "1900-01-01"], "M8[D]").view("i8").tolist()
)
_JULIAN_EPOCH = -719470  # the Julian 1 March of the year 0, in days since 1970
_MOST_DAYS_OFF = 31  # since 3800 BC
_UTC = re.compile(r"(Etc/)?(UTC|UCT|UT|GMT|Zulu|Universal)|Z|[+-]00:?00")


class OldCalendar(NamedTuple):
    physical_types: frozenset[str]  # of the dates and times that are in it
    zone: str | None  # the writer's, which Spark notes since 3.2


class UnknownZoneError(ValueError):
    """The message goes on from a column's name."""


def old_calendar(notes: Mapping[bytes, bytes]) -> OldCalendar:
    version = tuple(map(int, re.findall(rb"\d{1,4}", notes.get(b"org.apache.spark.version", b"99"))[:2]))
    types = []
    if b"org.apache.spark.legacyDateTime" in notes or version < (3, 0):
        types += ["INT32", "INT64"]
    if b"org.apache.spark.legacyINT96" in notes or version < (3, 1):
        types.append("INT96")
    zone = notes.get(b"org.apache.spark.timeZone") if types else None
    return OldCalendar(frozenset(types), None if zone is None else zone.decode(errors="replace"))


def allowing_for_old_calendar(bounds: pa.Array) -> pa.Array:
    """A least and a greatest value, moved apart so that they hold in either calendar."""
    if not _has_early_time(bounds):
        return bounds
    numbers, first_safe, per_day = _numbers(bounds)
    least, greatest = numbers.to_pylist()
    margin, lowest = _MOST_DAYS_OFF * per_day, -(2 ** (numbers.type.bit_width - 1)) + 1
    moved = [max(least - margin, lowest), greatest + margin * (greatest < first_safe)]
    return pa.array(moved, numbers.type).view(bounds.type)


def rebased(array: pa.Array, physical_types: Sequence[str], calendar: OldCalendar) -> pa.Array:
    """With the dates and times that Spark reads, at any depth. `physical_types` are those of its leaves."""
    return _rebased(array, iter(physical_types), calendar)


def _rebased(array: pa.Array, physical_types: Iterator[str], calendar: OldCalendar) -> pa.Array:
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        new = _rebased(stored := array.storage, physical_types, calendar)
        return array if new is stored else pa.ExtensionArray.from_storage(kind, new)
    if pa.types.is_struct(kind):
        parts = [array.field(at) for at in range(kind.num_fields)]
        members = [_rebased(part, physical_types, calendar) for part in parts]
        if all(map(operator.is_, members, parts)):
            return array
        mask = array.is_null() if array.null_count else None  # A map's pairs must have none.
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=mask)
    if is_list(kind):
        if (new := _rebased(stored := array.values, physical_types, calendar)) is stored:
            return array
        own = array.buffers()[: kind.num_buffers]
        return pa.Array.from_buffers(kind, len(array), own, offset=array.offset, children=[new])
    physical_type = next(physical_types)
    is_local_time = pa.types.is_timestamp(kind) and kind.tz is None and physical_type != "INT96"
    if physical_type not in calendar.physical_types or is_local_time or not _has_early_time(array):
        return array  # Spark never kept its TIMESTAMP_NTZ in the old calendar.
    if pa.types.is_timestamp(kind) and not _UTC.fullmatch(calendar.zone or ""):
        zone = "a zone that it did not note" if calendar.zone is None else f"the zone {calendar.zone!r}"
        raise UnknownZoneError(
            f"has times before 1900, which Spark wrote in its legacy calendar and in {zone}. Only Spark can "
            "tell what they mean. Rewrite the data with spark.sql.parquet.datetimeRebaseModeInWrite and "
            "int96RebaseModeInWrite set to CORRECTED, or leave the column out with schema_fields."
        )
    numbers, _, per_day = _numbers(array)
    moved = numbers.fill_null(0).to_numpy().astype(np.int64)
    moved += _days_off(moved // per_day) * per_day
    return pa.array(moved, numbers.type, mask=null_mask(array)).view(kind)


def _has_early_time(values: pa.Array) -> bool:
    if not (pa.types.is_date32(values.type) or pa.types.is_timestamp(values.type)):
        return False
    numbers, first_safe, _ = _numbers(values)
    return (pc.min(numbers).as_py() or 0) < first_safe


def _numbers(times: pa.Array) -> tuple[pa.Array, int, int]:
    """Dates or times as integers, the first on which the calendars agree, and how many make a day."""
    if pa.types.is_date32(times.type):
        return times.view(pa.int32()), _FIRST_SAFE_DAY, 1
    per_day = int(np.timedelta64(1, "D") // np.timedelta64(1, times.type.unit))
    return times.view(pa.int64()), _FIRST_DAY_OF_SAFE_TIMES * per_day, per_day


def _days_off(days: np.ndarray) -> np.ndarray:
    """The calendars agree in the third century, and drift by the leap days that only the Julian has."""
    centuries = (days - _JULIAN_EPOCH) // 36525
    return np.where(days < _FIRST_SAFE_DAY, 2 - centuries + centuries // 4, 0)
