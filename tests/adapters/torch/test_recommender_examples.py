import importlib.util
from pathlib import Path

import pytest

from tests.support.forks import TORCH, run_forked
from tests.support.needs import missing

pytestmark = pytest.mark.slow


def output_of(name):
    result = run_forked(TORCH, Path(__file__).parents[3] / "examples" / f"{name}.py")
    assert result.returncode == 0, result.stderr[-4000:]
    assert "PetastormWarning" not in result.stderr
    return result.stdout


def test_a_dlrm_learns_from_a_delta_table_through_torchrec():
    if importlib.util.find_spec("torchrec") is None:
        missing("TorchRec is not installed; scripts/setup does that on Linux x86_64")
    assert "3 exact epochs of 5000 rows" in output_of("dlrm_torchrec")


def test_a_ranker_is_killed_on_two_ranks_and_finishes_on_one():
    output = output_of("ranker")
    assert "going on in epoch 1, with 9 of 13 steps left" in output
    assert "the weights are those of an uninterrupted run" in output


def test_a_scoring_job_that_is_killed_writes_each_prediction_once():
    output = output_of("score_once")
    for rank, left in [(0, 8), (1, 4), (0, 0), (1, 0)]:
        assert f"rank {rank} has {left} of 11 batches left" in output
    assert "each of 2003 predictions was written once" in output
