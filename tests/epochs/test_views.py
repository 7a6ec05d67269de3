import subprocess
import sys

import numpy as np
import pytest

from petastorm_repeat.epochs import in_batches, sampled
from tests.support.recording import Recording


@pytest.mark.parametrize(("count", "size"), [(503, 7), (504, 7), (3, 7), (1, 1), (0, 7)])
def test_batches_hold_every_sample_in_order(count, size):
    expected = [list(range(start, min(start + size, count))) for start in range(0, count, size)]
    batches = in_batches(range(count), size)
    assert len(batches) == len(expected)
    assert [list(batch) for batch in batches] == expected
    assert [len(batch) for batch in batches] == [len(batch) for batch in expected]


def test_a_sample_is_read_when_its_batch_is_used_and_once():
    samples = Recording(range(503))
    batches = in_batches(sampled(samples, np.arange(503)[::-1]), 7)
    assert sum(map(len, batches)) == 503
    batch = batches[1:][0]
    assert samples.reads == []
    assert list(batch) == list(batch) == list(range(495, 488, -1))
    assert batch[-1] == 489
    assert samples.reads == list(range(495, 488, -1))


def test_views_index_as_lists_do():
    view = sampled(Recording("abcdef"), [5, 0, 0, -2])
    assert (list(view), view[-1], list(view[::-2]), view[np.int8(1)]) == (list("faae"), "e", list("ea"), "a")
    assert list(in_batches(range(10), 4)[-1]) == [8, 9]
    assert list(sampled("abc", [])) == []
    with pytest.raises(IndexError, match="4 elements"):
        view[4]


def test_a_huge_range_of_indices_takes_no_memory():
    assert sampled(range(10**15), range(0, 10**15, 2))[-1] == 10**15 - 2


def test_changing_the_indices_later_does_not_change_the_view():
    indices = np.array([0, 1])
    view = sampled("ab", indices)
    indices[0] = 1
    assert list(view) == ["a", "b"]


def test_an_index_error_inside_a_sample_is_not_the_end():
    class Faulty(Recording):
        def __getitem__(self, index):
            return [0, 1][index]

    with pytest.raises(IndexError):
        list(in_batches(Faulty(range(4)), 4)[0])


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        *[(lambda n=n: in_batches("ab", n), ValueError, "batch_size") for n in (0, -1, 2.0, True, None)],
        (lambda: in_batches(iter("ab"), 1), TypeError, r"Try list\(\)"),
        (lambda: sampled("ab", [0, 2]), IndexError, "2 samples"),
        (lambda: sampled("ab", range(3)), IndexError, "2 samples"),
        (lambda: sampled("ab", [True, False]), ValueError, "flatnonzero"),
        (lambda: sampled("ab", [[0]]), ValueError, "flat"),
    ],
)
def test_bad_arguments(make, kind, message):
    with pytest.raises(kind, match=message):
        make()


def test_numpy_is_the_only_library_loaded():
    code = "import sys, petastorm_repeat.epochs; print(*sorted({'pyarrow', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["numpy"]
