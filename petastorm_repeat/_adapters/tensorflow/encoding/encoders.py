"""How a leaf's values cross into TensorFlow: numbers as they are, text as one blob cut in the graph."""

from __future__ import annotations

import decimal
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from petastorm_repeat._columns.blocks.block import CellError
from petastorm_repeat._columns.blocks.buffers import byte_parts, is_bytes, is_text, offsets_of
from petastorm_repeat._columns.conversion.cells import arrow_cells
from petastorm_repeat._columns.conversion.conform import conform_scalars
from petastorm_repeat._columns.conversion.flattening import Flat
from petastorm_repeat._columns.conversion.numbers import flat_numbers
from petastorm_repeat._columns.types.casts import UnfitValue, nanoseconds
from petastorm_repeat._columns.types.fields import NUMBER_KINDS, TIME_KINDS
from petastorm_repeat._columns.types.leaves import Leaf

# As in Petastorm: few of TensorFlow's kernels take these unsigned types.
_WIDENED: dict[np.dtype, np.dtype] = {
    np.dtype(np.uint16): np.dtype(np.int32),
    np.dtype(np.uint32): np.dtype(np.int64),
}
# The default context would round to 28 digits.
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)


class Numbers:
    """Numbers, booleans, and times as int64 nanoseconds."""

    def __init__(self, leaf: Leaf):
        self._leaf = leaf
        is_time = leaf.dtype.kind in TIME_KINDS
        self.numpy_dtype: np.dtype = np.dtype(np.int64) if is_time else _WIDENED.get(leaf.dtype, leaf.dtype)
        self.dtype = tf.as_dtype(self.numpy_dtype)
        self.wire_dtypes = [self.dtype]

    def padding(self, value: Any) -> Any:
        """`value` as `items` takes it. Raises UnfitValue."""
        if self._leaf.dtype.kind in TIME_KINDS and type(value) is not int:
            return nanoseconds(_one(value, np.dtype(self._leaf.dtype.type)))[0]
        return _one(value, self.numpy_dtype)[0]

    def items(self, flat: Flat, padding: Any = None) -> tuple[np.ndarray, Any, list[np.ndarray]]:
        """One item for each value, the item that pads, and the arrays that travel after the items."""
        return flat_numbers(flat).astype(self.numpy_dtype, copy=False), padding, []

    def empty(self) -> list[np.ndarray]:
        return [np.empty(0, self.numpy_dtype)]

    def open(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        """The values, in one dimension, from the tensors of `wire_dtypes`."""
        tensors[0].set_shape([None])
        return tensors[0]


class Text:
    """Strings, bytes and decimals. An item is a (start, length) span of the blob."""

    def __init__(self, leaf: Leaf):
        self._leaf = leaf
        self.dtype = tf.string
        self.wire_dtypes = [tf.int64, tf.string]

    def padding(self, value: Any) -> bytes:
        if self._leaf.scalar is decimal.Decimal and isinstance(value, int | decimal.Decimal):
            value = _decimal_text(value)
        return _one(value, np.dtype(bytes))[0]

    def items(self, flat: Flat, padding: Any = None) -> tuple[np.ndarray, Any, list[np.ndarray]]:
        starts, lengths, data = self._spans(flat)
        blob = b"".join([data, padding or b""])
        return (
            np.stack([starts, lengths], axis=1),
            (len(data), len(blob) - len(data)),
            [np.array(blob, object)],
        )

    def empty(self) -> list[np.ndarray]:
        return [np.empty((0, 2), np.int64), np.array(b"", object)]

    def open(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        spans, blob = tensors
        spans.set_shape([None, 2])
        blob.set_shape([])
        starts, lengths = tf.unstack(spans, axis=1)
        return tf.strings.substr(blob, starts, lengths)

    def _spans(self, flat: Flat) -> tuple[np.ndarray, np.ndarray, Any]:
        values = flat.values
        if isinstance(values, pa.Array):
            if is_text(values.type) or is_bytes(values.type):
                offsets, data = byte_parts(values)
                return offsets[:-1], np.diff(offsets), data.data
            values = arrow_cells(values, self._leaf.column)
        elif values.dtype.kind == "S":
            starts = np.arange(len(values), dtype=np.int64) * values.itemsize
            return starts, np.char.str_len(values).astype(np.int64), values.tobytes()
        texts = [self._encode(value, flat, index) for index, value in enumerate(values)]
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        return offsets_of(lengths)[:-1], lengths, b"".join(texts)

    def _encode(self, value: Any, flat: Flat, index: int) -> bytes:
        if isinstance(value, decimal.Decimal):
            value = _decimal_text(value)
        if isinstance(value, str | bytes):
            return value.encode() if isinstance(value, str) else value
        problem = (
            f"{value!r:.80} is not text or a Decimal. Declare its type in the TransformSpec's edit_fields."
        )
        raise CellError(self._leaf.column, flat.row_of(index), problem)


def encoder_for(leaf: Leaf) -> Numbers | Text:
    if not leaf.has_tensor_form:
        raise ValueError(
            f"Column {leaf.column!r} has the type {getattr(leaf.scalar, '__name__', leaf.scalar)}, which no "
            "tensor can hold. Declare a NumPy type for it in a TransformSpec's edit_fields, or leave it out "
            "of schema_fields."
        )
    return Numbers(leaf) if leaf.dtype.kind in NUMBER_KINDS + TIME_KINDS else Text(leaf)


def _one(value: Any, dtype: np.dtype) -> np.ndarray:
    array = conform_scalars([value], dtype)
    if array[0] is None:
        raise UnfitValue(0, f"{value!r} does not fit {dtype.name}")
    return array


def _decimal_text(value: int | decimal.Decimal) -> str:
    return str(decimal.Decimal(value).normalize(_EXACT))
