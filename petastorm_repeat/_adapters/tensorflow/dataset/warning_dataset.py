"""A plain dataset in a thin wrapper, which warns where a call of tf.data's own can break an epoch."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow.dataset import operations
from petastorm_repeat._adapters.tensorflow.dataset.chain import Chain
from petastorm_repeat._adapters.tensorflow.dataset.epoch_warnings import EpochWarnings
from petastorm_repeat._adapters.tensorflow.dataset.explaining import explanation
from petastorm_repeat._adapters.tensorflow.dataset.graph import chain_of
from petastorm_repeat._adapters.tensorflow.distribution import guarded
from petastorm_repeat._adapters.tensorflow.private_api import DeferredDataset

_KEEP_THE_COUNT = (*operations.KEEP_THE_ORDER, "take", "take_while", "with_options", "enumerate")
_TRANSFORMATIONS = [
    "batch",
    "bucket_by_sequence_length",
    "cache",
    "concatenate",
    "enumerate",
    "filter",
    "flat_map",
    "group_by_window",
    "ignore_errors",
    "interleave",
    "map",
    "padded_batch",
    "prefetch",
    "ragged_batch",
    "rebatch",
    "rejection_resample",
    "repeat",
    "scan",
    "shard",
    "shuffle",
    "skip",
    "snapshot",
    "sparse_batch",
    "take",
    "take_while",
    "unbatch",
    "unique",
    "window",
    "with_options",
]


# Builds the plain dataset. Given a reason why it cannot be resumed, it builds one with a feed that says so.
Make = Callable[[str | None], tf.data.Dataset]


class WarningDataset(DeferredDataset):
    def __init__(
        self,
        make: Make,
        spec: Any,
        warnings: EpochWarnings,
        chain: Chain,
        plain_calls: tuple[str, ...] = (),
        unbatched: WarningDataset | None = None,
    ):
        self._build, self._warnings, self._chain = make, warnings, chain
        self._plain_calls, self._unbatched = plain_calls, unbatched
        super().__init__(lambda: make(None), spec)

    def __iter__(self) -> Any:
        self._chain.runtime.check_running()
        return super().__iter__()

    def __len__(self) -> int:
        # Among several workers a shard's graph hides its length from Keras.
        chain = chain_of(self._as_plain())
        count = -1 if chain is None else chain.cardinality()
        return count if count >= 0 else super().__len__()

    def explain(self) -> str:
        """Where each call runs and why, what would be faster, and the reader's stats once it has any."""
        return explanation(self._chain, self._plain_calls)

    # Petastorm returns a dataset of TensorFlow 1, which has these as well.
    output_types = property(tf.compat.v1.data.get_output_types)
    output_shapes = property(tf.compat.v1.data.get_output_shapes)
    output_classes = property(tf.compat.v1.data.get_output_classes)

    def make_one_shot_iterator(self) -> Any:
        return tf.compat.v1.data.make_one_shot_iterator(self)

    def make_initializable_iterator(self, shared_name: str | None = None) -> Any:
        return tf.compat.v1.data.make_initializable_iterator(self, shared_name)

    def _plainly(self, call: str, *args: Any, **kwargs: Any) -> WarningDataset:
        if call == "unbatch" and self._unbatched is not None:
            return self._unbatched
        if call == "ignore_errors" and (tf.get_static_value(self.cardinality()) or 0) > 0:
            raise ValueError(
                "ignore_errors() cannot come here: the dataset's length is already fixed, and with an "
                "element missing it would never end. Call it straight after the map() whose errors it "
                "should skip, before any batch() over several epochs."
            )
        arguments = inspect.signature(getattr(tf.data.Dataset, call)).bind(self, *args, **kwargs).arguments
        del arguments["self"]
        keeps_count = call in _KEEP_THE_COUNT and not self._warnings.mixes(call, arguments)
        made = getattr(self._as_plain() if keeps_count else self._build(f"{call}()"), call)(*args, **kwargs)
        warnings, build, before = self._warnings.after(call, arguments), self._build, self._plain
        plain = guarded(made, warnings.is_sharded, warnings.is_random)

        def make(why_not_resumable: str | None) -> tf.data.Dataset:
            """A child never changes its parent, so one that cannot be resumed gets a graph of its own."""
            if why_not_resumable is None or not keeps_count or (source := build(why_not_resumable)) is before:
                return plain
            again = operations.replay(call, made, arguments)(source)
            return guarded(again, warnings.is_sharded, warnings.is_random)

        return WarningDataset(make, plain.element_spec, warnings, self._chain, (*self._plain_calls, call))


def _warning(call: str) -> Callable[..., WarningDataset]:
    @functools.wraps(getattr(tf.data.Dataset, call))
    def method(self: WarningDataset, *args: Any, **kwargs: Any) -> WarningDataset:
        return self._plainly(call, *args, **kwargs)

    return method


for _call in _TRANSFORMATIONS:
    setattr(WarningDataset, _call, _warning(_call))
