"""The ids that reach a real trainer's step, through restarts and changes in the number of processes.

The tests are in a file for each job, so that the jobs can run side by side.
"""

import json
import os
from pathlib import Path

from tests.support.datasets import assert_exact_epochs, write_ids
from tests.support.forks import TENSORFLOW, TORCH, run_forked
from tests.support.processes import run_file
from tests.support.trainers.run import EPOCHS, ROWS, SAVED, SAVED_IN_PAIRS, STEPS

ROOT = Path(__file__).parents[2]
ALL_MOVES = [(1, 1), (2, 2), (1, 2), (2, 1)]  # from one number of processes to another
INSIDE = ["first", "middle", "last"]
READ_AT_SETUP = ["stateful with workers", "unknown length"]  # by an iterator that Lightning then drops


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


def run_job(tmp_path_factory, module, backend=None):
    """Runs all the module's trainers. Returns a function from a trainer and a run to its result."""
    url, folder = write_ids(tmp_path_factory.mktemp("ids"), [10, 3, 21, 15]), tmp_path_factory.mktemp(module)
    arguments = ["-m", "tests.support.trainers", f"on_{module}", url, str(folder)]
    if backend in ("jax", "torch") or module == "jax":
        done = run_file(*arguments, env={**os.environ, "KERAS_BACKEND": backend or ""}, cwd=ROOT)
    else:
        done = run_forked(TENSORFLOW if backend else TORCH, *arguments, cwd=ROOT)
    assert done.returncode == 0, done.stderr[-4000:]
    return lambda trainer, run: Result(folder / trainer / str(run))


def assert_exact_and_the_same_on_one_process_and_two(result, trainer, moves):
    whole, *others = (result(trainer, count) for count in {before for before, _ in moves})
    assert len(whole.steps) == EPOCHS * STEPS
    assert_exact_epochs(flat(whole.steps), range(ROWS), EPOCHS)
    assert len({tuple(whole.steps[epoch * STEPS]) for epoch in range(EPOCHS)}) == EPOCHS
    for other in others:
        assert_goes_on(whole, other, 0)


def assert_resumes_as_if_uninterrupted(result, trainer, moves, checkpoints):
    for before, after in moves:
        whole = result(trainer, before)
        for name in checkpoints:
            assert_goes_on(whole, resumed := result(trainer, f"{before}-{name}-{after}"), SAVED[name])
            # It has not read its way there. A padding row in each epoch is decoded too.
            if trainer not in READ_AT_SETUP:
                assert resumed.decoded <= len(flat(resumed.steps)) + 2, (before, name, after)


def assert_works_in_a_pair(result, pair, limits_each_epoch):
    plain = result("accumulating and scheduled", 1).steps
    for before, after in [(1, 2), (2, 1)]:
        whole = result(pair, before)
        if "limited" not in pair:
            assert_exact_epochs(flat(whole.steps), range(ROWS), EPOCHS)
        else:
            first = [step for number, step in enumerate(plain) if number % STEPS < 3]
            kept = first if limits_each_epoch else plain[:12]
            assert on_any_ranks(whole.steps) == on_any_ranks(kept)
            assert len(whole.steps) == len(kept)
        for name, done in SAVED_IN_PAIRS.items():
            resumed = result(pair, f"{before}-{name}-{after}")
            assert_goes_on(whole, resumed, done)
