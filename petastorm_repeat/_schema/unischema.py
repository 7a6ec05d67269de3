"""An ordered set of fields, and choosing among them."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from petastorm_repeat._checks import warn_caller
from petastorm_repeat._schema.field import UnischemaField, is_field
from petastorm_repeat._schema.rows import named_row_class
from petastorm_repeat._schema.storage import spark_type_of

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql.types import StructType


class _HasSchema(Protocol):
    @property
    def schema(self) -> object: ...


class Unischema:
    """A dataset's fields, in order. Each is in `fields` and is also an attribute, as in `schema.id`.

    Args:
        name: The schema's name, after which its rows' class is named.
        fields: The fields. One that is named like a member of this class is only in `fields`, with a warning.

    Raises:
        ValueError: An item is not a `UnischemaField`, or two have one name.
    """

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
                warn_caller(
                    f"The field {field.name!r} has the name of a member of Unischema, so it is not an "
                    f"attribute. Reach it as schema.fields[{field.name!r}]."
                )
            else:
                setattr(self, field.name, self._fields[field.name])

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def fields(self) -> OrderedDict[str, UnischemaField]:
        """The fields by name, in order."""
        return self._fields

    def create_schema_view(self, fields: Iterable[UnischemaField | str] | str) -> Unischema:
        """Make a schema of some of these fields.

        Args:
            fields: Field objects, names, or regular expressions that match whole names.

        Returns:
            A schema in which the field objects come first, in the order given. Matches of the strings follow,
            in this schema's order.

        Raises:
            ValueError: A field object is not in this schema, or an item is no field, name or valid pattern.
        """
        names, patterns = [], []
        for item in as_selection(fields):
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

    def as_spark_schema(self) -> StructType:
        """Make the Spark schema of the rows that `dict_to_spark_row` makes. It needs pyspark.

        Raises:
            ValueError: A field has no codec, and its shape or type needs one.
        """
        from pyspark.sql.types import StructField, StructType

        return StructType(
            [StructField(f.name, spark_type_of(f).to_pyspark(), f.nullable) for f in self._fields.values()]
        )

    def make_namedtuple(self, /, **kargs: Any) -> Any:
        """Make a row of this schema, as a named tuple.

        Args:
            **kargs: One value for each field, by its name. The values are not checked.

        Raises:
            TypeError: A field is missing or unknown.
        """
        return row_class(self)(**kargs)

    def make_namedtuple_tf(self, /, *args: Any, **kargs: Any) -> Any:
        """Make a row of this schema, as a named tuple, from values given by position or by name.

        Args:
            *args: The values of the first fields.
            **kargs: The values of the other fields, by name.

        Raises:
            TypeError: A field is missing, unknown or given twice.
        """
        return row_class(self)(*args, **kargs)

    def _get_namedtuple(self) -> Any:
        return row_class(self)

    @classmethod
    def from_arrow_schema(
        cls, parquet_dataset: pa.Schema | _HasSchema, omit_unsupported_fields: bool = True
    ) -> Unischema:
        """Infer the schema of plain Parquet.

        Args:
            parquet_dataset: A reader's `dataset`, a pyarrow dataset or a `pyarrow.Schema`.
            omit_unsupported_fields: Has no effect, since every column type is supported.

        Raises:
            ValueError: `parquet_dataset` is none of these.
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
    """Find the fields whose whole name matches a pattern. A match of a name's start alone gives a warning.

    Args:
        schema: The schema to search.
        field_regex: Regular expressions. One that is exactly a field's name selects that field alone.

    Returns:
        The fields, in the schema's order. With no patterns there are none.

    Raises:
        ValueError: A pattern is neither a field's name nor a regular expression.
    """
    patterns = as_selection(field_regex)
    matched = _matches(schema, patterns)
    names = {field.name for field in matched}
    expressions = [_compile(pattern) for pattern in patterns if _is_expression(pattern)]
    near = [name for name in schema.fields if name not in names and any(e.match(name) for e in expressions)]
    if near:
        warn_caller(
            f"A pattern must match a whole name, so {patterns} leaves out {near}. "
            "End the pattern with '.*' to include them, or with '$' to silence this."
        )
    return matched


def select_fields(schema: Unischema, schema_fields: Any) -> Unischema:
    """The part of the schema that a reader's `schema_fields` asks for."""
    wanted = as_selection(schema_fields)
    if not wanted:
        return schema
    view = schema.create_schema_view(wanted)
    if not view.fields:
        raise RuntimeError(f"No field matches schema_fields={wanted}. Choose among {list(schema.fields)}.")
    if unmatched := [item for item in wanted if isinstance(item, str) and not _matches(schema, [item])]:
        warn_caller(f"No field matches {unmatched} in schema_fields. The fields are {list(schema.fields)}.")
    return view


def unmatched_names(names: Iterable[str], schema_fields: list[Any]) -> set[str]:
    """The items of `schema_fields` that select none of these names."""
    known = set(names)
    patterns = {item for item in schema_fields if isinstance(item, str)} - known
    matching = {
        each for each in patterns if _is_expression(each) and any(map(_compile(each).fullmatch, known))
    }
    return (patterns - matching) | ({item.name for item in schema_fields if is_field(item)} - known)


def as_selection(items: Any) -> list[Any]:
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
