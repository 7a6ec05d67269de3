"""Planted faults are named exactly, and right epochs pass."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from petastorm_repeat import EpochValidator

pytestmark = pytest.mark.both


def report_of(expected, *epochs, key="id", **options):
    validator = EpochValidator(key, expected)
    for number, keys in enumerate(epochs):
        validator.record(number, keys)
    return validator.report(**options)


def faults(epoch):
    return epoch.duplicates, epoch.missing, epoch.unexpected


def test_one_swapped_key_in_a_million():
    right = np.random.default_rng(0).permutation(1_000_000)
    wrong = np.where(right == 123_456, 654_321, right)
    report = report_of(range(1_000_000), right, wrong)
    assert [faults(epoch) for epoch in report.epochs] == [({}, [], []), ({654_321: 2}, [123_456], [])]
    assert [epoch.ok for epoch in report.epochs] == [True, False]
    with pytest.raises(AssertionError, match=r"1 repeated \(654321\); 1 missing \(123456\)"):
        report.assert_exact()


KINDS = [
    st.integers(-3, 3) | st.sampled_from([-(2**63), 2**63 - 1, 2**53, 2**53 + 1]),
    st.integers(0, 3) | st.sampled_from([2**63, 2**64 - 1, None]),
    st.sampled_from(["", "a", "a\0", "é", "None", None]),
    st.sampled_from([b"", b"\0", b"\0\0", b"\xff", b"a"]),
    st.tuples(st.integers(0, 2), st.sampled_from(["a", "b", None]), st.integers(0, 1)),
]


@given(st.sampled_from(KINDS).flatmap(lambda kind: st.tuples(st.lists(kind), st.lists(kind))))
def test_the_faults_are_the_difference_of_two_multisets(case):
    expected, delivered = case
    wanted, seen = Counter(expected), Counter(delivered)
    (epoch,) = report_of(expected, delivered, key=lambda element: element).epochs
    assert epoch.samples == delivered
    assert epoch.count == len(delivered)
    assert epoch.duplicates == {key: times for key, times in seen.items() if times > wanted[key] > 0}
    assert Counter(epoch.missing) == wanted - seen
    assert Counter(epoch.unexpected) == Counter(key for key in delivered if key not in wanted)
    assert epoch.ok == (wanted == seen)


@pytest.mark.parametrize(
    "expected",
    [
        [1, 2, 3],
        (1, 2, 3),
        {3, 1, 2},
        range(1, 4),
        np.array([1, 2, 3], np.uint8),
        iter([1, 2, 3]),
        pa.array([1, 2, 3]),
    ],
)
def test_any_collection_can_be_expected(expected):
    assert faults(report_of(expected, [3, 1, 1]).epochs[0]) == ({1: 2}, [2], [])


def test_a_counter_says_how_often_a_key_is_expected():
    assert report_of(Counter(a=2, b=1), ["b", "a"]).epochs[0].missing == ["a"]


def test_by_default_the_first_complete_epoch_is_expected():
    report = report_of(None, [1, 1, 2], [2, 1, 1], [2, 2, 1, 5])
    assert [faults(epoch) for epoch in report.epochs] == [({}, [], []), ({}, [], []), ({2: 2}, [1], [5])]
    assert "Pass `expected`" in str(report)


def test_text_matches_its_bytes_and_is_shown_as_text():
    epoch = report_of(["é", "b"], ["é".encode(), b"c"]).epochs[0]
    assert (epoch.samples, epoch.missing, epoch.unexpected) == (["é", "c"], ["b"], ["c"])
    assert report_of(["a"], [b"a", b"\xff"]).epochs[0].unexpected == [b"\xff"]


def test_record_adds_to_an_epoch():
    validator = EpochValidator("id", range(4))
    for epoch, keys in [(1, [3]), (0, [0, 1]), (1, 2), (0, np.array([2, 3]))]:
        validator.record(epoch, keys)
    first = validator.report()
    validator.record(1, [1, 0])
    assert [(e.number, e.complete, e.samples, e.missing) for e in first.epochs] == [
        (0, True, [0, 1, 2, 3], []),
        (1, True, [3, 2], [0, 1]),
    ]
    validator.assert_exact()


def test_missing_rows_are_allowed_up_to_the_given_number_and_repeats_never():
    assert [report_of(range(10), range(8), allow_missing=n).ok for n in (0, 1, 2)] == [False, False, True]
    assert report_of(range(10), range(8), allow_missing=2).epochs[0].missing == [8, 9]
    assert not report_of(range(3), [0, 0, 1], allow_missing=5).ok


def test_order_and_mixing():
    rng, rows = np.random.default_rng(0), np.arange(100_000)
    full, by_group = rng.permutation(rows), rng.permutation(rows.reshape(100, -1)).ravel()
    halves = np.concatenate([rng.permutation(half) for half in rows.reshape(2, -1)])
    epochs = report_of(rows, rows, full, full, by_group, halves).epochs
    assert [epoch.same_order for epoch in epochs] == [None, False, True, False, False]
    assert [epoch.mixing for epoch in epochs] == pytest.approx([0, 1, 1, 0, 0.5], abs=0.05)


def test_mixing_is_not_guessed():
    assert report_of(None, range(100)).epochs[0].mixing is None
    assert report_of([0, 1, 2] * 9, [2, 1, 0] * 9).epochs[0].mixing is None


def test_samples_is_a_sequence():
    samples = report_of(None, range(20, 0, -1)).epochs[0].samples
    assert (len(samples), samples[0], samples[-1], samples[1:6:2], samples[5:2]) == (
        20,
        20,
        1,
        [19, 17, 15],
        [],
    )
    assert np.asarray(samples).tolist() == list(samples) == list(range(20, 0, -1))
    assert samples != list(range(20))
    with pytest.raises(IndexError):
        samples[20]


def test_the_table_and_the_plain_data():
    report = report_of([b"a", b"\xff"], [b"a", b"\xff"], [b"a", b"a"])
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in str(report).splitlines()[2:4]]
    assert rows == [
        ["0", "2", "0", "0", "0", "-", "-", "exact"],
        ["1", "2", "1", "1", "0", "new", "-", "WRONG"],
    ]
    data = json.loads(json.dumps(report.to_dict()))
    assert data["ok"] is False
    assert data["epochs"][1]["missing"] == {"count": 1, "examples": ["\\xff"]}


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: EpochValidator(3), ValueError, "key must be a field name.*row_id_field"),
        (lambda: EpochValidator([]), ValueError, "key must be a field name"),
        (lambda: EpochValidator("id", 100), TypeError, r"range\(n\)"),
        (lambda: EpochValidator("id", [0.5]), TypeError, "integers, text or bytes.*double"),
        (lambda: EpochValidator("id", [1, "a"]), TypeError, "all text"),
        (lambda: EpochValidator("id", [2**70]), TypeError, "64-bit"),
        (lambda: EpochValidator(["a", "b"], [1, 2]), ValueError, "2 part"),
        (lambda: report_of([1], ["1"]), TypeError, "some are integers and some are text"),
        (lambda: report_of([-1], [2**63]), TypeError, "one 64-bit type"),
        (lambda: EpochValidator("id").record(-1, [1]), ValueError, "epoch must be"),
        (lambda: EpochValidator("id").report(allow_missing=-1), ValueError, "allow_missing must be"),
        (lambda: EpochValidator("id").watch([], epoch_size=0), ValueError, "epoch_size must be"),
        (lambda: EpochValidator("id").watch(5), TypeError, r"use record\(\)"),
        (lambda: EpochValidator("id").keras_callback("shout"), ValueError, "on_fault must be"),
    ],
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
