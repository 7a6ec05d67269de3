"""The ids that reach each real trainer's step, through restarts and changes in the number of processes."""

import functools
import json
import os
from pathlib import Path

import pytest

from tests.support.datasets import assert_exact_epochs, write_ids
from tests.support.processes import run_file
from tests.support.trainers.run import EPOCHS, GLOBAL_BATCH, PAIRS, ROWS, SAVED, SAVED_IN_PAIRS, STEPS

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
ALL_MOVES = [(1, 1), (2, 2), (1, 2), (2, 1)]
INSIDE = ["first", "middle", "last"]
READ_AT_SETUP = ["stateful with workers", "unknown length"]  # by an iterator that Lightning then drops
# The trainer's module and name, its moves from one number of processes to another, and its checkpoints.
TRAINERS = [
    ("lightning", "loader", ALL_MOVES, SAVED),
    ("lightning", "released", ALL_MOVES, SAVED),
    ("lightning", "stateful", ALL_MOVES, SAVED),
    ("lightning", "stateful with workers", [(1, 1)], SAVED),
    ("lightning", "wrapped", [(2, 2)], ["last", "end"]),
    ("lightning", "plain shards", [(2, 2)], SAVED),
    ("lightning", "in memory", [(1, 1)], SAVED),
    ("lightning", "unknown length", [(1, 1)], SAVED),
    ("hugging_face", "accelerate", ALL_MOVES, SAVED),
    ("hugging_face", "accelerate, accumulating", [(1, 2), (2, 1)], SAVED),
    ("hugging_face", "trainer", ALL_MOVES, INSIDE),
    ("torchdata", "no workers", ALL_MOVES, SAVED),
    ("torchdata", "two workers", ALL_MOVES, SAVED),
    *(("keras", backend, ALL_MOVES, INSIDE) for backend in ("tensorflow", "jax", "torch")),
    ("jax", "loop", ALL_MOVES, INSIDE),
]
every_trainer = pytest.mark.parametrize(
    ("module", "trainer", "moves", "checkpoints"), TRAINERS, ids=[f"{each[0]} {each[1]}" for each in TRAINERS]
)


class Result:
    def __init__(self, folder):
        self.ranks = [json.loads(path.read_text()) for path in sorted(folder.glob("?.json"))]
        assert len(self.ranks) == int(folder.name[-1])
        self.decoded = sum(path.stat().st_size for path in folder.glob("decoded"))

    @property
    def batches(self):
        """Of each rank. None of ours may have warned."""
        assert not (errors := [rank["error"] for rank in self.ranks if "error" in rank]), errors[0]
        assert [rank["warnings"] for rank in self.ranks] == [[]] * len(self.ranks)
        return [rank["steps"] for rank in self.ranks]

    @property
    def steps(self):
        return [sorted(flat(step)) for step in zip(*self.batches, strict=True)]


def on_any_ranks(steps):
    """Two ranks move a row from the last step but one to the last, so those two count as one."""
    joined = []
    for step in steps:
        joined.append(sorted(joined.pop() + step) if joined and len(step) <= 2 else step)
    return joined


def assert_goes_on(whole, resumed, done):
    if len(whole.ranks) == len(resumed.ranks):
        assert resumed.batches == [batches[done:] for batches in whole.batches]
    assert on_any_ranks(resumed.steps) == on_any_ranks(whole.steps[done:])


def flat(steps):
    return [i for ids in steps for i in ids]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    url = write_ids(tmp_path_factory.mktemp("ids"), [10, 3, 21, 15])

    @functools.cache
    def job(module, backend):
        folder, environment = tmp_path_factory.mktemp(module), {**os.environ, "KERAS_BACKEND": backend}
        arguments = ["tests.support.trainers", f"on_{module}", url, str(folder)]
        return folder, run_file("-m", *arguments, env=environment, cwd=ROOT)

    def of(module, trainer, run):
        folder, done = job(module, trainer if module == "keras" else "")
        assert done.returncode == 0, done.stderr[-4000:]
        return Result(folder / trainer / str(run))

    return of


