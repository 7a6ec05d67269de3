"""Our dataset as a value: a pipeline, which works on columns, and the tf.data calls that follow it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from petastorm_repeat._adapters.python import element_maker
from petastorm_repeat._adapters.tensorflow.dataset.operations import Operation
from petastorm_repeat._adapters.tensorflow.encoding.packing import Packer
from petastorm_repeat._operators.shuffle import SlidingShuffle
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.pipeline import ENDLESS, Count, Pipeline
from petastorm_repeat._runtime.runtime import Runtime

_LARGEST_COUNT = 1 << 62
_PEEK_BATCHES, _PEEK_ROWS = 8, 256


@dataclass(frozen=True)
class Chain:
    runtime: Runtime
    owner: Any  # kept alive for as long as the dataset is
    pipeline: Pipeline
    loaded: State | None = None
    operations: tuple[Operation, ...] = ()
    options: tuple[tf.data.Options, ...] = ()
    static_batch_size: int | None = None
    rows_per_element: int | None = 1  # of the source; None for its own batches
    padding: Mapping[str, Any] = field(default_factory=dict)  # arguments of the Packer
    arranger: Callable[[dict[str, Any]], Any] | None = None  # makes an element that is no named tuple
    vectorizes: bool = False
    packers: dict[tuple[bool, bool], Packer] = field(default_factory=dict)  # shared along a chain

    @classmethod
    def of(cls, runtime: Runtime, owner: Any) -> Chain:
        pipeline = runtime.pipeline
        rows = 1 if pipeline.batch is None else pipeline.batch.size
        static = rows if pipeline.operators else None
        return cls(
            runtime, owner, pipeline, runtime.clock.loaded, static_batch_size=static, rows_per_element=rows
        )

    def then(self, operation: Operation) -> Chain:
        return replace(self, operations=(*self.operations, operation))

    def with_pipeline(self, **changes: Any) -> Chain:
        return replace(self, pipeline=replace(self.pipeline, **changes))

    def has_only(self, *names: str) -> bool:
        return all(operation.name in names for operation in self.operations)

    @property
    def start(self) -> State | None:
        """The rest of an interrupted iteration, and then the whole epochs that repeat() has added."""
        rest, passes, epochs = self.loaded, self.pipeline.passes, self.runtime.pipeline.passes
        if rest is None:
            return None
        if rest.passes is None or passes is None or epochs is None:
            return replace(rest, passes=None)
        return replace(rest, passes=rest.passes + passes - epochs)

    def for_counting(self) -> Chain:
        """It has the same length, and keeps neither the reader nor the user's functions alive."""
        counts = tuple(Operation(each.name, tf.identity, each.count) for each in self.operations)
        return replace(self, owner=None, arranger=None, operations=counts)

    def next_start(self) -> State | None:
        """Of the next iteration, which must have the length that the dataset has declared. None is whole."""
        now = replace(self, loaded=self.runtime.clock.loaded_for(self.pipeline.order.parts))
        if (
            now.loaded is self.loaded
            or now.cardinality() == self.cardinality() != tf.data.UNKNOWN_CARDINALITY
        ):
            return now.start
        if now.loaded is None and self.loaded and not (self.loaded.remaining or self.loaded.passes_done):
            return None
        if now.loaded is None:
            raise ValueError(
                "This dataset was made from a loaded state, so it is only the rest of that epoch, and an "
                "earlier iteration has used that up. For whole epochs, make a new dataset, or call repeat() "
                "on this one. In Keras, resume with petastorm_repeat.callbacks.ResumeEpoch."
            )
        raise ValueError(
            "This dataset was made before the reader's state was loaded, so it has the length of a whole "
            "epoch. Make it after load_state_dict(), or call reader.reset() to discard the state."
        )

    def peek_rows(self) -> int:
        """tf.data reads ahead unseen, so an iteration counts as a peek for a few elements."""
        size = self.rows_per_element or int(self.pipeline.order.units.rows.max(initial=1))
        start = self.start or self.runtime.clock.upcoming(self.pipeline.passes)
        rows = replace(self.pipeline, batch=None).length(start) or ENDLESS
        return int(
            min(_PEEK_BATCHES * size if size > 1 else _PEEK_ROWS, max(min(rows, _LARGEST_COUNT) // 2, 1))
        )

    @property
    def spans_passes(self) -> bool:
        return self.pipeline.batch is not None and self.pipeline.batch.spans_passes

    @property
    def shuffles(self) -> list[SlidingShuffle]:
        operators = [*self.pipeline.operators, *(operation.shuffle for operation in self.operations)]
        return [operator for operator in operators if isinstance(operator, SlidingShuffle)]

    @property
    def is_unordered(self) -> bool:
        return any(options.deterministic is False for options in self.options)

    @property
    def races(self) -> bool:
        """Whether a parallel call lets timing decide the order."""
        orders = {operation.deterministic for operation in self.operations}
        return False in orders or (None in orders and self.is_unordered)

    @property
    def is_random(self) -> bool:
        return self.pipeline.order.shuffle.is_random or bool(self.shuffles) or self.races

    @property
    def is_sharded(self) -> bool:
        return self.pipeline.order.shard.count > 1 or bool(self.pipeline.order.parts)

    @property
    def is_dense(self) -> bool:
        specs = tf.nest.flatten(self.packer().specs)
        return not self.padding and all(isinstance(spec, tf.TensorSpec) for spec in specs)

    def packer(self) -> Packer:
        output, batched = self.pipeline.output, self.pipeline.batch is not None
        key = batched, bool(self.padding)
        if key not in self.packers:
            ragged = output.ragged_beside(self.padding.get("pad_value"))
            options = {"batched": batched, "ragged": ragged, **self.padding}
            self.packers[key] = Packer(output.fields, output.arrow_types, **options)
        return self.packers[key]

    def arrange(self, values: tuple) -> Any:
        output = self.pipeline.output
        if self.arranger is not None:
            return self.arranger(
                {field.name: value for field, value in zip(output.fields, values, strict=True)}
            )
        if reserved := {"_fields", "_asdict", "_make", "_replace"} & output.schema.fields.keys():
            raise ValueError(
                f"TensorFlow cannot hold the columns {sorted(reserved)} in a named tuple. Leave them out "
                "with schema_fields, or use make_parquet_dataset, whose elements are dicts."
            )
        return element_maker(output.schema, output.ngram)(values)

    def source_spec(self) -> Any:
        """The spec of the elements that the operations start from."""
        specs = self.packer().specs
        if self.static_batch_size is not None:
            specs = tf.nest.map_structure(lambda spec: _with_first_axis(spec, self.static_batch_size), specs)
        return self.arrange(specs)

    def count_after_operations(self, count: Count) -> Count:
        for operation in self.operations:
            count = operation.count(count)
        return count

    def cardinality(self) -> int:
        state = self.start or self.runtime.clock.upcoming(self.pipeline.passes)
        length = self.pipeline.length(state, self.count_after_operations)
        if length == ENDLESS:
            return tf.data.INFINITE_CARDINALITY
        return tf.data.UNKNOWN_CARDINALITY if length is None or length >= _LARGEST_COUNT else int(length)


def _with_first_axis(spec: Any, size: int | None) -> Any:
    shape = [size, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return tf.TensorSpec(shape, spec.dtype)
