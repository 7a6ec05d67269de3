"""From blocks to the batches that a loader hands over, made in the reader's threads."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Literal

import numpy as np
import torch

from petastorm_repeat._adapters.torch.garbage import fewer_collections
from petastorm_repeat._adapters.torch.values import (
    PROMOTED,
    Form,
    array_batches,
    map_nested,
    numbers_tensor,
    row_cells,
    tensor_batches,
)
from petastorm_repeat._columns import Block, is_numeric
from petastorm_repeat._columns.conversion.cells import as_dicts
from petastorm_repeat._columns.conversion.conform import one_value
from petastorm_repeat._columns.conversion.flat import ADDED, flattened
from petastorm_repeat._columns.conversion.numbers import WIDENED
from petastorm_repeat._columns.types.casts import UnfitValue
from petastorm_repeat._columns.types.fields import NUMBER_KINDS, declared_dtype, declared_shape
from petastorm_repeat._operators.base import BlockOperator
from petastorm_repeat._operators.fields import PADDING_FIELD
from petastorm_repeat._runtime.pipeline import Output
from petastorm_repeat._schema.unischema import UnischemaField

Kind = Literal["tensors", "arrays", "rows"]


class TorchConverter:
    """Called in worker threads. An NGram's batches and rows are dicts from each step to its fields.

    Args:
        output: Describes the blocks.
        kind: A batch is a dict of tensors, a dict of NumPy arrays, or a list of rows.
        batch_size: The rows in each batch.
        keeps_bools: Otherwise booleans become uint8, as in Petastorm. The flag of padding rows never does.
        collate_fn: Makes a batch of a list of rows.
        pad_value: Pads lists of numbers in a batch of tensors.
        pins: Whether batches go to pinned memory.
        adds_flag: If the reader has no flag of padding rows, one is added that is always false.
    """

    # Tensors are made over the Arrow buffers of a block, so nobody else may hold those or read them again.
    writes_in_place = True

    def __init__(
        self,
        output: Output,
        kind: Kind,
        batch_size: int,
        *,
        keeps_bools: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pad_value: Any = None,
        pins: bool = False,
        adds_flag: bool = False,
    ) -> None:
        if collate_fn is not None and pad_value is not None:
            raise ValueError("pad_value has no effect with a collate_fn, which gets rows. Pass one of them.")
        if output.is_flat and kind != "tensors":
            raise ValueError(
                "Pack(flatten=True) makes whole batches, so it does not go with a collate_fn, a transform_fn "
                "or a dataset of rows. Leave flatten out, or ask for batches of tensors."
            )
        self._is_flat = output.is_flat
        self.kind, self._batch_size, self._collate_fn, self._pins = kind, batch_size, collate_fn, pins
        self.max_rows = BlockOperator.max_rows if kind != "rows" else 1 << 14 if collate_fn is None else 1024
        steps = _fields_by_step(output)
        ragged = output.ragged_beside(pad_value)
        paddings = _paddings(ChainMap(*steps.values()), ragged, pad_value)
        self._added: list[str] = []
        self._forms: dict[int | None, dict[str, Form]] = {step: {} for step in steps}
        for step, fields in steps.items():
            if adds_flag and PADDING_FIELD not in fields:
                self._added.append(PADDING_FIELD if step is None else f"{step}/{PADDING_FIELD}")
                fields[PADDING_FIELD] = UnischemaField(self._added[-1], np.bool_, ())
            for name, field in fields.items():
                is_flag = name == output.padding_field or field.name in self._added
                promotions = WIDENED if keeps_bools or is_flag else PROMOTED
                jagged = output.jagged.get(field.name) if name in ragged else None
                self._forms[step][name] = Form(field, promotions, name in ragged, paddings.get(name), jagged)

    def __call__(self, block: Block) -> Sequence[Any]:
        if self._added:
            block = block.with_columns({name: np.zeros(block.num_rows, bool) for name in self._added})
        size, count = self._batch_size, -(-block.num_rows // self._batch_size)
        batches: Sequence[Any]
        if self._is_flat:
            batches = block.map_batches(self._flat, size)
        elif self.kind == "rows":
            batches = block.map_batches(
                lambda rows: self._dicts(rows, row_cells, partial(as_dicts, count=rows.num_rows)), size
            )
        elif self.kind == "arrays":
            batches = self._dicts(block, partial(array_batches, size=size), partial(as_dicts, count=count))
        else:
            with fewer_collections():
                batches = self._dicts(
                    block, partial(tensor_batches, size=size), partial(_Batches, size, count)
                )
        if self._collate_fn is not None:
            batches = list(map(self._collate_fn, batches))
        return map_nested(_pinned, list(batches)) if self._pins else batches

    def only(self, names: Container[str]) -> TorchConverter:
        """The converter that leaves the other fields out."""
        narrow = copy.copy(self)
        narrow._forms = {  # noqa: SLF001
            step: {name: form for name, form in forms.items() if name in names}
            for step, forms in self._forms.items()
        }
        return narrow

    def _flat(self, packs: Block) -> dict[str, Any]:
        """The fields that tell attention where documents end are never left out."""
        return {
            name: numbers_tensor(each, WIDENED) if isinstance(each, np.ndarray) else each
            for name, each in flattened(packs).items()
            if name in self._forms[None] or name in ADDED
        }

    def _dicts(self, block: Block, convert: Callable[[Any, Form], Any], join: Callable[[Any], Any]) -> Any:
        """`convert` makes a value of a column for each row or batch, and `join` makes dicts of those."""
        steps = {
            step: join({name: convert(block.columns[form.field.name], form) for name, form in forms.items()})
            for step, forms in self._forms.items()
        }
        return steps[None] if None in steps else join(steps)


class _Batches(Sequence[dict[Any, Any]]):
    """Each tensor over an array is made as its batch is taken.

    To free one that has waited in the read-ahead takes the consumer as long as to make and free a new one.
    """

    def __init__(self, size: int, count: int, columns: Mapping[Any, Any]):
        self._size, self._count, self._names = size, count, dict.fromkeys(columns)
        self._arrays = {name: each for name, each in columns.items() if isinstance(each, np.ndarray)}
        self._others = [(name, each) for name, each in columns.items() if name not in self._arrays]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        start, batch = range(self._count)[index] * self._size, self._names.copy()
        parts = map(itemgetter(slice(start, start + self._size)), self._arrays.values())
        batch.update(zip(self._arrays, map(torch.from_numpy, parts), strict=True))
        for name, batches in self._others:
            batch[name] = batches[index]
        return batch


def _fields_by_step(output: Output) -> dict[int | None, dict[str, UnischemaField]]:
    """The block's fields, under the names that a batch gives them. Without an NGram, the step is None."""
    if output.ngram is None:
        return {None: {field.name: field for field in output.fields}}
    first, last = min(output.ngram.fields), max(output.ngram.fields)
    steps: dict[int | None, dict[str, UnischemaField]] = {step: {} for step in range(first, last + 1)}
    for field in output.fields:
        step, _, name = field.name.partition("/")
        steps[int(step)][name] = field
    return steps


