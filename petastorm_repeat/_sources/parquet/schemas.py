"""One schema for files that differ, and each file's columns brought to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from petastorm_repeat._columns.types.extensions import ShapeError, as_meant
from petastorm_repeat._columns.types.problems import with_problems
from petastorm_repeat._sources.parquet.footer import Derived, Layout
from petastorm_repeat._sources.parquet.groups import UnfitValueError

_SPARK_KEY = b"org.apache.spark.sql.parquet.row.metadata"
# By name, since older pyarrow has no view types.
_LARGE = {
    "string": pa.large_string(),
    "binary": pa.large_binary(),
    "string_view": pa.large_string(),
    "binary_view": pa.large_binary(),
}


class Described(NamedTuple):
    path: str
    layout: Layout
    metadata: pq.FileMetaData


class Holder(NamedTuple):
    """A file with a column, and the column's field there."""

    path: str
    field: pa.Field


def unify(files: Sequence[Described]) -> pa.Schema:
    """Every column of every file, in a type that holds them all. What stands in the way is a remark."""
    first_of: dict[Layout, str] = {}
    for path, layout, _ in files:
        first_of.setdefault(layout, path)
    holders: dict[str, list[Holder]] = {}
    refusals: dict[str, str] = {}
    cautions: dict[str, str] = {}
    for layout, path in first_of.items():
        for stored in layout.schema:
            holders.setdefault(stored.name, []).append(Holder(path, stored))
        for name, reason in layout.unreadable.items():
            refusals.setdefault(name, f"Cannot read {path}: {reason}. Leave that out with schema_fields.")
        cautions.update(layout.cautions)
    fields = []
    for name, held in holders.items():
        field, conflict = _merged(held)
        if conflict is not None:
            # A column of nothing but nulls has a type that its writer guessed.
            field, conflict = _merged(_with_values(files, name) or [Holder("", pa.field(name, pa.null()))])
            field = field.with_nullable(True)
        field = field if len(held) == len(first_of) else field.with_nullable(True)
        fields.append(with_problems(field, refusals.get(name, conflict), cautions.get(name)))
    notes = (layout.schema.metadata or {} for layout in first_of)
    return pa.schema(
        fields, next(({_SPARK_KEY: each[_SPARK_KEY]} for each in notes if _SPARK_KEY in each), None)
    )


def _merged(holders: Sequence[Holder]) -> tuple[pa.Field, str | None]:
    """The widest field, or the widest so far and why there is none for all."""
    known, *others = (field.with_type(delivered_type(field.type)) for _, field in holders)
    for count, field in enumerate(others, 1):
        wider = known if known == field else _widen(known, field)
        if wider is None:
            return known, _conflict(holders[:count], holders[count])
        known = wider
    return known, None


def _with_values(files: Sequence[Described], name: str) -> list[Holder]:
    """One file of each layout, but for those whose statistics show only nulls in the column."""

    def is_blank(layout: Layout, group: pq.RowGroupMetaData) -> bool:
        known = layout.statistics(group, name)
        return known is not None and known.has_null_count and known.null_count == group.num_rows

    holders: dict[Layout, Holder] = {}
    for path, layout, metadata in files:
        if layout not in holders and name in layout.leaves_of:
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            if not all(is_blank(layout, group) for group in groups if group.num_rows):
                holders[layout] = Holder(path, layout.schema.field(name))
    return list(holders.values())


def meant_columns(table: pa.Table, layout: Layout) -> dict[str, pa.ChunkedArray]:
    """A file's columns as their writer meant them, such as tensors with their shapes."""
    columns = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        kind = layout.schema.field(field.name).type
        if isinstance(kind, Derived):
            try:
                column = pa.chunked_array(
                    [as_meant(chunk, field) for chunk in column.chunks], kind.storage_type
                )
            except ShapeError as error:
                raise UnfitValueError(
                    f"in column {field.name!r}, {error}. Rewrite the file, or leave the column out with "
                    "schema_fields."
                ) from None
        columns[field.name] = column
    return columns


