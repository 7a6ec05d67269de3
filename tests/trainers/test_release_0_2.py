"""Seeds give the orders that they gave in 0.2.0, and what it saved is followed by the same rows."""

import copy
from functools import partial

import pytest

from tests.released.release_0_2 import CHECKPOINTS, ORDERS, SAMPLES, STATES, series
from tests.released.samples import recorded
from tests.released.states import Resumed

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ORDERS)
def test_a_seeds_order(name):
    assert ORDERS[name]() == recorded("orders", SAMPLES)[name]


@pytest.mark.parametrize("name", STATES)
def test_a_state(name):
    sample = recorded("states", SAMPLES)[name]
    assert STATES[name].resume(copy.deepcopy(sample["saved"])) == sample["following"]


def test_a_state_of_series_that_ended_with_their_row_groups_loads_with_the_defaults():
    sample = recorded("states", SAMPLES)["NGram, group_by"]
    assert Resumed(partial(series, group_by="label"), 7).resume(sample["saved"]) == sample["following"]


@pytest.mark.parametrize(
    ("name", "save"), [(name, save) for name, (_, saves) in CHECKPOINTS.items() for save in saves]
)
def test_a_trainers_checkpoint(name, save, tmp_path):
    steps = CHECKPOINTS[name][0](tmp_path, SAMPLES / "checkpoints" / name / save)
    assert steps == recorded("trainers", SAMPLES)[name][int(save.rpartition("-")[2]) :]
