"""All the private members of tf.data that this package uses, and what it does without them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

# What Dataset.__init__ sets, and tf.data reads when it needs the graph.
_SET_BY_INIT = ("_variant_tensor_attr", "_graph_attr", "_options_attr")
_NEEDED = ("_functions", "_flat_structure", "_inputs", *_SET_BY_INIT)


def missing_members() -> list[str]:
    """Without these, a dataset can be neither wrapped nor replayed, and must be left plain."""
    probe = tf.data.Dataset.range(0)
    return [name for name in _NEEDED if not hasattr(probe, name)]


class DeferredDataset(tf.data.Dataset):
    """Its graph is built when it is first needed, since most links of a chain are never iterated."""

    def __init__(self, make: Callable[[], tf.data.Dataset], spec: Any):
        self._make, self._spec = make, spec
        self._plain: tf.data.Dataset | None = None
        if not tf.executing_eagerly():
            self._adopt(make())

    def __getattr__(self, name: str) -> Any:
        if name not in _SET_BY_INIT:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        self._as_plain()
        return vars(self)[name]

    @property
    def element_spec(self) -> Any:
        return self._spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._as_plain()]

    def _as_plain(self) -> tf.data.Dataset:
        if self._plain is None:
            with tf.init_scope():
                self._adopt(self._make())
        return self._plain

    def _adopt(self, plain: tf.data.Dataset) -> None:
        self._plain = plain
        super().__init__(tf.data.experimental.to_variant(plain))


class _RawDataset(tf.data.Dataset):
    def __init__(self, variant: tf.Tensor, source: tf.data.Dataset, template: tf.data.Dataset):
        self._source, self._template = source, template
        super().__init__(variant)

    @property
    def element_spec(self) -> Any:
        return self._template.element_spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._source]


def plain(dataset: tf.data.Dataset) -> tf.data.Dataset:
    return dataset._as_plain() if isinstance(dataset, DeferredDataset) else dataset


def as_version_1(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """With the methods of TensorFlow 1. Its class is private, but is what any of its sources has."""
    adapter = type(tf.compat.v1.data.Dataset.range(0))
    return adapter(dataset) if adapter.__name__ == "DatasetV1Adapter" else dataset


def apply_raw_op(
    raw_op: Callable[..., tf.Tensor], dataset: tf.data.Dataset, template: tf.data.Dataset, **attributes: Any
) -> tf.data.Dataset:
    """The result has the template's elements, and keeps its input's options."""
    variant = raw_op(
        input_dataset=tf.data.experimental.to_variant(dataset), **attributes, **template._flat_structure
    )
    return _RawDataset(variant, dataset, template)


def traced_function(dataset: tf.data.Dataset) -> Any:
    """Of the map, filter or the like that made the dataset."""
    (traced,) = dataset._functions()
    return traced.function


def called_graph(call: tf.Operation) -> tf.Graph | None:
    """Of the `tf.function` that an op calls. Without it, a row function that has one runs by row."""
    find = getattr(call.graph, "_get_function", lambda name: None)
    return getattr(find(call.get_attr("f").name), "graph", None)


def is_stateful(dataset: tf.data.Dataset) -> bool:
    definition = getattr(traced_function(dataset), "function_def", None)
    return definition is None or bool(definition.signature.is_stateful)


def map_hints(mapped: tf.data.Dataset) -> dict[str, bool]:
    """They affect only speed, and older versions have none."""
    return {
        hint: True
        for hint in ("force_synchronous", "use_unbounded_threadpool")
        if getattr(mapped, f"_{hint}", False)
    }


def options_of(dataset: tf.data.Dataset) -> tf.data.Options:
    """What `options()` returns, but with no warning inside a graph."""
    return dataset._options_attr if hasattr(dataset, "_options_attr") else dataset.options()


def inputs_of(dataset: tf.data.Dataset) -> Sequence[tf.data.Dataset]:
    return dataset._inputs() if hasattr(dataset, "_inputs") else ()


def call_of(dataset: tf.data.Dataset) -> str | None:
    """Which of a few calls made the dataset, if any of them did."""
    return "wrapper" if isinstance(dataset, DeferredDataset) else _calls_by_class().get(type(dataset))


def batch_size_of(batched: tf.data.Dataset) -> int | None:
    size = getattr(batched, "_batch_size", None)
    return None if size is None else int(size)


@functools.cache
def _calls_by_class() -> dict[type, str]:
    """Found by making the calls, so that the classes' names and places do not matter."""
    probe, same = tf.data.Dataset.range(0), tf.autograph.experimental.do_not_convert(lambda value: value)
    made = {
        "map": [probe.map(same), probe.map(same, 2)],
        "batch": [probe.batch(1), probe.batch(1, num_parallel_calls=2), probe.padded_batch(1)],
        "prefetch": [probe.prefetch(1)],
        "with_options": [probe.with_options(tf.data.Options())],
        "shuffle": [probe.shuffle(1, seed=1)],
    }
    return {type(dataset): call for call, datasets in made.items() for dataset in datasets}
