"""From blocks to the batches that a loader hands over."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from petastorm_repeat._adapters.torch.values import array_column, row_cells, split_column, tensor_column
from petastorm_repeat._columns import Block, Column, to_cells
from petastorm_repeat._columns.blocks.splitting import in_batches
from petastorm_repeat._runtime.pipeline import Output
from petastorm_repeat._schema.unischema import UnischemaField

Kind = Literal["tensors", "arrays", "rows"]


class TorchConverter:
    """Called in worker threads. An NGram's batches and rows are dicts from each step to its fields."""

    def __init__(self, output: Output, kind: Kind, batch_size: int) -> None:
        self.kind, self._batch_size, self.fields = kind, batch_size, output.fields
        self._steps = (
            None if output.ngram is None else range(min(output.ngram.fields), max(output.ngram.fields) + 1)
        )
        if kind == "rows":
            self.max_rows = 1 << 14
        # This field is ours and is meant as a mask, so it is spared Petastorm's promotion to uint8.
        self._padding = output.padding_field
        self._ragged = {
            name
            for name, *_ in self.fields
            if (name if self._steps is None else name.partition("/")[2]) in output.ragged_fields
        }

    def __call__(self, block: Block) -> list[Any]:
        if self.kind == "rows":
            return block.map_batches(self._rows, self._batch_size)
        names = [field.name for field in self.fields]
        batches = in_batches(block, self._batch_size, self.fields, self._ragged, self._column, split_column)
        return [self.nested(dict(zip(names, batch, strict=True))) for batch in batches]

    def _rows(self, block: Block) -> Any:
        names = [field.name for field in self.fields]
        cells = [
            (to_cells if field.name == self._padding else row_cells)(block.columns[field.name], field)
            for field in self.fields
        ]
        rows = zip(*cells, strict=True) if cells else [()] * block.num_rows
        return [self.nested(dict(zip(names, row, strict=True))) for row in rows]

    def columns(self, block: Block) -> dict[str, Any]:
        return {field.name: self._column(block.columns[field.name], field) for field in self.fields}

    def nested(self, values: dict[str, Any]) -> dict[Any, Any]:
        if self._steps is None:
            return values
        window: dict[int, dict[str, Any]] = {step: {} for step in self._steps}
        for name, value in values.items():
            step, _, field = name.partition("/")
            window[int(step)][field] = value
        return window

    def transformed(self, batch: dict[Any, Any], function: Callable[[Any], Any]) -> dict[Any, Any]:
        if self._steps is None:
            return {name: function(column) for name, column in batch.items()}
        return {step: {name: function(column) for name, column in row.items()} for step, row in batch.items()}

    def _column(self, column: Column, field: UnischemaField) -> Any:
        convert = tensor_column if self.kind == "tensors" else array_column
        values = convert(column, field, field.name in self._ragged)
        return values != 0 if field.name == self._padding else values
