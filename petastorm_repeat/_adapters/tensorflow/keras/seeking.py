"""Starts an iterator that someone else makes, such as Keras's, some elements in, without reading them."""

from __future__ import annotations

from collections.abc import Iterator

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow import private_api
from petastorm_repeat._adapters.tensorflow.dataset.chain import Chain
from petastorm_repeat._adapters.tensorflow.dataset.graph import chain_of
from petastorm_repeat._order.state import State

_KEEP_THE_ROWS = ("map", "prefetch", "batch", "padded_batch", "ragged_batch")
_ONE_TO_ONE = ("wrapper", "map", "prefetch", "with_options")


def chains_beneath(dataset: tf.data.Dataset, above: tuple = ()) -> Iterator[tuple[Chain, tuple]]:
    """Each of our chains beneath the dataset, with the datasets that lie between."""
    if (chain := chain_of(dataset)) is not None:
        yield chain, above
        return
    for each in private_api.inputs_of(dataset):
        yield from chains_beneath(each, (*above, dataset))


def has_plain_shuffle(above: tuple) -> bool:
    return any(private_api.call_of(dataset) == "shuffle" for dataset in above)


def batch_size(chain: Chain, above: tuple) -> tuple[int, bool] | None:
    """The rows in a full element, and whether one may span two passes. None if that is not known."""
    pipeline = chain.pipeline
    size = pipeline.batch.size if pipeline.batch and chain.spans_passes else chain.rows_per_element
    if size is None or not chain.has_only(*_KEEP_THE_ROWS):
        return None
    spans_passes = chain.spans_passes
    for dataset in above:
        call = private_api.call_of(dataset)
        if size == 1 and call == "batch" and (rows := private_api.batch_size_of(dataset)):
            size, spans_passes = rows, True
        elif call not in _ONE_TO_ONE:
            return None
    return size, spans_passes


def state_after(chain: Chain, above: tuple, elements: int) -> State | None:
    """The state that many elements into the next iteration, or None if only reading them would tell."""
    pipeline, length = chain.pipeline, chain.cardinality()
    size = pipeline.batch.size if pipeline.batch and chain.spans_passes else chain.rows_per_element
    if size is None or chain.loaded is not None or not chain.has_only(*_KEEP_THE_ROWS):
        return None
    # An iterator that starts late must not be read to its end, where its length is asserted.
    is_endless = length == tf.data.INFINITE_CARDINALITY
    for dataset in above:
        call = private_api.call_of(dataset)
        if is_endless and call == "batch" and (batch_size := private_api.batch_size_of(dataset)):
            elements *= batch_size
        elif call not in _ONE_TO_ONE:
            return None
    state = chain.runtime.clock.upcoming(pipeline.passes)
    pass_elements = chain.count_after_operations(pipeline.count(state)).elements
    if not pass_elements or not (is_endless or elements < length):
        return None
    pass_rows = pipeline.plan(state).rows
    if chain.spans_passes:
        number, row = divmod(elements * size, pass_rows)
    else:
        number, row = elements // pass_elements, elements % pass_elements * size
    return state.at(number, row, number * pass_rows)
