"""keep="digest": what it finds, how it merges, and how it is saved."""

import json
import os
import pickle
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petastorm_repeat import EpochValidator, make_batch_reader
from petastorm_repeat._validation.expected.stored import OpenFile
from petastorm_repeat.predicates import in_lambda
from petastorm_repeat.validation import EpochReport
from tests.support.datasets import write_ids
from tests.support.reports import saved, worker

SAMPLE = Path(__file__).parent.parent / "samples" / "epoch_report_v2.parquet"


def digested(expected, *epochs, **options):
    return worker(expected, *epochs, keep="digest", **options)


def differences(epoch):
    return Counter({key: seen - 1 for key, seen in epoch.duplicates.items()}), Counter(epoch.missing)


def assert_named(expected, delivered, workers=1, **options):
    parts = [digested(expected, delivered[rank::workers], **options) for rank in range(workers)]
    (epoch,) = EpochReport.merge(parts).epochs
    came, wanted = Counter(delivered), Counter(expected)
    assert (epoch.faults_named, epoch.ok) == (True, came == wanted)
    assert differences(epoch) == (came - wanted, wanted - came)


@pytest.mark.both
@settings(max_examples=25)
@given(st.data())
@pytest.mark.parametrize(
    "keys",
    [
        st.integers(-(2**63), 2**63 - 1) | st.none(),
        st.integers(0, 2**64 - 1),
        st.text(max_size=12) | st.none(),
        st.binary(max_size=48) | st.sampled_from([b"", b"\0", b"\0\0"]),
        st.tuples(st.integers(0, 2) | st.none(), st.integers(0, 2)),
    ],
)
def test_any_difference_is_named(keys, data):
    pool = data.draw(st.lists(keys, min_size=1, max_size=12))
    expected, delivered = (data.draw(st.lists(st.sampled_from(pool), max_size=30)) for _ in range(2))
    assert_named(pool + expected, delivered, data.draw(st.integers(1, 3)), key=lambda element: element)


@settings(max_examples=30)
@given(start=st.integers(0, 2**40), bits=st.integers(2, 8), times=st.sampled_from([1, 2, 256]))
def test_faults_that_keep_the_count_the_sum_and_the_xor(start, bits, times):
    """Half of a block of keys takes the other half's place, chosen so that even sums of powers agree."""
    block = [start * 1024 + i for i in range(2 ** (bits + 1))]
    odd, even = ([key for key in block if key.bit_count() % 2 == side] for side in (1, 0))
    expected, delivered = block * times, even * 2 * times
    for power in range(bits + 1):
        assert sum(key**power for key in odd) == sum(key**power for key in even)
    assert np.bitwise_xor.reduce(expected) == np.bitwise_xor.reduce(delivered)
    assert_named(expected, delivered)


def test_faults_that_an_xor_of_hashes_would_miss():
    assert_named([1, 1, 2, 3], [2, 2, 2, 3])
    assert_named([1, 2], [1, 2] + [2] * 2**16)


def test_parts_that_change_places_between_keys():
    assert_named([(1, 2), (3, 4)], [(1, 4), (3, 2)], key=["a", "b"])
    assert_named([(1, 2)], [(2, 1)], key=["a", "b"])


@pytest.mark.parametrize("keep", ["samples", "digest"])
@pytest.mark.parametrize("step", [1, -1])
def test_an_unsigned_key_that_wrapped_round_is_named(keep, step):
    expected, delivered = ([2**64 - 5, 2], [-5, 2])[::step]
    with pytest.raises(TypeError, match=r"one 64-bit type.* -5 .*row_id_field"):
        worker(expected, delivered, keep=keep)


def test_a_long_text_is_checked_whole_and_named_by_its_start():
    folder = "é" * 19 + "/" + "é" * 20
    (epoch,) = digested([folder + "a", folder + "b"], [(folder + "a").encode()] * 2).epochs
    shown = "é" * 19 + "/\\xc3..."
    assert (epoch.missing, epoch.duplicates) == ([shown], {shown: 2})


@pytest.mark.parametrize("seed", range(3))
def test_four_thousand_faults_are_named(seed):
    order = np.random.default_rng(seed).permutation(30_000).tolist()
    assert_named(range(30_000), order[2000:] + order[-2000:])


