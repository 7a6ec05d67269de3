"""A TransformSpec, applied to decoded rows or batches."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns import Block, as_returned, from_cells, from_frame, to_cells, to_frame
from petastorm_repeat._columns.blocks.block import each_row, object_column
from petastorm_repeat._columns.conversion.batch_formats import from_arrays, from_table, to_arrays, to_table
from petastorm_repeat._operators.base import CheckRunning
from petastorm_repeat._operators.decode import Decode, decoded
from petastorm_repeat._operators.fields import PASS_KEY, STORED_ROW
from petastorm_repeat._schema.sending import SendsFunctions
from petastorm_repeat._schema.transform import TransformSpec
from petastorm_repeat._schema.unischema import UnischemaField


@dataclass(frozen=True)
class _Transform(Decode, SendsFunctions):
    spec: TransformSpec

    knows_row_bytes = False
    step = "transform"

    def _returned(self, name: str, cells: Iterable[Any]) -> UnischemaField:
        """What edit_fields declares is enforced. Any other field is delivered as the function left it."""
        field = self.fields.schema.fields[name]
        return field if name in self.fields.added or self._is_edited(name) else as_returned(cells, field)

    def _is_edited(self, name: str) -> bool:
        return any(edit[0] == name for edit in self.spec.edit_fields)

    def _check_names(self, returned: Collection[str], error: type[Exception]) -> None:
        declared = self.fields.schema.fields
        missing = [name for name in declared if name not in returned]
        unknown = [name for name in returned if name not in declared and name not in self.spec.removed_fields]
        if missing or (unknown and self.spec.selected_fields is None):
            raise error(
                f"A transform must return the fields of its schema, {list(declared)}, but it left out "
                f"{missing} and added {unknown}. Declare new fields in edit_fields, and dropped ones in "
                "removed_fields."
            )


@dataclass(frozen=True)
class Retype(_Transform):
    """With no function, edit_fields can only declare another type or shape for a field."""

    error: type[Exception]  # Petastorm's two readers differ.

    def __call__(self, block: Block, check_running: CheckRunning) -> Block:
        self._check_names([field.name for field in self.fields.selected], self.error)
        delivered, block = self.fields.schema.fields, super().__call__(block, check_running)
        changed = [field for field in self.fields.selected if delivered.get(field.name, field) != field]
        return block.with_columns(
            {f.name: from_cells(to_cells(block.columns[f.name], f), delivered[f.name]) for f in changed}
        )


@dataclass(frozen=True)
class RowTransform(_Transform):
    function: Callable[..., Any]

    max_rows = 256  # It costs time by the row, not by the byte.

    def __call__(self, block: Block, check_running: CheckRunning) -> Block:
        selected = self.fields.selected
        generators, names = _generators(block), [field.name for field in selected]
        block = decoded(self._checked(block, selected), selected)

        def transform(values: tuple[Any, ...]) -> Mapping[str, Any]:
            check_running()
            return self._transform(dict(zip(names, values, strict=True)), *next(generators))

        rows = each_row(transform, zip(*(to_cells(block.columns[f.name], f) for f in selected), strict=True))
        cells = {name: _without_pil([row[name] for row in rows]) for name in self.fields.schema.fields}
        columns = {name: from_cells(values, self._returned(name, values)) for name, values in cells.items()}
        return Block(columns, block.num_rows)

    def _transform(self, row: dict[str, Any], *rng: np.random.Generator) -> Mapping[str, Any]:
        ours = {name: row[name] for name in self.fields.added}
        result = self.function(row, *rng)
        if not isinstance(result, Mapping):
            raise TypeError(
                f"A row reader's TransformSpec.func must return a dict, but returned {type(result).__name__}."
            )
        result = {**ours, **result}  # Also a copy, in case the function reuses one dict.
        if result.keys() != self.fields.schema.fields.keys():
            self._check_names(result, TypeError)
        return result


@dataclass(frozen=True)
class BatchTransform(_Transform):
    function: Callable[..., Any]
    ragged_fields: tuple[str, ...] = ()

    keeps_length = False

    def __call__(self, block: Block, check_running: CheckRunning) -> Block:
        formats = {"pandas": self._on_frame, "arrow": self._on_table, "numpy": self._on_arrays}
        transform = formats[getattr(self.spec, "batch_format", None) or "pandas"]  # Petastorm's have none.
        selected = self.fields.selected
        return transform(decoded(self._checked(block, selected), selected), next(_generators(block)))

    def _on_frame(self, block: Block, rng: tuple[np.random.Generator, ...]) -> Block:
        frame = self.function(to_frame(block, self.fields.selected), *rng)
        if not hasattr(frame, "columns"):
            raise _wrong_result("a DataFrame", frame)
        self._check_names(frame.columns, ValueError)
        for name in self.fields.schema.fields:
            if (arrays := _without_pil(cells := frame[name])) is not cells:
                frame = frame.assign(**{name: object_column(arrays)})
        return from_frame(frame, [self._returned(name, frame[name]) for name in self.fields.schema.fields])

    def _on_table(self, block: Block, rng: tuple[np.random.Generator, ...]) -> Block:
        table = self.function(to_table(block, self.fields.selected), *rng)
        if not isinstance(table, pa.Table | pa.RecordBatch):
            raise _wrong_result("a pyarrow Table, since batch_format is 'arrow'", table)
        self._check_names(table.schema.names, ValueError)
        stored = {
            name: column.type
            for name, column in block.columns.items()
            if not isinstance(column, np.ndarray) and not self._is_edited(name)
        }
        return from_table(table, list(self.fields.schema.fields.values()), stored)

    def _on_arrays(self, block: Block, rng: tuple[np.random.Generator, ...]) -> Block:
        arrays = self.function(to_arrays(block, self.fields.selected, self.ragged_fields), *rng)
        if not isinstance(arrays, Mapping):
            raise _wrong_result("a dict of arrays, since batch_format is 'numpy'", arrays)
        self._check_names(arrays, ValueError)
        arrays = {name: _without_pil(cells) for name, cells in arrays.items()}
        return from_arrays(arrays, list(self.fields.schema.fields.values()))


def _without_pil(cells: Any) -> Any:
    """The cells with each of Pillow's images as an array; the very same object if there is none."""
    pillow = sys.modules.get("PIL.Image")
    is_column = getattr(cells, "dtype", None) is np.dtype(object) and cells.ndim == 1
    holds_objects = is_column or isinstance(cells, list | tuple)
    image: Any = getattr(pillow, "Image", ())
    if not (image and holds_objects and any(issubclass(kind, image) for kind in set(map(type, cells)))):
        return cells
    return [np.array(cell) if isinstance(cell, image) else cell for cell in cells]


def _wrong_result(wanted: str, result: object) -> TypeError:
    return TypeError(
        f"A batch reader's TransformSpec.func must return {wanted}, but returned {type(result).__name__}."
    )


def _generators(block: Block) -> Iterator[tuple[np.random.Generator, ...]]:
    """For each row, the function's further arguments."""
    if PASS_KEY not in block.columns:
        return itertools.repeat(())
    keys = zip(block.columns[PASS_KEY], block.columns[STORED_ROW], strict=True)
    return ((np.random.default_rng([int(key), int(row)]),) for key, row in keys)
