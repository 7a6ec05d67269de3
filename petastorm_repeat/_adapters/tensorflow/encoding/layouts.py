"""The ways in which one leaf of a chunk is cut into elements.

`pack` runs in a worker thread. In the graph, `open` runs once for a chunk and `cut` once for an element.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from petastorm_repeat._adapters.tensorflow.encoding.encoders import Numbers, Text
from petastorm_repeat._columns.blocks.block import Column
from petastorm_repeat._columns.blocks.buffers import aligned, offsets_of
from petastorm_repeat._columns.conversion.flattening import flatten
from petastorm_repeat._columns.conversion.numbers import dense_numbers
from petastorm_repeat._columns.conversion.padding import pad_batches, varying_axes
from petastorm_repeat._columns.types.leaves import Leaf


class Layout:
    spec: Any
    dtypes: list[tf.DType]

    def __init__(self, leaf: Leaf, encoder: Numbers | Text, batched: bool):
        self.leaf, self._encoder, self._batched = leaf, encoder, batched
        self._batch_axis = (None,) if batched else ()
        self.spec = tf.TensorSpec((*self._batch_axis, *leaf.shape), encoder.dtype)

    def pack(self, column: Column, elements: int, rows: int) -> list[np.ndarray]:
        """Arrays of `dtypes`, for a column of `elements` times `rows` rows."""
        raise NotImplementedError

    def empty(self) -> list[np.ndarray]:
        raise NotImplementedError

    def open(self, tensors: Sequence[tf.Tensor]) -> tuple[Any, Any]:
        """Tensors with one entry for each element, and whatever the elements are cut from."""
        raise NotImplementedError

    def cut(self, entry: Any, whole: Any) -> Any:
        return entry

    def _leading(self, elements: int, rows: int) -> tuple[int, ...]:
        return (elements, rows) if self._batched else (elements,)


class FixedNumbers(Layout):
    def __init__(self, leaf: Leaf, encoder: Numbers, batched: bool):
        super().__init__(leaf, encoder, batched)
        self.dtypes = [encoder.dtype]
        self._numpy_dtype = encoder.numpy_dtype
        self._shape: Any = leaf.shape

    def pack(self, column: Column, elements: int, rows: int) -> list[np.ndarray]:
        values = aligned(dense_numbers(column, self.leaf), self._numpy_dtype)
        return [values.reshape(self._leading(elements, rows) + self._shape)]

    def empty(self) -> list[np.ndarray]:
        return [np.empty(self._leading(0, 0) + self._shape, self._numpy_dtype)]

    def open(self, tensors: Sequence[tf.Tensor]) -> tuple[Any, Any]:
        tensors[0].set_shape([None, *self.spec.shape])
        return tensors[0], None


class FixedText(Layout):
    def __init__(self, leaf: Leaf, encoder: Text, batched: bool):
        super().__init__(leaf, encoder, batched)
        self.dtypes = [*encoder.wire_dtypes, tf.int64]

    def pack(self, column: Column, elements: int, rows: int) -> list[np.ndarray]:
        items, _, rest = self._encoder.items(flatten(column, self.leaf))
        return [items, *rest, self._shape(elements, rows)]

    def empty(self) -> list[np.ndarray]:
        return [*self._encoder.empty(), self._shape(0, 0)]

    def open(self, tensors: Sequence[tf.Tensor]) -> tuple[Any, Any]:
        values = tf.reshape(self._encoder.open(tensors[:-1]), tensors[-1])
        values.set_shape([None, *self.spec.shape])
        return values, None

    def _shape(self, elements: int, rows: int) -> np.ndarray:
        return np.array([*self._leading(elements, rows), *self.leaf.shape], np.int64)


class Varying(Layout):
    """Dense elements of differing shapes: the values, and each element's start, size and shape."""

    def __init__(self, leaf: Leaf, encoder: Numbers | Text, batched: bool):
        super().__init__(leaf, encoder, batched)
        self.dtypes = [*encoder.wire_dtypes, tf.int64, tf.int64, tf.int64]

    def pack(self, column: Column, elements: int, rows: int) -> list[np.ndarray]:
        flat = flatten(column, self.leaf)
        shapes = flat.batch_shapes(rows)
        items, _, rest = self._encoder.items(flat)
        return [items, *rest, *self._directions(shapes, rows)]

    def empty(self) -> list[np.ndarray]:
        return [*self._encoder.empty(), *self._directions(np.empty((0, len(self.leaf.shape)), np.int64), 0)]

    def open(self, tensors: Sequence[tf.Tensor]) -> tuple[Any, Any]:
        starts, sizes, shapes = tensors[-3:]
        starts.set_shape([None, 1])
        sizes.set_shape([None, 1])
        shapes.set_shape([None, self.spec.shape.rank])
        return (starts, sizes, shapes), self._encoder.open(tensors[:-3])

    def cut(self, entry: Any, whole: Any) -> tf.Tensor:
        start, size, shape = entry
        element = tf.reshape(tf.slice(whole, start, size), shape)
        element.set_shape(self.spec.shape)
        return element

    def _directions(self, shapes: np.ndarray, rows: int) -> list[np.ndarray]:
        shapes = np.insert(shapes, 0, rows, axis=1) if self._batched else np.ascontiguousarray(shapes)
        return [*_starts_and_sizes(offsets_of(shapes.prod(axis=1))), shapes]


