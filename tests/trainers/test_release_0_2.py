"""Seeds give the orders that they gave in 0.2.0, and what it saved is followed by the same rows."""

import copy

import pytest

from tests.released.release_0_2 import CHECKPOINTS, ORDERS, SAMPLES, STATES
from tests.released.samples import recorded

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ORDERS)
def test_a_seeds_order(name):
    assert ORDERS[name]() == recorded("orders", SAMPLES)[name]


@pytest.mark.parametrize("name", STATES)
def test_a_state(name):
    sample = recorded("states", SAMPLES)[name]
    assert STATES[name].resume(copy.deepcopy(sample["saved"])) == sample["following"]


@pytest.mark.parametrize(
    ("name", "save"), [(name, save) for name, (_, saves) in CHECKPOINTS.items() for save in saves]
)
def test_a_trainers_checkpoint(name, save, tmp_path):
    steps = CHECKPOINTS[name][0](tmp_path, SAMPLES / "checkpoints" / name / save)
    assert steps == recorded("trainers", SAMPLES)[name][int(save.rpartition("-")[2]) :]
