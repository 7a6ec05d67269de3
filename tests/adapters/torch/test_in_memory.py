import json
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

from petastorm_repeat import make_batch_reader, make_reader
from petastorm_repeat.predicates import in_set
from petastorm_repeat.pytorch import InMemBatchedDataLoader
from petastorm_repeat.test_util.reader_mock import ReaderMock
from petastorm_repeat.unischema import Unischema, UnischemaField
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def url(tmp_path):
    return write_ids(tmp_path / "data", [4, 7], name=str)


def opened(url, make=make_reader, **options):
    options = {"batch_size": 4, "num_epochs": 2, "shuffle": True, **options}
    return InMemBatchedDataLoader(make(url, shuffle_row_groups=False), **options)


@pytest.mark.parametrize("make", [make_reader, make_batch_reader])
def test_every_loop_is_whole_and_needs_no_files(url, make):
    loader = opened(url, make)
    shutil.rmtree(url)
    next(iter(loader))["id"].zero_()
    batches = [*loader, *loader]
    assert (len(loader), [len(batch["id"]) for batch in batches]) == (6, [4, 4, 3] * 4)
    assert all(batch["name"] == list(map(str, batch["id"].tolist())) for batch in batches)
    ids = ids_of(batches)
    assert_exact_epochs(ids, range(11), 4)
    assert len({tuple(ids[start : start + 11]) for start in range(0, 44, 11)}) == 4
    assert loader.reader.stopped


def test_neighbouring_seeds_share_no_epoch(url):
    assert ids_of(opened(url, seed=0)) == ids_of(opened(url, seed=0))
    assert ids_of(opened(url, seed=0))[11:] != ids_of(opened(url, seed=1))[:11]
    assert ids_of(opened(url, shuffle=False)) == [*range(11)] * 2


def test_rows_are_never_left_out_silently(tmp_path):
    url = write_ids(tmp_path, [1024, 1])
    assert_exact_epochs(ids_of(opened(url)), range(1025), 2)
    assert_exact_epochs(ids_of(opened(url, rows_capacity=1024)), range(1024), 2)
    for capacity in (None, 1025):
        assert_exact_epochs(ids_of(opened(url, rows_capacity=capacity)), range(1025), 2)


@pytest.mark.parametrize("make", [make_reader, make_batch_reader])
def test_it_holds_one_epoch_of_the_reader(url, make):
    assert sorted(ids_of(InMemBatchedDataLoader(make(url, num_epochs=None), 4))) == list(range(11))
    with pytest.warns(UserWarning, match="num_epochs=3"):
        assert len(InMemBatchedDataLoader(make(url, num_epochs=3), 4)) == 3


def test_endless_and_empty(url):
    assert_exact_epochs(ids_of(islice(opened(url, num_epochs=None), 15)), range(11), 5)
    empty = InMemBatchedDataLoader(make_reader(url, predicate=in_set([], "id")), num_epochs=None)
    assert (len(empty), list(empty), bool(empty)) == (0, [], True)


def test_the_transform_runs_once_on_each_column(url):
    seen = []
    loader = InMemBatchedDataLoader(
        make_reader(url, ["id"]), 4, lambda column: seen.append(len(column)) or torch.tensor(-column), 3
    )
    assert_exact_epochs(ids_of(loader), range(-10, 1), 3)
    assert seen == [11]


def test_a_state_of_petastorms_capacity_goes_on_with_its_rows(tmp_path):
    url = write_ids(tmp_path, [1024, 1])
    batches = iter(old := opened(url, rows_capacity=1024))
    next(batches)
    (new := opened(url)).load_state_dict(old.state_dict())
    assert ids_of(new) == ids_of(batches)


def test_an_endless_reader_of_another_kind_needs_a_capacity():
    mock = ReaderMock(Unischema("Ids", [UnischemaField("id", np.int64, ())]), lambda _: {"id": np.int64(1)})
    with pytest.raises(ValueError, match=r"endless.*Pass rows_capacity"):
        InMemBatchedDataLoader(mock)
    assert ids_of(InMemBatchedDataLoader(mock, 2, rows_capacity=5)) == [1] * 5


def test_resumes_at_every_batch(url):
    loader = opened(url, seed=None)
    states, batches = [loader.state_dict()], []
    for batch in loader:
        batches.append(batch)
        states.append(loader.state_dict())
    assert loader.state_dict(consumed=8) == states[2]
    ended, following = loader.state_dict(), ids_of(loader)
    for done, state in enumerate(states):
        loader = opened(url, seed=None)
        loader.load_state_dict(json.loads(json.dumps(state)))
        assert (len(loader), loader.batches_left) == (len(batches), len(batches) - done)
        if done < len(batches) - 1:
            next(iter(loader))
        assert ids_of(loader) == ids_of(batches[done:])
        assert ids_of(loader) == following
    loader.load_state_dict(ended)
    assert ids_of(loader) == following


def test_a_state_of_other_rows_or_options_is_refused(url):
    state = opened(url).state_dict()
    reordered = InMemBatchedDataLoader(
        make_reader(url, seed=0, shuffle_rows=True), num_epochs=2, shuffle=True
    )
    for loader, what in (
        (reordered, "data"),
        (opened(url, seed=1), "seed"),
        (opened(url, shuffle=False), "shuffle"),
    ):
        with pytest.raises(ValueError, match=f"{what} is"):
            loader.load_state_dict(state)
    with pytest.raises(ValueError, match="a loop has 22"):
        opened(url).load_state_dict({**state, "delivered": 23})


def test_the_stored_sample_resumes(url):
    sample = json.loads((Path(__file__).parents[2] / "samples" / "in_memory_state_v1.json").read_text())
    loader = opened(url)
    loader.load_state_dict(sample["state"])
    assert ids_of(loader) == sample["rest"]