def _paddings(fields: Mapping[str, UnischemaField], ragged: Container[str], pad_value: Any) -> dict[str, Any]:
    """For each field of numbers whose shape varies, the value that pads it."""
    varying = {
        name: declared_dtype(field)
        for name, field in fields.items()
        if is_numeric(field) and None in declared_shape(field) and name not in ragged
    }
    given = pad_value if isinstance(pad_value, Mapping) else dict.fromkeys(varying, pad_value)
    paddings = {}
    for name, value in ((name, value) for name, value in given.items() if value is not None):
        if name not in varying:
            raise ValueError(
                f"pad_value must name lists of numbers that are not in ragged_fields, but got {name!r}. "
                f"Choose from {list(varying)}."
            )
        dtype = varying[name] if varying[name].kind in NUMBER_KINDS else np.dtype(np.int64)
        try:
            paddings[name] = one_value(value, dtype)
        except UnfitValue:
            raise ValueError(
                f"pad_value must fit column {name!r}, which is {dtype}, but got {value!r}. Pass a dict with "
                "a value for each column."
            ) from None
    return paddings


def _pinned(part: Any) -> Any:
    """As in PyTorch's loader, anything with a `pin_memory` method is asked to pin itself."""
    if hasattr(part, "pin_memory"):
        return part.pin_memory()
    is_named_tuple = isinstance(part, tuple) and hasattr(part, "_make")
    return part._make(map_nested(_pinned, list(part))) if is_named_tuple else part
