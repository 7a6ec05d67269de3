"""The dataset that we return: it knows where its epochs end, and does what it can on columns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from petastorm_repeat._adapters.tensorflow import private_api
from petastorm_repeat._adapters.tensorflow.dataset import fusing, operations, vectorizing
from petastorm_repeat._adapters.tensorflow.dataset.chain import Chain
from petastorm_repeat._adapters.tensorflow.dataset.epoch_warnings import EpochWarnings
from petastorm_repeat._adapters.tensorflow.dataset.graph import build
from petastorm_repeat._adapters.tensorflow.dataset.operations import Operation, method_operation
from petastorm_repeat._adapters.tensorflow.dataset.row_functions import RowFunction
from petastorm_repeat._adapters.tensorflow.dataset.warning_dataset import WarningDataset
from petastorm_repeat._checks import warn_caller
from petastorm_repeat._runtime.pipeline import Count

_WHOLE_EPOCH = (1 << 31) - 1


def dataset_of(chain: Chain) -> tf.data.Dataset:
    if missing := private_api.missing_members():
        warn_caller(
            f"TensorFlow {tf.__version__} lacks {missing}, so this is a plain dataset, as with fuse=False: "
            "call shuffle() before repeat(), and shard with cur_shard. Upgrade petastorm_repeat."
        )
        return build(chain, "a plain dataset")
    return _spanning(chain) if chain.spans_passes else EpochDataset(chain)


class EpochDataset(WarningDataset):
    """Arguments that are not constants, or not valid, go to tf.data's own method, to use or refuse."""

    def __init__(self, chain: Chain, spec: Any = None):
        spec = chain.source_spec() if spec is None else spec
        super().__init__(partial(build, chain), spec, _warnings(chain), chain)

    def map(
        self,
        map_func: Any,
        num_parallel_calls: Any = None,
        deterministic: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> tf.data.Dataset:
        made = self._as_plain().map(map_func, num_parallel_calls, deterministic, *args, **kwargs)
        arguments = {"num_parallel_calls": num_parallel_calls, "deterministic": deterministic}
        function = RowFunction(made, self._spec, False, num_parallel_calls, self._has_readers_batches)
        operation = replace(operations.function_operation("map", made, arguments), function=function)
        is_of_batches = self._chain.vectorizes and self._has_readers_batches
        if is_of_batches and function.keeps_row_count:
            operation = replace(operation, count=lambda count: count)
        return self._then(operation, made.element_spec)

    def filter(self, predicate: Any, name: str | None = None) -> tf.data.Dataset:
        made = self._as_plain().filter(predicate, name)
        function = (
            RowFunction(made, self._spec, is_filter=True) if self._chain.pipeline.batch is None else None
        )
        return self._then(
            replace(operations.function_operation("filter", made, {}), function=function), self._spec
        )

    def flat_map(self, map_func: Any, name: str | None = None) -> tf.data.Dataset:
        made = self._as_plain().flat_map(map_func, name)
        return self._then(operations.function_operation("flat_map", made, {}), made.element_spec)

    def ignore_errors(self, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        return self._then(
            method_operation("ignore_errors", lambda _: Count(), True, *args, **kwargs), self._spec
        )

    def prefetch(self, buffer_size: Any, name: str | None = None) -> tf.data.Dataset:
        return self._then(
            method_operation("prefetch", lambda count: count, False, buffer_size, name), self._spec
        )

    def with_options(self, options: tf.data.Options, name: str | None = None) -> tf.data.Dataset:
        tf.data.Dataset.range(0).with_options(options)  # It checks their type.
        self._warnings.after("with_options", {"options": options})
        return EpochDataset(replace(self._chain, options=(*self._chain.options, options)), self._spec)

    def repeat(self, count: Any = None, name: str | None = None) -> tf.data.Dataset:
        times, passes = -1 if count is None else _integer(count), self._chain.pipeline.passes
        if not times:
            return self._plainly("repeat", count, name)
        passes = None if times < 0 or passes is None else passes * times
        return EpochDataset(self._chain.with_pipeline(passes=passes), self._spec)

    def shuffle(
        self,
        buffer_size: Any,
        seed: Any = None,
        reshuffle_each_iteration: Any = True,
        name: str | None = None,
    ) -> tf.data.Dataset:
        chain, size = self._chain, _integer(buffer_size)
        if size == tf.data.UNKNOWN_CARDINALITY:
            size = buffer_size = _WHOLE_EPOCH
        if (size is not None and size < 1) or (seed is not None and _integer(seed) is None):
            return self._plainly("shuffle", buffer_size, seed, reshuffle_each_iteration, name)
        reshuffle = reshuffle_each_iteration is None or bool(reshuffle_each_iteration)
        operator = fusing.shuffle_operator(chain, min(size or 1, _WHOLE_EPOCH), _integer(seed), reshuffle)
        fused = None if size is None else fusing.shuffle(chain, operator)
        return EpochDataset(
            fused or chain.then(operations.shuffle_operation(buffer_size, operator)), self._spec
        )

    def shard(self, num_shards: Any, index: Any, name: str | None = None) -> tf.data.Dataset:
        count, number = _integer(num_shards), _integer(index)
        if count is None or number is None or count == tf.data.experimental.SHARD_HINT:
            return self._plainly("shard", num_shards, index, name)
        if not 0 <= number < count:
            raise ValueError(
                f"shard() needs num_shards of at least 1 and an index from 0 to num_shards - 1, but got "
                f"num_shards={count} and index={number}."
            )
        fused = fusing.shard(self._chain, count, number)
        return (
            self._plainly("shard", count, number, name) if fused is None else EpochDataset(fused, self._spec)
        )

    def unbatch(self, name: str | None = None) -> tf.data.Dataset:
        if (fused := vectorizing.unbatch(self._chain)) is not None:
            return EpochDataset(replace(fused, rows_per_element=1), self._spec_of(fused))
        spec = self._as_plain().unbatch(name).element_spec
        operation = method_operation("unbatch", self._unbatched_count(), False, name)
        return EpochDataset(replace(self._chain.then(operation), rows_per_element=1), spec)

    def batch(
        self, batch_size: Any, drop_remainder: Any = False, *args: Any, **kwargs: Any
    ) -> tf.data.Dataset:
        size, drops = _integer(batch_size) or 0, _flag(drop_remainder)
        if size > 0 and drops is not None and (chain := vectorizing.batch_filtered(self._chain, size, drops)):
            spec = _with_row_axis(self._spec, size if drops else None)
            return EpochDataset(chain, spec) if chain.pipeline.passes == 1 else _spanning(chain, spec=spec)
        return self._regroup("batch", vectorizing.batch, batch_size, drop_remainder, *args, **kwargs)

    def rebatch(
        self, batch_size: Any, drop_remainder: Any = False, name: str | None = None
    ) -> tf.data.Dataset:
        if _integer(batch_size) is None:
            # tf.distribute gives each worker its own list of sizes, and must find this call to shard rightly.
            return self._plainly("rebatch", batch_size, drop_remainder, name)
        return self._regroup("rebatch", fusing.rebatch, batch_size, drop_remainder, name)

    def ragged_batch(
        self, batch_size: Any, drop_remainder: Any = False, *args: Any, **kwargs: Any
    ) -> tf.data.Dataset:
        return self._regroup("ragged_batch", None, batch_size, drop_remainder, *args, **kwargs)

    def padded_batch(
        self,
        batch_size: Any,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: Any = False,
        name: str | None = None,
    ) -> tf.data.Dataset:
        padding = {"padded_shapes": padded_shapes, "padding_values": padding_values, "name": name}
        return self._regroup("padded_batch", None, batch_size, drop_remainder, **padding)

    def _regroup(
        self,
        call: str,
        fuse: Callable[..., Chain | None] | None,
        batch_size: Any,
        drop: Any,
        *args: Any,
        **kwargs: Any,
    ) -> tf.data.Dataset:
        chain, size, drops = self._chain, _integer(batch_size), _flag(drop)
        unit = size if call == "rebatch" else chain.rows_per_element and chain.rows_per_element * (size or 1)
        fused = fuse(chain, size, drops) if fuse and size and size > 0 and drops is not None else None
        if fused is not None and not fused.spans_passes:
            return EpochDataset(replace(fused, rows_per_element=unit), self._spec_of(fused))
        # Over several epochs a batch may span two, so from here on only unbatch() finds their ends again.
        if fused is not None:
            rows = None if drops else self.unbatch() if call == "rebatch" else self
            return _spanning(fused, rows, self._spec_of(fused))
        args, kwargs = ((drop, *args), kwargs) if args else ((), {**kwargs, "drop_remainder": drop})
        if chain.pipeline.passes != 1:
            return self._plainly(call, batch_size, *args, **kwargs)
        before = self._unbatched_count() if call == "rebatch" else lambda count: count
        operation = method_operation(
            call, lambda count: before(count).batched(size, drops), True, batch_size, *args, **kwargs
        )
        if call == "batch":
            parallel = dict(zip(("drop", "num_parallel_calls", "deterministic"), args, strict=False)) | kwargs
            if parallel.get("num_parallel_calls") is not None:
                operation = replace(operation, deterministic=parallel.get("deterministic"))
        if drops is not False:
            is_of_rows = chain.rows_per_element == 1 and chain.has_only("map", "prefetch", "shuffle")
            operation = replace(operation, drops_short=(size or 0) if is_of_rows else 0)
        spec = operation.apply(self._as_plain()).element_spec
        return EpochDataset(replace(chain.then(operation), rows_per_element=unit), spec)

    @property
    def _has_readers_batches(self) -> bool:
        return self._chain.pipeline.batch is not None and self._chain.has_only("map", "prefetch")

    def _spec_of(self, regrouped: Chain) -> Any:
        """Of the chain that has these elements in batches, or their rows. None if they are the reader's."""
        if not regrouped.operations:
            return None
        if regrouped.pipeline.batch is None:
            return tf.nest.map_structure(lambda each: tf.TensorSpec(each.shape[1:], each.dtype), self._spec)
        return _with_row_axis(self._spec, regrouped.static_batch_size)

    def _then(self, operation: Operation, spec: Any) -> tf.data.Dataset:
        return EpochDataset(self._chain.then(operation), spec)

    def _unbatched_count(self) -> Callable[[Count], Count]:
        shapes = [getattr(spec, "shape", tf.TensorShape(None)) for spec in tf.nest.flatten(self._spec)]
        size = next((shape[0] for shape in shapes if shape.rank and shape[0] is not None), None)
        if size is None:
            return lambda count: Count(count.rows)
        return lambda count: Count(None if count.elements is None else count.elements * size)


def _spanning(chain: Chain, unbatched: WarningDataset | None = None, spec: Any = None) -> WarningDataset:
    """The dataset of a chain whose batches may span epochs."""
    spec = chain.source_spec() if spec is None else spec
    return WarningDataset(partial(build, chain), spec, _warnings(chain), chain, unbatched=unbatched)


def _with_row_axis(spec: Any, size: int | None) -> Any:
    return tf.nest.map_structure(lambda each: tf.TensorSpec([size, *each.shape], each.dtype), spec)


def _warnings(chain: Chain) -> EpochWarnings:
    varies = chain.pipeline.order.shuffle.is_random or any(shuffle.reshuffle for shuffle in chain.shuffles)
    is_unordered = any(options.deterministic is False for options in chain.options)
    return EpochWarnings(chain.pipeline.passes != 1, chain.is_random, varies, chain.is_sharded, is_unordered)


def _constant(value: Any) -> np.ndarray:
    return np.asarray(tf.get_static_value(value) if tf.is_tensor(value) else value)


def _integer(value: Any) -> int | None:
    constant = _constant(value)
    return int(constant) if constant.ndim == 0 and constant.dtype.kind in "iu" else None


def _flag(value: Any) -> bool | None:
    constant = _constant(value)
    return bool(constant) if constant.ndim == 0 and constant.dtype.kind == "b" else None
