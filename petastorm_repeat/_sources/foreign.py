"""A reader that can only be read in sequence: Petastorm's own, a mixture or a mock."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Mapping
from itertools import islice
from typing import Any, Protocol

import numpy as np

from petastorm_repeat._columns import Block, Column, from_cells, object_column
from petastorm_repeat._operators.fields import ngram_fields, ngram_schemas
from petastorm_repeat._order.addresses import Units
from petastorm_repeat._schema.unischema import Unischema, UnischemaField
from petastorm_repeat._sources.base import Source


class AnyReader(Protocol):
    """One of this package's readers, a mixture, a mock or Petastorm's own reader."""

    schema: Any

    def __iter__(self) -> Iterator[Any]: ...


class Passes:
    """Runs a reader from its start to its end, again and again."""

    def elements(self) -> Generator[Any, None, None]:
        raise NotImplementedError

    def check_running(self) -> None:
        """Raise if the user has stopped the reader."""

    def release(self) -> None:
        """Stop any reader that is ours to stop."""


class ForeignSource(Source):
    units = Units(np.array([1]), np.array([1]))  # One unit, of unknown size.
    counts_are_live = is_seekable = False

    def __init__(self, reader: Any, passes: Passes, rows_per_block: int, *, enforces_types: bool):
        self._passes, self._enforces_types = passes, enforces_types
        self.is_batched = bool(getattr(reader, "batched_output", False))
        self._elements_per_block = 1 if self.is_batched else rows_per_block
        self.schema, ngram = _own_schema(reader.schema), getattr(reader, "ngram", None)
        self.ngram = None if ngram is None else _Steps(ngram, reader.schema)
        fields = self.schema.fields.values()
        self.fields = tuple(fields) if ngram is None else ngram_fields(self.ngram, self.schema)

    def read_pass(self) -> Iterator[Block]:
        with contextlib.closing(self._passes.elements()) as elements:
            while some := list(islice(elements, self._elements_per_block)):
                with self.locating_errors(Block({}, 0)):
                    block = self._block([self._by_name(element) for element in some])
                if block.num_rows:
                    yield block

    def check_running(self) -> None:
        self._passes.check_running()

    def release(self) -> None:
        self._passes.release()

    def _block(self, elements: list[Mapping[str, Any]]) -> Block:
        if self.is_batched:
            columns = {f.name: self._batch_column(elements[0][f.name], f) for f in self.fields}
            return Block(columns, len(columns[self.fields[0].name]))
        columns = {f.name: from_cells([row[f.name] for row in elements], f) for f in self.fields}
        return Block(columns, len(elements))

    def _batch_column(self, values: Any, field: UnischemaField) -> Column:
        if self._enforces_types:
            return from_cells(np.asanyarray(values), field)
        is_numbers = type(values) is np.ndarray and values.dtype.kind in "biufc"
        return values if is_numbers else from_cells(object_column(values), field)

    def _by_name(self, element: Any) -> Mapping[str, Any]:
        if self.ngram is None:
            return _values(element, self.schema)
        steps = ((step, _values(element[step], view)) for step, view in self.ngram.fields.items())
        return {f"{step}/{name}": value for step, values in steps for name, value in values.items()}


class _Steps:
    """What is needed of another library's NGram."""

    def __init__(self, ngram: Any, schema: Any):
        self.fields = {step: _own_schema(view) for step, view in ngram_schemas(ngram, schema).items()}

    def get_schema_at_timestep(self, schema: Unischema, timestep: int) -> Unischema:
        return self.fields[timestep]


def _values(row: Any, schema: Unischema) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    return row._asdict() if hasattr(row, "_asdict") else {name: getattr(row, name) for name in schema.fields}


def _own_schema(schema: Any) -> Unischema:
    fields = [
        UnischemaField(f.name, f.numpy_dtype, f.shape, None, f.nullable) for f in schema.fields.values()
    ]
    return Unischema(getattr(schema, "_name", "schema"), fields)
