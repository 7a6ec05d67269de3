"""The benchmark at a tiny scale. It checks each contender's rows itself, and fails if any are wrong."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_it_runs_and_reports_ratios(tmp_path):
    options = ["--only", "row-functions", "pytorch", "stats", "spark", "--cases", "one_group"]
    options += ["--scale", "0.01", "--repeats", "1"]
    options += ["--without", "MosaicML Streaming", "--json", tmp_path / "results.json"]  # It needs 5 GB.
    command = [sys.executable, "-m", "benchmarks", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    results = json.loads((tmp_path / "results.json").read_text())
    assert {each["rows"] for each in results["row-functions"].values()} == {2400}
    rows = {label: each["rows"] for label, each in results["pytorch"]["table"].items()}
    assert rows == {"petastorm_repeat": 20_000, "Hugging Face datasets": 2000, "Lance": 2000, "floor": 20_000}
    watched = results["spark"]["one_group"]
    assert watched["times"] >= 1 and 0 < watched["one epoch"]["consumer"] < watched["one epoch"]["cpu"]
    assert "1.00x (1.00 to 1.00)" in done.stdout
