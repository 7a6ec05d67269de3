"""One `(column, operator, value)` test. Filters, expressions and `in_set` all compare through it.

Nulls and NaN behave as in pyarrow's filters: a null fails every comparison, NaN passes only `!=`, and
`in` matches either one if it is listed.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._columns import contiguous, normalize_column, normalized_type
from petastorm_repeat._operators.predicates.value_set import (
    FLOATS,
    NUMERIC,
    TEXTUAL,
    ValueSet,
    as_key,
    domain_of_type,
    domain_of_value,
    parsed,
    plain,
    shown,
)

# Each operator's function in Python, and its name in Arrow.
COMPARISONS: dict[str, tuple[Callable[[Any, Any], Any], str]] = {
    "=": (operator.eq, "equal"),
    "!=": (operator.ne, "not_equal"),
    "<": (operator.lt, "less"),
    "<=": (operator.le, "less_equal"),
    ">": (operator.gt, "greater"),
    ">=": (operator.ge, "greater_equal"),
}
_NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}
# Arrow hashes a set anew in every call, which costs little only for a small one.
_MOST_FOR_ARROW = 256
_UNFIT = (pa.ArrowException, ValueError, ArithmeticError)


class Condition:
    """`operator` is a key of COMPARISONS, with one value that is not None, or else "in" or "not in"."""

    def __init__(self, column: str, operator: str, values: ValueSet, asker: str = "filters") -> None:
        self.column, self.operator, self.values, self._asker = column, operator, values, asker
        self._listed: dict[pa.DataType, _Listed] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_listed": {}}

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def passes_null(self) -> bool:
        return self.operator not in COMPARISONS and (None in self.values.members) == (self.operator == "in")

    def check(self, kind: pa.DataType, *, is_partition: bool) -> None:
        """A folder name has no type of its own, so it is read as the value's. A stored column has."""
        domain = domain_of_type(normalized_type(kind))
        is_text_for_number = domain in NUMERIC and "text" in self.values.by_domain
        if not is_partition and (is_text_for_number or self.parses_text(kind)):
            raise self._misfit(f"of type {kind}")
        if normalized_type(kind) == pa.binary(16) and any(
            len(text) > 16 for text in self.values.by_domain.get("text", ())
        ):
            raise self._misfit("which holds 16 bytes such as those of a uuid.UUID")
        self.passes(pa.nulls(1, normalized_type(kind)))

    def parses_text(self, kind: pa.DataType) -> bool:
        """Whether the column is text, and must be read as something else to be compared."""
        return domain_of_type(normalized_type(kind)) == "text" and bool(
            self.values.by_domain.keys() - TEXTUAL
        )

    def holds(self, cell: Any) -> bool:
        """The answer for one value of a row."""
        value = plain(cell)
        if value is None:
            return self.passes_null
        given = domain_of_value(value)
        if given == "other" and self.operator not in COMPARISONS:  # A codec of the user's made it.
            return (value in self.values.members) == (self.operator == "in")
        domain = cell.dtype.name if isinstance(cell, np.float16 | np.float32) else given
        try:
            if domain == "text":
                found = self._finds_text(value)
            else:
                found = self._finds(as_key(value, given, domain), self.values.keys(domain))
        except _UNFIT as error:
            raise self._misfit(f"which holds {shown(value)}", error) from error
        return found != (self.operator == "not in")

    def passes(self, column: Any) -> np.ndarray:
        """One boolean for each value of an Arrow array."""
        column = contiguous(normalize_column(column, pa.field(self.column, column.type)))
        nulls = np.asarray(column.is_null())
        if column.type == pa.null() or not self.values.by_domain:
            return np.where(nulls, self.passes_null, self.operator == "not in")
        if self.parses_text(column.type):
            encoded = pc.dictionary_encode(column, null_encoding="encode")
            answers = np.fromiter(map(self.holds, encoded.dictionary.to_pylist()), bool)
            return answers[encoded.indices.to_numpy()]
        if (domain := domain_of_type(column.type)) is None:
            raise self._misfit(f"of type {column.type}")
        try:
            if self.operator in COMPARISONS:
                (key,) = self.values.keys(domain)
                found = _compared(column, domain, self.operator, key)
            else:
                found = self._listed_for(column.type).holds_each(column) != (self.operator == "not in")
        except _UNFIT as error:
            raise self._misfit(f"of type {column.type}", error) from error
        return np.where(nulls, self.passes_null, found)

    def names_value_within(self, bounds: pa.Array) -> bool:
        """Whether one of the values lies from `bounds[0]` to `bounds[1]`."""
        bounds = normalize_column(bounds, pa.field(self.column, bounds.type))
        return self._listed_for(bounds.type).has_one_within(bounds)

    def _finds(self, key: Any, keys: frozenset[Any]) -> bool:
        if self.operator not in COMPARISONS:
            return key in keys
        (other,) = keys
        if key is math.nan or other is math.nan:
            return self.operator == "!="
        return COMPARISONS[self.operator][0](key, other)

    def _finds_text(self, text: str) -> bool:
        found = False
        for given in self.values.by_domain:
            # A float is taken as it is written, so that 0.1 finds the folder "0.1".
            domain = "text" if given in TEXTUAL else "decimal" if given in FLOATS else given
            try:
                key = text if domain == "text" else parsed(text, domain)
            except ValueError:
                if "text" not in self.values.by_domain:
                    raise
            else:
                found = found or self._finds(key, self.values.keys(domain, only=given))
        return found

    def _listed_for(self, kind: pa.DataType) -> _Listed:
        if kind not in self._listed:
            self._listed[kind] = _Listed(self.values, kind)
        return self._listed[kind]

    def _misfit(self, column: str, cause: Exception | None = None) -> ValueError:
        examples = [shown(each) for group in self.values.by_domain.values() for each in islice(group, 3)]
        return ValueError(
            f"{self._asker} cannot compare the column {self.column!r}, {column}, with {', '.join(examples)}"
            f"{f' ({cause})' if cause else ''}. Pass a value of the column's type, or use a predicate of "
            "your own, such as in_lambda."
        )


