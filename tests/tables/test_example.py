from pathlib import Path

import pytest

from tests.support.processes import run_file


@pytest.mark.slow
def test_a_killed_run_finishes_its_epoch_after_the_table_has_changed():
    result = run_file(Path(__file__).parents[2] / "examples" / "delta_resume.py")
    assert result.returncode == 0, result.stderr
    for line in ("moved on to version 4", "on version 1, after 400 rows", "each of its 1000 rows once"):
        assert line in result.stdout
