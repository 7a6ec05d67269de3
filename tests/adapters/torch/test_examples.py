from pathlib import Path

import pytest

from tests.support.forks import TORCH, run_forked
from tests.support.processes import run_file


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pytorch_digits", "keras_without_tensorflow"])
def test_the_example_trains_and_checks_itself(name, tmp_path):
    script = Path(__file__).parents[3] / "examples" / f"{name}.py"
    result = run_file(script, cwd=tmp_path) if "keras" in name else run_forked(TORCH, script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "epoch 3: " in result.stdout and "accuracy" in result.stdout
