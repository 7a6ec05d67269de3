"""A struct's member as a column of its own, such as "ctx.hour"."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._columns.types.vectors import is_spark_vector
from petastorm_repeat._sources.parquet.footer import Layout
from petastorm_repeat._sources.parquet.schemas import delivered_type, widened

Path = tuple[str, ...]  # A column's name, and then that of a member at each depth.
PlaceOf = Callable[[Path, Sequence[pa.Field]], int | None]


def members_of(schema: pa.Schema, names: Collection[str]) -> dict[str, Path]:
    """Those of the names that are members, in the order of storage."""
    found: dict[str, Path] = {}
    for path in (path for column in schema for path in _paths(column.type, (column.name,))):
        if (name := ".".join(path)) in names and found.setdefault(name, path) != path:
            raise ValueError(
                f"A name must stand for one member, but {name!r} is both {found[name]} and {path}. Select "
                "the whole struct."
            )
    return found


def with_member_fields(schema: pa.Schema, members: Mapping[str, Path]) -> pa.Schema:
    """Each follows its struct, and shares the problems that are noted there."""
    fields = []
    for column in schema:
        fields.append(column)
        for name, path in members.items():
            if path[0] == column.name:
                kind = column.type
                for step in path[1:]:
                    kind = kind.field(step).type
                fields.append(pa.field(name, delivered_type(kind), True, column.metadata))
    return pa.schema(fields, schema.metadata)


def narrowed_field(field: pa.Field, paths: Collection[Path]) -> pa.Field:
    """With only the members that the paths lead to. They all start with its name."""
    if (field.name,) in paths:
        return field
    inner = ((part, [path[1:] for path in paths if path[1] == part.name]) for part in field.type)
    return field.with_type(pa.struct([narrowed_field(part, own) for part, own in inner if own]))


def stored_leaves(layout: Layout, path: Path, place_of: PlaceOf) -> tuple[list[int], bool]:
    """The leaves to read for a column or a member, and whether the file may hold it."""
    if path[0] not in layout.leaves_of:
        return [], False
    kind, leaves = layout.schema.field(path[0]).type, layout.leaves_of[path[0]]
    for depth in range(2, len(path) + 1):
        if not pa.types.is_struct(kind):  # It holds an extension type, which is understood only whole.
            break
        if (place := place_of(path[:depth], list(kind))) is None:
            # Any other member tells where the struct is null, and so where a table's default applies.
            return leaves[: _count_leaves(kind.field(0).type)], False
        first = sum(_count_leaves(kind.field(index).type) for index in range(place))
        kind = kind.field(place).type
        leaves = leaves[first : first + _count_leaves(kind)]
    return leaves, True


def picked(table: pa.Table, schema: pa.Schema, members: Mapping[str, Path]) -> pa.Table:
    """The schema's columns. A member is null wherever a struct around it is."""
    columns = []
    for field in schema:
        name, *steps = members.get(field.name, (field.name,))
        if pa.types.is_null(field.type):
            columns.append(pa.nulls(table.num_rows))
            continue
        column = table[name]
        for step in steps:
            column = pc.struct_field(column, [column.type.get_field_index(step)])
        columns.append(widened(column, field.name, field.type))
    return pa.Table.from_arrays(columns, schema=schema)


def _paths(kind: pa.DataType, above: Path) -> Iterator[Path]:
    for part in kind if pa.types.is_struct(kind) and not is_spark_vector(kind) else ():
        if kind.get_field_index(part.name) >= 0:  # Otherwise several have that name.
            yield (*above, part.name)
            yield from _paths(part.type, (*above, part.name))


def _count_leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_count_leaves(kind.field(index).type) for index in range(kind.num_fields)) or 1
