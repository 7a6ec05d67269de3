from pathlib import Path

import pytest

from tests.support.forks import TENSORFLOW, run_forked


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spark_images.py", "spark_converter.py"])
def test_the_example_passes_its_own_checks(name, tmp_path):
    script = Path(__file__).parents[2] / "examples" / name
    done = run_forked(TENSORFLOW, script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "0 repeated" in done.stdout
    assert "test accuracy" in done.stdout
