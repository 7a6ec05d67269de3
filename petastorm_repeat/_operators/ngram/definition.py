"""Windows of consecutive rows."""

from __future__ import annotations

import copy
import datetime
import numbers
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np

from petastorm_repeat._operators.ngram.starts import window_starts
from petastorm_repeat._schema.unischema import Unischema, UnischemaField, match_unischema_fields

_Gap: TypeAlias = float | Decimal | np.number | datetime.timedelta | np.timedelta64


class NGram:
    """Given as a row reader's `schema_fields`, makes each sample a window of consecutive rows.

    A sample is a dict from every step, least to greatest, to a namedtuple. Windows are formed after the
    predicate and before any shuffle. By default each row group must be stored in order of time, and a window
    runs on into the next group of its file if the timestamps follow on. With `span_row_groups=True` or
    `group_by`, the reader puts the rows in order itself, and the number of windows is always known.

    Args:
        fields: For each step of the window, the fields, or patterns of names, wanted from that row.
        delta_threshold: A window is kept only if no two neighbours' timestamps differ by more than this. A
            bare number counts days for dates, and microseconds for times.
        timestamp_field: The field that orders the rows, or its name.
        timestamp_overlap: If False, a window must also begin after the last kept window ended.
        span_row_groups: True sorts all rows by their stored timestamps, so a window runs on through row
            groups and files. False ends every window with its row group, as Petastorm does.
        group_by: The name of a column that tells series apart, or several. No window spans two series.

    Raises:
        ValueError: An argument is not of the kind described.
    """

    # For pickles of release 0.1.0.
    span_row_groups: bool | None = False
    group_by: tuple[str, ...] = ()

    def __init__(
        self,
        fields: Mapping[int, Sequence[UnischemaField | str]],
        delta_threshold: _Gap,
        timestamp_field: UnischemaField | str,
        timestamp_overlap: bool = True,
        *,
        span_row_groups: bool | None = None,
        group_by: UnischemaField | str | Sequence[UnischemaField | str] | None = None,
    ) -> None:
        _check_steps(fields)
        if not isinstance(delta_threshold, numbers.Number | datetime.timedelta):
            raise ValueError(f"delta_threshold must be a number or a timedelta, but got {delta_threshold!r}.")
        if not isinstance(timestamp_field, UnischemaField | str):
            raise ValueError(f"timestamp_field must be a field or its name, but got {timestamp_field!r}.")
        if not isinstance(timestamp_overlap, bool | np.bool_):
            raise ValueError(f"timestamp_overlap must be True or False, but got {timestamp_overlap!r}.")
        series: Any = [group_by] if isinstance(group_by, UnischemaField | str) else group_by or []
        if not isinstance(series, list | tuple) or not all(
            isinstance(f, UnischemaField | str) for f in series
        ):
            raise ValueError(f"group_by must be a field, its name or a list of them, but got {group_by!r}.")
        self.span_row_groups = None if span_row_groups is None else bool(span_row_groups)
        self.group_by = tuple(map(_name, series))
        self._fields: dict[int, list[Any]] = {int(step): list(wanted) for step, wanted in fields.items()}
        self._delta_threshold = delta_threshold
        self._timestamp_field = timestamp_field
        self.timestamp_overlap = bool(timestamp_overlap)

    @property
    def length(self) -> int:
        """The number of rows in a window, steps with no fields included."""
        return max(self._fields) - min(self._fields) + 1

    @property
    def follows_series(self) -> bool:
        """Whether the reader sorts the rows, since `span_row_groups` is True or `group_by` was given."""
        return bool(self.span_row_groups or self.group_by)

    @property
    def fields(self) -> dict[int, list[UnischemaField | str]]:
        """The fields or patterns of each step that was given."""
        return self._fields

    @property
    def delta_threshold(self) -> _Gap:
        """The largest gap between two neighbours' timestamps in a window."""
        return self._delta_threshold

    @property
    def timestamp_field(self) -> UnischemaField | str:
        """The field that orders the rows, or its name or pattern until that is resolved."""
        return self._timestamp_field

    def resolve_regex_field_names(self, schema: Unischema) -> None:
        """Replace the names and patterns with fields, in place. A reader does this to a copy.

        Args:
            schema: The schema whose fields they are matched against.

        Raises:
            ValueError: The timestamp field does not match exactly one field.
        """
        matches = self.convert_fields(schema, [self._timestamp_field])
        if len(matches) != 1:
            raise ValueError(
                f"timestamp_field must match exactly one field, but {self._timestamp_field!r} matches "
                f"{[field.name for field in matches]} of {list(schema.fields)}."
            )
        self._fields = {step: self.convert_fields(schema, wanted) for step, wanted in self._fields.items()}
        self._timestamp_field = matches[0]

    def convert_fields(
        self, unischema: Unischema, field_list: Iterable[UnischemaField | str]
    ) -> list[UnischemaField]:
        """Turn a list of fields, names and patterns into fields.

        Args:
            unischema: The schema whose fields the names and patterns are matched against.
            field_list: The fields, names and patterns.

        Returns:
            The field objects that were given, then the matches, each once.

        Raises:
            ValueError: An item is no field, name or valid pattern.
        """
        wanted = list(field_list)
        if not all(isinstance(field, UnischemaField | str) for field in wanted):
            raise ValueError(f"An NGram takes fields and patterns of names, but got {wanted!r}.")
        names = [field for field in wanted if isinstance(field, str)]
        patterns = [name for name in names if name not in unischema.fields]
        matched = {*names, *(field.name for field in match_unischema_fields(unischema, patterns))}
        found = [field for field in wanted if not isinstance(field, str)]
        found += [field for name, field in unischema.fields.items() if name in matched]
        return list({field.name: field for field in found}.values())

    def get_field_names_at_timestep(self, timestep: int) -> list[str]:
        """The names of one step's fields. A pattern that is not yet resolved is given as it is.

        Args:
            timestep: The step. One that was not given has no fields.
        """
        return [_name(field) for field in self._fields.get(timestep, [])]

    def get_schema_at_timestep(self, schema: Unischema, timestep: int) -> Unischema:
        """The schema of the row at one step.

        Args:
            schema: The dataset's schema, whose order of fields is kept.
            timestep: The step.
        """
        names = self.get_field_names_at_timestep(timestep)
        return schema.create_schema_view([field for name, field in schema.fields.items() if name in names])

    def get_field_names_at_all_timesteps(self) -> list[Any]:
        """The fields (not their names) of all steps, each once."""
        return list({_name(field): field for wanted in self._fields.values() for field in wanted}.values())

    def form_ngram(
        self, data: Sequence[Mapping[str, Any]], schema: Unischema
    ) -> list[dict[int, dict[str, Any]]]:
        """Find the windows in a list of rows.

        Args:
            data: The rows as dicts, in order of time.
            schema: Their schema.

        Returns:
            The windows that are kept. Each maps its steps to dicts of values.

        Raises:
            ValueError: A timestamp is null, NaN, or neither a number nor a time.
            NotImplementedError: The rows are not in order of time. The type is Petastorm's.
        """
        ngram = resolved(self, schema)
        first = min(self._fields)
        names = {step: ngram.get_field_names_at_timestep(step) for step in range(first, first + self.length)}
        timestamps = np.array([row[timestamp_name(ngram)] for row in data])
        return [
            {
                step: {name: value for name, value in data[start + step - first].items() if name in wanted}
                for step, wanted in names.items()
            }
            for start in window_starts(ngram, timestamps).tolist()
        ]

    def make_namedtuple(
        self, schema: Unischema, ngram_as_dicts: Mapping[int, Mapping[str, Any]]
    ) -> dict[int, Any]:
        """Turn a window of dicts into a window of namedtuples.

        Args:
            schema: The dataset's schema.
            ngram_as_dicts: One of the windows that `form_ngram` returns.
        """
        return {
            step: self.get_schema_at_timestep(schema, step).make_namedtuple(**values)
            for step, values in ngram_as_dicts.items()
        }

    def __eq__(self, other: object) -> bool:
        """Equal when their samples have the same fields at the same steps."""
        if not isinstance(other, NGram):
            return NotImplemented
        mine, theirs = ({step: set(each) for step, each in ngram.fields.items()} for ngram in (self, other))
        return mine == theirs

    def __repr__(self) -> str:
        steps = {step: self.get_field_names_at_timestep(step) for step in sorted(self._fields)}
        given = f"{steps}, {self._delta_threshold!r}, {timestamp_name(self)!r}, {self.timestamp_overlap}"
        series = f", span_row_groups={self.span_row_groups}, group_by={list(self.group_by)}"
        return f"NGram({given}{series if self.group_by or self.span_row_groups is not None else ''})"


def resolved(ngram: NGram, schema: Unischema) -> NGram:
    """A copy that holds `schema`'s fields in place of patterns."""
    duplicate = copy.copy(ngram)
    duplicate.resolve_regex_field_names(schema)
    return duplicate


def within_row_groups(ngram: NGram) -> NGram:
    duplicate = copy.copy(ngram)
    duplicate.span_row_groups = False
    return duplicate


def timestamp_name(ngram: NGram) -> str:
    return _name(ngram.timestamp_field)


def _name(field: Any) -> str:
    return field if isinstance(field, str) else field.name


def _check_steps(fields: Any) -> None:
    def is_step(step: Any, wanted: Any) -> bool:
        is_list = isinstance(wanted, list | tuple) and not isinstance(wanted, UnischemaField)
        return (
            isinstance(step, numbers.Integral)
            and is_list
            and all(isinstance(field, UnischemaField | str) for field in wanted)
        )

    if not isinstance(fields, Mapping) or not fields or not all(is_step(*item) for item in fields.items()):
        raise ValueError(
            "An NGram's fields must map integer steps to lists of fields or patterns, such as "
            f"{{0: ['x'], 1: ['x', 'label']}}, but got {fields!r}."
        )
