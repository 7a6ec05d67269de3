"""Keras 3 on each backend. A process has one backend, so one job for each runs all the cases."""

import json
import os
from pathlib import Path

import pytest

from tests.support.datasets import assert_exact_epochs, write_ids
from tests.support.forks import TENSORFLOW, run_forked
from tests.support.processes import run_file

pytestmark = pytest.mark.slow

ROWS = 23
ROOT = Path(__file__).parents[4]
RESUMED = ["single steps", "executions", "unknown length", "endless", "half epochs"]


@pytest.fixture(scope="module", params=["tensorflow", "jax", "torch"])
def result(request, tmp_path_factory):
    url, folder = write_ids(tmp_path_factory.mktemp("ids"), [7, 3, 8, 5]), tmp_path_factory.mktemp("job")
    environment = {**os.environ, "KERAS_BACKEND": request.param}
    job = ["tests.support.keras_backend_job", url, str(folder), *RESUMED, "set epoch", "example"]
    if request.param == "tensorflow":
        done = run_forked(TENSORFLOW, "-m", *job, cwd=ROOT)
    else:
        done = run_file("-m", *job, env=environment, cwd=ROOT)
    assert done.returncode == 0, done.stderr[-4000:]
    results = json.loads((folder / "results.json").read_text())
    assert results["backend"] == request.param

    def of(case):
        assert "error" not in results[case], results[case]["error"]
        return results[case]

    return of


def flat(steps):
    return [i for ids in steps for i in ids]


@pytest.mark.parametrize("case", RESUMED)
def test_the_steps_are_those_of_an_uninterrupted_fit(result, case):
    steps = result(case)["steps"]
    assert steps == result(case)["whole"]
    # Keras 3 rounds steps_per_epoch up to whole executions.
    count, epochs = {"endless": (27, 3), "half epochs": (12, 1)}.get(case, (24, 3))
    assert len(steps) == count
    assert_exact_epochs(flat(steps)[: epochs * ROWS], range(ROWS), epochs)


@pytest.mark.parametrize(("case", "done"), [("single steps", 20), ("executions", 22)])
def test_finished_steps_are_not_read_again(result, case, done):
    *_, after_an_epoch, inside_an_epoch = result(case)["read"]
    assert after_an_epoch <= ROWS
    assert inside_an_epoch == len(flat(result(case)["steps"][done:]))


def test_set_epoch_gives_each_epoch_its_own_shard(result):
    assert flat(result("set epoch")["steps"]) == result("set epoch")["ids"]


def test_the_keras_example_resumes(result):
    assert "the same weights as without the interruption" in result("example")["output"]


def test_the_jax_example_resumes(tmp_path):
    done = run_file(ROOT / "examples" / "jax_loop.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.startswith("3 exact epochs in 4 runs")
