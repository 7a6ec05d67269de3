"""How a leaf's values cross into TensorFlow: numbers as they are, text as one blob cut in the graph."""

from __future__ import annotations

import decimal
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from petastorm_repeat._columns.blocks.block import CellError
from petastorm_repeat._columns.blocks.buffers import byte_parts, is_bytes, is_text
from petastorm_repeat._columns.conversion.cells import arrow_cells
from petastorm_repeat._columns.conversion.conform import one_value
from petastorm_repeat._columns.conversion.leaf_cells import LeafCells
from petastorm_repeat._columns.conversion.numbers import WIDENED, numbers_of
from petastorm_repeat._columns.types.casts import nanoseconds
from petastorm_repeat._columns.types.fields import NATIVE_KINDS, TIME_KINDS
from petastorm_repeat._columns.types.leaves import Leaf

# The default context would round to 28 digits.
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)


class Numbers:
    """Numbers, booleans, and times as int64 nanoseconds."""

    def __init__(self, leaf: Leaf):
        self._leaf = leaf
        is_time = leaf.dtype.kind in TIME_KINDS
        self.numpy_dtype: np.dtype = np.dtype(np.int64) if is_time else WIDENED.get(leaf.dtype, leaf.dtype)
        self.dtype = tf.as_dtype(self.numpy_dtype)
        self.wire_dtypes = [self.dtype]

    def padding(self, value: Any) -> Any:
        """`value` as `items` takes it. Raises UnfitValue."""
        if self._leaf.dtype.kind in TIME_KINDS and type(value) is not int:
            return nanoseconds(np.array([one_value(value, np.dtype(self._leaf.dtype.type))]))[0]
        return one_value(value, self.numpy_dtype)

    def items(self, cells: LeafCells, padding: Any = None) -> tuple[np.ndarray, Any, list[np.ndarray]]:
        """One item for each value, the item that pads, and the arrays that travel after the items."""
        return numbers_of(cells).astype(self.numpy_dtype, copy=False), padding, []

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
        return one_value(value, np.dtype(bytes))

    def items(
        self, cells: LeafCells, padding: bytes | None = None
    ) -> tuple[np.ndarray, Any, list[np.ndarray]]:
        offsets, data = byte_parts(_as_arrow(cells))
        spans, blob = (
            np.stack([offsets[:-1], np.diff(offsets)], axis=1),
            b"".join([data.data, padding or b""]),
        )
        return spans, None if padding is None else (len(data), len(padding)), [np.array(blob, object)]

    def open(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        spans, blob = tensors
        spans.set_shape([None, 2])
        blob.set_shape([])
        starts, lengths = tf.unstack(spans, axis=1)
        return tf.strings.substr(blob, starts, lengths)


def encoder_for(leaf: Leaf) -> Numbers | Text:
    if not leaf.has_tensor_form:
        raise ValueError(
            f"Column {leaf.column!r} has the type {getattr(leaf.scalar, '__name__', leaf.scalar)}, which no "
            "tensor can hold. Declare a NumPy type for it in a TransformSpec's edit_fields, or leave it out "
            "of schema_fields."
        )
    return Numbers(leaf) if leaf.dtype.kind in NATIVE_KINDS else Text(leaf)


def _as_arrow(cells: LeafCells) -> pa.Array:
    """The values as Arrow's strings or binaries."""
    values, name = cells.values, cells.leaf.column
    if isinstance(values, pa.Array) and (is_text(values.type) or is_bytes(values.type)):
        return values
    texts = arrow_cells(values, name) if isinstance(values, pa.Array) else values.tolist()
    if not all(issubclass(kind, str | bytes) for kind in set(map(type, texts))):
        for index, text in enumerate(texts):
            if isinstance(text, decimal.Decimal):
                texts[index] = _decimal_text(text)
            elif not isinstance(text, str | bytes):
                remedy = "Declare its type in the TransformSpec's edit_fields."
                raise CellError(
                    name, cells.row_of(index), f"{values[index]!r:.80} is not text or a Decimal. {remedy}"
                )
    return pa.array(texts, pa.large_binary())


def _decimal_text(value: int | decimal.Decimal) -> str:
    return str(decimal.Decimal(value).normalize(_EXACT))
