"""Folders that hold dates, numbers or booleans as text, where text of another form would find other rows."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import Any

from petastorm_repeat._operators.predicates.conditions import COMPARISONS, Condition

_DIGITS = re.compile(r"[0-9]+")
_HAS_A_FORM = re.compile(r"[0-9]|^(true|false)$", re.IGNORECASE)  # unlike a word such as "unknown"
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_YEAR_FIRST = re.compile(r"[0-9]{4}([-/._][0-9]{1,2}){1,2}([-T _][0-9]{1,2}([-:.+Z][0-9]{0,9})*)?")
_YEAR_LAST = re.compile(r"[0-9]{1,2}[-/._][0-9]{1,2}[-/._][0-9]{4}")
_EQUALITIES = ("=", "!=", "in", "not in")


def check_form(condition: Condition, folders: Collection[str]) -> None:
    """Text is compared as text, so this refuses only what that would get wrong."""
    forms = sorted(filter(_HAS_A_FORM.search, folders))
    values = sorted(filter(_HAS_A_FORM.search, condition.values.by_domain.get("text", ())))
    is_order = condition.operator not in _EQUALITIES
    if not is_order:
        values = [value for value in values if value not in folders]
    if not (forms and values):
        return
    if not any(map(_DIGITS.search, forms)):
        wrong, remedy = _misread(condition, forms, values, str.lower), "Pass a boolean"
    elif all(map(_NUMBER.fullmatch, forms)):
        wrong = _misread(condition, forms, list(filter(_NUMBER.fullmatch, values)), Decimal)
        remedy = "Pass a number"
    elif all(map(_YEAR_FIRST.fullmatch, forms)):
        wrong = _of_other_form(forms, values, is_order) or _misread(condition, forms, values, _fields)
        remedy = "Write it in the folders' form, or pass a date if they are ISO dates"
    elif all(map(_YEAR_LAST.fullmatch, forms)):
        wrong = (forms[0], values[0]) if is_order else _of_other_form(forms, values, is_order)
        wrong = wrong or _misread(condition, forms, values, _fields)
        remedy = "List the days with 'in', in the folders' form"
    else:
        return
    if wrong:
        raise ValueError(
            f"filters cannot compare the partition {condition.column!r}, which is text such as {wrong[0]!r}, "
            f"with {wrong[1]!r:.80}: as text, {condition.operator!r} would choose other rows than that value "
            f"means. {remedy}. To compare as text all the same, use a predicate such as in_lambda."
        )


def _of_other_form(forms: list[str], values: list[str], may_be_shorter: bool) -> tuple[str, str] | None:
    """A folder, and a value whose form no folder has. A month or a year may stand for its first day."""

    def shape(text: str) -> str:
        return _DIGITS.sub(lambda digits: "y" if len(digits[0]) == 4 and not digits.start() else "0", text)

    shapes = set(map(shape, forms))
    for value in values:
        own = shape(value)
        if not (own in shapes or (may_be_shorter and any(each.startswith(own) for each in shapes))):
            return forms[0], value
    return None


def _misread(
    condition: Condition, forms: list[str], values: list[str], meaning: Callable[[str], Any]
) -> tuple[str, str] | None:
    if condition.operator in _EQUALITIES:
        meant = {meaning(form): form for form in forms}
        return next(((meant[meaning(value)], value) for value in values if meaning(value) in meant), None)
    holds = COMPARISONS[condition.operator][0]
    pairs = ((form, value) for value in values for form in forms)
    return next((pair for pair in pairs if holds(*pair) != holds(*map(meaning, pair))), None)


def _fields(text: str) -> tuple[int, ...]:
    return tuple(map(int, _DIGITS.findall(text)))
