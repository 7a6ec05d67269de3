import copy
import multiprocessing
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from petastorm_repeat import make_batch_reader, make_reader
from petastorm_repeat.predicates import in_pseudorandom_split
from petastorm_repeat.pytorch import ReaderDataset
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork"),
]
ROWS = 103


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("ids"), [30, 1, 40, 12, 20])


def loader_of(dataset, workers, context="fork", **options):
    options = {"batch_size": None, "multiprocessing_context": context if workers else None, **options}
    return DataLoader(dataset, num_workers=workers, **options)


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("make", [make_reader, make_batch_reader])
def test_every_loop_is_an_exact_new_epoch(url, make, workers):
    with make(url, seed=0, shuffle_rows=True) as reader:
        dataset = ReaderDataset(reader, batch_size=7)
        loader = loader_of(dataset, workers)
        next(reader), next(iter(loader))
        first, second = list(loader), list(loader)
    assert isinstance(dataset, IterableDataset)
    assert len(loader) == len(first) == 15
    assert_exact_epochs(ids_of(first + second), range(ROWS), 2)
    assert ids_of(first) != ids_of(second)


@pytest.mark.parametrize(
    ("context", "persistent"),
    [
        ("fork", True),
        pytest.param("spawn", True, marks=pytest.mark.slow),
        pytest.param("spawn", False, marks=pytest.mark.slow),
    ],
)
def test_the_order_does_not_depend_on_how_workers_start(url, tmp_path, context, persistent):
    def epochs(context, persistent):
        cache = {"cache_type": "local-disk", "cache_location": tmp_path}
        with make_reader(url, seed=0, shuffle_rows=True, **cache) as reader:
            dataset = ReaderDataset(reader, 7)
            loader = loader_of(dataset, 2, context, persistent_workers=persistent)
            orders = [ids_of(loader), ids_of(loader)]
            if persistent:
                next(iter(loader))
                dataset.set_epoch(1)
                assert ids_of(loader) == orders[1]
            return orders

    first, second = epochs(context, persistent)
    assert [first, second] == epochs("fork", False)
    assert first != second
    assert_exact_epochs(first + second, range(ROWS), 2)


def test_each_worker_has_rows_of_its_own_to_collate(url):
    def collate(rows):
        return get_worker_info().id, [int(row["id"]) for row in rows]

    with make_reader(url) as reader:
        dataset = ReaderDataset(reader)
        batches = list(loader_of(dataset, 2, batch_size=8, collate_fn=collate))
    assert len(dataset) == ROWS
    assert sorted(i for _, ids in batches for i in ids) == list(range(ROWS))
    assert [sum(len(ids) for by, ids in batches if by == worker) for worker in range(2)] == [64, 39]


def test_two_loops_at_once_and_a_reseeded_torch_stay_exact(url):
    with make_reader(url, shuffle_rows=True) as reader:
        loader = loader_of(ReaderDataset(reader, 7), 2)
        for batches in zip(*zip(loader, loader, strict=True), strict=True):
            assert_exact_epochs(ids_of(batches), range(ROWS), 1)
        for _ in range(2):
            torch.manual_seed(0)
            assert_exact_epochs(ids_of(loader), range(ROWS), 1)


@pytest.mark.parametrize(
    "options",
    [
        {"predicate": in_pseudorandom_split([0.5, 0.5], 0, "id")},
        {"cur_shard": 1, "shard_count": 3},
        {"cur_shard": 0, "shard_count": 103},
        {"cur_shard": 3, "shard_count": 4, "shard_remainder": "pad"},
        {"num_epochs": 3, "shuffle_buffer_size": 50},
    ],
)
def test_workers_together_deliver_the_readers_rows(url, options):
    with make_reader(url, seed=0, **options) as reader:
        loader = loader_of(ReaderDataset(reader, 4, shuffling_queue_capacity=20), 3)
        batches = list(loader)
        assert sorted(ids_of(batches)) == sorted(ids_of(reader))
        assert "predicate" in options or len(loader) == len(batches)


def test_a_loaded_state_is_shared_out_until_set_epoch(url):
    with make_reader(url, seed=0, shuffle_rows=True) as reader:
        seen = ids_of(islice(reader, 40))
        reader.load_state_dict(reader.state_dict())
        dataset = ReaderDataset(reader, 7)
        loader = loader_of(dataset, 2, persistent_workers=True)
        assert len(dataset) == -(-ROWS // 7)
        assert sorted(seen + ids_of(loader)) == list(range(ROWS))
        dataset.set_epoch(1)
        assert sorted(ids_of(loader)) == list(range(ROWS))


def test_a_peek_does_not_move_the_deal(url):
    options = {"seed": 0, "shard_count": 2, "reshard_each_epoch": True}
    with make_reader(url, cur_shard=0, **options) as one, make_reader(url, cur_shard=1, **options) as other:
        datasets, deals = [ReaderDataset(one, 7), ReaderDataset(other, 7)], []
        for epoch in range(3):
            for dataset in datasets:
                dataset.set_epoch(epoch)
            next(iter(datasets[0]))
            shards = [ids_of(loader_of(dataset, 2)) for dataset in datasets]
            assert sorted(shards[0] + shards[1]) == list(range(ROWS))
            deals.append(tuple(sorted(shards[0])))
        with pytest.warns(UserWarning, match="set_epoch"):
            list(datasets[0])
    assert len(set(deals)) > 1


def test_set_epoch_during_a_loop_keeps_it_exact(url):
    def start_late(worker):
        if worker == 1:
            was_set.wait()

    was_set = multiprocessing.get_context("fork").Event()
    with make_reader(url, seed=0, shuffle_rows=True) as reader:
        dataset = ReaderDataset(reader, 7)
        batches = iter(loader_of(dataset, 2, worker_init_fn=start_late))
        first = next(batches)
        dataset.set_epoch(5)
        was_set.set()
        assert_exact_epochs(ids_of([first, *batches]), range(ROWS), 1)


def test_a_copy_counts_on_its_own(url):
    with make_reader(url, shuffle_rows=True) as reader:
        dataset = ReaderDataset(reader, 7)
        first, duplicate = ids_of(dataset), copy.deepcopy(dataset)
        assert ids_of(duplicate) == ids_of(dataset) != first
        reader.set_epoch(0)
        assert ids_of(dataset) == first


def test_bad_arguments(url):
    with pytest.raises(TypeError, match="make_reader"):
        ReaderDataset(url)
    with make_reader(url) as reader, pytest.raises(ValueError, match="batch_size"):
        ReaderDataset(reader, 0)
