"""The ranks of a real process group compare what they have opened."""

import json

import pytest

from tests.support.datasets import write_ids
from tests.support.forks import TORCH, run_forked

pytestmark = pytest.mark.slow
ROWS = list(range(41))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    urls = write_ids(folder / "data", [20, 21]), write_ids(folder / "other", [21, 20])
    done = run_forked(TORCH, "-m", "tests.support.ranks_job", *urls, str(folder))
    assert done.returncode == 0, done.stderr[-4000:]
    return lambda case, life=0: [json.loads((folder / f"{life}-{n}.json").read_text())[case] for n in (0, 1)]


@pytest.mark.parametrize(
    ("case", "problem"),
    [
        ("seed", "seed is 42 on rank 0 and 43 on rank 1"),
        ("batch size", "batch_size is 10 on rank 0 and 11 on rank 1"),
        ("files", "data is '41 rows in 1 files"),
        ("same shard", "ranks 0 and 1 both have cur_shard=0"),
        ("filters of plain shards", "filters is"),
        ("seeds of new shards", "seed is 0 on rank 0 and 1 on rank 1"),
        ("a state on one", "only one has loaded a state"),
        ("unsharded", "the reader is not sharded"),
        ("unsharded dataset", "the reader is not sharded"),
        ("unsharded in workers", "the reader is not sharded"),
    ],
)
def test_the_second_rank_names_the_difference(outcomes, case, problem):
    assert problem in outcomes(case)[1]


@pytest.mark.parametrize(
    ("case", "life"),
    [
        ("seeds of plain shards", 0),
        ("alone and then together", 0),
        ("two on the same data", 0),
        ("a state on all", 0),
        ("restart", 1),
    ],
)
def test_ranks_that_agree_share_an_exact_epoch(outcomes, case, life):
    first, second = outcomes(case, life)
    assert sorted(first + second) == ROWS


@pytest.mark.parametrize("case", ["all on each, as asked", "evaluating", "files of their own"])
def test_each_rank_may_read_a_whole_dataset(outcomes, case):
    assert list(map(sorted, outcomes(case))) == [ROWS, ROWS]


@pytest.mark.parametrize(
    ("case", "rows"),
    [("table", 20), ("table again", 60), ("table of a reader", 20), ("table before the group", 20)],
)
def test_a_table_that_grows_between_two_ranks_is_read_at_one_version(outcomes, case, rows):
    first, second = outcomes(case)
    assert sorted(first + second) == list(range(rows))


def test_under_lightning_an_unsharded_reader_is_refused_for_training(outcomes):
    assert any("the reader is not sharded" in each for each in outcomes("lightning", 1))