@every_trainer
def test_three_epochs_are_exact_and_the_same_on_one_process_and_two(
    result, module, trainer, moves, checkpoints
):
    whole, *others = (result(module, trainer, count) for count in {before for before, _ in moves})
    assert len(whole.steps) == EPOCHS * STEPS
    assert_exact_epochs(flat(whole.steps), range(ROWS), EPOCHS)
    assert len({tuple(whole.steps[epoch * STEPS]) for epoch in range(EPOCHS)}) == EPOCHS
    for other in others:
        assert_goes_on(whole, other, 0)


@every_trainer
def test_a_resumed_run_makes_the_steps_of_the_uninterrupted_one(result, module, trainer, moves, checkpoints):
    for before, after in moves:
        whole = result(module, trainer, before)
        for name in checkpoints:
            assert_goes_on(whole, resumed := result(module, trainer, f"{before}-{name}-{after}"), SAVED[name])
            # It has not read its way there. A padding row in each epoch is decoded too.
            if trainer not in READ_AT_SETUP:
                assert resumed.decoded <= len(flat(resumed.steps)) + 2, (before, name, after)


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("module", ["lightning", "hugging_face"])
def test_the_arguments_that_count_steps_work_in_pairs(result, module, pair):
    plain = result(module, "accumulating and scheduled", 1).steps
    for before, after in [(1, 2), (2, 1)]:
        whole = result(module, pair, before)
        if "limited" not in pair:
            assert_exact_epochs(flat(whole.steps), range(ROWS), EPOCHS)
        else:
            first = [step for number, step in enumerate(plain) if number % STEPS < 3]
            kept = first if module == "lightning" else plain[:12]
            assert on_any_ranks(whole.steps) == on_any_ranks(kept)
            assert len(whole.steps) == len(kept)
        for name, done in SAVED_IN_PAIRS.items():
            resumed = result(module, pair, f"{before}-{name}-{after}")
            assert_goes_on(whole, resumed, done)


@pytest.mark.parametrize("name", INSIDE)
def test_lightning_reads_its_way_into_an_epoch_of_a_loader_with_no_state(result, name):
    assert_goes_on(
        result("lightning", "wrapped", 2), result("lightning", "wrapped", f"2-{name}-2"), SAVED[name]
    )


@pytest.mark.parametrize("name", INSIDE)
def test_lightning_resumes_an_endless_loader(result, name):
    whole = result("lightning", "endless", 1).steps
    assert {len(step) for step in whole} == {GLOBAL_BATCH}
    assert result("lightning", "endless", f"1-{name}-1").steps == whole[SAVED[name] :]


@pytest.mark.parametrize(
    ("trainer", "problem"),
    [
        ("sharded twice by trainer", "accelerate divides it again among 2 ranks"),
        ("sharded twice on each rank", "accelerate divides it again among 2 ranks"),
        ("divided with no seed", "Give the reader a seed"),
        ("filled by accelerate", "49 is no multiple of 12"),
        ("filled by trainer", "49 is no multiple of 12"),
        (
            "unsharded mixture",
            "2 copies of the model, each on rows of its own, but the loader divides the rows among 1",
        ),
        ("split batches", "split_batches would have"),
    ],
)
def test_what_cannot_be_exact_is_refused(result, trainer, problem):
    for rank in result("hugging_face", trainer, 2).ranks:
        assert problem in rank["error"]


@pytest.mark.parametrize(
    ("module", "trainer"),
    [("lightning", "predicting"), ("hugging_face", "gathering"), ("hugging_face", "batches of one")],
)
def test_two_ranks_give_each_row_once_with_no_mask(result, module, trainer):
    assert sorted(flat(result(module, trainer, 2).steps)) == list(range(ROWS))


def test_lightning_validates_on_our_loaders(result):
    assert len(result("lightning", "validating", 1).steps) == 2  # The job has compared the rows.


def test_accelerate_may_divide_a_whole_dataset_for_evaluation(result):
    divided = result("hugging_face", "divided by accelerate", 2)
    # accelerate gives the second rank a row that it has used already, as it does for any dataset.
    *steps, (first, second) = zip(*divided.batches, strict=True)
    assert (sorted(flat(map(flat, steps)) + first), len(second)) == (list(range(ROWS)), 1)
    assert result("hugging_face", "evaluating", 2).steps == []  # The job has compared the predictions.
