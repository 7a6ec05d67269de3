"""An ordered set of fields, and choosing among them."""

from __future__ import annotations

import re
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from petastorm_repeat._schema.field import UnischemaField, is_field
from petastorm_repeat._schema.rows import named_row_class
from petastorm_repeat._schema.storage import spark_type_of

__all__ = ["Unischema", "UnischemaField", "is_field", "match_unischema_fields", "row_class", "select_fields"]


class Unischema:
    """A dataset's fields, in order. Each is in `fields` and is also an attribute, as in `schema.id`."""

    # Inference belongs to a higher layer; the public module supplies it.
    _infer_fields: ClassVar[Callable[[Any], list[UnischemaField]]]

    def __init__(self, name: str, fields: Iterable[UnischemaField]):
        self._name = name
        self._fields: OrderedDict[str, UnischemaField] = OrderedDict()
        for field in fields:
            if not is_field(field):
                raise ValueError(f"A schema is made of UnischemaField objects, but got {field!r}.")
            if field.name in self._fields:
                raise ValueError(f"Field names must differ, but {field.name!r} comes twice. Rename one.")
            self._fields[field.name] = field if isinstance(field, UnischemaField) else UnischemaField(*field)
            if hasattr(self, field.name):
                warnings.warn(
                    f"The field {field.name!r} has the name of a member of Unischema, so it is not an "
                    f"attribute. Reach it as schema.fields[{field.name!r}].",
                    stacklevel=2,
                )
            else:
                setattr(self, field.name, self._fields[field.name])

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def fields(self) -> OrderedDict[str, UnischemaField]:
        return self._fields

    def create_schema_view(self, fields: Iterable[UnischemaField | str] | str) -> Unischema:
        """A schema of some of these fields, given as field objects, names or regular expressions.

        Field objects come first, in the order given; matches of the strings follow, in this schema's order.
        """
        names, patterns = [], []
        for item in _as_list(fields):
            if isinstance(item, str):
                patterns.append(item)
            elif not is_field(item):
                raise ValueError(f"Select fields by UnischemaField, name or pattern, but got {item!r}.")
            elif item.name not in self._fields:
                raise ValueError(f"The field {item.name!r} is not among the fields {list(self._fields)}.")
            else:
                names.append(item.name)
        names += [field.name for field in _matches(self, patterns)]
        return Unischema(f"{self._name}_view", [self._fields[name] for name in dict.fromkeys(names)])

    def as_spark_schema(self) -> Any:
        """The `StructType` of the rows that `dict_to_spark_row` makes."""
        from pyspark.sql.types import StructField, StructType

        return StructType(
            [StructField(f.name, spark_type_of(f).to_pyspark(), f.nullable) for f in self._fields.values()]
        )

    def make_namedtuple(self, /, **kargs: Any) -> Any:
        """A row of this schema, from one keyword for each field."""
        return row_class(self)(**kargs)

    def make_namedtuple_tf(self, /, *args: Any, **kargs: Any) -> Any:
        """A row of this schema, from values given by position or by name."""
        return row_class(self)(*args, **kargs)

    def _get_namedtuple(self) -> Any:
        return row_class(self)

    @classmethod
    def from_arrow_schema(cls, parquet_dataset: Any, omit_unsupported_fields: bool = True) -> Unischema:
        """The schema of plain Parquet, from `reader.dataset`, a pyarrow dataset or a `pyarrow.Schema`.

        Every column type is supported, so none is omitted, whatever `omit_unsupported_fields` says.
        """
        return cls("inferred_schema", cls._infer_fields(parquet_dataset))

    def __str__(self) -> str:
        lines = [
            f"  UnischemaField({f.name!r}, {getattr(f.numpy_dtype, '__name__', f.numpy_dtype)}, "
            f"{f.shape}, {f.codec}, {f.nullable}),\n"
            for f in self._fields.values()
        ]
        return f"{type(self).__name__}({self._name}, [\n{''.join(lines)}])"

    __repr__ = __str__


def row_class(schema: Unischema) -> Any:
    """The named tuple class of the schema's rows: the same class for the same names."""
    return named_row_class(f"{schema._name}_view", tuple(schema.fields))


def match_unischema_fields(
    schema: Unischema, field_regex: Iterable[str] | str | None
) -> list[UnischemaField]:
    """The fields whose whole name matches one of the patterns, in the schema's order.

    A pattern that is exactly a field's name selects that field alone.
    """
    patterns = _as_list(field_regex)
    matched = _matches(schema, patterns)
    names = {field.name for field in matched}
    expressions = [_compile(pattern) for pattern in patterns if _is_expression(pattern)]
    near = [name for name in schema.fields if name not in names and any(e.match(name) for e in expressions)]
    if near:
        warnings.warn(
            f"A pattern must match a whole name, so {patterns} leaves out {near}. "
            "End the pattern with '.*' to include them, or with '$' to silence this.",
            stacklevel=2,
        )
    return matched


def select_fields(schema: Unischema, schema_fields: Any) -> Unischema:
    """The part of the schema that a reader's `schema_fields` asks for."""
    wanted = _as_list(schema_fields)
    if not wanted:
        return schema
    view = schema.create_schema_view(wanted)
    if not view.fields:
        raise RuntimeError(f"No field matches schema_fields={wanted}. Choose among {list(schema.fields)}.")
    if unmatched := [item for item in wanted if isinstance(item, str) and not _matches(schema, [item])]:
        warnings.warn(
            f"No field matches {unmatched} in schema_fields. The fields are {list(schema.fields)}.",
            stacklevel=4,
        )
    return view


def _as_list(items: Any) -> list[Any]:
    if items is None:
        return []
    if isinstance(items, str) or is_field(items):
        return [items]
    if not isinstance(items, Iterable):
        raise ValueError(f"Select fields with a list of fields, names or patterns, but got {items!r}.")
    return list(items)


def _matches(schema: Unischema, patterns: list[str]) -> list[UnischemaField]:
    names = set(patterns)
    expressions = [_compile(pattern) for pattern in patterns if pattern not in schema.fields]
    return [
        field
        for name, field in schema.fields.items()
        if name in names or any(expression.fullmatch(name) for expression in expressions)
    ]


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ValueError(
            f"{pattern!r} is neither a field's name nor a regular expression: {error}."
        ) from None


def _is_expression(pattern: str) -> bool:
    try:
        _compile(pattern)
    except ValueError:
        return False
    return True
