"""The values that a column is compared with, and what each of them means for a column of some type.

A *domain* is a group of column types whose values compare alike, and a *key* is a value as a domain sees
it. Times are keyed by nanoseconds in Python's integers, so that no unit or far date loses anything.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import math
import numbers
import uuid
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

FLOATS = ("float16", "float32", "float64")
TEXTUAL = ("text", "bytes")
NUMERIC = ("boolean", "integer", "decimal", *FLOATS)
_DOMAINS_OF_TYPES = {
    "boolean": (pa.types.is_boolean,),
    "integer": (pa.types.is_integer,),
    "decimal": (pa.types.is_decimal,),
    "float16": (pa.types.is_float16,),
    "float32": (pa.types.is_float32,),
    "float64": (pa.types.is_float64,),
    "text": (pa.types.is_string, pa.types.is_large_string),
    "bytes": (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary),
    "moment": (pa.types.is_timestamp, pa.types.is_date),
    "duration": (pa.types.is_duration, pa.types.is_time),  # Rows hold a time of day as a duration.
}
_DOMAINS_OF_CLASSES: tuple[tuple[Any, str], ...] = (
    (str, "text"),
    (bytes, "bytes"),
    (bool, "boolean"),
    (numbers.Integral, "integer"),
    (Decimal | numbers.Rational, "decimal"),
    (numbers.Real, "float64"),
    (datetime.time, "duration"),
)
_ISO_TYPES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]


class Time(NamedTuple):
    kind: str  # NumPy's: "M" for a moment, "m" for a duration
    nanoseconds: int


class ValueSet:
    def __init__(self, values: Iterable[Any]) -> None:
        """Raises TypeError unless they are single values."""
        self.members = frozenset(map(plain, values))
        self._keys: dict[tuple[str, str | None], frozenset[Any]] = {}

    def __repr__(self) -> str:
        return "{" + ", ".join(sorted(map(repr, self.members))) + "}"

    def __getstate__(self) -> dict[str, Any]:
        return {"members": self.members, "_keys": {}}

    @functools.cached_property
    def by_domain(self) -> dict[str, list[Any]]:
        """The members other than None, by the domain that each is of itself."""
        groups: dict[str, list[Any]] = {}
        for member in self.members:
            if member is not None:
                groups.setdefault(domain_of_value(member), []).append(member)
        return groups

    def keys(self, domain: str, only: str | None = None) -> frozenset[Any]:
        """The members, or only those of one domain, as keys. Raises ValueError if one cannot be converted."""
        if (domain, only) not in self._keys:
            groups = [(given, each) for given, each in self.by_domain.items() if only in (None, given)]
            self._keys[domain, only] = frozenset(
                as_key(member, given, domain) for given, members in groups for member in members
            )
        return self._keys[domain, only]


def plain(value: Any) -> Any:
    """A form in which equal values hash alike, whichever library they came from. States describe it."""
    if type(value) in (str, int, float, bytes):
        return value
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    # NumPy's own conversions drop zeros from the end of text and bytes.
    if isinstance(value, np.str_):
        return str.__getitem__(value, slice(None))
    if isinstance(value, np.bytes_ | bytearray | memoryview):
        return b"".join([b"", value])
    if isinstance(value, uuid.UUID):
        return value.bytes
    if isinstance(value, datetime.date | datetime.timedelta):
        value = _numpy_time(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return _time(value)
    if value is np.ma.masked or type(value).__name__ == "NAType":
        return None
    return value.item() if isinstance(value, np.generic) else value


def domain_of_type(kind: pa.DataType) -> str | None:
    """The type's domain, or None for a type that does not hold single values."""
    return next((name for name, tests in _DOMAINS_OF_TYPES.items() if any(t(kind) for t in tests)), None)


def domain_of_value(value: Any) -> str:
    if type(value) is Time:
        return "moment" if value.kind == "M" else "duration"
    kind: type = type(value)
    return _domain_of_class(kind)


def as_key(value: Any, given: str, domain: str) -> Any:
    """A plain value of the domain `given`, as a key of `domain`. Every NaN becomes the one `math.nan`."""
    if given == "text" and domain != "text":
        return value.encode() if domain == "bytes" else parsed(value, domain)
    if given == "bytes" and domain == "text":
        return value.decode()
    if given in NUMERIC and domain in NUMERIC:
        return _number(value, domain)
    if given != domain:
        raise ValueError(f"{shown(value)} is of another kind")
    if isinstance(value, datetime.time):
        return (((value.hour * 60 + value.minute) * 60 + value.second) * 10**6 + value.microsecond) * 1000
    return value.nanoseconds if type(value) is Time else value


@functools.lru_cache(maxsize=4096)
def parsed(text: str, domain: str) -> Any:
    """The key that a folder's name, or a value written as text, stands for."""
    if domain == "boolean" and text.lower() in ("true", "false", "1", "0"):
        return text.lower() in ("true", "1")
    if domain in NUMERIC and domain != "boolean" and "_" not in text:
        with contextlib.suppress(ArithmeticError):
            return _number(Decimal(text), domain)
    if domain == "duration":
        return as_key(datetime.time.fromisoformat(text), domain, domain)
    for kind in _ISO_TYPES if domain == "moment" else ():
        with contextlib.suppress(pa.ArrowInvalid):
            return pa.scalar(text).cast(kind).value * (1000 if kind.unit == "us" else 1)
    raise ValueError(f"the text {text!r:.80} cannot be read as a value of the other kind")


def shown(value: Any) -> str:
    if type(value) is not Time:
        return f"{value!r:.80}"
    ticks, unit = (value.nanoseconds, "ns") if value.nanoseconds % 1000 else (value.nanoseconds // 1000, "us")
    return str(np.array(ticks).astype(f"{value.kind}8[{unit}]"))


@functools.lru_cache(maxsize=256)
def _domain_of_class(kind: type) -> str:
    return next((name for classes, name in _DOMAINS_OF_CLASSES if issubclass(kind, classes)), "other")


def _number(value: Any, domain: str) -> Any:
    if value != value:
        return math.nan
    if domain == "decimal" and isinstance(value, float):
        return Decimal(repr(float(value)))
    if domain not in FLOATS:
        return value
    # Rounded as the column's values were when they were stored, so that 0.1 finds a float32's 0.1.
    value = float(value)
    fits = domain != "float64" and abs(value) <= float(np.finfo(domain).max)
    return float(np.dtype(domain).type(value)) if fits else value


def _time(value: Any) -> Time | None:
    if np.isnat(value):
        return None
    kind = value.dtype.kind
    if np.datetime_data(value.dtype)[0] == "ns":
        return Time(kind, int(value.astype(np.int64)))
    return Time(kind, int(value.astype(f"{kind}8[us]").astype(np.int64)) * 1000)


def _numpy_time(value: Any) -> Any:
    if hasattr(value, "to_numpy"):  # pandas keeps nanoseconds
        return value.to_numpy()
    if isinstance(value, datetime.timedelta):
        return np.timedelta64(value)
    # Readers deliver UTC without a zone, so that is what a value without a zone means.
    offset = value.utcoffset() if isinstance(value, datetime.datetime) else None
    if offset is None:
        return np.datetime64(value)
    return np.datetime64(value.replace(tzinfo=None)) - np.timedelta64(offset)
