"""Random chains of calls give what tf.data's own give."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from petastorm_repeat import make_batch_reader, make_petastorm_dataset, make_reader
from petastorm_repeat.predicates import in_lambda
from tests.support.datasets import write_ids

pytestmark = pytest.mark.slow

sizes = st.integers(1, 12)
calls = st.one_of(
    st.tuples(st.sampled_from(["batch", "rebatch"]), sizes, st.booleans()),
    st.tuples(st.sampled_from(["shuffle", "prefetch"]), sizes),
    st.tuples(st.just("repeat"), st.integers(1, 3)),
    st.tuples(st.sampled_from(["unbatch", "unbatch", "map", "filter"])),
)
readers = st.sampled_from(
    [
        (make_reader, {}),
        (make_reader, {"num_epochs": 2}),
        (make_reader, {"predicate": in_lambda(["id"], lambda value: value % 4 > 0)}),
        (make_batch_reader, {}),
        (make_batch_reader, {"num_epochs": 2, "batch_size": 4}),
        (make_batch_reader, {"batch_size": 6, "drop_final_batch": True}),
    ]
)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("data"), [7, 1, 11, 4], text=str, pair=lambda i: [i, -i])


def swap(row):
    return row._replace(pair=tf.reverse(row.pair, [-1]))


def not_thirds(row):
    return row.id % 3 > 0


def apply(dataset, chain, spans_epochs):
    """Calls are left out where they are not valid, or where chance would decide which rows remain."""
    is_shuffled = is_order_uneven = has_dropped = False
    for name, *arguments in chain:
        rank = dataset.element_spec.id.shape.rank
        if (name in ("unbatch", "rebatch") and rank != 1) or (name in ("batch", "filter") and rank):
            continue
        if name in ("batch", "rebatch"):
            arguments[1] &= not is_shuffled
            has_dropped |= arguments[1]
        if name == "shuffle" and has_dropped and spans_epochs:  # It may be refused.
            continue
        is_shuffled |= name == "shuffle"
        is_order_uneven |= name == "shuffle" and rank == 1
        dataset = getattr(dataset, name)(*{"map": [swap], "filter": [not_thirds]}.get(name, arguments))
    return dataset, is_shuffled, is_order_uneven


def contents(dataset):
    elements = list(dataset.as_numpy_iterator())
    rows = [
        (int(number), text, tuple(pair))
        for e in elements
        for number, text, pair in zip(
            np.ravel(e.id), np.ravel(e.text), np.reshape(e.pair, (-1, 2)), strict=True
        )
    ]
    return rows, [np.shape(element.id) for element in elements]


@settings(max_examples=90, phases=[Phase.generate])  # Shrinking would take minutes.
@given(readers, st.lists(calls, min_size=1, max_size=6))
def test_fusing_changes_no_row_batch_size_or_spec(url, reader, chain):
    make, options = reader
    spans_epochs = "num_epochs" in options or any(call[0] == "repeat" for call in chain)
    with make(url, shuffle_row_groups=False, seed=0, **options) as opened:
        fused, is_shuffled, is_order_uneven = apply(make_petastorm_dataset(opened), chain, spans_epochs)
        plain, *_ = apply(make_petastorm_dataset(opened, fuse=False), chain, spans_epochs)
        (rows, shapes), (plain_rows, plain_shapes) = contents(fused), contents(plain)
    assert fused.element_spec == plain.element_spec
    assert sorted(rows) == sorted(plain_rows) if is_shuffled else rows == plain_rows
    assert fused.cardinality() in (len(shapes), tf.data.UNKNOWN_CARDINALITY)
    if is_shuffled and spans_epochs and len(shapes) > len(plain_shapes):
        return  # For the shuffle's sake, each epoch ends in a batch of its own.
    assert sorted(shapes) == sorted(plain_shapes) if is_order_uneven else shapes == plain_shapes
    assert plain.cardinality() in (fused.cardinality(), tf.data.UNKNOWN_CARDINALITY)
