"""Any chain of tf.data's calls that works with `fuse=False` is exact without it, or is refused."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from petastorm_repeat import make_batch_reader, make_petastorm_dataset, make_reader
from tests.histories.calls import (
    CALLS,
    KNOWN,
    NOT_TRANSFORMATIONS,
    SHARDS,
    Effect,
    Worker,
    flat_ids,
    id_tensor,
)
from tests.support.datasets import assert_exact_epochs, write_ids

pytestmark = pytest.mark.slow


class Source(NamedTuple):
    kind: str = "rows"
    num_epochs: int = 1
    is_shuffled: bool = False

    def open(self, url):
        options = {"shuffle_row_groups": self.is_shuffled, "shuffle_rows": self.is_shuffled}
        if self.kind == "batches":
            options["batch_size"] = 4
        make = make_reader if self.kind == "rows" else make_batch_reader
        return make(url, num_epochs=self.num_epochs, seed=0, reader_pool_type="dummy", **options)


@dataclass
class Promise:
    """What is known of a chain's result, call by call."""

    epochs: int | None  # None if they are not whole, or not seen
    is_shuffled: bool  # The order differs between iterations.
    same_elements: bool = True  # as with fuse=False
    same_rows: bool = True  # as with fuse=False, in any order, over all shards
    is_cut: bool = False
    is_racy: bool = False
    is_seen: bool = True
    is_sharded: bool = False

    def admits(self, call, is_batch):
        if call.method == "shard":
            return not self.is_sharded
        if call.method == "padded_batch":  # Its zeros would pass for ids.
            return not is_batch
        return not (call.effect & Effect.STACKS and is_batch and not self.same_elements)

    def add(self, call, is_batch, is_first):
        effect = call.effect | (Effect.CUTS if call.method == "filter" and is_batch else Effect.NONE)
        if effect & Effect.SAMPLES or (effect & Effect.CUTS and not self.same_elements):
            self.same_elements = self.same_rows = False
        if effect & Effect.DOUBLES and self.is_cut and self.is_shuffled:
            self.same_elements = self.same_rows = False  # How many epochs a cut pass uses up is left open.
        if call.method == "shard":
            self.same_rows &= not self.is_racy and not (self.is_cut and self.is_shuffled)
            self.same_elements, self.is_sharded = False, True
        if call.method == "unique":
            self.same_rows &= not self.is_sharded
        if effect & (Effect.CUTS | Effect.SAMPLES | Effect.HIDES) or call.method == "unique":
            self.epochs = None
        if call.method == "shard" and not is_first:  # It may be tf.data's own, which deals each epoch anew.
            self.epochs = None
        if effect & Effect.DOUBLES and self.epochs:
            self.epochs *= 2
        self.same_elements &= not effect & Effect.REORDERS
        self.is_cut |= bool(effect & Effect.CUTS)
        self.is_racy |= bool(effect & Effect.RACES)
        self.is_seen &= not effect & Effect.HIDES
        self.is_shuffled |= call.label in ("shuffle", "apply of a shuffle")
        self.is_shuffled &= call.method not in ("cache", "snapshot") or self.is_cut


class Result(NamedTuple):
    spec: object
    cardinality: int
    elements: list
    rows: list


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("chains") / "data", [7, 1, 11, 4], text=str)


def worker_at(url, index=0):
    return Worker(index, str(Path(url).parent))


def plain_values(part):
    if isinstance(part, tf.SparseTensor):
        return part.indices.numpy().tolist(), part.values.numpy().tolist()
    return part.to_list() if isinstance(part, tf.RaggedTensor) else np.asarray(part).tolist()


def build(dataset, chain, worker):
    for call in chain:
        dataset = call.function(dataset, worker)
    return dataset


def run(url, source, chain, *, fuse, index=0, epoch=0):
    with source.open(url) as reader:
        reader.set_epoch(epoch)
        dataset = build(make_petastorm_dataset(reader, fuse=fuse), chain, worker_at(url, index))
        cardinality, elements = int(dataset.cardinality()), list(iter(dataset))
    values = [[plain_values(part) for part in tf.nest.flatten(element)] for element in elements]
    rows = [row for element in elements for row in flat_ids(element).numpy().tolist()]
    return Result(dataset.element_spec, cardinality, values, rows)


