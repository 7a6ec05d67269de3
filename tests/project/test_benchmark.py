"""The benchmark at a tiny scale. It checks each contender's rows itself, and fails if any are wrong."""

import json
import sys
from types import SimpleNamespace

import pytest

from benchmarks import measuring
from benchmarks.__main__ import main
from tests.support.forks import TENSORFLOW, TORCH, run_together


def forked(command, cwd, env, **_):
    modules = TENSORFLOW if json.loads(command[-1])["contender"] == "pipeline" else TORCH
    return run_together(modules, [(command[1:], env)], cwd)[0]


@pytest.mark.slow
def test_it_runs_and_reports_ratios(tmp_path, monkeypatch, capsys):
    options = ["--only", "row-functions", "pytorch", "stats", "spark", "--cases", "one_group"]
    options += ["--scale", "0.01", "--repeats", "1"]
    options += ["--without", "MosaicML Streaming", "--json", tmp_path / "results.json"]  # It needs 5 GB.
    monkeypatch.setattr(sys, "argv", ["benchmarks", *map(str, options)])
    monkeypatch.setattr(measuring, "subprocess", SimpleNamespace(run=forked))
    main()
    results = json.loads((tmp_path / "results.json").read_text())
    assert {each["rows"] for each in results["row-functions"].values()} == {2400}
    rows = {label: each["rows"] for label, each in results["pytorch"]["table"].items()}
    assert rows == {"petastorm_repeat": 20_000, "Hugging Face datasets": 2000, "Lance": 2000, "floor": 20_000}
    watched = results["spark"]["one_group"]
    assert watched["times"] >= 1 and 0 < watched["one epoch"]["consumer"] < watched["one epoch"]["cpu"]
    assert "1.00x (1.00 to 1.00)" in capsys.readouterr().out
