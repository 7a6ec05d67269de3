"""From blocks to what a Reader yields: named tuples of Python and NumPy values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from petastorm_repeat._columns import Block, to_batch, to_cells
from petastorm_repeat._columns.blocks.splitting import batch_arrays
from petastorm_repeat._columns.conversion.flat import flat_names, flattened
from petastorm_repeat._columns.conversion.jagged import jagged_batches
from petastorm_repeat._operators.fields import ngram_schemas
from petastorm_repeat._runtime.cursor import Converter
from petastorm_repeat._runtime.pipeline import Output, Pipeline
from petastorm_repeat._schema.unischema import Unischema, named_row_class, row_class


def element_maker(schema: Unischema, ngram: Any) -> Callable[[Sequence[Any]], Any]:
    """Makes a row, or an NGram's dict of rows, from one value for each column of a finished block."""
    if ngram is None:
        return row_class(schema)._make
    return partial(_window, {step: row_class(view) for step, view in ngram_schemas(ngram, schema).items()})


def reader_converter(pipeline: Pipeline) -> Converter:
    if pipeline.batch is None:
        return partial(_rows, pipeline.output)
    return partial(_batches, pipeline.output, pipeline.batch.size)


def _window(classes: dict[int, Any], values: Sequence[Any]) -> dict[int, Any]:
    window, first = {}, 0
    for step, step_class in classes.items():
        last = first + len(step_class._fields)
        window[step], first = step_class._make(values[first:last]), last
    return window


def _rows(output: Output, block: Block) -> list[Any]:
    cells = [to_cells(block.columns[field.name], field) for field in output.fields]
    values = zip(*cells, strict=True) if cells else [()] * block.num_rows
    return list(map(element_maker(output.schema, output.ngram), values))


def _batches(output: Output, batch_size: int | None, block: Block) -> list[Any]:
    size, columns = batch_size or block.num_rows, []
    if output.is_flat:
        flat = named_row_class("FlatPacks", tuple(names := flat_names(output.schema.fields)))
        return [flat._make(map(batch.get, names)) for batch in block.map_batches(flattened, size)]
    for name, field in output.schema.fields.items():
        if name in output.jagged:
            columns.append(jagged_batches(block.columns[name], output.jagged[name], size))
            continue
        is_ragged = name in output.ragged_fields
        convert = partial(to_batch, field=field, ragged=is_ragged)
        columns.append(batch_arrays(convert, block.columns[name], size, is_ragged))
    batches = zip(*columns, strict=True) if columns else [()] * -(-block.num_rows // size)
    return list(map(element_maker(output.schema, None), batches))
