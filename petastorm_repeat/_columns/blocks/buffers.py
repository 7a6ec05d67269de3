"""NumPy views of Arrow's buffers. They copy nothing, and keep the GIL: handing it over costs more."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

ALIGNMENT = 64
NUMBER_DTYPES: dict[int, np.dtype] = {
    pa.from_numpy_dtype(dtype).id: dtype
    for dtype in map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"))
}
_PLAIN_LIST_IDS = {pa.list_(pa.int8()).id, pa.large_list(pa.int8()).id, pa.list_(pa.int8(), 1).id}


def is_list(kind: pa.DataType) -> bool:
    """True for every layout that `list_parts` takes apart, maps included."""
    return kind.id in _PLAIN_LIST_IDS or pa.types.is_map(kind)


def is_plain_list(kind: pa.DataType) -> bool:
    return kind.id in _PLAIN_LIST_IDS


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_bytes(kind: pa.DataType) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind)


def native_values(array: pa.Array) -> np.ndarray | None:
    """Numbers, booleans or times, with anything at the nulls; None for other types. May be read-only."""
    kind = array.type
    dtype = NUMBER_DTYPES.get(kind.id)
    if dtype is not None:
        return _view(array, dtype, len(array))
    if pa.types.is_boolean(kind):
        return _bits(array, buffer=1)
    if pa.types.is_timestamp(kind):
        return _view(array, np.dtype(f"M8[{kind.unit}]"), len(array))
    if pa.types.is_duration(kind) or pa.types.is_time64(kind):
        return _view(array, np.dtype(f"m8[{kind.unit}]"), len(array))
    if pa.types.is_time32(kind):
        return _view(array, np.dtype("i4"), len(array)).astype(f"m8[{kind.unit}]")
    if pa.types.is_date32(kind):
        return _view(array, np.dtype("i4"), len(array)).astype("M8[D]")
    if pa.types.is_date64(kind):
        return _view(array, np.dtype("M8[ms]"), len(array)).astype("M8[D]")
    return None


def null_mask(array: pa.Array) -> np.ndarray | None:
    """True at each null, or None if there are none."""
    if not array.null_count:
        return None
    return np.ones(len(array), bool) if pa.types.is_null(array.type) else ~_bits(array, buffer=0)


def list_parts(array: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Offsets from 0, and the elements that they index. A null list may still span elements."""
    if not len(array):
        return np.zeros(1, np.int64), array.values[:0]
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        elements = array.values.slice(array.offset * size, len(array) * size)
        return np.arange(len(array) + 1, dtype=np.int64) * size, elements
    offsets = _offsets(array, wide=pa.types.is_large_list(array.type))
    return offsets - offsets[0], array.values[int(offsets[0]) : int(offsets[-1])]


def byte_parts(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Offsets from 0, and the bytes that they index, of strings or binaries."""
    kind = array.type
    if not len(array):
        return np.zeros(1, np.int64), np.zeros(0, np.uint8)
    if pa.types.is_fixed_size_binary(kind):
        offsets = np.arange(array.offset, array.offset + len(array) + 1, dtype=np.int64) * kind.byte_width
    else:
        offsets = _offsets(array, wide=pa.types.is_large_string(kind) or pa.types.is_large_binary(kind))
    data = np.frombuffer(array.buffers()[-1] or b"", np.uint8)[offsets[0] : offsets[-1]]
    data.setflags(write=False)
    return offsets - offsets[0], data


def lengths_of(array: pa.Array) -> np.ndarray:
    """The length of each list, or of each string in bytes. That of a null is 0."""
    lengths, nulls = np.diff((list_parts if is_list(array.type) else byte_parts)(array)[0]), null_mask(array)
    return lengths if nulls is None else np.where(nulls, 0, lengths)


def rectangular(array: pa.Array) -> tuple[pa.Array, tuple[int, ...]] | None:
    """The innermost elements and the shape that they fill; None if a list is null or lengths differ."""
    shape = [len(array)]
    while is_plain_list(kind := array.type):
        offsets, elements = list_parts(array)
        size = int(offsets[1]) if len(array) else getattr(kind, "list_size", 0)
        if array.null_count or (offsets[1:] - offsets[:-1] != size).any():
            return None
        array, shape = elements, [*shape, size]
    return array, tuple(shape)


def in_place(view: np.ndarray) -> np.ndarray:
    """A view of a buffer that is ours alone, made writable. It is copied if the buffer is not mutable."""
    try:
        view.setflags(write=True)
    except ValueError:
        return view.copy()
    return view


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """From Arrow's pool, which reuses memory, and aligns it so that TensorFlow takes it with no copy."""
    return np.frombuffer(pa.allocate_buffer(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def aligned(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """C-contiguous, of that dtype and aligned. A worker's copy is cheaper than TensorFlow's own."""
    if values.flags.c_contiguous and values.dtype == dtype and not values.ctypes.data % ALIGNMENT:
        return values
    copy = aligned_empty(values.shape, dtype)
    copy[...] = values
    return copy


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The numbers from each start on, as many as its length, end to end."""
    offsets = offsets_of(lengths)
    numbers = np.repeat(starts - offsets[:-1], lengths)
    numbers += np.arange(offsets[-1])
    return numbers


def pieces(values: Any, offsets: np.ndarray) -> list[Any]:
    """The slices between each offset and the next. No library call makes writable ones faster."""
    return [values[start:stop] for start, stop in pairwise(offsets.tolist())]


def owner_of(index: int, offsets: np.ndarray) -> int:
    """The list that holds element `index`."""
    return int(np.searchsorted(offsets, index, side="right")) - 1


def _offsets(array: pa.Array, *, wide: bool) -> np.ndarray:
    return _view(array, np.dtype("i8" if wide else "i4"), len(array) + 1).astype(np.int64, copy=False)


def _view(array: pa.Array, dtype: np.dtype, count: int) -> np.ndarray:
    if not count:
        return np.empty(0, dtype)
    view = np.frombuffer(array.buffers()[1], dtype, count, array.offset * dtype.itemsize)
    # The buffer may be shared with a cache or another epoch.
    view.setflags(write=False)
    return view


def _bits(array: pa.Array, *, buffer: int) -> np.ndarray:
    if not len(array):
        return np.empty(0, bool)
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)[first:]
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)
