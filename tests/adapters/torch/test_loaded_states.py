"""A loaded state, a dropped batch or an endless reader, where it meets a loader or its workers."""

from itertools import islice

import pytest
import torch

from petastorm_repeat import make_batch_reader, make_reader
from petastorm_repeat.predicates import in_lambda
from petastorm_repeat.pytorch import BatchedDataLoader, DataLoader, ReaderDataset
from petastorm_repeat.weighted_sampling_reader import WeightedSamplingReader
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids

ROWS = list(range(103))


@pytest.fixture
def url(tmp_path):
    return write_ids(tmp_path / "data", [10] * 10 + [3])


def after(url, rows, **options):
    with make_reader(url, **options) as reader:
        return ids_of(islice(reader, rows)), reader.state_dict()


def with_workers(dataset, count, **options):
    return torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=count, **options)


@pytest.mark.parametrize("kind", [DataLoader, BatchedDataLoader])
def test_a_new_loader_for_each_epoch_is_whole_once_the_rest_is_delivered(url, kind):
    head, state = after(url, 80)
    with make_reader(url) as reader:
        first = kind(reader, 10)
        first.load_state_dict(state)
        assert sorted(head + ids_of(first)) == ROWS
        assert [sorted(ids_of(kind(reader, size))) for size in (10, 10, 7)] == [ROWS] * 3
        first.batch_size = 9
        assert (len(first), sorted(ids_of(first))) == (12, ROWS)


def test_a_trainer_that_stops_at_the_length_has_finished_the_rest(url):
    with make_reader(url) as reader:
        loader = DataLoader(reader, 10)
        loader.load_state_dict(after(url, 80)[1])
        next(iter(loader))
        assert [len(ids_of(islice(loader, len(loader)))) for _ in range(3)] == [23, 103, 103]


@pytest.mark.parametrize(("count", "persists"), [(0, False), (2, False), (2, True)])
def test_workers_deliver_a_loaded_rest_once(url, count, persists):
    head, state = after(url, 80)
    with make_reader(url) as reader:
        reader.load_state_dict(state)
        loader = with_workers(ReaderDataset(reader, 5), count, persistent_workers=persists)
        assert len(loader) == 21
        assert sorted(head + ids_of(loader)) == ROWS
        assert (len(loader), sorted(ids_of(loader)), sorted(ids_of(DataLoader(reader)))) == (21, ROWS, ROWS)


def test_workers_that_began_before_a_load_say_so(url):
    with make_reader(url) as reader:
        loader = with_workers(ReaderDataset(reader, 5), 2, persistent_workers=True)
        list(loader)
        reader.load_state_dict(after(url, 80)[1])
        with pytest.raises(RuntimeError, match="Make a new torch DataLoader"):
            list(loader)


def test_a_count_of_rows_is_refused_behind_worker_processes(url):
    with make_reader(url) as reader:
        list(islice(with_workers(ReaderDataset(reader, 10), 2), 4))
        with pytest.raises(ValueError, match="worker processes"):
            reader.state_dict(consumed=40)


def test_a_count_of_rows_is_exact_with_no_workers(url):
    with make_reader(url, shuffle_rows=True) as reader, make_reader(url, shuffle_rows=True) as other:
        whole = ids_of(with_workers(ReaderDataset(reader, 10, shuffling_queue_capacity=30), 0))
        other.load_state_dict(reader.state_dict(consumed=40))
        assert ids_of(other) == whole[40:]


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 2, 3])
@pytest.mark.parametrize("batch_size", [None, 4, 10])
def test_workers_drop_one_short_batch_between_them(url, count, batch_size):
    with make_batch_reader(url, batch_size=10, drop_final_batch=True) as reader:
        loader = with_workers(ReaderDataset(reader, batch_size), count)
        batches = list(loader)
        assert len(batches) == len(loader)
    assert len(set(ids_of(batches))) == len(ids_of(batches)) == 100


@pytest.mark.slow
@pytest.mark.parametrize("shuffles", [False, True])
def test_an_endless_reader_stays_endless_where_a_worker_has_no_rows(url, shuffles):
    options = {"predicate": in_lambda(["id"], lambda value: value < 5), "shuffle_row_groups": shuffles}
    with make_reader(url, num_epochs=None, seed=0, **options) as reader:
        ids = ids_of(islice(with_workers(ReaderDataset(reader), 2), 300))
    assert len(ids) == 300
    assert set(ids) == set(range(5))


def test_a_mixture_goes_on_from_its_readers_states(url, tmp_path):
    (first_head, first), (second_head, second) = after(url, 80), after(url, 100)
    readers = [make_reader(url), make_reader(url)]
    for reader, state in zip(readers, [first, second], strict=True):
        reader.load_state_dict(state)
    loader = DataLoader(WeightedSamplingReader(readers, [1, 1], until_all_exhausted=True), 8)
    assert sorted(first_head + second_head + ids_of(loader)) == sorted(ROWS * 2)
    assert sorted(ids_of(loader)) == sorted(ROWS * 2)


def test_a_reader_that_a_loader_reads_through_a_mixture_has_no_state(url):
    readers = [make_reader(url), make_reader(url)]
    mixture = WeightedSamplingReader(readers, [1, 1])
    next(iter(DataLoader(mixture, 8)))
    with pytest.raises(ValueError, match="ahead of your loop"):
        readers[0].state_dict()
    mixture.reset()
    head = ids_of(islice(mixture, 9))
    states = [reader.state_dict() for reader in readers]
    for reader, state in zip(readers, states, strict=True):
        reader.load_state_dict(state)
    assert sorted(head + ids_of(readers[0]) + ids_of(readers[1])) == sorted(ROWS * 2)


def test_a_mixture_keeps_its_readers_ragged_fields(tmp_path):
    url = write_ids(tmp_path, [4], tokens=lambda i: [i] * (i + 1))
    readers = [make_reader(url, ragged_fields=["tokens"]) for _ in range(2)]
    (batch,) = DataLoader(WeightedSamplingReader(readers, [1, 1], until_all_exhausted=True), 8)
    assert [cell.tolist() for cell in batch["tokens"]] == [[i] * (i + 1) for i in batch["id"].tolist()]


class LikePetastorms:
    """It refuses to reset before its end. PyTorch is not installed where the real one runs."""

    batched_output, num_epochs = False, 1

    def __init__(self, reader):
        self._reader, self.schema = reader, reader.schema

    def __iter__(self):
        return self._reader

    def reset(self):
        if not self._reader.last_row_consumed:
            raise NotImplementedError
        self._reader.reset()


def test_a_loop_over_a_sequential_reader_is_whole_after_a_peek(url):
    loader = DataLoader(LikePetastorms(make_reader(url)), 10)
    next(iter(loader))
    assert_exact_epochs(ids_of(loader) + ids_of(loader), ROWS, 2)


@pytest.mark.parametrize("batch_size", [None, 10])
def test_a_dataset_that_is_read_to_its_length_has_finished_the_rest(url, batch_size):
    with make_reader(url) as reader:
        reader.load_state_dict(after(url, 80)[1])
        loader = with_workers(ReaderDataset(reader, batch_size), 0)
        next(iter(loader))
        assert [len(ids_of(islice(loader, len(loader)))) for _ in range(3)] == [23, 103, 103]


def test_an_endless_dataset_is_whole_once_a_loop_has_used_up_the_state(url):
    with make_reader(url, num_epochs=None) as reader:
        reader.load_state_dict(after(url, 80, num_epochs=None)[1])
        dataset = ReaderDataset(reader)
        list(islice(dataset, 300))
        assert sorted(ids_of(islice(dataset, 103))) == ROWS
