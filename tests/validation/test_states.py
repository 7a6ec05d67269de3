"""A validator's own state carries an epoch across a restart."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from petastorm_repeat import EpochValidator, make_batch_reader
from tests.support.datasets import write_ids

SAMPLE = Path(__file__).parent.parent / "samples" / "validator_state_v1.json"
BATCHES = [{"id": ids, "y": ids // 50} for ids in np.random.default_rng(0).permutation(400).reshape(-1, 40)]


@pytest.fixture(params=["samples", "digest"])
def make(request):
    def make(state=None, expected=range(400)):
        validator = EpochValidator("id", expected, label="y", keep=request.param)
        if state is not None:
            validator.load_state_dict(json.loads(json.dumps(state)))
        return validator

    return make


@pytest.mark.parametrize("stops", [(0,), (3,), (10,), (3, 3, 7), (12, 19)])
def test_restarts_change_nothing_in_the_report(make, stops):
    whole, validator, start = make(), make(), 0
    list(whole.watch(BATCHES * 2, epoch_size=400))
    for stop in (*stops, 20):
        list(islice(validator.watch(iter((BATCHES * 2)[start:]), epoch_size=400), stop - start))
        validator, start = make(validator.state_dict()), stop
    assert validator.report().to_dict() == whole.report().to_dict()
    assert validator.report().epochs[1].same_order


@pytest.mark.parametrize(("resumed_at", "repeated", "missing"), [(3, 40, 0), (4, 0, 0), (5, 0, 40)])
def test_a_resume_at_the_wrong_place_is_found(make, resumed_at, repeated, missing):
    validator = make()
    list(islice(validator.watch(BATCHES), 4))
    validator = make(validator.state_dict())
    list(validator.watch(BATCHES[resumed_at:]))
    (epoch,) = validator.report().epochs
    assert (epoch.complete, len(epoch.duplicates), len(epoch.missing)) == (True, repeated, missing)


@pytest.mark.parametrize("batches", [2, 4])
def test_with_a_readers_state(make, tmp_path, batches):
    """After four batches the epoch is whole, though its end has not been seen."""
    url, options = write_ids(tmp_path, [9, 11], y=lambda i: i % 2), {"seed": 0, "batch_size": 5}
    with make_batch_reader(url, **options) as reader:
        validator = make(expected=reader)
        list(islice(validator.watch(reader), batches))
        states = reader.state_dict(), validator.state_dict()
    with make_batch_reader(url, **options) as reader:
        reader.load_state_dict(states[0])
        validator = make(states[1], reader)
        list(validator.watch(reader))
    assert [(epoch.complete, epoch.count, epoch.ok) for epoch in validator.report().epochs] == [
        (True, 20, True)
    ]


def test_a_loop_that_is_running_goes_on_with_a_loaded_state(make):
    validator = make()
    running = validator.watch(iter(BATCHES))
    next(running)
    validator.load_state_dict(validator.state_dict())
    list(running)
    validator.assert_exact()


def test_keys_recorded_by_hand_and_padding_rows_are_kept(make):
    validator = make(expected=range(3))
    validator.record(1, [2])
    next(validator.watch(iter([{"id": [0, 0], "y": [0, 0], "is_padding": [False, True]}]), epoch_size=4))
    validator = make(validator.state_dict(), range(3))
    validator.record(1, [0, 1])
    next(validator.watch(iter([{"id": [1, 2], "y": [0, 0]}]), epoch_size=4))
    assert [(epoch.number, epoch.count, epoch.ok) for epoch in validator.report().epochs] == [
        (0, 3, True),
        (1, 3, True),
    ]


@pytest.mark.both
def test_the_stored_sample_still_loads():
    validator = EpochValidator("id", range(6), keep="digest")
    validator.load_state_dict(json.loads(SAMPLE.read_text()))  # One epoch, and then the keys 4 and 2.
    list(validator.watch([{"id": [0, 1, 2, 3]}]))
    assert [(e.missing, e.duplicates) for e in validator.report().epochs] == [([], {}), ([5], {2: 2})]


def test_other_states_are_refused(make):
    validator = make()
    list(validator.watch(BATCHES))
    state = validator.state_dict()
    for wrong, message in [
        ({"epoch": 1}, "Pass what a validator's state_dict"),
        (state | {"version": 2}, "version 2.*Upgrade"),
        (state | {"passes": state["passes"][:400]}, "state is damaged"),
        (EpochValidator("row").state_dict(), r"key fields \['row'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            validator.load_state_dict(wrong)
    validator.assert_exact()
