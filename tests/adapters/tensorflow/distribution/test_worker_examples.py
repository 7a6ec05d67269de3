from pathlib import Path

import pytest

from tests.support.forks import framework_of, run_forked

EXAMPLES = Path(__file__).parents[4] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multi_worker_tensorflow", "spark_barrier", "torch_distributed"])
def test_the_example_merges_exact_epochs(name, tmp_path):
    script = EXAMPLES / f"{name}.py"
    done = run_forked(framework_of(script.read_text()), script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.splitlines()[-1] == "3 exact epochs of 1009 rows on 2 workers"