class Padded(Varying):
    """Each element padded to its own longest list, along every axis that varies."""

    def __init__(self, leaf: Leaf, encoder: Numbers | Text, batched: bool, padding: Any, at_start: bool):
        super().__init__(leaf, encoder, batched)
        self._padding, self._at_start = padding, at_start

    def pack(self, column: Column, elements: int, rows: int) -> list[np.ndarray]:
        flat = flatten(column, self.leaf)
        items, padding, rest = self._encoder.items(flat, self._padding)
        padded, shapes = pad_batches(flat, items, rows, padding, at_start=self._at_start)
        return [padded, *rest, *self._directions(shapes, rows)]


class Ragged(Layout):
    """The values and each ragged axis's lengths, with every element's start and size in each of them."""

    def __init__(self, leaf: Leaf, encoder: Numbers | Text, batched: bool):
        super().__init__(leaf, encoder, batched)
        self._axes = max(varying_axes(leaf.shape), 1)
        self._inner: Any = leaf.shape[self._axes :]
        # A single row's first axis is the outer one of its tensor, and needs no lengths.
        self._rank = self._axes if batched else self._axes - 1
        self.spec = tf.RaggedTensorSpec([None] * (1 + self._rank) + [*self._inner], encoder.dtype, self._rank)
        self.dtypes = [*encoder.wire_dtypes, *[tf.int64] * (3 + 3 * self._rank)]

    def pack(self, column: Column, elements: int, rows: int) -> list[np.ndarray]:
        flat = flatten(column, self.leaf)
        items, _, rest = self._encoder.items(flat)
        return [items, *rest, *self._directions(flat.lengths(self._axes), np.arange(elements + 1) * rows)]

    def empty(self) -> list[np.ndarray]:
        lengths = [np.empty(0, np.int64)] * self._axes
        return [*self._encoder.empty(), *self._directions(lengths, np.zeros(1, np.int64))]

    def open(self, tensors: Sequence[tf.Tensor]) -> tuple[Any, Any]:
        first = len(self._encoder.wire_dtypes)
        *runs, shape = tensors[first::3]
        starts, sizes = tuple(tensors[first + 1 :: 3]), tuple(tensors[first + 2 :: 3])
        for lengths in runs:
            lengths.set_shape([None])
        for index in (*starts, *sizes):
            index.set_shape([None, None])
        values = tf.reshape(self._encoder.open(tensors[:first]), shape)
        values.set_shape([None, *self._inner])
        return (starts, sizes), (*runs, values)

    def cut(self, entry: Any, whole: Any) -> tf.RaggedTensor:
        *lengths, values = (tf.slice(*run) for run in zip(whole, *entry, strict=True))
        values.set_shape([None, *self._inner])
        return tf.RaggedTensor.from_nested_row_lengths(values, lengths, validate=False)

    def _directions(self, levels: list[np.ndarray], bounds: np.ndarray) -> list[np.ndarray]:
        arrays = []
        for lengths in levels:
            arrays += [lengths, *_starts_and_sizes(bounds)]
            bounds = offsets_of(lengths)[bounds]
        starts, sizes = _starts_and_sizes(bounds)
        inner = np.tile(np.array(self._inner, np.int64), (len(starts), 1))
        arrays += [
            np.array([bounds[-1], *self._inner]),
            np.hstack([starts, 0 * inner]),
            np.hstack([sizes, inner]),
        ]
        return arrays[-3 * (1 + self._rank) :]


def _starts_and_sizes(bounds: np.ndarray) -> list[np.ndarray]:
    """As `tf.slice` takes them, for each element."""
    return [bounds[:-1, np.newaxis], np.diff(bounds)[:, np.newaxis]]