def valid_part(url, source, drawn):
    """The calls that tf.data accepts where they stand, and what they promise."""
    chain, promise = [], Promise(source.num_epochs, source.is_shuffled)
    with source.open(url) as reader:
        dataset = make_petastorm_dataset(reader, fuse=False)
        for call in drawn:
            is_batch = id_tensor(dataset.element_spec).shape.rank != 0
            if not promise.admits(call, is_batch):
                continue
            try:
                dataset = build(dataset, [call], worker_at(url))
            except (TypeError, ValueError, tf.errors.OpError):
                continue
            promise.add(call, is_batch, is_first=not chain)
            chain.append(call)
    return chain, promise


def may_refuse(chain, error):
    """Whether the error names a call that can break an epoch, and the dataset can be plain by then."""
    method = str(error).partition("() cannot ")[0]
    places = [number for number, call in enumerate(chain) if method in call.label]
    can_break = method in ("shard", "ignore_errors") or any(chain[n].effect & Effect.REORDERS for n in places)
    before = chain[: max(places, default=0)]
    is_plain = any(
        call not in KNOWN or call.effect & Effect.STACKS or call.method == "shard" for call in before
    )
    return can_break and (is_plain or method == "snapshot")


def check(url, source, drawn):
    """Returns False if the chain does not run with fuse=False."""
    chain, promise = valid_part(url, source, drawn)
    indices = range(SHARDS if promise.is_sharded else 1)
    try:
        plain = [run(url, source, chain, fuse=False, index=index) for index in indices]
    except tf.errors.OpError:
        return False
    # Workers may be in different epochs, after a peek. That must not matter to a shard.
    apart = promise.is_seen and not promise.is_cut
    try:
        fused = [run(url, source, chain, fuse=True, index=index, epoch=index * apart) for index in indices]
    except ValueError as error:
        if may_refuse(chain, error):
            return True
        raise

    for ours, theirs in zip(fused, plain, strict=True):
        assert ours.spec == theirs.spec
        assert ours.cardinality in (len(ours.elements), tf.data.UNKNOWN_CARDINALITY)
        # For ignore_errors(), each epoch ends in a batch of its own.
        if promise.same_elements and CALLS["ignore_errors"] not in chain:
            assert ours.elements == theirs.elements
        if promise.epochs:
            assert_exact_epochs(ours.rows, ours.rows[: len(ours.rows) // promise.epochs], promise.epochs)
    if promise.same_rows:
        ours, theirs = (
            Counter(row for result in results for row in result.rows) for results in (fused, plain)
        )
        assert ours == theirs
    return True


def test_every_public_method_is_drawn_or_is_no_transformation():
    public = {name for name in dir(tf.data.Dataset) if not name.startswith("_")}
    assert public - NOT_TRANSFORMATIONS == {call.method for call in CALLS.values()}


sources = st.builds(Source, st.sampled_from(["rows", "groups", "batches"]), st.integers(1, 2), st.booleans())
calls = st.sampled_from(KNOWN) | st.sampled_from(list(CALLS.values()))


@settings(max_examples=90, phases=[Phase.generate])  # Shrinking would take minutes.
@given(sources, st.lists(calls, min_size=1, max_size=5))
def test_any_chain_is_exact_or_refused(url, source, chain):
    assume(check(url, source, chain))


@pytest.mark.parametrize("label", CALLS)
def test_any_call_follows_enumerate(url, label):
    batch = [CALLS["batch"]] if CALLS[label].method in ("unbatch", "rebatch") else []
    assert check(url, Source(), [CALLS["enumerate"], *batch, CALLS[label]])


@pytest.mark.parametrize("label", [label for label, call in CALLS.items() if call.effect & Effect.REORDERS])
def test_a_call_that_reorders_is_exact_behind_batches_that_span_epochs(url, label):
    unbatch = [CALLS["unbatch"]] if CALLS[label].effect & Effect.STACKS else []
    assert check(url, Source(num_epochs=2), [CALLS["map"], CALLS["batch"], *unbatch, CALLS[label]])
