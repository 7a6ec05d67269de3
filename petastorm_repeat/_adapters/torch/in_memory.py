"""A loader that reads once and then serves from memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from petastorm_repeat._adapters.torch.base import LoopingLoader
from petastorm_repeat._adapters.torch.converter import TorchConverter
from petastorm_repeat._adapters.torch.loaders import checked_function, kind_for
from petastorm_repeat._adapters.torch.loops import Loops, load, open_reader
from petastorm_repeat._adapters.torch.ranks import Ranks
from petastorm_repeat._adapters.torch.values import map_nested
from petastorm_repeat._checks import optional_whole_number, warn_caller, whole_number
from petastorm_repeat._columns import Block
from petastorm_repeat._columns.blocks.splitting import slices
from petastorm_repeat._formats import in_memory_state
from petastorm_repeat._operators.batch import Batch
from petastorm_repeat._order.options import Shard, Shuffle
from petastorm_repeat._order.order import Order
from petastorm_repeat._order.state import State
from petastorm_repeat._petastorm.petastorm_reader import Repeated
from petastorm_repeat._runtime.clock import ENDLESS_STRIDE
from petastorm_repeat._runtime.cursor import Cursor
from petastorm_repeat._runtime.history import History
from petastorm_repeat._runtime.pipeline import Output, Pipeline
from petastorm_repeat._runtime.pool import Pool
from petastorm_repeat._runtime.runtime import Runtime
from petastorm_repeat._sources.foreign import AnyReader
from petastorm_repeat._sources.memory import ROW_NUMBER, MemorySource

_ROWS_AT_ONCE = 256
_PETASTORMS_CAPACITY = 1024  # A state that was saved with this default goes on with its rows.


class InMemBatchedDataLoader(LoopingLoader):
    """Reads one epoch of a reader into memory, stops the reader, and serves batches from there.

    Every loop is `num_epochs` exact passes, and no batch spans two.

    Args:
        reader: One of this package's readers, or any iterator of named tuples with a `schema`.
        batch_size: The rows in each batch.
        transform_fn: Gets each whole column once, as a NumPy array, so it can move the data to a device.
            None makes tensors.
        num_epochs: The passes in one loop. None is endless.
        seed: Fixes the order of every pass. If it is None, one is drawn.
        rows_capacity: The most rows to keep. None keeps all.
        shuffle: Whether each pass has a new order.

    Raises:
        TypeError: `reader` is not a reader.
        ValueError: Another argument is not valid.
    """

    def __init__(
        self,
        reader: AnyReader,
        batch_size: int = 1,
        transform_fn: Callable[[np.ndarray], Any] | None = None,
        num_epochs: int | None = 1,
        seed: int | None = 0,
        rows_capacity: int | None = None,
        shuffle: bool = False,
    ) -> None:
        self.reader, self._ranks = reader, Ranks()
        self.batch_size = whole_number("batch_size", batch_size, minimum=1)
        self.transform_fn = checked_function("transform_fn", transform_fn, torch.as_tensor)
        num_epochs = optional_whole_number("num_epochs", num_epochs, minimum=1)
        seed = optional_whole_number("seed", seed)
        capacity = optional_whole_number("rows_capacity", rows_capacity, minimum=1)
        block, output = _read(reader, capacity)
        if output.reshaped:
            raise ValueError(
                "InMemBatchedDataLoader needs batches that are made of rows, but offsets, stacked lists or "
                f"flatten reshape {output.reshaped}. Use make_parquet_loader, which keeps data in memory too."
            )
        source = MemorySource(block.num_rows)
        convert = TorchConverter(output, kind_for(self.transform_fn), block.num_rows)
        with source.locating_errors(block):
            self._columns = convert(block)[0] if block.num_rows else {}
            parts = [block] if capacity else [block.slice(0, _PETASTORMS_CAPACITY), block]
            self._descriptions = {
                part.num_rows: in_memory_state.describe(part, output.fields, num_epochs, bool(shuffle))
                for part in parts
            }
        if convert.kind == "arrays":
            self._columns = map_nested(self.transform_fn, self._columns)
        self.reader.stop()
        self.reader.join()
        self._open(block.num_rows, output, seed)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Where the latest loop stands, as values that JSON can hold.

        Args:
            consumed: None means after the last batch that the loop gave. A number means that many rows
                into the loop. Use it behind anything that reads ahead.
        """
        rest = self._loops.rest(consumed)
        if rest.has_ended:
            epoch, delivered = rest.opening_epoch + (self._runtime.pipeline.passes or ENDLESS_STRIDE), 0
        else:
            epoch = rest.opening_epoch
            delivered = rest.passes_done * self._description["rows"] + rest.rows_done
        return in_memory_state.write_state(self._description, rest.seed, epoch, delivered)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop the rest of the saved one.

        Args:
            state: What `state_dict` returned, from a loader that held the same rows in the same order.

        Raises:
            ValueError: The state is damaged, or was saved with other rows or options.
        """
        saved, given_seed = in_memory_state.rows_of(state), self._runtime.clock.given_seed
        description = self._descriptions.get(saved, self._description)
        seed, epoch, delivered = in_memory_state.read_state(state, description, given_seed)
        if description is not self._description:
            self._open(saved, self._runtime.pipeline.output, given_seed)
        pipeline = self._runtime.pipeline
        rest = History(pipeline, State(seed, epoch, epoch, pipeline.passes)).rest_after(delivered)
        load(self._runtime, rest)

    def _open(self, rows: int, output: Output, seed: int | None) -> None:
        self._description, source = self._descriptions[rows], MemorySource(rows)
        order = Order(
            source.units, Shuffle(row_groups=False, in_memory=self._description["shuffle"]), Shard()
        )
        pipeline = Pipeline(source, output, order, self._description["num_epochs"])
        self._runtime = Runtime(pipeline, Pool("dummy", 1), seed)
        self._loops = Loops(self._runtime, pipeline, partial(_row_numbers, 1))

    def _finish(self, batch: np.ndarray) -> Any:
        return _taken(self._columns, batch)

    def _current_loops(self) -> Loops:
        # Programs change batch_size between loops.
        if self._loops.pipeline.batch != Batch(self.batch_size):
            pipeline = replace(self._runtime.pipeline, batch=Batch(self.batch_size))
            self._loops = Loops(self._runtime, pipeline, partial(_row_numbers, self.batch_size))
        return self._loops


def _read(reader: Any, capacity: int | None) -> tuple[Block, Output]:
    has_more_epochs = hasattr(reader, "epoch") and reader.num_epochs != 1
    if has_more_epochs and reader.num_epochs is not None:
        warn_caller(
            f"InMemBatchedDataLoader holds one epoch, so the reader's num_epochs={reader.num_epochs} "
            "has no effect. Pass num_epochs to the loader."
        )
    if capacity is None and not has_more_epochs and getattr(reader, "num_epochs", 1) is None:
        raise ValueError(
            f"This {type(reader).__name__} is endless, so InMemBatchedDataLoader cannot hold all of it. Pass "
            "rows_capacity, or open the reader with num_epochs=1."
        )
    one_epoch = Repeated(reader.epoch(reader.current_epoch)) if has_more_epochs else None
    runtime = open_reader(reader, _ROWS_AT_ONCE, one_epoch)
    start = runtime.clock.at_epoch(reader.current_epoch, 1) if has_more_epochs else runtime.clock.loaded
    cursor = Cursor(
        runtime, replace(runtime.pipeline, batch=Batch(_ROWS_AT_ONCE)), lambda block: [block], start
    )
    held = []
    for block in cursor:
        held.append(block)
        if capacity is not None and cursor.rows >= capacity:
            break
    cursor.close()
    return Block.concat(held).slice(0, capacity) if held else Block({}, 0), runtime.pipeline.output


def _row_numbers(batch_size: int, block: Block) -> list[np.ndarray]:
    return slices(block.columns[ROW_NUMBER], batch_size)


def _taken(column: Any, rows: np.ndarray) -> Any:
    """Always a copy, so that a change to a batch cannot reach a later epoch."""
    if isinstance(column, dict):
        return {name: _taken(part, rows) for name, part in column.items()}
    if isinstance(column, list):
        cells = [column[row] for row in rows.tolist()]
        return map_nested(lambda part: part.clone() if isinstance(part, torch.Tensor) else part, cells)
    return column[rows]
