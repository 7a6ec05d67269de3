"""What is known of a dataset's elements, and what each call of tf.data's own makes of that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from petastorm_repeat._adapters.tensorflow.dataset.chain import Chain
from petastorm_repeat._adapters.tensorflow.dataset.splits import Cut

BATCHING = ("batch", "padded_batch", "ragged_batch", "sparse_batch")
_MIXING = ("shuffle", "interleave", "group_by_window", "bucket_by_sequence_length", "snapshot")


@dataclass(frozen=True)
class Traits:
    spans_epochs: bool
    is_random: bool  # Workers may have different orders.
    varies: bool  # Iterations have different orders.
    is_sharded: bool
    batch_axes: int  # 0 if an element is a row
    cut: Cut
    may_be_unordered: bool  # by the option deterministic=False
    has_parallel_call: bool  # that follows that option

    @classmethod
    def of(cls, chain: Chain) -> Traits:
        pipeline, names = chain.pipeline, [operation.name for operation in chain.operations]
        size = pipeline.batch.size if pipeline.batch and chain.spans_passes else chain.rows_per_element
        return cls(
            pipeline.passes != 1,
            chain.is_random,
            pipeline.order.shuffle.is_random or chain.races or any(each.reshuffle for each in chain.shuffles),
            chain.is_sharded,
            (pipeline.batch is not None) + sum(name in BATCHING for name in names) - names.count("unbatch"),
            Cut.whole(chain.runtime, pipeline.order.parts, size or 1),
            chain.is_unordered,
            any(operation.deterministic is None for operation in chain.operations),
        )

    @property
    def is_fixed(self) -> bool:
        """Whether each row has one position, and the same in every iteration."""
        return not (self.varies or self.spans_epochs)

    def after(self, call: str, arguments: Mapping[str, Any]) -> Traits:
        """Raises if the call completes a split whose parts overlap."""
        cut, count = self.cut, integer(arguments.get("count"))
        if call in ("take", "skip") and count is not None and count >= 0:
            cut = cut.after(call, count, is_fixed=self.is_fixed)
        elif call in BATCHING:
            cut = cut.batched(integer(arguments["batch_size"]) or 1)
        elif call in (*_MIXING, "repeat"):
            cut = cut.reordered()
        reshuffles = call == "shuffle" and arguments.get("reshuffle_each_iteration") is not False
        races = self.may_race(call, arguments)
        return replace(
            self._noting_order(arguments),
            spans_epochs=self.spans_epochs or (call == "repeat" and count not in (0, 1)),
            is_random=self.is_random or races or call == "shuffle",
            varies=self.varies or races or reshuffles,
            is_sharded=self.is_sharded or (call == "shard" and not self.is_random),
            batch_axes=self.batch_axes + (call in BATCHING) - (call == "unbatch"),
            cut=cut,
        )

    def mixes_epochs(self, call: str, arguments: Mapping[str, Any]) -> bool:
        is_in_turn = call == "interleave" and integer(arguments.get("cycle_length")) == 1
        return self.spans_epochs and call in _MIXING and not is_in_turn

    def may_race(self, call: str, arguments: Mapping[str, Any]) -> bool:
        """Whether the call lets timing decide the order."""
        after = self._noting_order(arguments)
        if arguments.get("num_parallel_calls") is None:
            return call == "with_options" and after.may_be_unordered and after.has_parallel_call
        deterministic = arguments.get("deterministic")
        return after.may_be_unordered if deterministic is None else not deterministic

    def _noting_order(self, arguments: Mapping[str, Any]) -> Traits:
        is_parallel = (
            arguments.get("num_parallel_calls") is not None and arguments.get("deterministic") is None
        )
        is_unordered = getattr(arguments.get("options"), "deterministic", None) is False
        return replace(
            self,
            may_be_unordered=self.may_be_unordered or is_unordered,
            has_parallel_call=self.has_parallel_call or is_parallel,
        )


def integer(value: Any) -> int | None:
    """None unless it is a constant integer."""
    constant = _constant(value)
    return int(constant) if constant.ndim == 0 and constant.dtype.kind in "iu" else None


def flag(value: Any) -> bool | None:
    """None unless it is a constant boolean."""
    constant = _constant(value)
    return bool(constant) if constant.ndim == 0 and constant.dtype.kind == "b" else None


def _constant(value: Any) -> np.ndarray:
    return np.asarray(tf.get_static_value(value) if tf.is_tensor(value) else value)
