import json
import threading
import tracemalloc
from itertools import islice

import numpy as np
import pytest
import torch

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader
from petastorm_repeat.ngram import NGram
from petastorm_repeat.predicates import in_lambda
from petastorm_repeat.pytorch import BatchedDataLoader, DataLoader, decimal_friendly_collate
from petastorm_repeat.test_util.reader_mock import ReaderMock, schema_data_generator_example
from petastorm_repeat.weighted_sampling_reader import WeightedSamplingReader
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids
from tests.support.resuming import assert_resumes_everywhere, through_json

ROWS = 23


def collating_loader(reader, batch_size, **options):
    return DataLoader(reader, batch_size, lambda rows: decimal_friendly_collate(rows), **options)


def transforming_loader(reader, batch_size, **options):
    return BatchedDataLoader(reader, batch_size, lambda column: torch.as_tensor(column), **options)


each_loader = pytest.mark.parametrize(
    "loader_of", [DataLoader, BatchedDataLoader, collating_loader, transforming_loader]
)
each_reader = pytest.mark.parametrize("make", [make_reader, make_batch_reader])


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("ids"), [5, 1, 7, 4, 6], x=lambda i: [i, -i])


@pytest.mark.slow
@each_loader
@each_reader
@pytest.mark.parametrize("capacity", [0, 1, 10, 1000])
def test_every_loop_is_whole_and_in_a_new_order(url, loader_of, make, capacity):
    with loader_of(make(url, seed=0, num_epochs=2), 4, shuffling_queue_capacity=capacity) as loader:
        next(iter(loader))
        loops = [list(loader) for _ in range(2)]
        assert len(loader) == 12
    for batches in loops:
        assert [len(batch["id"]) for batch in batches] == [4] * 11 + [2]
        assert all(torch.equal(batch["x"][:, 1], -batch["id"]) for batch in batches)
        assert_exact_epochs(ids_of(batches), range(ROWS), 2)
    assert ids_of(loops[0]) != ids_of(loops[1])
    assert loader.reader.stopped


@each_loader
def test_a_short_batch_is_not_carried_into_the_next_loop(tmp_path, loader_of):
    with loader_of(make_reader(write_ids(tmp_path, [10])), 32) as loader:
        assert [[batch["id"].tolist() for batch in loader] for _ in range(10)] == [[list(range(10))]] * 10


def test_loops_are_independent_of_each_other_and_of_the_reader(url):
    with DataLoader(make_reader(url, shuffle_row_groups=False), 4) as loader:
        assert ids_of(islice(loader, 2)) == ids_of(islice(loader, 2)) == list(range(8))
        one, other = zip(*zip(loader, loader, strict=True), strict=True)
        assert ids_of(one) == ids_of(other) == ids_of(loader.reader) == list(range(ROWS))


def test_the_readers_seed_fixes_the_shuffle(url):
    def order(seed, **options):
        reader = make_batch_reader(url, seed=seed, shuffle_row_groups=False, **options)
        with DataLoader(reader, 4, shuffling_queue_capacity=ROWS) as loader:
            return ids_of(loader)

    assert order(0) == order(0, reader_pool_type="dummy") != order(1)
    assert order(0) != list(range(ROWS))


def test_a_huge_capacity_costs_no_memory(url):
    with DataLoader(make_reader(url), 4, shuffling_queue_capacity=10**8) as loader:
        tracemalloc.start()
        ids = ids_of(loader)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert sorted(ids) == list(range(ROWS))
    assert peak < 2**23


@pytest.mark.parametrize("options", [{"num_epochs": None}, {"predicate": in_lambda(["id"], lambda i: i < 9)}])
def test_an_unknown_length_is_never_guessed(url, options):
    with DataLoader(make_reader(url, **options), 4) as loader:
        with pytest.raises(TypeError, match="not known"):
            len(loader)
        assert loader
        assert len(ids_of(islice(loader, 2))) == 8


@pytest.mark.slow
@each_loader
@pytest.mark.parametrize("capacity", [0, 9])
def test_resumes_at_every_batch(url, loader_of, capacity):
    def opened():
        reader = make_batch_reader(url, seed=3, shuffle_rows=True, num_epochs=2, reader_pool_type="dummy")
        return loader_of(reader, 5, shuffling_queue_capacity=capacity)

    with opened() as loader:
        states, batches = [loader.state_dict()], []
        for batch in loader:
            batches.append(batch)
            states.append(loader.state_dict())
        ended, following = loader.state_dict(), ids_of(loader)
    for done, state in enumerate(states):
        with opened() as loader:
            loader.load_state_dict(json.loads(json.dumps(state)))
            assert (len(loader), loader.batches_left) == (len(batches), len(batches) - done)
            if done < len(batches) - 1:
                next(iter(loader))
            assert ids_of(iter(loader)) == ids_of(batches[done:])
            assert ids_of(loader) == following
    with opened() as loader:
        loader.load_state_dict(ended)
        assert ids_of(loader) == following


