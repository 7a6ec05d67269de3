"""Describes all that a saved place depends on, so that a state from elsewhere can be refused by name."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from petastorm_repeat._formats.outlines import outline
from petastorm_repeat._options import ReaderOptions
from petastorm_repeat._order.addresses import Units

# The description of an order, as the given version of a format has it.
Describe = Callable[[int], dict[str, Any]]
WEIGHTS = "rows of each source"  # A reader's state loads where these differ. A tf.data iterator's does not.


class OrderDescription:
    def __init__(self, data: str, units: Units, options: ReaderOptions, table: Mapping[str, Any]):
        self._data, self._units, self.options, self._table = data, units, options, table
        # Now, since the variables that a predicate captures may change later.
        self._by_version = {2: self._describe(2)}

    def __call__(self, version: int) -> dict[str, Any]:
        if version not in self._by_version:
            self._by_version[version] = self._describe(version)
        return self._by_version[version]

    def under(self, options: ReaderOptions) -> OrderDescription:
        return OrderDescription(self._data, self._units, options, self._table)

    def _describe(self, version: int) -> dict[str, Any]:
        units, options = self._units, self.options
        shuffle, ngram = options.shuffle, options.ngram
        described: dict[str, Any] = {
            "data": self._data,
            "selected rows": f"{units.total_rows}, {digest(units.rows.astype('<i8').tobytes())}",
            "num_epochs": options.num_epochs,
            "shuffle_row_groups": shuffle.row_groups,
            "shuffle_rows": shuffle.rows,
            "shuffle_row_drop_partitions": shuffle.slices,
            "shuffle_buffer_size": shuffle.buffer_size,
            "file_shuffle_shift_ratio": shuffle.shift_ratio,
            "shard_remainder": options.shard.remainder,
            "reshard_each_epoch": options.shard.each_epoch,
            "drop_final_batch": options.drop_final_batch and options.batch_size,
            "predicate": None if options.predicate is None else digest(outline(options.predicate, version)),
            "filters": digest(outline(options.filters, version)) if options.has_filters else None,
            "transform_spec on batches": options.transforms_batches,
            "NGram": ngram and f"{ngram.length}, {ngram.delta_threshold}, {ngram.timestamp_overlap}",
        }
        if ngram and (ngram.follows_series or ngram.span_row_groups is None):
            described["NGram"] += f", {ngram.span_row_groups}, {list(ngram.group_by)}"
        if (pack := options.pack) is not None:
            described["pack"] = f"{pack.field}, {pack.length}, {pack.method}, eos {pack.eos}"
        if options.group_by:
            described["group_by"] = list(options.group_by)
        if options.on_bad_row == "skip":
            described["on_bad_row"] = "skip"
        if options.shard.virtual:  # The batch size of a worker changes with their number.
            described |= {
                "virtual_shards": options.shard.virtual,
                "drop_final_batch": options.drop_final_batch,
            }
        described |= self._table
        if version > 1:
            pieces = units.piece_rows[units.piece_rows < units.rows].astype("<i8")
            described["pieces of large row groups"] = digest(pieces.tobytes()) if len(pieces) else None
        return described


class MixtureDescription:
    def __init__(
        self, sources: Mapping[str, Any], seeds: Sequence[int | None], counts: Sequence[int], shards: int
    ):
        self._described = {
            "mixture": list(sources),
            "the sources' seeds": list(seeds),
            "rows_per_epoch": sum(counts),
            WEIGHTS: list(counts),
            "virtual_shards": shards,  # Without any, each worker counts as one.
            "num_epochs": next(iter(sources.values()))(2)["num_epochs"],
            **{
                f"{key} of {name!r}": each
                for name, describe in sources.items()
                for key, each in describe(2).items()
            },
        }

    def __call__(self, version: int) -> dict[str, Any]:
        return self._described


def digest(data: bytes | str) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:16]
