"""The examples that use the validator, run as a user would, outside the checkout."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parent.parent.parent / "examples"


def run(name, folder, *arguments):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name, *arguments], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def table_rows(text):
    """Each table row's epoch, rows, repeated and missing."""
    found = re.findall(r"^\| +(\d+) \| +([\d,]+) \| +(\d+) \| +(\d+) \|", text, re.MULTILINE)
    return [tuple(int(cell.replace(",", "")) for cell in row) for row in found]


@pytest.mark.both
def test_train_digits(tmp_path):
    printed = run("train_digits.py", tmp_path, "--html", "epochs.html")
    assert float(re.search(r"Accuracy on 360 held-out digits: ([\d.]+)%", printed)[1]) > 93
    assert table_rows(printed) == [(epoch, 1437, 0, 0) for epoch in range(10)]
    assert printed.count("| new ") == 9
    assert [path.name for path in tmp_path.iterdir()] == ["epochs.html"]


def test_eight_rows(tmp_path):
    lines = run("eight_rows.py", tmp_path).splitlines()
    sides = [(line[7:39], line[39:]) for line in lines[1:11]]
    assert [sorted(right.split()[:8]) for _, right in sides] == [list("01234567")] * 10
    assert any("lost" in wrong for wrong, _ in sides)
    assert "a shuffle after a repeat" in lines[-1]


@pytest.mark.legacy
def test_audit_petastorm(tmp_path):
    _, mixed, peeked, mended = run("audit_petastorm.py", tmp_path).split("\n\n| epoch")
    assert [(rows, repeated == missing > 100) for _, rows, repeated, missing in table_rows(mixed)] == [
        (1009, True)
    ] * 3
    assert "a shuffle after a repeat" in mixed
    ((_, rows, repeated, missing),) = table_rows(peeked)
    assert (rows + missing, repeated, missing >= 200) == (1009, 0, True)
    assert "a reader continued mid-pass" in peeked
    assert table_rows(mended) == [(0, 1009, 0, 0)]
