"""From Arrow types to fields, and what a field says about its values."""

from __future__ import annotations

import functools
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.buffers import NUMBER_DTYPES, is_bytes, is_plain_list, is_text
from petastorm_repeat._columns.types.normalize import normalized_type
from petastorm_repeat._schema.unischema import UnischemaField

Shape: TypeAlias = tuple[int | None, ...]

NUMBER_KINDS = "biufc"
TIME_KINDS = "Mm"
NATIVE_KINDS = NUMBER_KINDS + TIME_KINDS  # NumPy holds these as they are, and so can a tensor.
TEXT_KINDS = "US"


def infer_field(arrow_field: pa.Field) -> UnischemaField:
    """The field of a column with no stored schema. Structs and maps have the dtype `np.object_`."""
    shape, element = split_lists(normalized_type(arrow_field.type))
    return UnischemaField(arrow_field.name, scalar_class(element), shape, None, arrow_field.nullable)


def split_lists(kind: pa.DataType) -> tuple[Shape, pa.DataType]:
    """The axes that a type's lists make, and the type inside them."""
    shape: list[int | None] = []
    while is_plain_list(kind):
        shape.append(kind.list_size if pa.types.is_fixed_size_list(kind) else None)
        kind = kind.value_type
    return tuple(shape), kind


def scalar_class(kind: pa.DataType) -> Any:
    if kind.id in NUMBER_DTYPES:
        return NUMBER_DTYPES[kind.id].type
    for applies, scalar in (
        (pa.types.is_boolean, np.bool_),
        (is_text, np.str_),
        (is_bytes, np.bytes_),
        (pa.types.is_decimal, Decimal),
        (pa.types.is_timestamp, np.datetime64),
        (pa.types.is_date, np.datetime64),
        (pa.types.is_time, np.timedelta64),
        (pa.types.is_duration, np.timedelta64),
    ):
        if applies(kind):
            return scalar
    return np.object_


def declared_shape(field: UnischemaField) -> Shape:
    """The field's shape, with None for every axis that varies, however it was spelled."""
    return tuple(None if size is None or size < 0 else int(size) for size in field.shape or ())


def declared_dtype(field: UnischemaField) -> np.dtype:
    """The field's dtype; `object` for decimals and whatever else NumPy has no type for."""
    return as_dtype(field.numpy_dtype)


@functools.lru_cache(maxsize=256)
def as_dtype(scalar: Any) -> np.dtype:
    try:
        return np.dtype(object if scalar is None else scalar)
    except TypeError:
        return np.dtype(object)


def fits(actual: tuple[int, ...], declared: Shape) -> bool:
    if len(actual) != len(declared) or None not in declared:
        return actual == declared
    return all(wanted is None or wanted == size for size, wanted in zip(actual, declared, strict=True))
