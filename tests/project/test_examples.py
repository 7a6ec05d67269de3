import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Row 77 of")
@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("click_mixture", "Each other row was trained on 0 or 1 times."),
        ("augmented_images", "The 128 batches after a restart are the same, bit for bit."),
        ("forecast_series", "All 396 windows came once."),
    ],
)
def test_the_example_trains_and_checks_itself(name, line, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
    assert line in capsys.readouterr().out
