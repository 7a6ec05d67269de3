import runpy
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("trainer", ["lightning", "accelerate", "trainer", "stateful"])
def test_the_example_resumes_exactly(trainer, tmp_path, monkeypatch, capsys):
    """In this process, since the frameworks take longer to import than to train."""
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{trainer}_digits.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-1] == "Each of 1797 rows was trained on 3 times."
