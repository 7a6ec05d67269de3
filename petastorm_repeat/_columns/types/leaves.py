"""The tensors that a field makes: one, or one for each part of a struct or a map."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.buffers import is_list
from petastorm_repeat._columns.types.fields import Shape, as_dtype, declared_shape, scalar_class, split_lists
from petastorm_repeat._columns.types.normalize import normalized_type
from petastorm_repeat._schema.unischema import UnischemaField


class _Step(enum.Enum):
    EACH = "each element of a list"


EACH = _Step.EACH


@dataclass(frozen=True)
class Leaf:
    column: str
    scalar: Any  # a NumPy scalar class, or Decimal
    shape: Shape
    # From the column to the leaf: EACH into a list, or a name into a struct. Empty unless there is a struct.
    path: tuple[_Step | str, ...] = ()
    is_nullable: bool = False  # Its values go to a list of objects, where a null is None.

    @cached_property
    def dtype(self) -> np.dtype:
        return as_dtype(self.scalar)

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(step for step in self.path if isinstance(step, str))

    @property
    def has_tensor_form(self) -> bool:
        return self.scalar is Decimal or self.dtype.kind not in "OV"


def leaves_of(field: UnischemaField, stored_type: pa.DataType | None = None) -> list[Leaf]:
    """A map is a list of structs with the parts `key` and `value`; lists become axes of what is inside."""
    whole = Leaf(field.name, field.numpy_dtype, declared_shape(field))
    if whole.has_tensor_form or stored_type is None:
        return [whole]
    kind = normalized_type(stored_type)
    element = split_lists(kind)[1]
    if not element.num_fields:
        return [Leaf(field.name, _scalar(element), whole.shape)]
    return list(_walk(field.name, kind, (), ()))


def _walk(column: str, kind: pa.DataType, shape: Shape, path: tuple[_Step | str, ...]) -> Iterator[Leaf]:
    if pa.types.is_map(kind):
        for name, part in (("key", kind.key_type), ("value", kind.item_type)):
            yield from _walk(column, part, (*shape, None), (*path, EACH, name))
    elif is_list(kind):
        size = kind.list_size if pa.types.is_fixed_size_list(kind) else None
        yield from _walk(column, kind.value_type, (*shape, size), (*path, EACH))
    elif pa.types.is_struct(kind):
        for part in kind:
            yield from _walk(column, part.type, shape, (*path, part.name))
    else:
        yield Leaf(column, _scalar(kind), shape, path)


def _scalar(kind: pa.DataType) -> Any:
    # Only empty lists of the null type reach a tensor, so any dtype would do.
    return np.float32 if pa.types.is_null(kind) else scalar_class(kind)
