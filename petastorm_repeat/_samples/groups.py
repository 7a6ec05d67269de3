"""group_by: a sample is all the rows with one key. A scan of the keys tells every group."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns import Block, Column, contiguous, object_column, to_cells
from petastorm_repeat._columns.blocks.buffers import offsets_of, pieces, runs
from petastorm_repeat._operators.base import Workers
from petastorm_repeat._operators.decode import Decode
from petastorm_repeat._operators.fields import PADDING_FIELD
from petastorm_repeat._options import ReaderOptions
from petastorm_repeat._order.addresses import Units
from petastorm_repeat._samples.base import Samples
from petastorm_repeat._samples.scan import numbered, scan
from petastorm_repeat._sources.parquet.source import LARGE_GROUP_BYTES, PIECE_BYTES, ParquetSource


class Groups(Samples):
    step = "group"

    def __init__(self, source: ParquetSource, operator: Decode, options: ReaderOptions, workers: Workers):
        """`operator` will decode and transform the rows, before they are put in groups."""
        fields, total = operator.fields, source.units.total_rows
        self._keys, self._has_flag = options.group_by, options.has_padding
        self._is_transformed = type(operator) is not Decode
        if options.transforms_batches and (
            absent := [k for k in self._keys if k not in fields.schema.fields]
        ):
            raise ValueError(
                "With group_by, a transform of batches must return the keys, which show that it has kept the "
                f"rows' order, but {absent} are left out. Select them in schema_fields, and keep them."
            )
        key_fields, numbers = [fields.known[name] for name in self._keys], np.zeros(0, np.int64)
        if total:
            keys = scan(source, key_fields, workers)
            numbers = _group_numbers(keys, self._keys)
        # The rows, group after group. None where that is the order of storage.
        self._rows = None if (numbers[1:] >= numbers[:-1]).all() else np.argsort(numbers, kind="stable")
        sizes = np.bincount(numbers)
        self._offsets = offsets_of(sizes)
        first, last = self._stored(self._offsets[:-1]), self._stored(self._offsets[1:] - 1)
        super().__init__(source.units, first, first, last)
        self.rows_each = total / len(sizes) if total else 1
        is_scattered = int((last - first + 1).sum()) > 2 * total
        if is_scattered:
            self.advice = (
                f"The rows of a group are scattered, which is slow: sort the data by {list(self._keys)}."
            )
        # Scattered groups nearly all begin in the first unit, which is then far too large to hold.
        nbytes = np.diff(self._offsets[self._first_sample]) * source.bytes_per_row
        is_cut, counts = nbytes > (PIECE_BYTES if is_scattered else LARGE_GROUP_BYTES), self.units.rows
        piece = np.where(is_cut, counts * PIECE_BYTES // np.maximum(nbytes, 1), counts).astype(np.int64)
        self.units = Units(counts, np.maximum(piece, 1))
        if total and (size := source.footprint[1] * int(sizes.max()) // total) > options.memory_limit:
            row = keys.take(first[[sizes.argmax()]])
            key = {f.name: np.array(to_cells(row.columns[f.name], f)).tolist()[0] for f in key_fields}
            raise ValueError(
                f"A group must fit memory_limit={options.memory_limit:,}, but the group {key} has "
                f"{sizes.max():,} rows, of about {size:,} bytes. Leave it out with filters, select fewer "
                "columns, or raise the limit."
            )

    def plan(self, samples: np.ndarray) -> tuple[np.ndarray, Callable[[Block], Block]]:
        starts = self._offsets[samples]
        sizes = self._offsets[samples + 1] - starts
        return self._stored(runs(starts, sizes)), partial(self._build, offsets_of(sizes))

    def _stored(self, places: np.ndarray) -> np.ndarray:
        return places if self._rows is None else self._rows[places]

    def _build(self, offsets: np.ndarray, rows: Block) -> Block:
        starts, keys = offsets[:-1], [name for name in self._keys if name in rows.columns]
        columns, is_padding = dict(rows.select(keys).take(starts).columns), np.zeros(len(starts), bool)
        if self._has_flag and PADDING_FIELD in rows.columns:  # One bad row makes all of its group padding.
            is_padding = np.logical_or.reduceat(np.asarray(rows.columns[PADDING_FIELD], bool), starts)
            columns[PADDING_FIELD] = is_padding
        if self._is_transformed and keys:
            _check_keys(_group_numbers(rows, keys), offsets, ~is_padding, keys)
        lists = {name: _in_lists(each, offsets) for name, each in rows.columns.items() if name not in columns}
        return Block(columns | lists, len(starts))


def _group_numbers(keys: Block, names: tuple[str, ...] | list[str]) -> np.ndarray:
    """Groups are numbered in the order of their first rows."""
    numbers = numbered(keys.columns[names[0]], names[0])
    for name in names[1:]:
        more = numbered(keys.columns[name], name)
        numbers = numbered(numbers.astype(np.int64) * (int(more.max()) + 1) + more, name)
    return numbers


def _check_keys(numbers: np.ndarray, offsets: np.ndarray, is_real: np.ndarray, keys: list[str]) -> None:
    starts = offsets[:-1]
    if (is_real & (np.minimum.reduceat(numbers, starts) != np.maximum.reduceat(numbers, starts))).any():
        raise ValueError(
            f"Groups are found by the stored {keys}, but after the transform the rows of one group differ in "
            "them. A transform must keep the order of the rows, and give equal keys equal values."
        )


def _in_lists(column: Column, offsets: np.ndarray) -> Column:
    if isinstance(column, np.ndarray):  # Its form may differ from block to block, so Arrow cannot hold it.
        return object_column(pieces(column.copy(), offsets))
    return pa.LargeListArray.from_arrays(offsets, contiguous(column))