def widened(column: pa.ChunkedArray, name: str, kind: pa.DataType) -> pa.ChunkedArray:
    """Raises UnfitValueError rather than change a value."""
    if column.type == kind:
        return column
    try:
        return conform(column, kind)
    except pa.ArrowException as error:
        raise UnfitValueError(
            f"column {name!r} is {column.type} here and must become {kind} to match the other files, but: "
            f"{error}. Rewrite the files with one type, or leave the column out with schema_fields."
        ) from error


def conform(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """Raises ValueError rather than change a value."""
    return pa.chunked_array([_conform(chunk, kind) for chunk in column.chunks], kind)


def _is_list(kind: pa.DataType) -> bool:
    """Any list of varying length, views included, but not a map."""
    return type(kind).__name__ in ("ListType", "LargeListType", "ListViewType", "LargeListViewType")


def delivered_type(kind: pa.DataType, *, is_top: bool = True) -> pa.DataType:
    """No dictionaries or views, which not every kernel takes. Large offsets let many row groups be joined."""

    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(delivered_type(field.type, is_top=False))

    if isinstance(kind, Derived):
        return delivered_type(kind.storage_type, is_top=is_top)
    if pa.types.is_dictionary(kind):
        return delivered_type(kind.value_type, is_top=is_top)
    if pa.types.is_struct(kind):
        return pa.struct([inner(field) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field), kind.keys_sorted)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(inner(kind.value_field), kind.list_size)
    if _is_list(kind):
        stays_small = pa.types.is_list(kind) and not is_top
        return (pa.list_ if stays_small else pa.large_list)(inner(kind.value_field))
    return _LARGE.get(str(kind), kind) if is_top or str(kind).endswith("_view") else kind


def _widen(one: pa.Field, other: pa.Field) -> pa.Field | None:
    try:
        merged = pa.unify_schemas([pa.schema([one]), pa.schema([other])], promote_options="permissive").field(
            0
        )
    except pa.ArrowException:
        return None
    return merged.with_type(_relaxed(delivered_type(merged.type)))


def _relaxed(kind: pa.DataType) -> pa.DataType:
    """A struct's member that only some files have is null in the others."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_relaxed(field.type)).with_nullable(True) for field in kind])
    if _is_list(kind):
        values = kind.value_field.with_type(_relaxed(kind.value_type))
        return pa.list_(values) if pa.types.is_list(kind) else pa.large_list(values)
    return kind


def _conflict(earlier: Sequence[Holder], latest: Holder) -> str:
    def clashes(other: Holder) -> bool:
        return _widen(*(field.with_type(delivered_type(field.type)) for _, field in (other, latest))) is None

    one, other = (
        f"{field.type.storage_type if isinstance(field.type, Derived) else field.type} in {path}"
        for path, field in (next(filter(clashes, earlier), earlier[0]), latest)
    )
    return (
        f"Column {latest.field.name!r} is {one} but {other}, and no type holds both. Leave it out with "
        "schema_fields, rewrite one of the files, or pass a list of files that agree."
    )


def _conform(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if pa.types.is_dictionary(array.type):
        return _conform(array.dictionary, kind).take(array.indices)
    # By hand, since older casts neither add a struct's members nor reorder them.
    if pa.types.is_struct(kind):
        members = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        children = [_conform(members.get(field.name, pa.nulls(len(array))), field.type) for field in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=array.is_null())
    if _is_list(kind) and (array.type.value_type != kind.value_type or "View" in type(array).__name__):
        ends = pc.cumulative_sum(pc.list_value_length(array).fill_null(0).cast(pa.int64()))
        offsets = pa.concat_arrays([pa.array([0], pa.int64()), ends])
        values = _conform(array.flatten(), kind.value_type)
        mask = array.is_null() if array.null_count else None
        return pa.LargeListArray.from_arrays(offsets, values, mask=mask).cast(kind)
    return array.cast(kind)
