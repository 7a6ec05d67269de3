"""A block: some rows, held as columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._columns.blocks.buffers import is_bytes, is_text
from petastorm_repeat._columns.blocks.bundles import (
    BUNDLE_BYTES,
    bundles,
    join_bundle,
    number_bytes,
    take_bundle,
)
from petastorm_repeat._sharing import share

# An Arrow array (chunked or not), or a NumPy array whose first axis is the rows. Cells that cannot be
# stacked (nulls, unequal shapes, Python objects) make a one-dimensional NumPy array of objects.
Column: TypeAlias = Any

FAILED_ROW = "_petastorm_repeat_row"  # An attribute, so that it survives the way from a worker process.


class CellError(Exception):
    """One cell cannot be converted. The engine adds the file and the stored row, then raises `kind`."""

    def __init__(self, column: str, row: int | None, problem: str, kind: type[Exception] = ValueError):
        super().__init__(column, row, problem, kind)
        self.column, self.row, self.problem, self.kind = column, row, problem, kind

    def __str__(self) -> str:
        return f"Column {self.column!r}: {self.problem}"


def each_row(function: Callable[[Any], Any], rows: Iterable[Any]) -> list[Any]:
    """Call the user's function on each row. Its error keeps its type, and remembers the row."""
    results: list[Any] = []
    try:
        for row in rows:
            results.append(function(row))
    except Exception as error:
        vars(error)[FAILED_ROW] = len(results)
        raise
    return results


@dataclass(frozen=True)
class Block:
    columns: Mapping[str, Column]
    num_rows: int

    is_pending = False

    @classmethod
    def from_table(cls, table: pa.Table) -> Block:
        return cls(dict(zip(table.column_names, table.columns, strict=True)), table.num_rows)

    @classmethod
    def concat(cls, blocks: Sequence[Block]) -> Block:
        blocks = [block for block in blocks if block.num_rows] or blocks[:1]
        kind = next((block for block in blocks if block.is_pending), blocks[0])
        return kind.end_to_end(blocks) if len(blocks) > 1 else blocks[0]

    @classmethod
    def end_to_end(cls, blocks: Sequence[Block]) -> Block:
        columns = {name: _concat([block.columns[name] for block in blocks]) for name in blocks[0].columns}
        return Block(columns, sum(block.num_rows for block in blocks))

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes of each column."""
        return {name: _nbytes(column) for name, column in self.columns.items()}

    def slice(self, start: int, stop: int | None = None) -> Block:
        stop = self.num_rows if stop is None else min(stop, self.num_rows)
        start = min(start, stop)
        if stop - start == self.num_rows:
            return self
        return Block({name: column[start:stop] for name, column in self.columns.items()}, stop - start)

    def take(self, rows: np.ndarray) -> Block:
        return self.take_each([rows])[0]

    def take_each(self, selections: Sequence[np.ndarray]) -> list[Block]:
        """Gather several selections, joining each column's chunks only once and while they are in cache."""
        index_type = np.uint32 if self.num_rows < 2**32 else np.int64  # Half the traffic.
        indices = [rows.astype(index_type, copy=False) for rows in selections]
        jobs = [partial(_take_each, bundle, indices) for bundle in bundles(self.columns)]
        is_worth_threads = len(jobs) > 1 and self.nbytes > 2 * BUNDLE_BYTES
        gathered = [dict.fromkeys(self.columns) for _ in selections]
        for taken in share(jobs) if is_worth_threads else (job() for job in jobs):
            for columns, some in zip(gathered, taken, strict=True):
                columns.update(some)
        return [Block(columns, len(rows)) for columns, rows in zip(gathered, selections, strict=True)]

    def unmoved(self) -> tuple[Block, np.ndarray | None]:
        """The values as they lie, and which of their rows the block has. None is all, in that order."""
        return self, None

    def moved(self, *, alone: bool = False) -> Block:
        """With its values in the order of its rows. If `alone`, nobody else holds its Arrow numbers."""
        shared = (
            {name: column for name, column in self.columns.items() if _has_numbers(column)} if alone else {}
        )
        return self.with_columns({name: _copy(column) for name, column in shared.items()}) if shared else self

    def joined(self) -> Block:
        """With each column of numbers in one piece."""
        split = {n: c for n, c in self.columns.items() if getattr(c, "num_chunks", 0) > 1 and number_bytes(c)}
        return self.with_columns(join_bundle(split)) if split else self

    def map_batches(self, function: Callable[[Block], Any], batch_size: int) -> list[Any]:
        results = []
        for first in range(0, self.num_rows, batch_size):
            try:
                results.append(function(self.slice(first, first + batch_size)))
            except CellError as error:
                error.row = None if error.row is None else error.row + first
                raise
        return results

    def compacted(self) -> Block:
        """A copy that holds no part of a larger array."""
        return self.take(np.arange(self.num_rows))

    def select(self, names: Iterable[str]) -> Block:
        return Block({name: self.columns[name] for name in names}, self.num_rows)

    def with_columns(self, columns: Mapping[str, Column]) -> Block:
        return Block({**self.columns, **columns}, self.num_rows)


