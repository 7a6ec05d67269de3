"""Watching plain iterables: what is a pass, when it is complete, and what the diagnosis says."""

import itertools
import pickle
import subprocess
import sys
import tracemalloc
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from petastorm_repeat import EpochValidator
from petastorm_repeat.validation import assert_exact_epochs

Row = namedtuple("Row", "id name")


def batches(ids, size):
    ids = np.array(ids)
    return [{"id": ids[start : start + size]} for start in range(0, len(ids), size)]


def passes(validator):
    return [(epoch.number, epoch.complete, epoch.count) for epoch in validator.report().epochs]


@pytest.mark.parametrize(
    "elements",
    [
        [Row(1, "a"), Row(np.int32(2), np.str_("b"))],
        [Row(np.array([1, 2]), np.array(["a", "b"]))],
        [({"id": [1, 2], "name": ("a", "b")}, [0.5, 0.5])],
        [[{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]],
        [{0: Row(1, "a"), 1: Row(2, "b")}, {0: Row(2, "b"), 1: Row(3, "c")}],
        [pd.DataFrame({"id": [1, 2], "name": ["a", "b"]})],
        [pa.table({"id": [1, 2], "name": ["a", "b"]})],
        [np.array([(1, "a"), (2, "b")], [("id", "i2"), ("name", "U1")])],
    ],
)
def test_fields_are_found_in_any_element_and_it_passes_unchanged(elements):
    validator = EpochValidator(["id", "name"], [(2, "b"), (1, "a")])
    watched = validator.watch(elements)
    assert len(watched) == len(elements)
    assert all(got is given for got, given in zip(watched, elements, strict=True))
    assert validator.report().epochs[0].samples == [(1, "a"), (2, "b")]
    validator.assert_exact()


@pytest.mark.parametrize("key", [lambda pair: pair[1], lambda x, y: y])
def test_a_key_function_takes_the_element_or_its_items(key):
    validator = EpochValidator(key)
    list(validator.watch([(0.5, 7), (0.5, [8, 9])]))
    assert validator.report().epochs[0].samples == [7, 8, 9]


def test_an_unknown_key_field_lists_the_fields():
    with pytest.raises(ValueError, match=r"'idd' is not in the elements; their fields are \['id', 'name'\]"):
        list(EpochValidator("idd").watch([(Row(1, "a"), 0)]))


def test_keys_are_copied_from_a_reused_buffer():
    def refill(buffer):
        for start in (0, 2):
            buffer[:] = start, start + 1
            yield {"id": buffer}

    for dtype in (np.int64, np.uint64):
        validator = EpochValidator("id")
        list(validator.watch(refill(np.zeros(2, dtype))))
        assert validator.report().epochs[0].samples == [0, 1, 2, 3]


def test_an_abandoned_pass_counts_its_repeats_but_not_its_losses():
    validator = EpochValidator("id", range(6))
    right = validator.watch(batches(range(6), 2))
    iter(right)
    next(iter(right))
    assert not validator.report().ok
    list(right)
    assert passes(validator) == [(None, False, 2), (0, True, 6)]
    assert validator.report().ok
    next(iter(validator.watch(batches([4, 4, 0, 1], 2))))
    last = validator.report().epochs[-1]
    assert (last.complete, last.duplicates, last.missing, validator.report().ok) == (False, {4: 2}, [], False)


def test_repeats_are_shown_even_with_nothing_to_expect():
    validator = EpochValidator("id")
    next(iter(validator.watch(batches([4, 4, 5, 1], 3))))
    (epoch,) = validator.report().epochs
    assert (epoch.duplicates, epoch.unexpected) == ({4: 2}, [])


def test_a_pass_of_known_length_is_complete_without_the_end_signal():
    short = EpochValidator("id", range(7))
    list(itertools.islice(short.watch(batches(range(6), 2)), 3))
    assert short.report().epochs[0].missing == [6]
    unsized = EpochValidator("id", range(6))
    list(itertools.islice(unsized.watch(iter(batches(range(6), 2))), 3))
    assert passes(unsized) == [(0, True, 6)]


def test_a_pass_that_fails_is_not_complete():
    def failing():
        yield {"id": 0}
        raise OSError

    validator = EpochValidator("id")
    with pytest.raises(OSError):
        list(validator.watch(failing()))
    assert passes(validator) == [(None, False, 1)]


@pytest.mark.parametrize("size", [1, 7, 503, 1200])
def test_epoch_size_cuts_inside_batches(size):
    validator = EpochValidator("id", range(503))
    list(validator.watch(batches(list(range(503)) * 3 + [0, 1], size), epoch_size=503))
    epochs = validator.report().epochs
    assert [epoch.samples for epoch in epochs] == [list(range(503))] * 3 + [[0, 1]]
    assert [len(epoch.missing) for epoch in epochs] == [0, 0, 0, 501]


def test_padding_takes_room_but_is_no_sample():
    element = {"id": np.array([0, 1, 0, 1, 0, 1]), "is_padding": np.array([0, 0, 1, 0, 0, 1], bool)}
    validator = EpochValidator("id", range(2))
    list(validator.watch([element], epoch_size=3))
    assert [epoch.samples for epoch in validator.report().epochs] == [[0, 1], [1, 0]]


def test_threads_may_share_a_watched_iterator():
    validator = EpochValidator("id", range(2000))
    watched = validator.watch(iter([{"id": n} for n in range(2000)]))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: next(watched), range(2000)))
    assert passes(validator) == [(0, True, 2000)]
    assert pickle.loads(pickle.dumps(validator.report())).ok


