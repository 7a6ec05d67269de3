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
from petastorm_repeat._columns.conversion.leaf_cells import leaf_cells
from petastorm_repeat._columns.conversion.numbers import number_array
from petastorm_repeat._columns.conversion.stacking import stack_batches, varying_axes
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

    def open(self, tensors: Sequence[tf.Tensor]) -> tuple[Any, Any]:
        """Tensors with one entry for each element, and whatever the elements are cut from."""
        raise NotImplementedError

    def cut(self, entry: Any, whole: Any) -> Any:
        return entry

    def _fixed_shape(self, elements: int, rows: int) -> tuple[Any, ...]:
        return (elements, rows, *self.leaf.shape) if self._batched else (elements, *self.leaf.shape)


class FixedNumbers(Layout):
    def __init__(self, leaf: Leaf, encoder: Numbers, batched: bool):
        super().__init__(leaf, encoder, batched)
        self.dtypes = [encoder.dtype]
        self._numpy_dtype = encoder.numpy_dtype

    def pack(self, column: Column, elements: int, rows: int) -> list[np.ndarray]:
        values = aligned(number_array(column, self.leaf), self._numpy_dtype)
        return [values.reshape(self._fixed_shape(elements, rows))]

    def open(self, tensors: Sequence[tf.Tensor]) -> tuple[Any, Any]:
        tensors[0].set_shape([None, *self.spec.shape])
        return tensors[0], None


class FixedText(Layout):
    def __init__(self, leaf: Leaf, encoder: Text, batched: bool):
        super().__init__(leaf, encoder, batched)
        self.dtypes = [*encoder.wire_dtypes, tf.int64]

    def pack(self, column: Column, elements: int, rows: int) -> list[np.ndarray]:
        items, _, rest = self._encoder.items(leaf_cells(column, self.leaf))
        return [items, *rest, np.array(self._fixed_shape(elements, rows), np.int64)]

    def open(self, tensors: Sequence[tf.Tensor]) -> tuple[Any, Any]:
        values = tf.reshape(self._encoder.open(tensors[:-1]), tensors[-1])
        values.set_shape([None, *self.spec.shape])
        return values, None


class Varying(Layout):
    """Elements of differing shapes: the values, and each element's start, size and shape.

    With `padding`, each element is padded to its own longest list, along every axis that varies.
    """

    def __init__(self, leaf: Leaf, encoder: Numbers | Text, batched: bool, padding: Any, at_start: bool):
        super().__init__(leaf, encoder, batched)
        self.dtypes = [*encoder.wire_dtypes, tf.int64, tf.int64, tf.int64]
        self._padding, self._at_start = padding, at_start

    def pack(self, column: Column, elements: int, rows: int) -> list[np.ndarray]:
        cells = leaf_cells(column, self.leaf)
        items, padding, rest = self._encoder.items(cells, self._padding)
        items, shapes = stack_batches(cells, items, rows, padding, at_start=self._at_start)
        places = _starts_and_sizes(offsets_of(shapes.prod(axis=1)))
        return [items, *rest, *places, shapes if self._batched else shapes[:, 1:].copy()]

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
        cells, bounds, arrays = leaf_cells(column, self.leaf), np.arange(elements + 1) * rows, []
        for lengths in cells.lengths(self._axes):
            arrays += [lengths, *_starts_and_sizes(bounds)]
            bounds = offsets_of(lengths)[bounds]
        starts, sizes = _starts_and_sizes(bounds)
        inner = np.tile(np.array(self._inner, np.int64), (elements, 1))
        arrays += [
            np.array([bounds[-1], *self._inner]),
            np.hstack([starts, 0 * inner]),
            np.hstack([sizes, inner]),
        ]
        items, _, rest = self._encoder.items(cells)
        return [items, *rest, *arrays[-3 * (1 + self._rank) :]]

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


def _starts_and_sizes(bounds: np.ndarray) -> list[np.ndarray]:
    """As `tf.slice` takes them, for each element."""
    return [bounds[:-1, np.newaxis], np.diff(bounds)[:, np.newaxis]]