def test_more_faults_are_said_to_be_too_many():
    report = digested(range(30_000), np.arange(30_000) // 2)
    (epoch,) = report.epochs
    assert (report.ok, epoch.faults_named, epoch.missing, epoch.duplicates) == (False, False, [], {})
    assert "too many keys differ" in str(report) and "|        ? |" in str(report)
    report = digested(range(30_000), range(20_000), allow_missing=10_000)
    assert not report.ok and "more than a digest can check" in str(report)


def test_missing_rows_may_be_allowed_and_hide_no_swap():
    assert digested(range(10), range(8), allow_missing=2).ok
    assert not digested(range(10), [0, *range(8)], allow_missing=2).ok


def test_order_is_told_whatever_the_batches_and_the_first_epoch_can_be_the_standard():
    validator, ids = EpochValidator("id", keep="digest"), np.arange(200_000)
    for order, batches in [(ids, 1), (ids, 50), (np.roll(ids, 1), 50), (ids[1:], 1)]:
        list(validator.watch({"id": each} for each in np.array_split(order, batches)))
    epochs = validator.report().epochs
    assert [(e.same_order, e.missing) for e in epochs] == [(None, []), (True, []), (False, []), (False, [0])]
    with pytest.raises(ValueError, match="keep='samples'"):
        _ = epochs[0].samples


def test_what_is_kept_does_not_grow_with_the_rows():
    def size(rows):
        validator = EpochValidator("id", range(rows), label="id", keep="digest")
        list(validator.watch({"id": ids} for ids in np.arange(rows).reshape(-1, 100)))
        validator.assert_exact()
        return len(pickle.dumps(validator))

    assert size(1_000_000) < 1.01 * size(10_000) < 400_000


def test_a_part_of_an_epoch_is_only_counted(tmp_path):
    with make_batch_reader(write_ids(tmp_path, [5, 5]), cur_shard=0, shard_count=2) as reader:
        right, short = digested(reader, range(5), peek=[1]), digested(reader, range(4))
    assert (right.ok, short.ok, [epoch.faults_named for epoch in right.epochs]) == (True, False, [False] * 2)
    assert "Counted only" in str(right) and "Exact" not in str(right)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shard_remainder": "drop", "filters": [("id", ">", 4)]},
        {"shard_remainder": "pad", "batch_size": 4, "drop_final_batch": True},
        {"predicate": in_lambda(["id"], lambda id: id % 3 > 0)},
    ],
)
def test_each_worker_computes_a_share_of_the_expected_digest(tmp_path, options):
    url, reports = write_ids(tmp_path / "data", [7, 0, 9, 3, 8, 5, 6]), []
    for index in range(3):
        with make_batch_reader(url, cur_shard=index, shard_count=3, seed=0, **options) as reader:
            validator = EpochValidator("id", reader, keep="digest", share=(index, 3))
            list(validator.watch(reader))
        validator.assert_exact()
        reports.append(validator.report())
    paths = saved(tmp_path, reports)
    merged = EpochReport.merge(paths)
    assert (merged.ok, merged.epochs[0].faults_named) == (True, True)
    with pytest.raises(ValueError, match=r"All 3 shares.*share 1"):
        EpochReport.merge(paths[::2])


def test_the_shares_read_each_row_group_once(tmp_path, monkeypatch):
    url, reads, read = write_ids(tmp_path, [4] * 7), [], OpenFile.read
    monkeypatch.setattr(OpenFile, "read", lambda *a: (reads.append((a[0].file.path, a[1])), read(*a))[1])
    reports = [digested(url, range(1 + index, 28, 2), share=(index, 2)) for index in range(2)]
    assert len(reads) == len(set(reads)) == 7
    assert EpochReport.merge(reports).epochs[0].missing == [0]


def test_shares_of_a_range():
    rows = 1_200_000
    reports = [digested(range(rows), np.arange(1 + index, rows, 2), share=(index, 2)) for index in range(2)]
    assert EpochReport.merge(reports).epochs[0].missing == [0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: EpochValidator("id", keep="all"), "keep must be one of"),
        (lambda: EpochValidator("id", range(3), share=(0, 2)), "needs keep='digest'"),
        (lambda: digested(range(3), share=(2, 2)), r"share must be \(index, count\)"),
        (
            lambda: EpochReport.merge([digested(range(3)), worker(range(3))]),
            "keep='digest' and keep='samples'",
        ),
        (lambda: EpochReport.merge([digested([1]), digested([2])]), "expect different keys"),
        (lambda: EpochReport.merge([digested([1]), digested([1], share=(0, 2))]), "share=None and share="),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def sample_report():
    """What the stored sample was made from."""
    expected = [(i - 2, "é" * (i % 30)) for i in range(64)]
    validator = EpochValidator(["n", "s"], expected, label="n", keep="digest")
    for epoch in (expected, [*expected[::2], *expected[3::2], (2**40, None)]):
        list(validator.watch({"n": n, "s": s} for n, s in epoch))
    return validator.report()