def test_an_integer_key_is_kept_in_at_most_sixteen_bytes():
    validator = EpochValidator("id")
    elements = batches(range(200_000), 64)
    tracemalloc.start()
    before = pa.total_allocated_bytes()
    list(validator.watch(elements))
    kept = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - before
    tracemalloc.stop()
    assert 8 <= kept / 200_000 <= 16


def assert_cause(validator, cause):
    with pytest.raises(AssertionError) as raised:
        validator.assert_exact()
    causes = [line for line in str(raised.value).splitlines() if line.startswith("Likely cause")]
    assert len(causes) == 1 and cause in causes[0]


@pytest.mark.parametrize(
    ("elements", "epoch_size", "cause"),
    [
        (batches([0, 1, 2, 0, 1, 3, 4, 2, 3, 4], 2), 5, "a shuffle after a repeat"),
        (batches(range(4), 2), None, "a dropped last batch: every batch had 2 samples"),
        (batches(list(range(5)) * 3, 2), None, "Pass epoch_size=5"),
        (batches(range(1, 6), 2), None, "names other data"),
        (batches([0, 2, 4], 2), None, "a step that loses rows"),
    ],
)
def test_the_likely_cause(elements, epoch_size, cause):
    validator = EpochValidator("id", range(5))
    list(validator.watch(elements, epoch_size=epoch_size))
    assert_cause(validator, cause)


def test_a_reader_continued_mid_pass_is_told_from_a_dropped_batch():
    validator = EpochValidator("id", range(12))
    watched = validator.watch(iter(batches(range(12), 3)))
    next(iter(watched))
    list(watched)
    assert validator.report().epochs[1].missing == [0, 1, 2]
    assert_cause(validator, "a reader continued mid-pass")


def test_no_complete_epoch_is_explained():
    validator = EpochValidator("id")
    assert_cause(validator, "nothing was recorded")
    next(iter(validator.watch(batches(range(4), 2))))
    assert_cause(validator, "every pass was stopped early")


def test_the_test_helper():
    right = batches(range(10), 3)
    assert [epoch.count for epoch in assert_exact_epochs(right, "id", range(10), epochs=3).epochs] == [10] * 3
    assert assert_exact_epochs(lambda: iter(right), "id").ok
    assert assert_exact_epochs(itertools.cycle(right), "id", range(10), epoch_size=10).ok
    with pytest.raises(AssertionError, match="Epoch 1 has 0 samples"):
        assert_exact_epochs(iter(right), "id", range(10))
    with pytest.raises(AssertionError, match="pass epoch_size"):
        assert_exact_epochs(itertools.cycle(right), "id", range(10))
    with pytest.raises(AssertionError, match="should give 2 epochs, but it ended after 1"):
        assert_exact_epochs(right, "id", range(10), epoch_size=10)


def test_the_validator_loads_no_framework_and_no_code_of_the_plan_or_the_engine():
    code = "import sys, petastorm_repeat.validation; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "petastorm_repeat._validation.expected.argument" in loaded
    unwanted = [
        "petastorm_repeat._order",
        "petastorm_repeat._runtime",
        "tensorflow",
        "keras",
        "torch",
        "pyspark",
    ]
    assert [name for name in unwanted if name in loaded] == []
