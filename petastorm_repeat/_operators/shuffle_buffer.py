"""The rows that a sliding shuffle holds."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import Block, Column, object_column
from petastorm_repeat._columns.blocks.buffers import aligned_empty
from petastorm_repeat._columns.blocks.matrices import as_matrix, from_matrix

WIDE_CELL_BYTES = 64
_HUGE_CELL_BYTES = 8 << 10  # Worth a Python object each.


class ShuffleBuffer:
    """Wide cells of one size, and huge cells, stay where they were put: they are copied in, and out.

    Other columns are joined with the arriving rows and gathered anew at each step. For narrow cells that is
    faster, since joining brings the column into the processor's cache.
    """

    def __init__(self, capacity: int):
        self._capacity, self._held = capacity, 0
        self._places = np.empty(0, np.int64)  # where each held row lies on the shelves
        self._shelves: dict[str, _Shelf] = {}
        self._joined: dict[str, Column] = {}

    def exchange(self, arriving: Block, leaving: np.ndarray, staying: np.ndarray) -> Block:
        """Both arrays index the held rows followed by the arriving ones. Returns the rows that leave."""
        free = self._free_places(arriving.num_rows)
        for name in arriving.columns:
            if name not in self._joined:
                shelf = self._shelves.setdefault(name, _Shelf(self._capacity))
                if len(free) < arriving.num_rows or not shelf.put(arriving.columns[name], free):
                    self._joined[name] = shelf.take(self._places) if self._held else None
                    del self._shelves[name]
        held = Block(self._joined, self._held)
        left, kept = Block.concat([held, arriving.select(self._joined)]).take_each([leaving, staying])
        self._joined, self._held = dict(kept.columns), len(staying)
        if not self._shelves:
            return left
        places = np.concatenate([self._places, free])
        self._places, places = places[staying], places[leaving]
        return left.with_columns({name: shelf.take(places) for name, shelf in self._shelves.items()})

    def _free_places(self, count: int) -> np.ndarray:
        if self._held and not self._shelves:
            return self._places[:0]
        is_free = np.ones(self._capacity, bool)
        is_free[self._places] = False
        return np.flatnonzero(is_free)[:count]


class _Shelf:
    """One column's cells: the rows of a matrix, or else bytes or an Arrow array for each row."""

    def __init__(self, capacity: int):
        self._capacity = capacity
        self._cells = np.empty(0)
        self._kind: pa.DataType | None = None

    def put(self, column: Column, places: np.ndarray) -> bool:
        """False if the cells do not fit this shelf. Those that it held are then still there."""
        for chunk in filter(len, getattr(column, "chunks", [column])):
            is_new = not len(self._cells)
            if is_new:
                self._kind = getattr(chunk, "type", None)
            is_huge = is_new and self._kind is not None and chunk.nbytes >= _HUGE_CELL_BYTES * len(chunk)
            cells = _one_by_one(chunk) if is_huge or self._cells.dtype == object else as_matrix(chunk)
            if cells is None or not (cells.dtype == object or cells[0].nbytes >= WIDE_CELL_BYTES):
                return False
            if is_new:
                self._cells = np.empty((self._capacity, *cells.shape[1:]), cells.dtype)
            elif (self._cells.shape[1:], self._cells.dtype) != (cells.shape[1:], cells.dtype):
                return False
            self._cells[places[: len(cells)]], places = cells, places[len(cells) :]
        return True

    def take(self, places: np.ndarray) -> Column:
        if self._cells.dtype == object:
            cells = self._cells[places].tolist()
            return (pa.array if _is_binary(self._kind) else pa.chunked_array)(cells, self._kind)
        matrix = aligned_empty((len(places), *self._cells.shape[1:]), self._cells.dtype)
        return from_matrix(self._cells.take(places, 0, matrix, "clip"), self._kind)


def _is_binary(kind: pa.DataType | None) -> bool:
    return kind == pa.large_binary()


def _one_by_one(array: pa.Array) -> np.ndarray:
    """Copies, since a slice that waits long would keep its whole row group alive."""
    if _is_binary(array.type):
        return object_column(array.to_pylist())
    return object_column([pa.concat_arrays([array.slice(row, 1)]) for row in range(len(array))])
