"""The function of a `map` or a `filter`, which is run on whole batches where that changes no value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow import private_api
from petastorm_repeat._adapters.tensorflow.calls import as_written
from petastorm_repeat._adapters.tensorflow.dataset.row_graphs import Finding, Rows, findings, first_reason


@dataclass(frozen=True, eq=False)
class RowFunction:
    """Nothing is worked out until it is asked for, since most datasets never ask."""

    made: tf.data.Dataset  # by the user's call
    takes: Any  # the spec of its argument
    is_filter: bool = False
    parallel_calls: Any = None
    has_row_axis: bool = False  # The user wrote it for batches.

    @cached_property
    def why_by_element(self) -> str | None:
        """None if it gives the same values on any number of rows."""
        for path, spec in _named(self.takes) + _named(self.made.element_spec):
            if not self._is_even(spec):
                return f"the shape of {path} may vary"
        if reason := first_reason(self._findings.values()):
            return reason
        if self.has_row_axis and not all(self._results):
            return "it returns a value that is not one for each row"
        try:
            self._for_batches  # noqa: B018
        except ValueError:
            return "tf.vectorized_map cannot convert it"
        return None

    @property
    def keeps_row_count(self) -> bool:
        """Of a batch. One result is proof enough, since unbatch() refuses results of unequal lengths."""
        return any(isinstance(result, Rows) for result in self._results)

    @cached_property
    def row_bytes(self) -> int:
        """The most that a row takes on its way through."""
        tensors = [tensor for op in self._traced.graph.get_operations() for tensor in op.outputs]
        of_rows = [tensor for tensor in tensors if self._findings[tensor.name]]
        return sum(self._of_one_row(each.shape).num_elements() * each.dtype.size for each in of_rows)

    def on_batches(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        if self.is_filter:
            # rebatch() cannot take an empty batch, and a pass of such batches must be seen to be empty.
            has_rows = as_written(lambda *batch: tf.shape(tf.nest.flatten(batch)[0])[0] > 0)
            return self._mapped(batches, self._kept).filter(has_rows)
        return self._mapped(batches, self._on_columns)

    def _mapped(self, dataset: tf.data.Dataset, function: Any) -> tf.data.Dataset:
        def call(*element: Any) -> Any:
            return tf.nest.pack_sequence_as(self.made.element_spec, function(tf.nest.flatten(element)))

        if self.parallel_calls is None:
            return dataset.map(as_written(call))
        return dataset.map(as_written(call), self.parallel_calls, deterministic=True)

    def _kept(self, columns: list[tf.Tensor]) -> list[tf.Tensor]:
        rows = tf.where(self._on_columns(columns)[0])[:, 0]
        return [tf.gather(column, rows) for column in columns]

    def _on_columns(self, columns: list[tf.Tensor]) -> list[tf.Tensor]:
        results = self._for_batches(*columns)
        for result, traced in zip(results, self._traced.graph.outputs, strict=True):
            result.set_shape(columns[0].shape[:1].concatenate(self._of_one_row(traced.shape)))
        return results

    @cached_property
    def _traced(self) -> Any:
        return private_api.traced_function(self.made)

    @cached_property
    def _for_batches(self) -> Any:
        def on_columns(*columns: tf.Tensor) -> Any:
            on_a_row = as_written(lambda row: self._traced(*row))
            return tf.vectorized_map(on_a_row, columns, fallback_to_while_loop=False)

        if self.has_row_axis:
            return self._traced
        specs = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in tf.nest.flatten(self.takes)]
        return tf.function(on_columns, autograph=False).get_concrete_function(*specs)

    @cached_property
    def _findings(self) -> dict[str, Finding]:
        specs = tf.nest.flatten(self.takes)
        if not all(isinstance(spec, tf.TensorSpec) for spec in specs):  # They are several tensors each.
            inputs: Sequence[Finding] = ["it takes a ragged or sparse tensor"] * len(self._traced.inputs)
        else:
            inputs = [Rows()] * len(specs)
        return findings(self._traced.graph, inputs, has_row_axis=self.has_row_axis)

    @property
    def _results(self) -> list[Finding]:
        return [self._findings[tensor.name] for tensor in self._traced.graph.outputs]

    def _is_even(self, spec: Any) -> bool:
        if not isinstance(spec, tf.TensorSpec) or (self.has_row_axis and not spec.shape.rank):
            return False
        return self._of_one_row(spec.shape).is_fully_defined()

    def _of_one_row(self, shape: tf.TensorShape) -> tf.TensorShape:
        return shape[1:] if self.has_row_axis else shape


def _named(spec: Any, name: str = "an element") -> list[tuple[str, Any]]:
    """Each tensor's spec, with the nearest name above it."""
    spec = spec._asdict() if hasattr(spec, "_asdict") else spec
    if isinstance(spec, dict):
        return [each for key, inner in spec.items() for each in _named(inner, repr(key))]
    return (
        [each for inner in spec for each in _named(inner, name)]
        if isinstance(spec, tuple)
        else [(name, spec)]
    )
