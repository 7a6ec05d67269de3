"""Runs the manual. A page's Python blocks run in order, where `url` is a small plain Parquet dataset."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.support.datasets import write_ids
from tests.support.processes import run_file

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_every_snippet_runs(page, tmp_path, monkeypatch):
    url = write_ids(tmp_path / "data", [100] * 10, x=lambda i: np.float32(i / 1000), label=lambda i: i % 2)
    (tmp_path / "work").mkdir()
    (tmp_path / "page.py").write_text("\n".join([f"url = {url!r}", *blocks_of(page)]))
    monkeypatch.chdir(tmp_path / "work")
    result = run_file(tmp_path / "page.py")
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []
