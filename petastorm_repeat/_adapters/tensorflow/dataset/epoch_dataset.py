"""The dataset that we return: it knows where its epochs end, and does what it can on columns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow import private_api
from petastorm_repeat._adapters.tensorflow.dataset import epoch_calls, fusing, operations, vectorizing
from petastorm_repeat._adapters.tensorflow.dataset.chain import Chain
from petastorm_repeat._adapters.tensorflow.dataset.graph import build
from petastorm_repeat._adapters.tensorflow.dataset.operations import Operation, method_operation
from petastorm_repeat._adapters.tensorflow.dataset.plain_dataset import (
    WHOLE_EPOCH,
    Arguments,
    PlainDataset,
    Step,
    misplaced,
)
from petastorm_repeat._adapters.tensorflow.dataset.row_functions import RowFunction
from petastorm_repeat._adapters.tensorflow.dataset.spanning_shuffle import Spacing
from petastorm_repeat._adapters.tensorflow.dataset.traits import BATCHING, Traits, flag, integer
from petastorm_repeat._operators.batch import Batch
from petastorm_repeat._runtime.pipeline import Count

_KEEP_EVERY_ROW = (*BATCHING, "interleave", "bucket_by_sequence_length")


def dataset_of(chain: Chain) -> tf.data.Dataset:
    if missing := private_api.missing_members():
        raise RuntimeError(
            f"Epochs are kept apart through members of tf.data, but TensorFlow {tf.__version__} lacks "
            f"{missing}. Upgrade petastorm_repeat. Or pass fuse=False to make_petastorm_dataset, call "
            "shuffle() before repeat(), and shard with cur_shard."
        )
    return _SpanningDataset(chain) if chain.spans_passes else EpochDataset(chain)


class EpochDataset(PlainDataset):
    """Arguments that are not constants, or not valid, go to tf.data's own method, to use or refuse."""

    def __init__(self, chain: Chain, spec: Any = None):
        spec = chain.source_spec() if spec is None else spec
        super().__init__(partial(build, chain), spec, Traits.of(chain), chain)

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
        return EpochDataset(self._chain_for("map", made).then(operation), made.element_spec)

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
        return EpochDataset(replace(self._chain, options=(*self._chain.options, options)), self._spec)

    def repeat(self, count: Any = None, name: str | None = None) -> tf.data.Dataset:
        times, passes = -1 if count is None else integer(count), self._chain.pipeline.passes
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
        chain, size = self._chain, integer(buffer_size)
        if size == tf.data.UNKNOWN_CARDINALITY:
            size = WHOLE_EPOCH
        has_open_seed = seed is not None and integer(seed) is None
        if has_open_seed and self._traits.spans_epochs and (size is None or not self._spacing()):
            raise ValueError(
                f"This shuffle() over several epochs needs a constant seed, but got {seed!r}. Pass a Python "
                "integer, or none."
            )
        if (size is not None and size < 1) or has_open_seed:
            return self._plainly("shuffle", buffer_size, seed, reshuffle_each_iteration, name)
        reshuffle = reshuffle_each_iteration is None or bool(reshuffle_each_iteration)
        operator = fusing.shuffle_operator(chain, min(size or 1, WHOLE_EPOCH), integer(seed), reshuffle)
        fused = None if size is None else fusing.shuffle(chain, operator)
        return EpochDataset(
            fused or chain.then(operations.shuffle_operation(buffer_size, operator)), self._spec
        )

    def shard(self, num_shards: Any, index: Any, name: str | None = None) -> tf.data.Dataset:
        if (fused := _shard(self._chain, num_shards, index)) is None:
            return self._plainly("shard", num_shards, index, name)
        return EpochDataset(fused, self._spec)

    def unbatch(self, name: str | None = None) -> tf.data.Dataset:
        if (fused := vectorizing.unbatch(self._chain)) is not None:
            return EpochDataset(replace(fused, rows_per_element=1), self._spec_of(fused))
        made = self._as_plain().unbatch(name)
        operation = method_operation("unbatch", self._unbatched_count(), False, name)
        chain = self._chain_for("unbatch", made).then(operation)
        return EpochDataset(replace(chain, rows_per_element=1), made.element_spec)

    def batch(
        self, batch_size: Any, drop_remainder: Any = False, *args: Any, **kwargs: Any
    ) -> tf.data.Dataset:
        size, drops = integer(batch_size) or 0, flag(drop_remainder)
        if size > 0 and drops is not None and (chain := vectorizing.batch_filtered(self._chain, size, drops)):
            spec = _with_row_axis(self._spec, size if drops else None)
            return EpochDataset(chain, spec) if chain.pipeline.passes == 1 else _SpanningDataset(chain, spec)
        return self._regroup("batch", vectorizing.batch, batch_size, drop_remainder, *args, **kwargs)

    def rebatch(
        self, batch_size: Any, drop_remainder: Any = False, name: str | None = None
    ) -> tf.data.Dataset:
        if integer(batch_size) is None:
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
        chain, size, drops = self._chain, integer(batch_size), flag(drop)
        unit = size if call == "rebatch" else chain.rows_per_element and chain.rows_per_element * (size or 1)
        fused = fuse(chain, size, drops) if fuse and size and size > 0 and drops is not None else None
        if fused is not None and not fused.spans_passes:
            return EpochDataset(replace(fused, rows_per_element=unit), self._spec_of(fused))
        # Over several epochs a batch may span two, so from here on only unbatch() finds their ends again.
        if fused is not None:
            rows = None if drops else self.unbatch() if call == "rebatch" else self
            return _SpanningDataset(fused, self._spec_of(fused), rows)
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
        made = operation.apply(self._as_plain())
        chain = self._chain_for(call, made).then(operation)
        return EpochDataset(replace(chain, rows_per_element=unit), made.element_spec)

    def _chain_for(self, call: str, made: tf.data.Dataset) -> Chain:
        why = self._chain.pipeline.why_not_resumable or self._why_rows_change(call, made)
        return self._chain.with_pipeline(why_not_resumable=why)

    def _replaying(self, step: Step) -> PlainDataset:
        operation = operations.function_operation(step.call, step.made, step.arguments)
        return EpochDataset(self._chain_for(step.call, step.made).then(operation), step.made.element_spec)

    def _spacing(self) -> Spacing | None:
        return _spacing(self._chain)

    def _with_epochs_apart(self, wanted: str) -> EpochDataset:
        return self

    def _in_each_epoch(self, call: str, arguments: Arguments, made: Any = None) -> EpochDataset:
        """Makes a call of tf.data's own anew for each epoch. If it was made before, `made` is its result."""
        apply = epoch_calls.repeatable(call, arguments, self._as_plain(), made)
        keeps_all = flag(arguments.get("drop_remainder", False)) is False and call in _KEEP_EVERY_ROW
        size = integer(arguments["batch_size"]) if keeps_all and call in BATCHING else None
        # With drops_short, no later shard() is made before it.
        drops_short = None if keeps_all else 0
        operation = Operation(call, apply, lambda count: count.batched(size, False), True, None, drops_short)
        rows = self._chain.rows_per_element
        chain = replace(self._chain.then(operation), rows_per_element=rows and rows * (size or 1))
        return EpochDataset(chain, apply(self._as_plain()).element_spec)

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


