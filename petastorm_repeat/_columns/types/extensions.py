"""Extension types whose stored values are not what the writer meant: tensors, and booleans kept as bytes.

pyarrow gives a type that it knows as an extension type, and any other as its storage with a note in the
field's metadata. Which it knows depends on its version and on what was imported, so both forms are read.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._columns.blocks.block import fit_for_take
from petastorm_repeat._columns.blocks.buffers import is_list, is_plain_list, list_parts, null_mask, offsets_of
from petastorm_repeat._columns.blocks.rebuilding import rebuild_lists, rebuild_struct, type_around

_NAME, _PARAMETERS = b"ARROW:extension:name", b"ARROW:extension:metadata"
_BOOL8 = "arrow.bool8"
_RAY_FIXED = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAY_VARYING = "ray.data.arrow_variable_shaped_tensor"
_FIXED, _VARYING = "arrow.fixed_shape_tensor", "arrow.variable_shape_tensor"
_TENSORS = (_FIXED, _VARYING, *_RAY_FIXED, _RAY_VARYING)
_MOST_AXES = 32


class ShapeError(ValueError):
    """A stored tensor's values do not fill its shape."""


@dataclass(frozen=True)
class _Tensor:
    element: pa.Field
    sizes: list[int | None]  # in the order in which they are stored; None where rows differ
    order: list[int]  # for each delivered axis, the stored one

    @property
    def axes(self) -> list[int | None]:
        return [self.sizes[axis] for axis in self.order]


def needs_reading(field: pa.Field) -> bool:
    """Whether the column, at any depth, must go through `as_meant`."""
    # A type with no Python class of its own cannot be pickled.
    return any(
        _is_bool8(part) or _tensor(part) is not None or type(part.type) is pa.BaseExtensionType
        for part in _parts(field)
    )


def meant_field(field: pa.Field) -> pa.Field:
    """The field of what `as_meant` returns."""
    metadata = {key: text for key, text in (field.metadata or {}).items() if key not in (_NAME, _PARAMETERS)}
    kind = as_meant(pa.nulls(0, _bare(field.type)), field).type
    return pa.field(field.name, kind, field.nullable, metadata or None)


def as_meant(array: pa.Array, field: pa.Field) -> pa.Array:
    """The values with no extension type left: tensors as nested lists, their axes in logical order."""
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    kind = _storage(field.type)
    if _is_bool8(field):
        return pc.not_equal(array, 0)
    if (tensor := _tensor(field)) is not None:
        return _shaped(array, tensor)
    if pa.types.is_struct(kind):
        parts = [as_meant(array.field(index), part) for index, part in enumerate(kind)]
        return rebuild_struct(kind, parts, null_mask(array))
    if is_list(kind):
        offsets, elements = list_parts(array)
        return rebuild_lists(kind, offsets, as_meant(elements, kind.field(0)), null_mask(array))
    return array


def lost_meaning(field: pa.Field) -> str | None:
    """A warning, if the delivered values could be mistaken for the writer's."""
    for part in _parts(field):
        if _name(part) == "pandas.period":
            return (
                f"Column {field.name!r} holds pandas Periods, which are delivered as their ordinals: the "
                "number of periods since 1970. For times, call .dt.to_timestamp() before writing."
            )
        tensor = _tensor(part)
        if tensor is not None and tensor.order != np.argsort(tensor.order).tolist():
            return (
                f"Column {field.name!r} holds tensors with the permutation {tensor.order}, which is applied "
                f"as Arrow defines it, giving the shape {tuple(tensor.axes)}. pyarrow's from_numpy_ndarray "
                "records the inverse by mistake. If it wrote them, write np.ascontiguousarray(array) instead."
            )
        if tensor is None and _name(part) in _TENSORS:
            return (
                f"Column {field.name!r} holds tensors ({_name(part)}) whose recorded shape cannot be read, "
                "so they are delivered as they are stored. Reshape them in a TransformSpec."
            )
    return None


def _storage(kind: pa.DataType) -> pa.DataType:
    return getattr(kind, "storage_type", kind)


def _bare(kind: pa.DataType) -> pa.DataType:
    """With no extension type at any depth, since older pyarrow cannot make empty arrays of all of them."""
    kind = _storage(kind)
    if not (is_list(kind) or pa.types.is_struct(kind)):
        return kind
    return type_around(kind, [_bare(kind.field(index).type) for index in range(kind.num_fields)])


def _parts(field: pa.Field) -> Iterator[pa.Field]:
    yield field
    kind = _storage(field.type)
    for index in range(kind.num_fields):
        yield from _parts(kind.field(index))


def _name(field: pa.Field) -> str:
    if isinstance(field.type, pa.BaseExtensionType):
        return field.type.extension_name
    return (field.metadata or {}).get(_NAME, b"").decode(errors="replace")