@pytest.mark.both
def test_the_stored_sample_still_opens_and_merges_with_a_new_digest(tmp_path):
    report, new = EpochReport.load(SAMPLE), sample_report()
    assert [(e.missing, e.duplicates) for e in report.epochs] == [([], {}), ([(-1, "é")], {(2**40, None): 2})]
    assert report.to_dict() == new.to_dict() and report.epochs[0].label_mixing < 0.7
    assert len(EpochReport.merge([report, new]).epochs[0].duplicates) == 64
    report.to_html(tmp_path / "page.html")
    assert "1099511627776" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_any_damage_is_named_or_harmless(tmp_path):
    whole, right, refused = SAMPLE.read_bytes(), json.dumps(EpochReport.load(SAMPLE).to_dict()), 0
    for place in np.random.default_rng(0).integers(len(whole), size=40).tolist():
        (tmp_path / "a").write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            assert json.dumps(EpochReport.load(tmp_path / "a").to_dict()) == right
        except ValueError as error:
            assert "is damaged" in str(error)
            refused += 1
    assert refused > 20


def draw_epoch(rng, stored, workers):
    """Each worker's keys: a fair deal, with up to two faults."""
    order = rng.sample(stored, len(stored))
    parts = [order[rank::workers] for rank in range(workers)]
    for fault in rng.choices(["lose", "repeat", "stray", "copy", "unshard"], k=rng.choice([0, 0, 1, 2])):
        own, other = rng.choice(parts), rng.choice(parts)
        own[:] = {
            "lose": own[rng.randint(1, 2) :],
            "repeat": [*own, rng.choice(stored)],
            "stray": [*own[1:], stored[0] + stored[0] + stored[-1]],
            "copy": other,
            "unshard": order,
        }[fault]
    return parts


@pytest.mark.parametrize("seed", range(4))
def test_samples_and_digests_give_the_same_verdicts(seed):
    def verdicts(report):
        return report.ok, [
            (e.complete, e.ok, e.count, e.expected_count, len(e.missing)) for e in report.epochs
        ]

    rng, seen = random.Random(seed), Counter()
    for _ in range(int(os.environ.get("DELIVERIES", 30))):
        form = rng.choice([int, str, lambda number: f"{number:060}"])
        stored = [form(number) for number in range(1, rng.randint(2, 25))]
        stored += stored[: rng.choice([0, 0, 2])]
        workers, expected, allowed = rng.randint(1, 3), rng.choice([stored, None]), rng.choice([0, 0, 1])
        epochs = [draw_epoch(rng, stored, workers) for _ in range(rng.randint(1, 3))]
        own = [[parts[rank] for parts in epochs] for rank in range(workers)]
        if len(epochs) > 1 and rng.random() < 0.2:
            own[-1].pop()
        found = []
        for keep in ("samples", "digest"):
            reports = [worker(expected, *each, keep=keep, allow_missing=allowed) for each in own]
            found.append(list(map(verdicts, [*reports, EpochReport.merge(reports)])))
        assert found[0] == found[1], (expected, own)
        seen[found[0][-1][0]] += 1
    assert seen[True] and seen[False]


@pytest.mark.parametrize("rows", [100, 20_000])
def test_unsharded_workers_are_found_with_nothing_expected(rows):
    merged = EpochReport.merge([digested(None, range(rows)), digested(None, range(rows)[::-1])])
    assert not merged.ok and "overlapping shards" in str(merged)
    assert len(merged.epochs[0].duplicates) == (100 if rows == 100 else 0)


def test_large_digests_that_may_overlap_are_not_passed():
    merged = EpochReport.merge([digested(None, range(20_000)), digested(None, range(19_999, 40_000))])
    assert not merged.ok and "UNKNOWN" in str(merged) and "Pass `expected`, or use" in str(merged)
