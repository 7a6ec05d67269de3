"""The validator's callbacks in real trainers, on two ranks and on one. 53 rows make five steps of twelve."""

import json
import socket
from importlib.metadata import version

import pytest
from packaging.version import Version

from tests.support.datasets import write_ids
from tests.support.forks import TORCH, run_forked

pytestmark = pytest.mark.slow
JOB = "tests.support.validated_job"  # Run as a file, it would offer our datasets.py to transformers.
LIGHTNING_CHECKPOINTS, TRAINER_CHECKPOINTS = (3, 5, "end0", 7), (3, 4, 7)

ON_TWO_RANKS = {
    "lightning": {"share": True},
    **{f"lightning{at}": {"resume": f"lightning/checkpoint-{at}"} for at in LIGHTNING_CHECKPOINTS},
    "lightning-dropping": {"drop_last": True, "keep": "samples"},
    "lightning-dropping4": {
        "drop_last": True,
        "keep": "samples",
        "resume": "lightning-dropping/checkpoint-4",
    },
    "lightning-allowed": {"drop_last": True, "expect_shard": True},
    "lightning-limited": {"limit_train_batches": 3, "on_fault": "stop"},
    "lightning-unsharded": {"unsharded": True, "on_fault": "stop"},
    "trainer": {"rows": 48},
    **{f"trainer{at}": {"rows": 48, "resume": f"trainer/checkpoint-{at}"} for at in TRAINER_CHECKPOINTS},
    "trainer-uneven": {"keep": "samples", "on_fault": "raise"},
    "trainer-unskipped": {"rows": 48, "resume": "trainer/checkpoint-3", "ignore_data_skip": True},
}
ON_ONE_RANK = {
    "lightning-moved": {"resume": "lightning/checkpoint-3"},
    "lightning-short": {"max_steps": 7},
    "lightning-unchecked": {"checked": False},
    "lightning-late": {"resume": "lightning-unchecked/checkpoint-3"},
    "trainer-moved": {"rows": 48, "resume": "trainer/checkpoint-3"},
    "trainer-short": {"max_steps": 7},
    "trainer-accumulating": {"reader": True, "gradient_accumulation_steps": 2},
    "trainer-dropping": {"dataloader_drop_last": True, "on_fault": "stop"},
    "trainer-keyless": {"remove_unused_columns": True},
}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("validated")
    url = write_ids(folder / "data", [10, 3, 25, 15], x=lambda i: i, labels=lambda i: i % 2)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    done = run_forked(
        TORCH, "-m", JOB, url, folder, str(port), json.dumps([[2, ON_TWO_RANKS], [1, ON_ONE_RANK]])
    )
    assert done.returncode == 0, done.stderr[-4000:]

    def result(name):
        first, *others = (json.loads(path.read_text()) for path in folder.glob(f"{name}-?.json"))
        assert others == ([first] if name in ON_TWO_RANKS else []), "Every rank has the same report."
        return first

    return result


def passes(result):
    """Whether each is complete, and its samples, repeats and losses."""
    return [
        (e["complete"], e["count"], e["repeated"]["count"], e["missing"]["count"]) for e in result["epochs"]
    ]


@pytest.mark.parametrize(("name", "rows"), [("lightning", 53), ("trainer", 48), ("trainer-accumulating", 53)])
def test_the_ranks_steps_make_exact_epochs_without_padding_or_evaluation(result, name, rows):
    found = result(name)
    assert (found["ok"], found["error"], found["warnings"]) == (True, None, [])
    assert [(e["count"], e["faults_named"], e["label_mixing"] > 0.9) for e in found["epochs"]] == [
        (rows, True, True)
    ] * 2


@pytest.mark.parametrize(
    ("name", "whole"),
    [
        *((f"lightning{at}", "lightning") for at in (*LIGHTNING_CHECKPOINTS, "-moved")),
        *((f"trainer{at}", "trainer") for at in (*TRAINER_CHECKPOINTS, "-moved")),
        ("lightning-dropping4", "lightning-dropping"),
    ],
)
def test_a_resumed_run_has_the_epochs_of_the_uninterrupted_one(result, name, whole):
    if name == "trainer-moved" and Version(version("transformers")) < Version("5.3"):
        pytest.skip("this stock Trainer itself repeats rows when the number of ranks changes")
    assert (passes(result(name)), result(name)["error"]) == (passes(result(whole)), None)


@pytest.mark.parametrize(
    ("name", "found", "cause"),
    [
        ("lightning-dropping", [(True, 48, 0, 5)] * 2, "a dropped last batch"),
        ("lightning-limited", [(True, 36, 0, 17)], "Training is stopped"),
        ("lightning-unsharded", [(True, 106, 53, 0)], "not sharded: each of the 2 ranks"),
        ("trainer-dropping", [(True, 48, 0, 5)], "a dropped last batch"),
    ],
)
def test_rows_that_a_trainer_drops_are_missing(result, name, found, cause):
    assert passes(result(name)) == found
    assert cause in result(name)["warnings"][0]


def test_what_the_ranks_expected_readers_drop_is_allowed(result):
    assert (result("lightning-allowed")["ok"], result("lightning-allowed")["allow_missing"]) == (True, 5)


def test_rows_that_accelerate_repeats_to_fill_the_last_step(result):
    assert passes(result("trainer-uneven")) == [(True, 60, 7, 0)]
    assert "fills the last step" in result("trainer-uneven")["error"]


def test_a_resume_that_starts_the_epoch_again_is_found(result):
    assert passes(result("trainer-unskipped"))[0] == (True, 84, 36, 0)


@pytest.mark.parametrize("name", ["lightning-short", "trainer-short"])
def test_an_epoch_that_max_steps_cuts_short_is_no_fault(result, name):
    assert (passes(result(name)), result(name)["ok"]) == ([(True, 53, 0, 0), (False, 24, 0, 0)], True)


def test_the_rest_of_an_epoch_whose_start_was_not_recorded_is_no_fault(result):
    assert passes(result("lightning-late")) == [(False, 17, 0, 0), (True, 53, 0, 0)]


def test_a_key_that_trainer_removes_is_an_error_with_the_remedy(result):
    assert "remove_unused_columns=False" in result("trainer-keyless")["error"]
