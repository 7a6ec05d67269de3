"""The ids that reach each real trainer's step, through restarts and changes in the number of processes."""

import functools
import json
import os
from pathlib import Path

import pytest

from tests.support.datasets import assert_exact_epochs, write_ids
from tests.support.processes import run_file
from tests.support.trainers.run import EPOCHS, GLOBAL_BATCH, ROWS, SAVED, STEPS

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
ALL_MOVES = [(1, 1), (2, 2), (1, 2), (2, 1)]
INSIDE = ["first", "middle", "last"]
# The trainer's module and name, its moves from one number of processes to another, and its checkpoints.
TRAINERS = [
    ("lightning", "loader", ALL_MOVES, SAVED),
    ("lightning", "released", ALL_MOVES, SAVED),
    ("lightning", "stateful", ALL_MOVES, INSIDE),
    ("lightning", "stateful with workers", [(1, 1)], INSIDE[:2]),
    ("lightning", "plain shards", [(2, 2)], SAVED),
    ("lightning", "in memory", [(1, 1)], SAVED),
    ("lightning", "unknown length", [(1, 1)], INSIDE),
    ("hugging_face", "accelerate", ALL_MOVES, SAVED),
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
    def steps(self):
        assert not (errors := [rank["error"] for rank in self.ranks if "error" in rank]), errors[0]
        return [sorted(flat(step)) for step in zip(*(rank["steps"] for rank in self.ranks), strict=True)]

    def warns(self, text):
        return any(text in warning for rank in self.ranks for warning in rank["warnings"])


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
    assert [other.steps for other in others] == [whole.steps] * len(others)
    assert not any(each.warns("shard") or each.warns("set_epoch") for each in (whole, *others))


@every_trainer
def test_a_resumed_run_makes_the_steps_of_the_uninterrupted_one(result, module, trainer, moves, checkpoints):
    for before, after in moves:
        whole = result(module, trainer, before).steps
        for name in checkpoints:
            resumed, rest = result(module, trainer, f"{before}-{name}-{after}"), whole[SAVED[name] :]
            assert resumed.steps == rest, (before, name, after)
            # It has not read its way there. A padding row in each epoch is decoded too.
            assert resumed.decoded <= len(flat(rest)) + 2, (before, name, after)


@pytest.mark.parametrize(
    ("trainer", "name"),
    [
        ("stateful", "end"),
        ("unknown length", "end"),
        *(("stateful with workers", n) for n in ("last", "end")),
    ],
)
def test_where_lightning_loses_the_order_between_epochs_the_next_is_exact(result, trainer, name):
    assert_exact_epochs(flat(result("lightning", trainer, f"1-{name}-1").steps), range(ROWS), 1)


@pytest.mark.parametrize("name", INSIDE)
def test_lightning_resumes_an_endless_loader(result, name):
    whole = result("lightning", "endless", 1).steps
    assert {len(step) for step in whole} == {GLOBAL_BATCH}
    assert result("lightning", "endless", f"1-{name}-1").steps == whole[SAVED[name] :]


@pytest.mark.parametrize(
    ("module", "trainer", "ranks", "warning"),
    [
        ("lightning", "stateful of unknown length", 1, "Lightning reads a batch ahead"),
        ("lightning", "unsharded", 2, "has 2 ranks, but this reader is not sharded"),
        ("hugging_face", "divided with no seed", 2, "Give the reader a seed"),
    ],
)
def test_what_cannot_be_exact_is_warned_of(result, module, trainer, ranks, warning):
    assert result(module, trainer, ranks).warns(warning)


@pytest.mark.parametrize("trainer", ["sharded twice by trainer", "sharded twice on each rank"])
def test_a_sharded_dataset_is_not_sharded_again(result, trainer):
    for rank in result("hugging_face", trainer, 2).ranks:
        assert "accelerate divides it again among 2 ranks" in rank["error"]


def test_lightning_validates_on_our_loaders(result):
    assert len(result("lightning", "validating", 1).steps) == 2  # The job has compared the rows.


def test_accelerate_may_divide_a_whole_dataset(result):
    divided = result("hugging_face", "divided by accelerate", 2)
    assert set(flat(divided.steps)) == set(range(ROWS))
    assert not divided.warns("reader")
    assert result("hugging_face", "evaluating", 2).steps == []  # The job has compared the predictions.