class _SpanningDataset(PlainDataset):
    """Of a chain whose batches may span epochs."""

    def __init__(self, chain: Chain, spec: Any = None, unbatched: EpochDataset | None = None):
        spec, self._unbatched = chain.source_spec() if spec is None else spec, unbatched
        super().__init__(partial(build, chain), spec, Traits.of(chain), chain)

    def unbatch(self, name: str | None = None) -> tf.data.Dataset:
        return self._plainly("unbatch", name) if self._unbatched is None else self._unbatched

    def _sharded(self, arguments: Arguments) -> PlainDataset:
        """Unless it is endless, each shard would drop a short batch of its own."""
        may_drop = self._has_full_batches and self._chain.pipeline.passes is not None
        fused = None if may_drop else _shard(self._chain, arguments["num_shards"], arguments["index"])
        return super()._sharded(arguments) if fused is None else _SpanningDataset(fused, self._spec)

    def _spacing(self) -> Spacing | None:
        batch = self._chain.pipeline.batch
        if batch is None or batch.size is None:
            return None
        rows = _spacing(replace(self._chain.with_pipeline(batch=None), operations=()))
        return rows and Spacing(rows.epoch_rows, batch.size)

    def _with_epochs_apart(self, wanted: str) -> EpochDataset:
        chain, batch = self._chain, self._chain.pipeline.batch
        if self._has_full_batches:
            raise misplaced(wanted, "batch")
        if batch is None:  # Its last operation joins what vectorized filters have left.
            *before, joining = chain.operations
            chain = replace(chain, operations=(*before, replace(joining, within_pass=True)))
        else:
            chain = replace(chain.with_pipeline(batch=Batch(batch.size)), rows_per_element=batch.size)
        return EpochDataset(chain, self._spec)

    @property
    def _has_full_batches(self) -> bool:
        return all(spec.shape[0] is not None for spec in tf.nest.flatten(self._spec))


def _shard(chain: Chain, num_shards: Any, index: Any) -> Chain | None:
    count, number = integer(num_shards), integer(index)
    if count is None or number is None or count == tf.data.experimental.SHARD_HINT:
        return None
    if not 0 <= number < count:
        raise ValueError(
            f"shard() needs num_shards of at least 1 and an index from 0 to num_shards - 1, but got "
            f"num_shards={count} and index={number}."
        )
    return fusing.shard(chain, count, number)


def _spacing(chain: Chain) -> Spacing | None:
    length = chain.with_pipeline(passes=1).cardinality() if chain.loaded is None else 0
    return Spacing(length) if length > 0 else None


def _with_row_axis(spec: Any, size: int | None) -> Any:
    return tf.nest.map_structure(lambda each: tf.TensorSpec([size, *each.shape], each.dtype), spec)
