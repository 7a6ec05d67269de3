"""A loop uses up its epoch, or a loaded state, even if it is abandoned. A first peek changes nothing."""

from itertools import islice

import pytest
import torch

from petastorm_repeat import make_reader, mix
from petastorm_repeat.pytorch import DataLoader, InMemBatchedDataLoader, ReaderDataset, make_parquet_loader
from tests.support.datasets import ids_of, write_ids

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
SHUFFLED = {"seed": 0, "shuffle_buffer_size": 64}
LOADERS = {
    "one call": lambda url: make_parquet_loader(url, 10),
    "mixture": lambda url: make_parquet_loader(mix({"a": make_reader(url, **SHUFFLED)}, {"a": 1}), 10),
    "DataLoader": lambda url: DataLoader(make_reader(url, **SHUFFLED), 10),
    "virtual shards": lambda url: DataLoader(make_reader(url, virtual_shards=4, **SHUFFLED), 10),
    "in memory": lambda url: InMemBatchedDataLoader(make_reader(url, seed=0), 10, shuffle=True),
    "ReaderDataset": lambda url: ReaderDataset(make_reader(url, **SHUFFLED), 10),
}
OURS = [name for name in LOADERS if name != "ReaderDataset"]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("ids"), [40, 3, 57, 103])


@pytest.fixture(params=LOADERS)
def make(request, url):
    return lambda: LOADERS[request.param](url)


def epochs(loader, count):
    return [ids_of(loader) for _ in range(count)]


def peek(loader):
    return ids_of([next(iter(loader))])


def after(make, batches):
    loader = make()
    list(islice(loop := iter(loader), batches))
    return loader.state_dict(), loop


def test_loops_of_a_few_steps_each_get_a_new_epoch(make):
    loader = make()
    assert [ids_of(islice(loader, 2)) for _ in range(4)] == [each[:20] for each in epochs(make(), 4)]


def test_a_peek_before_each_loop_changes_nothing(make):
    loader, found = make(), []
    for _ in range(3):
        first = peek(loader)
        found.append(ids_of(loader))
        assert found[-1][:10] == first
    assert found == epochs(make(), 3)


def test_a_peek_at_each_step_gives_new_batches(make):
    loader, firsts = make(), [each[:10] for each in epochs(make(), 4)]
    assert [peek(loader) for _ in range(5)] == [firsts[0], *firsts]


def test_a_state_outlasts_a_peek_but_not_a_loop_and_leaves_the_length_whole(make):
    (state, _), loader, whole = after(make, 5), make(), epochs(make(), 3)
    loader.load_state_dict(state)
    assert (len(loader), peek(loader)) == (21, whole[0][50:60])
    assert [ids_of(islice(loader, 3)) for _ in range(3)] == [whole[0][50:80], whole[1][:30], whole[2][:30]]


@pytest.mark.slow
@pytest.mark.parametrize("virtual_shards", [None, 4])
@pytest.mark.parametrize("persists", [False, True])
def test_worker_processes_follow_the_rule(url, virtual_shards, persists):
    def make():
        dataset = ReaderDataset(make_reader(url, virtual_shards=virtual_shards, **SHUFFLED), 5)
        return torch.utils.data.DataLoader(dataset, None, num_workers=2, persistent_workers=persists)

    loader, whole = make(), epochs(make(), 3)
    if virtual_shards:
        peek(loader)
    assert [ids_of(islice(loader, 12)) for _ in range(3)] == [each[:60] for each in whole]


@pytest.mark.parametrize("name", OURS)
def test_a_state_just_after_a_peek_is_of_the_loop_around_it(url, name):
    loader, resumed = LOADERS[name](url), LOADERS[name](url)
    list(islice(training := iter(loader), 3))
    peek(loader)
    resumed.load_state_dict(loader.state_dict())
    assert loader.state_dict(consumed=30) == loader.state_dict()
    assert (resumed.batches_left, ids_of(resumed)) == (18, ids_of(training))


@pytest.mark.parametrize("name", OURS)
def test_a_state_is_refused_where_either_of_two_loops_may_be_meant(url, name):
    loader = LOADERS[name](url)
    list(loader), peek(loader)
    with pytest.raises(ValueError, match=r"was a peek.*consumed=0.*consumed=10"):
        loader.state_dict()
    list(islice(training := iter(loader), 3))
    list(loader)
    with pytest.raises(ValueError, match="either of two loops"):
        loader.state_dict()
    next(training)
    loader.load_state_dict(loader.state_dict())
    assert loader.batches_left == 17


def test_a_count_of_rows_after_a_peek_is_of_the_loop_around_it(url):
    with make_reader(url, **SHUFFLED) as reader, make_reader(url, **SHUFFLED) as resumed:
        list(islice(training := iter(loader := DataLoader(reader, 10)), 3))
        peek(loader)
        resumed.load_state_dict(reader.state_dict(consumed=30))
        with pytest.raises(ValueError, match="either of two iterations"):
            reader.state_dict(consumed=10)
        assert ids_of(resumed) == ids_of(training)


def test_two_loops_side_by_side_never_have_one_order(url):
    loader = LOADERS["DataLoader"](url)
    sides = [ids_of(side) for side in zip(*zip(loader, loader, strict=True), strict=True)]
    assert sides == epochs(LOADERS["DataLoader"](url), 2)
    loader = LOADERS["one call"](url)
    with pytest.raises(RuntimeError, match="have the same order"):
        list(zip(loader, loader, strict=True))


def test_a_readers_own_state_is_refused_inside_its_loaders_loop(url):
    with make_reader(url) as reader:
        loader = DataLoader(reader, 10)
        list(islice(loader, 2))
        with pytest.raises(ValueError, match="reader's own place"):
            reader.state_dict()
        list(islice(loader, len(loader)))
        assert reader.state_dict()["epoch"] == 2


def test_set_epoch_on_a_reader_keeps_a_state_of_that_epoch(url):
    with make_reader(url, **SHUFFLED) as reader:
        reader.set_epoch(3)
        list(islice(reader, 50))
        state, rest = reader.state_dict(), ids_of(reader)
        for epoch, expected in [(3, rest), (4, ids_of(reader.epoch(4))), (2, ids_of(reader.epoch(2)))]:
            reader.load_state_dict(state)
            reader.set_epoch(epoch)
            assert ids_of(reader) == expected


def test_a_mixture_that_is_read_in_part_goes_on_to_other_rows(url):
    mixture = mix({"a": make_reader(url, **SHUFFLED)}, {"a": 1}, rows_per_epoch=50)
    seen = []
    for _ in range(4):
        seen += ids_of(islice(mixture, 20))
        mixture.reset()
    assert len(set(seen)) == 80


def test_set_epoch_zero_discards_the_state_of_a_later_epoch(url):
    loader = make_parquet_loader(url, 4)
    first = ids_of(loader)
    list(islice(loader, 2))
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(0)
    assert ids_of(loader) == first