def _is_bool8(field: pa.Field) -> bool:
    return _name(field) == _BOOL8 and _storage(field.type) == pa.int8()


def _parameters(field: pa.Field) -> dict[str, Any]:
    kind, name = field.type, _name(field)
    if not isinstance(kind, pa.BaseExtensionType):
        # Some releases of Ray wrote a pickle here. It is never loaded.
        noted = json.loads(field.metadata.get(_PARAMETERS) or b"{}")
        return {"shape": noted} if name in _RAY_FIXED else {"ndim": noted} if name == _RAY_VARYING else noted
    if name == _VARYING:
        # pyarrow shows this type's parameters only in its text.
        found = re.findall(r"(permutation|uniform_shape)=(\[[\d,nul]*\])", str(kind).rpartition("ndim=")[2])
        return {key: json.loads(value) for key, value in found}
    return {key: getattr(kind, key, None) for key in ("shape", "permutation", "ndim")}


def _tensor(field: pa.Field) -> _Tensor | None:
    """The layout of a tensor type. None for any other type, and for parameters that make no sense."""
    name, kind = _name(field), _storage(field.type)
    if name not in _TENSORS:
        return None
    try:
        given = _parameters(field)
        if name in (_VARYING, _RAY_VARYING):
            values, shape = kind.field("data").type, kind.field("shape").type
            rank = shape.list_size if name == _VARYING else given["ndim"]
            sizes = given.get("uniform_shape") or [None] * min(rank, _MOST_AXES + 1)
        else:
            values, sizes = kind, [int(size) for size in given["shape"]]
        order = list(given.get("permutation") or range(len(sizes)))
        is_sound = sorted(order) == list(range(len(sizes))) and all(
            0 <= (size or 0) < 2**31 for size in sizes
        )
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
    if not (is_sound and is_plain_list(values) and len(sizes) <= _MOST_AXES):
        return None
    return _Tensor(values.value_field, sizes, order)


def _shaped(array: pa.Array, tensor: _Tensor) -> pa.Array:
    nulls = null_mask(array)
    present = array if nulls is None else array.drop_null()
    is_fixed = not pa.types.is_struct(array.type)
    offsets, values = list_parts(present if is_fixed else present.field("data"))
    shapes = _shapes(present, tensor)
    if (wrong := shapes.prod(axis=1, dtype=float) != np.diff(offsets)).any():
        row = int(wrong.argmax())
        raise ShapeError(f"a tensor of shape {shapes[row].tolist()} has {np.diff(offsets)[row]} values")
    if tensor.order != sorted(tensor.order) and len(values):
        places = np.arange(len(values))
        if is_fixed:
            places = places.reshape(-1, *shapes[0]).transpose(0, *(1 + axis for axis in tensor.order)).ravel()
        else:
            cells = zip(np.split(places, offsets[1:-1]), shapes, strict=True)
            places = np.concatenate(
                [cell.reshape(shape).transpose(tensor.order).ravel() for cell, shape in cells]
            )
        values = fit_for_take(values).take(places)
    values, shapes = as_meant(values, tensor.element), shapes[:, tensor.order]
    for axis, size in reversed(list(enumerate(tensor.axes))):
        counts = shapes[:, :axis].prod(axis=1)
        if size is None:
            like, offsets = pa.large_list(values.type), offsets_of(np.repeat(shapes[:, axis], counts))
        else:
            like, offsets = pa.list_(values.type, size), np.empty(counts.sum() + 1, np.int8)
        values = rebuild_lists(like, offsets, values, None)
    return values if nulls is None else fit_for_take(values).take(pa.array(np.cumsum(~nulls) - 1, mask=nulls))


def _shapes(present: pa.Array, tensor: _Tensor) -> np.ndarray:
    """Each row's stored shape, as (rows, rank)."""
    rows, rank = len(present), len(tensor.sizes)
    if not pa.types.is_struct(present.type):
        return np.broadcast_to(np.array(tensor.sizes, np.int64), (rows, rank))
    offsets, sizes = list_parts(present.field("shape"))
    if (np.diff(offsets) != rank).any() or sizes.null_count:
        raise ShapeError(f"a tensor does not have the {rank} axes of its type")
    shapes = sizes.to_numpy().astype(np.int64).reshape(rows, rank)
    uniform = np.array([-1 if size is None else size for size in tensor.sizes], np.int64)
    if (wrong := ((shapes < 0) | ((uniform >= 0) & (shapes != uniform))).any(axis=1)).any():
        raise ShapeError(f"a tensor has the shape {shapes[wrong.argmax()].tolist()}, not {tensor.sizes}")
    # With an axis of 0, a few stored bytes could claim any number of empty lists.
    if (np.maximum(shapes[(shapes == 0).any(axis=1)], 1).prod(axis=1, dtype=float) > 2**20).any():
        raise ShapeError("an empty tensor's other axes have over 2^20 elements together")
    return shapes
