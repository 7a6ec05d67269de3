"""Whatever has been done with a reader, what it delivers next is a slice of an exact epoch.

The variables HISTORIES and HISTORY_SEED choose how many histories are drawn, and which.
"""

import os
import sys
from itertools import islice

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

from petastorm_repeat import make_batch_reader, make_petastorm_dataset, make_reader
from petastorm_repeat.pytorch import DataLoader
from tests.histories.machine import Histories, paces, worker_counts
from tests.histories.model import cut, load
from tests.histories.ranks import Data, RankHistories
from tests.histories.setups import COLUMNS, GROUP_SIZES, READER, Consumer, read_rows, setups, tf_datasets
from tests.support.datasets import write_ids

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:reshard_each_epoch=True", "ignore:Row .* is (skipped|replaced)"),
]


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return {
        rows: write_ids(tmp_path_factory.mktemp("data"), sizes, **COLUMNS)
        for rows, sizes in GROUP_SIZES.items()
    }


def run_histories(make, count, steps):
    limits = settings(max_examples=int(os.environ.get("HISTORIES", count)), stateful_step_count=steps)
    run_state_machine_as_test(seed(int(os.environ.get("HISTORY_SEED", 0)))(make), settings=limits)


def test_any_history_of_workers_delivers_what_the_list_model_does(urls):
    run_histories(lambda: Histories(urls), 60, 20)


def test_any_history_of_ranks_delivers_one_order(tmp_path):
    data = Data(tmp_path)
    run_histories(lambda: RankHistories(data), 80, 10)


@settings(max_examples=12)
@given(setups(keeps_all=True), tf_datasets, st.integers(2, 3), paces, worker_counts)
def test_shards_of_a_dataset_resume_alone_or_together(urls, setup, consumer, count, steps, new_count):
    states, rests = [], []
    for index in range(count):
        with setup.open(urls) as reader:
            batches = iter(consumer.on(reader, (count, index)))
            taken = read_rows(islice(batches, steps[index] + 1))
            states.append(reader.state_dict(consumed=len(taken)))
            rest = read_rows(batches)
        per_epoch = (len(taken) + len(rest)) // setup.num_epochs
        rests.append(cut([None] * len(taken) + rest, [per_epoch] * setup.num_epochs))
        with setup.open(urls) as reader:
            load(reader, states[index])
            assert read_rows(consumer.on(reader, (count, index))) == rest

    epochs = [
        sorted(row for rows in parts for row in rows if row is not None) for parts in zip(*rests, strict=True)
    ]
    with setup.open(urls) as reader:
        load(reader, states)
        assert [sorted(rows) for rows in cut(read_rows(reader), list(map(len, epochs)))] == epochs

    found = []
    for index in range(new_count):
        with setup.open(urls) as reader:
            load(reader, states)
            found += read_rows(consumer.on(reader, (new_count, index)))
    assert sorted(found) == sorted(row for rows in epochs for row in rows)


def is_even(row):
    return row.id % 2 == 0


@pytest.mark.parametrize(
    "chain",
    [
        pytest.param(lambda reader: make_petastorm_dataset(reader).filter(is_even), id="filter"),
        pytest.param(lambda reader: make_petastorm_dataset(reader).skip(1), id="skip"),
        pytest.param(lambda reader: make_petastorm_dataset(reader, fuse=False), id="not fused"),
        pytest.param(
            lambda reader: make_petastorm_dataset(reader).batch(2).shuffle(5), id="shuffled batches"
        ),
        pytest.param(
            lambda reader: make_petastorm_dataset(reader).filter(is_even).shuffle(5), id="late shuffle"
        ),
    ],
)
def test_a_count_of_rows_is_refused_where_it_gives_no_place(urls, chain):
    with make_reader(urls[47]) as reader:
        elements = iter(chain(reader))
        taken = read_rows(islice(elements, 3))
        with pytest.raises(ValueError, match="consumed"):
            reader.state_dict(consumed=len(taken))


def test_the_rest_of_a_batch_that_must_be_full_is_cut_anew(urls):
    with make_batch_reader(
        urls[47], ["id"], batch_size=5, drop_final_batch=True, shuffle_row_groups=False
    ) as reader:
        assert read_rows(reader) == list(range(45))
        reader.load_state_dict(reader.state_dict(consumed=3))
        assert [batch.id.tolist() for batch in reader] == [list(range(n, n + 5)) for n in range(3, 43, 5)]


def test_a_shuffling_loaders_state_is_refused_at_another_capacity(urls):
    with make_reader(urls[47]) as reader:
        loader = DataLoader(reader, 4, shuffling_queue_capacity=12)
        next(iter(loader))
        with pytest.raises(ValueError, match=r"12.*30|30.*12"):
            load(DataLoader(reader, 4, shuffling_queue_capacity=30), loader.state_dict())


with_states = pytest.mark.parametrize("consumer", [READER, Consumer("loader", 4)], ids=["reader", "loader"])


@with_states
@pytest.mark.parametrize("num_epochs", [1, 3, sys.maxsize, None])
def test_a_state_after_a_peek_at_an_empty_shard_is_accepted(urls, consumer, num_epochs):
    def open_shard(index, count):
        options = {"num_epochs": num_epochs, "require_non_empty": False}
        return make_reader(urls[3], cur_shard=index, shard_count=count, **options)

    states, seen = [], []
    for index in range(4):
        with open_shard(index, 4) as reader:
            source = consumer.on(reader)
            seen.append(read_rows(islice(source, 1)))
            states.append(source.state_dict())
    assert not seen[3]
    with open_shard(3, 4) as reader:
        source = consumer.on(reader)
        load(source, states[3])
        assert not list(source)
    with open_shard(0, 1) as reader:
        load(consumer.on(reader), states)


@with_states
@pytest.mark.parametrize("as_floats", [False, True])
def test_a_state_of_the_most_epochs_is_accepted(urls, consumer, as_floats):
    with make_reader(urls[47], num_epochs=sys.maxsize) as reader:
        source = consumer.on(reader)
        elements = iter(source)
        read_rows(islice(elements, 15))
        state, following = source.state_dict(), read_rows(islice(elements, 60))
    with make_reader(urls[47], num_epochs=sys.maxsize) as reader:
        source = consumer.on(reader)
        load(source, state, as_floats)
        assert read_rows(islice(source, 60)) == following