def test_a_state_behind_a_consumer_that_reads_ahead(url):
    with DataLoader(make_reader(url, shuffle_rows=True), 4) as loader:
        ahead = ids_of(islice(loader, 4))
        state = loader.state_dict(consumed=8)
    with DataLoader(make_reader(url, shuffle_rows=True), 4) as loader:
        loader.load_state_dict(state)
        rest = ids_of(loader)
    assert rest[:8] == ahead[8:]
    assert sorted(ahead[:8] + rest) == list(range(ROWS))


def test_a_state_of_another_shuffle_is_refused(url):
    with make_reader(url, seed=0) as reader:
        state = DataLoader(reader, 4, shuffling_queue_capacity=9).state_dict()
        with pytest.raises(ValueError, match="shuffle_buffer_size"):
            DataLoader(reader, 4).load_state_dict(state)


@each_loader
def test_ngrams(url, loader_of):
    ngram = NGram({-1: ["id"], 1: ["id", "x"]}, 1, "id", span_row_groups=False)
    with loader_of(make_reader(url, ngram, shuffle_row_groups=False), 100) as loader:
        (batch,) = loader
    assert {step: list(row) for step, row in batch.items()} == {-1: ["id"], 0: [], 1: ["id", "x"]}
    assert batch[-1]["id"].tolist() == [0, 1, 2, 6, 7, 8, 9, 10, 13, 14, 17, 18, 19, 20]
    assert torch.equal(batch[1]["x"][:, 0], batch[-1]["id"] + 2)


def test_user_functions_run_in_the_loops_thread_and_can_be_replaced(url):
    with DataLoader(make_reader(url), 20) as loader:
        loader.collate_fn, loader.batch_size = lambda rows: (threading.get_ident(), len(rows)), 15
        assert len(loader) == 2
        assert list(loader) == [(threading.get_ident(), 15), (threading.get_ident(), 8)]


def test_a_loop_after_an_error_is_whole(url):
    faults = [KeyError("once")]

    def transform(row):
        if row["id"] == 13 and faults:
            raise faults.pop()
        return row

    with DataLoader(make_reader(url, transform_spec=TransformSpec(transform)), 4) as loader:
        with pytest.raises(KeyError):
            list(loader)
        assert sorted(ids_of(loader)) == list(range(ROWS))
    with pytest.raises(RuntimeError, match="stopped"):
        list(loader)


@pytest.mark.slow
@each_loader
@each_reader
@pytest.mark.parametrize("capacity", [0, 10])
def test_a_mixture_gives_whole_loops(url, loader_of, make, capacity):
    def opened():
        halves = [make(url, seed=0, cur_shard=i, shard_count=2) for i in range(2)]
        mixture = WeightedSamplingReader(halves, [1, 3], until_all_exhausted=True)
        return loader_of(mixture, 4, shuffling_queue_capacity=capacity)

    with opened() as loader, opened() as twin:
        assert ids_of(islice(loader, 1)) == ids_of(islice(twin, 1))
        first, second = list(loader), list(loader)
    assert [len(batch["x"]) for batch in first] == [4] * 5 + [3]
    assert_exact_epochs(ids_of(first + second), range(ROWS), 2)
    assert ids_of(first) != ids_of(second)


def test_what_a_sequential_reader_cannot_do_is_refused(url):
    with make_reader(url) as reader:
        loader = DataLoader(ReaderMock(reader.schema, schema_data_generator_example), 3)
    older = iter(loader)
    assert np.array_equal(next(older)["x"], np.zeros((3, 10)))
    next(iter(loader))
    with pytest.raises(RuntimeError, match="one loop at a time"):
        next(older)
    with pytest.raises(NotImplementedError, match="no state"):
        loader.state_dict()


@pytest.mark.parametrize(
    "options", [{"batch_size": 0}, {"batch_size": 2.5}, {"shuffling_queue_capacity": -1}, {"collate_fn": 3}]
)
def test_bad_arguments(url, options):
    with make_reader(url) as reader, pytest.raises(ValueError, match=next(iter(options))):
        DataLoader(reader, **options)


def test_a_path_is_not_a_reader(url):
    with pytest.raises(TypeError, match="make_reader"):
        DataLoader(url)


@each_loader
def test_padding_is_a_boolean_mask(url, loader_of):
    with loader_of(make_reader(url, cur_shard=1, shard_count=2, shard_remainder="pad"), 12) as loader:
        (batch,) = loader
    assert batch["is_padding"].dtype == torch.bool
    assert sorted(batch["id"][~batch["is_padding"]].tolist()) == list(range(12, 23))


@each_reader
def test_an_unseeded_loader_resumes_everywhere(url, make):
    def opened(state=None):
        loader = DataLoader(make(url, shuffle_rows=True, reader_pool_type="dummy"), 4)
        if state is not None:
            loader.load_state_dict(through_json(state))
        return loader

    loader = opened()
    assert_resumes_everywhere(
        lambda: (iter(loader), loader.state_dict), opened, lambda batch: ids_of([batch])
    )
