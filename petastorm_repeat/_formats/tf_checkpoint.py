"""The state that a tf.data iterator holds, and so a TensorFlow checkpoint.

It is a JSON list: the version, a token for the iterator, a fingerprint of the pipeline, the iteration as in a
reader's state, and the position in it. For a table, the fingerprint ends in `@` and its version.

The chain of tf.data ops that holds it is part of this format: see _adapters/tensorflow/dataset/graph.py.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from petastorm_repeat._formats.fingerprints import Describe, digest
from petastorm_repeat._formats.ranges import upgrade_range
from petastorm_repeat._formats.reader_state import check_table_version, read_iteration, write_iteration
from petastorm_repeat._operators.base import PassOperator
from petastorm_repeat._operators.batch import Batch
from petastorm_repeat._operators.bucket import Bucket
from petastorm_repeat._order.maps.shards import write_parts
from petastorm_repeat._order.order import Order
from petastorm_repeat._order.state import State

VERSION = 2


class CheckpointFormat:
    """For the iterators of one pipeline. A token tells them apart."""

    def __init__(
        self, describe: Describe | None, order: Order, operators: Sequence[PassOperator], batch: Batch | None
    ):
        self._describe, self._order = describe, order
        stages = [list(operator.stored().values()) for operator in operators]
        self._pipeline = [batch is not None, batch and batch.size, write_parts(order.parts), stages]
        if order.mixture is not None and any(isinstance(each, Bucket) for each in operators):
            self._pipeline.append(order.mixture.window_rows)  # It sorts whole windows.
        self._current = self._fingerprint(VERSION)

    def write(self, token: str, state: State) -> bytes:
        position = [state.pass_number, state.row, state.rows_before]
        return json.dumps([VERSION, token, self._current, write_iteration(state), position]).encode()

    def read(self, data: bytes) -> tuple[str, State]:
        version, token, fingerprint, iteration, position = json.loads(data)
        if version not in (1, VERSION):
            raise ValueError(
                f"This release reads checkpoints up to version {VERSION}, but got {version}. Upgrade it."
            )
        if fingerprint != (self._current if version == VERSION else self._fingerprint(version)):
            check_table_version(*(each.partition("@")[2] or None for each in (fingerprint, self._current)))
            raise ValueError(
                "This iterator was restored from a checkpoint of other data, another shard, or other "
                "options of the reader, shuffle() or batch(). Make the dataset as it was when the "
                "checkpoint was written, in make_parquet_dataset with the same memory_limit too."
            )
        iteration = self._upgraded(iteration) if version == 1 else iteration
        return token, read_iteration(iteration, self._order).at(*position)

    @staticmethod
    def token(data: bytes) -> str:
        return json.loads(data)[1]

    def _fingerprint(self, version: int) -> str:
        shard, source, table = self._order.shard, "", ""
        if self._describe is not None:
            described = self._describe(version)
            source = digest(json.dumps([described, shard.index, shard.count], sort_keys=True))
            table = f"@{described['table_version']}" if "table_version" in described else ""
        return digest(json.dumps([source, *self._pipeline], default=int)) + table

    def _upgraded(self, values: Sequence[Any]) -> dict[str, Any]:
        keys = ("seed", "epoch", "deal", "passes", "passes_done", "leftovers", "loops_done")
        named, buffer_size = dict(zip(keys, values, strict=True)), self._order.shuffle.buffer_size
        leftovers = [
            [upgrade_range(each[:9], buffer_size) for each in ranges] for ranges in named["leftovers"]
        ]
        return {**named, "leftovers": leftovers, "rows_done": 0, "parts": []}