def contiguous(column: Column) -> Column:
    """The column in one piece: never a ChunkedArray."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 0:
        return pa.nulls(0, column.type)
    return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)


def fit_for_take(column: Column) -> Column:
    """pyarrow 27 gathers wrong values from a slice of nested fixed-size lists, so such a column is copied."""
    whole = contiguous(column)
    is_at_risk = not isinstance(whole, np.ndarray) and _nests_fixed_lists(whole.type)
    return pa.concat_arrays([whole]) if is_at_risk else whole


def _nests_fixed_lists(kind: pa.DataType, is_inside_one: bool = False) -> bool:
    is_fixed = pa.types.is_fixed_size_list(kind)
    parts = (kind.field(index).type for index in range(kind.num_fields))
    return (is_fixed and is_inside_one) or any(_nests_fixed_lists(part, is_fixed) for part in parts)


def object_column(cells: Sequence[Any] | np.ndarray) -> np.ndarray:
    """One object for each cell, even where NumPy could have stacked them."""
    return np.fromiter(cells, dtype=object, count=len(cells))


def _take_each(bundle: dict[str, Column], selections: Sequence[np.ndarray]) -> list[dict[str, Column]]:
    if len(bundle) > 1 and any(map(len, selections)):
        return take_bundle(bundle, selections)
    wholes = {name: fit_for_take(column) for name, column in bundle.items()}
    return [{name: _take(whole, rows) for name, whole in wholes.items()} for rows in selections]


def _take(whole: Column, rows: np.ndarray) -> Column:
    if isinstance(whole, np.ndarray):
        return whole.take(rows, 0)
    return pc.take(whole, pa.array(rows), boundscheck=False)


def _has_numbers(column: Column) -> bool:
    return not isinstance(column, np.ndarray) and not (is_text(column.type) or is_bytes(column.type))


def _copy(column: Column) -> Column:
    return pa.concat_arrays(getattr(column, "chunks", [column]))


def _concat(parts: list[Column]) -> Column:
    if not isinstance(parts[0], np.ndarray):
        chunks = [chunk for part in parts for chunk in getattr(part, "chunks", [part])]
        return pa.chunked_array(chunks, parts[0].type)
    if len({(part.shape[1:], part.dtype.kind) for part in parts}) > 1:
        parts = [object_column(part) for part in parts]
    return np.concatenate(parts)


def _nbytes(column: Column) -> int:
    if isinstance(column, np.ndarray) and column.dtype == object and column.size:
        # An estimate from a few cells: it only sizes the read-ahead.
        sample = column.flat[:: max(1, column.size // 8)]
        sizes = [len(c) if isinstance(c, bytes | str) else getattr(c, "nbytes", 8) for c in sample]
        return column.size * (64 + sum(sizes) // len(sizes))
    return number_bytes(column) or column.nbytes  # Arrow's own count hands over the GIL.
