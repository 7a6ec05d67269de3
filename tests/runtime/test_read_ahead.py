import itertools
import threading

import pytest

from petastorm_repeat._runtime.pool import Pool
from petastorm_repeat._runtime.read_ahead import Job, ReadAhead, Ready


def test_results_keep_the_order_of_their_jobs_whichever_ends_first():
    second_is_done = threading.Event()
    jobs = [Job(lambda: second_is_done.wait(60)), Ready("between"), Job(second_is_done.set)]
    assert list(ReadAhead(Pool("thread", 2), iter(jobs), max_jobs=5, ceiling=256 << 20)) == [
        True,
        "between",
        None,
    ]


@pytest.mark.parametrize(("nbytes", "most"), [(1, 6), (13 << 20, 2), (1 << 30, 2)])
def test_it_draws_no_further_than_its_limits(pool, nbytes, most):
    drawn = itertools.count()
    ahead = ReadAhead(pool, (Job(int, nbytes) for _ in drawn), max_jobs=6, ceiling=256 << 20)
    next(ahead)
    pool.stop()
    pool.join()
    assert 1 <= next(drawn) <= 1 + most + 1  # One more may have met the stopped pool.


def fail():
    raise KeyError("gone")


@pytest.mark.parametrize(
    "jobs",
    [lambda: iter([Ready(1), Job(fail), Ready(3)]), lambda: (Ready(n or fail()) for n in (1, 0, 3))],
    ids=["in a job", "between jobs"],
)
def test_an_error_comes_in_its_place_and_is_never_skipped(pool, jobs):
    ahead = ReadAhead(pool, jobs(), max_jobs=5, ceiling=256 << 20)
    assert next(ahead) == 1
    for _ in range(2):
        with pytest.raises(KeyError, match="gone"):
            next(ahead)


def test_a_jobs_stop_iteration_is_not_the_end(pool):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(ReadAhead(pool, iter([Job(iter(()).__next__)]), max_jobs=5, ceiling=256 << 20))
