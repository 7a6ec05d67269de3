"""A table's columns: how each is found in a file that may be older than its name and its type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from petastorm_repeat._columns.blocks.buffers import is_list, list_parts, null_mask
from petastorm_repeat._columns.blocks.rebuilding import rebuild_lists, rebuild_struct
from petastorm_repeat._sources.parquet.groups import UnfitValueError
from petastorm_repeat._sources.parquet.schemas import widened

FIELD_ID = b"PARQUET:field_id"
_LARGE = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}


@dataclass(frozen=True)
class Column:
    field: pa.Field  # as it is delivered
    parts: tuple[Column, ...]  # a struct's members, a list's element, or a map's key and value
    id: int | None = None
    stored_names: tuple[str, ...] = ()  # They count if there is no id, here or in the file.
    ignores_case: bool = False
    default: Any = None  # for files that lack it

    def place_among(self, stored: Sequence[pa.Field]) -> int | None:
        ids = [(field.metadata or {}).get(FIELD_ID) for field in stored]
        if self.id is not None and any(ids):
            return ids.index(str(self.id).encode()) if str(self.id).encode() in ids else None
        for spell in (str, str.casefold) if self.ignores_case else (str,):
            wanted = set(map(spell, self.stored_names))
            for place, field in enumerate(stored):
                if spell(field.name) in wanted:
                    return place
        return None

    def part(self, name: str) -> Column:
        return next(part for part in self.parts if part.field.name == name)

    def narrowed(self, kind: pa.DataType) -> Column:
        """A struct with only the members that this type has."""
        if kind == self.field.type:
            return self
        parts = tuple(self.part(each.name).narrowed(each.type) for each in kind)
        return replace(self, field=self.field.with_type(kind), parts=parts)

    def repeated(self, value: Any, rows: int) -> pa.Array:
        kind = self.field.type
        return pa.nulls(rows, kind) if value is None else pa.repeat(pa.scalar(value, kind), rows)

    def converted(self, stored: pa.Array) -> pa.Array:
        """The stored values, with today's names and types at every depth."""
        kind, array = self.field.type, getattr(stored, "storage", stored)
        if not self.parts or array.type == pa.null():
            if array.type == kind:
                return array
            return widened(pa.chunked_array([array]), self.field.name, kind).chunk(0)
        if pa.types.is_struct(kind) and pa.types.is_struct(array.type):
            places = [part.place_among(list(array.type)) for part in self.parts]
            members = [
                part.repeated(part.default, len(array)) if at is None else part.converted(array.field(at))
                for part, at in zip(self.parts, places, strict=True)
            ]
            return rebuild_struct(kind, members, null_mask(array))
        if not (is_list(kind) and is_list(array.type)):
            raise UnfitValueError(
                f"column {self.field.name!r} is {array.type} here, but {kind} in the table. Leave it out "
                "with schema_fields."
            )
        offsets, elements = list_parts(array)
        if pa.types.is_map(kind):
            pair = [part.converted(elements.field(at)) for at, part in enumerate(self.parts)]
            return rebuild_lists(
                kind, offsets, rebuild_struct(kind.field(0).type, pair, None), null_mask(array)
            )
        return rebuild_lists(kind, offsets, self.parts[0].converted(elements), null_mask(array))


def inner_fields(kind: pa.DataType) -> list[pa.Field]:
    """The fields that a Column of this type has as its `parts`."""
    kind = kind.field(0).type if pa.types.is_map(kind) else kind
    return [kind.field(index) for index in range(kind.num_fields)]


def delivered_field(field: pa.Field) -> pa.Field:
    """The field with no metadata, and with large offsets, so that many row groups can be joined."""
    kind = getattr(field.type, "storage_type", field.type)
    inner = [(each.name, delivered_field(each).type) for each in inner_fields(kind)]
    if pa.types.is_struct(kind):
        kind = pa.struct(inner)
    elif inner:
        kind = (pa.map_ if pa.types.is_map(kind) else pa.large_list)(*(each for _, each in inner))
    return pa.field(field.name, _LARGE.get(kind, kind), field.nullable)
