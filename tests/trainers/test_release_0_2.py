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


NEWER = SAMPLES.with_name("v0_3_0") / "checkpoints"  # The same runs, with the entries that 0.3.0 added.


@pytest.mark.parametrize("name", ["lightning", "accelerate"])
def test_a_checkpoint_with_our_own_entry(name, tmp_path):
    assert CHECKPOINTS[name][0](tmp_path, NEWER / name / "step-2") == recorded("trainers", SAMPLES)[name][2:]


def test_a_lightning_entry_of_a_later_version_is_refused(tmp_path):
    import torch

    checkpoint = torch.load(NEWER / "lightning" / "step-2")
    checkpoint["petastorm_repeat"]["version"] += 1
    torch.save(checkpoint, tmp_path / "later")
    with pytest.raises(ValueError, match=r"reads version 1 .* but got 2\. Upgrade"):
        CHECKPOINTS["lightning"][0](tmp_path, tmp_path / "later")
