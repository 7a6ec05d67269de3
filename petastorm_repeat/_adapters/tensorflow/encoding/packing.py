"""Blocks cross from Python to TensorFlow as packed chunks: one call carries many elements."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from petastorm_repeat._adapters.tensorflow.calls import as_written
from petastorm_repeat._adapters.tensorflow.encoding.encoders import Numbers, Text, encoder_for
from petastorm_repeat._adapters.tensorflow.encoding.layouts import (
    FixedNumbers,
    FixedText,
    Layout,
    Ragged,
    Varying,
)
from petastorm_repeat._columns.blocks.block import Block, contiguous
from petastorm_repeat._columns.conversion.stacking import varying_axes
from petastorm_repeat._columns.types.casts import UnfitValue
from petastorm_repeat._columns.types.fields import split_lists
from petastorm_repeat._columns.types.leaves import Leaf, leaves_of
from petastorm_repeat._columns.types.normalize import normalized_type
from petastorm_repeat._operators.batch import Batch
from petastorm_repeat._schema.unischema import UnischemaField


class Packer:
    """Packs blocks into a list of NumPy arrays, and unpacks those into elements of `specs` in the graph.

    A struct or a map is a dict of tensors. Lists inside one, and a single row's lists of lists, are ragged
    unless they are padded; other lists are ragged only if `ragged` names them.
    """

    def __init__(
        self,
        fields: Sequence[UnischemaField],
        arrow_types: Mapping[str, pa.DataType],
        *,
        batched: bool,
        ragged: Collection[str] = (),
        pad_value: Any = None,
        pad_at_start: bool = False,
    ):
        self._names = [field.name for field in fields]
        self._batched, self._pad_at_start = batched, pad_at_start
        if isinstance(pad_value, Mapping):
            _check_padded_names(pad_value, self._names, ragged)
        self._layouts: list[Layout] = []
        for field in fields:
            stored = arrow_types.get(field.name)
            padding = pad_value.get(field.name) if isinstance(pad_value, Mapping) else pad_value
            for leaf in leaves_of(field, stored):
                is_nested = bool(leaf.keys) or (not batched and _is_stored_as_lists(leaf, stored))
                is_ragged = field.name in ragged or (padding is None and is_nested and None in leaf.shape)
                self._layouts.append(self._layout(leaf, is_ragged, padding))
        self._is_fixed = not any(isinstance(layout, Varying | Ragged) for layout in self._layouts)
        self.specs = self._nest(layout.spec for layout in self._layouts)
        self.dtypes = [dtype for layout in self._layouts for dtype in layout.dtypes]

    def pack(self, block: Block, rows_per_element: int | None) -> list[np.ndarray]:
        """NumPy only, so that it can run in any thread. Raises CellError for what a tensor cannot hold."""
        if not block.num_rows:
            return self.empty()
        rows = rows_per_element or 1
        elements = block.num_rows // rows
        columns = {name: contiguous(block.columns[name]) for name in self._names}
        arrays: list[np.ndarray] = []
        for layout in self._layouts:
            arrays += layout.pack(columns[layout.leaf.column], elements, rows)
        return arrays

    def pack_chunks(self, batch: Batch | None, elements: int | None, block: Block) -> list[list[np.ndarray]]:
        """A cursor's converter. Each chunk holds that many elements, or there is one chunk with all."""
        rows = None if batch is None else min(batch.size or block.num_rows, block.num_rows)
        chunk_rows = block.num_rows if elements is None else elements * (rows or 1)
        return block.map_batches(lambda part: self.pack(part, rows), chunk_rows)

    def empty(self) -> list[np.ndarray]:
        """A chunk of no elements."""
        return [array for layout in self._layouts for array in layout.pack(np.empty(0, object), 0, 1)]

    def open(self, chunk: Sequence[tf.Tensor], wrap: Callable[[tuple], Any]) -> tuple:
        """A chunk's tensors, given their shapes. `wrap` arranges one value for each field, and no more."""
        entries, wholes = self._open(chunk)
        return (wrap(self._nest(entries)),) if self._is_fixed else (entries, wholes)

    @staticmethod
    def has_elements(*opened: Any) -> tf.Tensor:
        return tf.shape(tf.nest.flatten(opened)[0])[0] > 0

    def elements(self, opened: tf.data.Dataset, wrap: Callable[[tuple], Any]) -> tf.data.Dataset:
        """The elements of opened chunks."""
        if self._is_fixed and self._batched:
            # These slices share the chunk's memory, where unbatch() would copy them.
            return opened.flat_map(as_written(lambda entries: tf.data.Dataset.from_tensor_slices(entries)))
        if self._is_fixed:
            # Rows are copied, or one that waits in a buffer would keep its whole chunk alive.
            variant = tf.raw_ops.UnbatchDataset(
                input_dataset=tf.data.experimental.to_variant(opened),
                output_types=[spec.dtype for spec in tf.nest.flatten(wrap(self.specs))],
                output_shapes=[spec.shape for spec in tf.nest.flatten(wrap(self.specs))],
            )
            return tf.data.experimental.from_variant(variant, wrap(self.specs))

        def cut_chunk(entries: tuple, wholes: tuple) -> tf.data.Dataset:
            def cut_element(*entry: Any) -> Any:
                parts = zip(self._layouts, entry, wholes, strict=True)
                return wrap(self._nest(layout.cut(part, whole) for layout, part, whole in parts))

            return tf.data.Dataset.from_tensor_slices(entries).map(as_written(cut_element))

        return opened.flat_map(as_written(cut_chunk))

    def _layout(self, leaf: Leaf, is_ragged: bool, padding: Any) -> Layout:
        encoder, batched = encoder_for(leaf), self._batched
        axes = varying_axes(leaf.shape)
        # The first axis of a single row has nothing to differ from.
        can_differ = axes > (0 if batched else 1)
        if is_ragged and (can_differ or (batched and leaf.shape)):
            return Ragged(leaf, encoder, batched)
        if axes:
            padding = _padding(leaf, encoder, padding) if padding is not None and can_differ else None
            return Varying(leaf, encoder, batched, padding, self._pad_at_start)
        if isinstance(encoder, Numbers):
            return FixedNumbers(leaf, encoder, batched)
        return FixedText(leaf, encoder, batched)

    def _open(self, chunk: Sequence[tf.Tensor]) -> tuple[tuple, tuple]:
        tensors = iter(chunk)
        opened = [layout.open([next(tensors) for _ in layout.dtypes]) for layout in self._layouts]
        return tuple(entry for entry, _ in opened), tuple(whole for _, whole in opened)

    def _nest(self, leaves: Iterable[Any]) -> tuple:
        """One value for each field, from one for each leaf."""
        tree: dict[str, Any] = {}
        for layout, value in zip(self._layouts, leaves, strict=True):
            *parents, last = layout.leaf.column, *layout.leaf.keys
            branch = tree
            for key in parents:
                branch = branch.setdefault(key, {})
            branch[last] = value
        return tuple(tree[name] for name in self._names)


def _is_stored_as_lists(leaf: Leaf, stored: pa.DataType | None) -> bool:
    return stored is not None and split_lists(normalized_type(stored))[0] == leaf.shape


def _padding(leaf: Leaf, encoder: Numbers | Text, value: Any) -> Any:
    try:
        return encoder.padding(value)
    except UnfitValue:
        raise ValueError(
            f"pad_value must fit column {leaf.column!r}, whose tensors are {encoder.dtype.name}, but got "
            f"{value!r}. To give each column its own, pass a dict from column names to values."
        ) from None


def _check_padded_names(pad_value: Mapping[str, Any], names: list[str], ragged: Collection[str]) -> None:
    for name in pad_value:
        if name not in names:
            raise ValueError(f"pad_value must name columns that are read, but {name!r} is not among {names}.")
        if name in ragged:
            raise ValueError(f"Column {name!r} is in both pad_value and ragged_fields. Choose one.")
