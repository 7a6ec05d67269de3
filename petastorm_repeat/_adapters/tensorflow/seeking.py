"""Starts an iterator that someone else makes, such as Keras's, some elements in, without reading them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow.feed import UNSTARTED, Bookmark, Feed
from petastorm_repeat._adapters.tensorflow.pipeline import Pipeline
from petastorm_repeat._engine.recipe import Position
from petastorm_repeat._engine.source import Source

_KEEP_THE_ROWS = ("map", "prefetch", "batch", "padded_batch", "ragged_batch")
_ONE_TO_ONE = ("WatchedDataset", "_MapDataset", "_ParallelMapDataset", "_PrefetchDataset", "_OptionsDataset")

_starts: weakref.WeakKeyDictionary[Source, Position] = weakref.WeakKeyDictionary()


def sources_of(dataset: tf.data.Dataset, above: tuple[str, ...] = ()) -> Iterator[tuple[Pipeline, tuple]]:
    """Each of our pipelines beneath the dataset, with the class names of the datasets that lie between."""
    pipeline = vars(dataset).get("_pipeline") or vars(dataset).get("_petastorm_repeat_pipeline")
    if isinstance(pipeline, Pipeline):
        yield pipeline, above
        return
    for each in dataset._inputs():
        yield from sources_of(each, (*above, type(dataset).__name__))


def position_after(pipeline: Pipeline, above: tuple[str, ...], elements: int) -> Position | None:
    """None where only reading the elements would tell."""
    recipe = pipeline.recipe
    unit = recipe.batch_size if recipe.spans_passes else pipeline.shard_unit
    is_simple = pipeline.has_only(*_KEEP_THE_ROWS) and all(name in _ONE_TO_ONE for name in above)
    if not is_simple or unit is None or pipeline.resumed is not None:
        return None
    length = pipeline.cardinality()
    # An iterator that starts late cannot be read to its end, since its length is asserted.
    if length != tf.data.INFINITE_CARDINALITY and elements >= length:
        return None
    count = pipeline._count(pipeline.source.counter.upcoming(1), 0)
    if not count.elements or not count.rows:
        return None
    if recipe.spans_passes:
        number, rows = divmod(elements * unit, count.rows)
    else:
        number, batches = divmod(elements, count.elements)
        rows = batches * unit
    return Position(number, rows, number * count.rows)


def start_next_iterator(source: Source, position: Position | None) -> None:
    if position is None:
        _starts.pop(source, None)
    else:
        _starts[source] = position


def seeking(feed: Feed, source: Source, read: Callable[[bytes], Any]) -> Callable[[bytes], Any]:
    """`read`, which is one of the feed's ways to read, after `start_next_iterator`."""

    def read_from_start(mark: bytes) -> Any:
        start = _starts.get(source)
        if start is None:
            return read(mark)
        bookmark: Bookmark = feed._bookmark(mark)
        if mark != UNSTARTED and bookmark.position.number < start.number:
            return feed._nothing()  # Passes are opened one by one, and this one is over.
        start_next_iterator(source, None)
        return read(bookmark._replace(position=start).encode())

    return read_from_start
