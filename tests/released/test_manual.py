"""The snippets of 0.1.0's manual run with the changelog's upgrade steps, where `url` is plain Parquet."""

import numpy as np
import pyarrow as pa
import pytest

from tests.project.test_docs import PAGES, blocks_of
from tests.released.samples import SAMPLES, write_groups
from tests.support.forks import framework_of, run_forked

UPGRADES = {"assert len(loader) == 11": "assert loader.batches_left == 11"}

# test_docs.py runs these same programs, on the same columns and row groups.
TODAYS = {"\n".join(blocks_of(page)).strip() for page in PAGES}
CHANGED = [
    page for page in sorted((SAMPLES / "manual").glob("*.py.txt")) if page.read_text().strip() not in TODAYS
]


@pytest.mark.slow
@pytest.mark.parametrize("page", CHANGED, ids=lambda page: page.name)
def test_every_snippet_runs(page, tmp_path):
    ids = np.arange(1000, dtype=np.int64)
    table = pa.table({"id": ids, "x": (ids / 1000).astype(np.float32), "label": ids % 2})
    files = {f"part-{first:05d}.parquet": [100] * min(3, 10 - first) for first in range(0, 10, 3)}
    write_groups(tmp_path / "data", table, files)
    (tmp_path / "work").mkdir()
    text = page.read_text()
    for old, new in UPGRADES.items():
        text = text.replace(old, new)
    (tmp_path / "page.py").write_text(f"url = {str(tmp_path / 'data')!r}\n{text}")
    result = run_forked(framework_of(text), tmp_path / "page.py", cwd=tmp_path / "work")
    assert result.returncode == 0, result.stderr[-4000:]
