"""Batches that are collated, padded and pinned in the reader's threads, ahead of the training step."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from petastorm_repeat._adapters.torch.values import (
    WIDENED,
    numbers_tensor,
    row_cells,
    split_column,
    tensor_column,
)
from petastorm_repeat._columns import Block, Column, is_numeric
from petastorm_repeat._columns.blocks.splitting import in_batches
from petastorm_repeat._columns.conversion.flattening import flatten
from petastorm_repeat._columns.conversion.numbers import flat_numbers
from petastorm_repeat._columns.conversion.padding import pad_batches
from petastorm_repeat._columns.types.casts import UnfitValue, cast_numbers
from petastorm_repeat._columns.types.leaves import leaves_of
from petastorm_repeat._operators.base import BlockOperator
from petastorm_repeat._operators.fields import PADDING_FIELD
from petastorm_repeat._runtime.pipeline import Output
from petastorm_repeat._schema.unischema import UnischemaField


class BatchConverter:
    """With `adds_flag`, rows that the reader does not flag as padding or not are flagged as real."""

    def __init__(
        self,
        output: Output,
        batch_size: int,
        collate_fn: Callable[[list[Any]], Any] | None,
        pad_value: Any,
        *,
        pins: bool,
        adds_flag: bool = False,
    ):
        if collate_fn is not None and pad_value is not None:
            raise ValueError("pad_value has no effect with a collate_fn, which gets rows. Pass one of them.")
        self._adds_flag = adds_flag and all(field.name != PADDING_FIELD for field in output.fields)
        if self._adds_flag:
            output = replace(output, fields=(*output.fields, UnischemaField(PADDING_FIELD, np.bool_, ())))
        self._output, self._batch_size, self._collate_fn, self._pins = output, batch_size, collate_fn, pins
        self._paddings = _paddings(output, pad_value)
        self.max_rows = BlockOperator.max_rows if collate_fn is None else 1024

    def __call__(self, block: Block) -> list[Any]:
        if self._adds_flag:
            block = block.with_columns({PADDING_FIELD: np.zeros(block.num_rows, bool)})
        if self._collate_fn is None:
            batches = self._columns(block)
        else:
            batches = list(map(self._collate_fn, block.map_batches(self._rows, self._batch_size)))
        return list(map(_pinned, batches)) if self._pins else batches

    def only(self, names: Container[str]) -> BatchConverter:
        """The converter that leaves the other columns out."""
        narrow, fields = copy.copy(self), tuple(field for field in self._output.fields if field.name in names)
        narrow._output = replace(self._output, fields=fields)  # noqa: SLF001
        return narrow

    def _columns(self, block: Block) -> list[Any]:
        fields, ragged = self._output.fields, self._output.ragged_fields
        names = [field.name for field in fields]
        batches = in_batches(block, self._batch_size, fields, ragged, self._column, split_column)
        return [dict(zip(names, batch, strict=True)) for batch in batches]

    def _column(self, column: Column, field: UnischemaField) -> Any:
        if field.name not in self._paddings:
            return tensor_column(column, field, field.name in self._output.ragged_fields, WIDENED)
        flat, padding = flatten(column, leaves_of(field)[0]), self._paddings[field.name]
        padded, (shape,) = pad_batches(flat, flat_numbers(flat), flat.num_rows, padding, at_start=False)
        return numbers_tensor(padded.reshape(flat.num_rows, *shape), WIDENED)

    def _rows(self, block: Block) -> list[dict[str, Any]]:
        cells = {f.name: row_cells(block.columns[f.name], f, WIDENED) for f in self._output.fields}
        return [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]


def _paddings(output: Output, pad_value: Any) -> dict[str, Any]:
    """For each column of numbers whose shape varies, the value that pads it."""
    varying = {
        field.name: leaves_of(field)[0]
        for field in output.fields
        if is_numeric(field) and None in leaves_of(field)[0].shape and field.name not in output.ragged_fields
    }
    given = pad_value if isinstance(pad_value, Mapping) else dict.fromkeys(varying, pad_value)
    paddings = {}
    for name, value in ((name, value) for name, value in given.items() if value is not None):
        if name not in varying:
            raise ValueError(
                f"pad_value must name lists of numbers that are not in ragged_fields, but got {name!r}. "
                f"Choose from {list(varying)}."
            )
        dtype = varying[name].dtype if varying[name].dtype.kind in "biufc" else np.dtype(np.int64)
        try:
            if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
                raise UnfitValue(0, "it is no number")
            (paddings[name],) = cast_numbers(np.array([value]), dtype)
        except UnfitValue:
            raise ValueError(
                f"pad_value must fit column {name!r}, which is {dtype}, but got {value!r}. Pass a dict with "
                "a value for each column."
            ) from None
    return paddings


def _pinned(batch: Any) -> Any:
    """As in PyTorch's loader, anything with a `pin_memory` method is asked to pin itself."""
    if hasattr(batch, "pin_memory"):
        return batch.pin_memory()
    if type(batch) is dict:
        return {name: _pinned(part) for name, part in batch.items()}
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make(map(_pinned, batch))
    return type(batch)(map(_pinned, batch)) if type(batch) in (list, tuple) else batch
