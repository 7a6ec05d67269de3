"""Runs the manual. A page's Python blocks run in order, where `url` is a small plain Parquet dataset."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

from tests.support.datasets import write_ids
from tests.support.forks import framework_of, run_forked

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PACKAGE = "petastorm_repeat"


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors_of(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def api_index():
    """The modules and the names in each row of docs/api.md."""
    lines = (ROOT / "docs" / "api.md").read_text().splitlines()
    rows = [
        [re.findall(r"`([^`]+)`", cell) for cell in line.split("|")] for line in lines if line[:3] == "| `"
    ]
    return [
        ([name if name == PACKAGE else f"{PACKAGE}.{name}" for name in modules], [*purpose, *names])
        for _, modules, purpose, names, *_ in rows
    ]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_every_snippet_runs(page, tmp_path):
    url = write_ids(tmp_path / "data", [100] * 10, x=lambda i: np.float32(i / 1000), label=lambda i: i % 2)
    (tmp_path / "work").mkdir()
    (tmp_path / "page.py").write_text(text := "\n".join([f"url = {url!r}", *blocks_of(page)]))
    result = run_forked(framework_of(text), tmp_path / "page.py", cwd=tmp_path / "work")
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_to_a_heading_finds_it(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*\.md|)#([^)]+)\)", page.read_text())
    assert [link for link in links if link[1] not in anchors_of(page.parent / (link[0] or page.name))] == []


def test_the_api_index_names_every_public_module():
    paths = [path.relative_to(ROOT).with_suffix("").parts for path in (ROOT / PACKAGE).rglob("*.py")]
    public = {".".join(parts) for parts in paths if not any(part.startswith("_") for part in parts)}
    assert {module for modules, _ in api_index() for module in modules} == {PACKAGE, *public}


@pytest.mark.slow
def test_every_name_in_the_api_index_exists():
    for modules, names in api_index():
        loaded = [importlib.import_module(module) for module in modules]
        assert [name for name in names if not any(hasattr(module, name) for module in loaded)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []
