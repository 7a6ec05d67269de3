"""What is wrong with a column. It is kept in the field, and matters only to a reader of that column."""

from __future__ import annotations

from collections.abc import Iterable

import pyarrow as pa

from petastorm_repeat._checks import warn_caller
from petastorm_repeat.errors import DataReadError

_REFUSAL, _CAUTION = b"petastorm_repeat.refusal", b"petastorm_repeat.caution"


def with_problems(field: pa.Field, refusal: str | None = None, caution: str | None = None) -> pa.Field:
    """The field with this refusal and this caution, in place of any that it had."""
    old = field.metadata or {}
    new = {key: value for key, value in old.items() if key not in (_REFUSAL, _CAUTION)}
    for key, text in ((_REFUSAL, refusal), (_CAUTION, caution)):
        if text is not None:
            new[key] = text.encode(errors="backslashreplace")
    return field if new == old else pa.field(field.name, field.type, field.nullable, new or None)


def with_refusal(field: pa.Field, reason: str | None) -> pa.Field:
    """The field, which is refused for this reason unless it has an earlier one."""
    if reason is None:
        return field
    return field.with_metadata({_REFUSAL: reason.encode(errors="backslashreplace"), **(field.metadata or {})})


def check_readable(schema: pa.Schema, names: Iterable[str]) -> None:
    for refusal in _messages(schema, names, _REFUSAL):
        raise DataReadError(refusal)


def warn_of_cautions(schema: pa.Schema, names: Iterable[str]) -> None:
    for caution in _messages(schema, names, _CAUTION):
        warn_caller(caution)


def _messages(schema: pa.Schema, names: Iterable[str], key: bytes) -> list[str]:
    wanted = set(names)
    notes = (field.metadata or {} for field in schema if field.name in wanted)
    return list(dict.fromkeys(each[key].decode() for each in notes if key in each))