class _Listed:
    """The values that a column of one type can hold, prepared once for all its row groups."""

    def __init__(self, values: ValueSet, kind: pa.DataType) -> None:
        self._kind, self._domain = kind, domain_of_type(kind) or "other"
        self._keys = values.keys(self._domain)
        self._has_nan = math.nan in self._keys

    def holds_each(self, column: pa.Array) -> np.ndarray:
        if self._domain not in (*TEXTUAL, "decimal"):
            values = _numbers(column, self._domain)
            places = np.searchsorted(self._sorted, values)
            found = places < len(self._sorted)
            found[found] = self._sorted[places[found]] == values[found]
            return found | np.isnan(values) if self._has_nan else found
        if len(self._keys) <= _MOST_FOR_ARROW:
            column = _widened(column)
            return np.asarray(pc.is_in(column, value_set=pa.array(self._sorted.tolist(), column.type)))
        cells = column.to_numpy(zero_copy_only=False)
        return np.fromiter(map(self._keys.__contains__, cells), bool, len(cells))

    def has_one_within(self, bounds: pa.Array) -> bool:
        is_objects = self._sorted.dtype == object
        ends = bounds.to_numpy(zero_copy_only=False) if is_objects else _numbers(bounds, self._domain)
        place = int(np.searchsorted(self._sorted, ends)[0])
        return place < len(self._sorted) and bool(self._sorted[place] <= ends[1])

    @cached_property
    def _sorted(self) -> np.ndarray:
        keys: Iterable[Any] = (key for key in self._keys if key is not math.nan)
        if self._domain in TEXTUAL:
            return np.array(sorted(keys), object)
        if self._domain in FLOATS:
            return np.sort(np.fromiter(keys, np.float64))
        step, low, high = _grid(self._kind)
        ticks = (_in_steps(key, step) for key in keys)
        whole = sorted(int(each) for each in ticks if low <= each <= high and each == int(each))
        if self._domain == "decimal":
            return np.array([Decimal(f"{each}e{-self._kind.scale}") for each in whole], object)
        return np.array(whole, _integer_dtype(self._kind))


def _compared(column: pa.Array, domain: str, operator: str, key: Any) -> np.ndarray:
    """Exact for any number: Arrow would go through float64 or int64, and fail on large values."""
    if domain in FLOATS:
        return COMPARISONS[operator][0](_numbers(column, domain), key)
    if domain not in TEXTUAL:
        if key is math.nan:
            return np.full(len(column), operator == "!=")
        step, low, high = _grid(column.type)
        ticks = _in_steps(key, step)
        if not low <= ticks <= high:
            return np.full(len(column), COMPARISONS[operator][0](low, ticks))
        whole = math.floor(ticks)
        if whole != ticks:
            if operator in ("=", "!="):
                return np.full(len(column), operator == "!=")
            operator = "<=" if operator in ("<", "<=") else ">"
        if domain != "decimal":
            values = _numbers(column, domain)
            return COMPARISONS[operator][0](values, values.dtype.type(whole))
        key = Decimal(f"{whole}e{-column.type.scale}")
    column = _widened(column)
    compared = pc.call_function(COMPARISONS[operator][1], [column, pa.scalar(key, column.type)])
    return np.asarray(compared.fill_null(False))


def _grid(kind: pa.DataType) -> tuple[Any, int, int]:
    """A type that holds whole steps: the key of one step, and the least and the greatest count of them."""
    if pa.types.is_decimal(kind):
        return Fraction(10) ** -kind.scale, 1 - 10**kind.precision, 10**kind.precision - 1
    unit = (
        "D" if pa.types.is_date32(kind) else "ms" if pa.types.is_date64(kind) else getattr(kind, "unit", "ns")
    )
    limits = np.iinfo(_integer_dtype(kind))
    return _NANOSECONDS[unit], int(limits.min), int(limits.max)


def _in_steps(key: Any, step: Any) -> Any:
    return key if step == 1 or key in (math.inf, -math.inf) else Fraction(key) / step


def _integer_dtype(kind: pa.DataType) -> np.dtype:
    return np.dtype(f"{'u' if pa.types.is_unsigned_integer(kind) else 'i'}{max(kind.bit_width // 8, 1)}")


def _numbers(column: pa.Array, domain: str) -> np.ndarray:
    """Floats as float64, and all else as a count of steps. What stands for a null is arbitrary."""
    if domain in FLOATS:
        return column.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)
    integers = pa.from_numpy_dtype(_integer_dtype(column.type))
    return (column.cast(integers) if domain == "boolean" else column.view(integers)).fill_null(0).to_numpy()


def _widened(column: pa.Array) -> pa.Array:
    """The column in a type that Arrow's kernels take, and that can hold a value of any length."""
    kind = column.type
    if pa.types.is_decimal(kind) and kind.bit_width < 128:
        return column.cast(pa.decimal128(kind.precision, kind.scale))
    return column.cast(pa.large_binary()) if pa.types.is_fixed_size_binary(kind) else column
