from pathlib import Path

import pytest

from tests.support.forks import TORCH, run_forked

pytestmark = pytest.mark.slow


def test_a_llama_on_a_blend_is_killed_on_two_ranks_and_finishes_on_one():
    result = run_forked(TORCH, Path(__file__).parents[2] / "examples" / "packed_llama.py")
    assert result.returncode == 0, result.stderr[-4000:]
    assert "PetastormWarning" not in result.stderr
    assert "killed at step 9, and one goes on from checkpoint-6" in result.stdout
    assert "all 20 losses are those of an uninterrupted run" in result.stdout
    assert "70% of an epoch's tokens are from stories, and 30% from sums" in result.stdout
