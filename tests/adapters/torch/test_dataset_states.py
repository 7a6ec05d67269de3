"""A ReaderDataset's own state, alone and under torchdata's StatefulDataLoader."""

import copy
from itertools import islice

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from petastorm_repeat import make_reader
from petastorm_repeat.predicates import in_lambda
from petastorm_repeat.pytorch import DataLoader as OurLoader
from petastorm_repeat.pytorch import ReaderDataset
from tests.support.datasets import ids_of, write_ids
from tests.support.resuming import assert_resumes_everywhere, through_json

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*use of fork", "ignore:'set_vital'"
)
ROWS = 75
READERS = {
    "unseeded": {"shuffle_rows": True},
    "filtered": {"seed": 1, "shuffle_buffer_size": 20, "predicate": in_lambda(["id"], lambda i: i % 3 > 0)},
    "two passes": {"seed": 1, "num_epochs": 2, "shuffle_rows": True},
    "virtual": {"virtual_shards": 4, "shuffle_buffer_size": 20},
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("ids"), [30, 1, 24, 20])


@pytest.mark.parametrize("batch_size", [None, 16])
@pytest.mark.parametrize("kind", READERS)
def test_it_resumes_after_every_element(url, kind, batch_size):
    options = {**READERS[kind], "reader_pool_type": "dummy"}

    def begin():
        dataset = ReaderDataset(make_reader(url, **{"seed": 5, **options}), batch_size, 30)
        return iter(dataset), dataset.state_dict

    def resume(state):
        dataset = ReaderDataset(make_reader(url, **options), batch_size, 30)
        dataset.load_state_dict(through_json(state))
        return dataset

    assert_resumes_everywhere(begin, resume, lambda element: ids_of([element]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "workers", "rows", "options"),
    [
        ("unseeded", 0, True, {}),
        ("unseeded", 2, True, {}),
        ("unseeded", 3, False, {"persistent_workers": True}),
        ("filtered", 2, False, {}),
        ("two passes", 2, False, {}),
        ("virtual", 3, False, {"snapshot_every_n_steps": 2}),
    ],
)
def test_stateful_data_loader_goes_on_as_if_uninterrupted(url, kind, workers, rows, options):
    def new_loader():
        dataset = ReaderDataset(make_reader(url, **READERS[kind]), None if rows else 16)
        return StatefulDataLoader(dataset, 16 if rows else None, num_workers=workers, **options)

    loader, whole = new_loader(), []
    list(loader)
    states = {}
    for batch in loader:
        whole.append(ids_of([batch]))
        states[len(whole), 2] = copy.deepcopy(loader.state_dict())
    states[len(whole), 1] = copy.deepcopy(loader.state_dict())
    whole += [ids_of([batch]) for batch in loader]
    for (done, loops), state in states.items():
        (resumed := new_loader()).load_state_dict(state)
        assert [ids_of([batch]) for _ in range(loops) for batch in resumed] == whole[done:], (done, loops)


def test_its_length_stays_whole_and_set_epoch_keeps_a_state_of_that_epoch(url):
    old, new = (ReaderDataset(make_reader(url, shuffle_rows=True), 10) for _ in range(2))
    old.set_epoch(3)
    seen = ids_of(islice(old, 3))
    new.load_state_dict(old.state_dict())
    new.set_epoch(3)
    assert len(new) == 8
    assert sorted(seen + ids_of(new)) == list(range(ROWS))
    new.load_state_dict(old.state_dict())
    with pytest.raises(ValueError, match="would discard the loaded rest of epoch 3"):
        new.set_epoch(0)
    new.set_epoch(4)
    assert len(ids_of(new)) == ROWS


@pytest.mark.slow
def test_the_main_process_has_no_state_of_a_loop_in_workers(url):
    dataset = ReaderDataset(make_reader(url, shuffle_rows=True), 10)
    next(iter(DataLoader(dataset, None, num_workers=2)))
    with pytest.raises(ValueError, match="StatefulDataLoader"):
        dataset.state_dict()
    dataset.set_epoch(4)
    (other := ReaderDataset(make_reader(url, shuffle_rows=True), 10)).load_state_dict(dataset.state_dict())
    assert ids_of(other) == ids_of(dataset)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "workers", "is_known"), [(25, 3, False), (16, 3, True), (12, 1, True)])
def test_rows_for_several_workers_have_the_right_length_or_none(url, size, workers, is_known):
    loader = DataLoader(ReaderDataset(make_reader(url)), size, num_workers=workers)
    batches = list(loader)
    assert sorted(ids_of(batches)) == list(range(ROWS))
    if is_known:
        assert len(loader) == len(batches)
    else:
        with pytest.raises(TypeError, match="Pass batch_size=25 to the ReaderDataset"):
            len(loader)


@pytest.mark.parametrize("make", [OurLoader, ReaderDataset])
def test_resharding_with_no_set_epoch_warns_a_trainer_that_never_reads_the_end(url, make):
    loader = make(make_reader(url, seed=0, cur_shard=0, shard_count=2, reshard_each_epoch=True), 10)
    list(islice(iter(loader), len(loader)))
    with pytest.warns(UserWarning, match="set_epoch"):
        next(iter(loader))
