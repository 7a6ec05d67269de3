from itertools import islice

import pytest

from petastorm_repeat import EpochValidator, TransformSpec, make_batch_reader, make_reader, mix
from petastorm_repeat.validation import EpochReport
from tests.support.datasets import ids_of, write_ids
from tests.support.reports import saved, worker

RARE = range(7)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("ids"), [12, 20, 18])


def mixture(url, rare=1, make=make_reader, **options):
    readers = {
        name: make(url, filters=[("id", op, 7)], **options) for name, op in [("rare", "<"), ("common", ">=")]
    }
    return mix(readers, {"rare": rare, "common": 2}, rows_per_epoch=31)


def watch(reader, validator, epochs=4):
    for _ in range(epochs):
        list(validator.watch(reader))
        reader.reset()
    return validator.report()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shard_remainder": "pad", "virtual_shards": 4},
        {"shard_remainder": "drop"},
        {"make": make_batch_reader, "batch_size": 4, "drop_final_batch": True},
    ],
)
@pytest.mark.parametrize("count", [1, 2])
def test_right_epochs_pass_alone_and_merged(url, tmp_path, options, count):
    readers = [mixture(url, cur_shard=n, shard_count=count, seed=0, **options) for n in range(count)]
    reports = [watch(reader, EpochValidator("id", reader)) for reader in readers]
    merged = EpochReport.merge(saved(tmp_path, reports))
    for report in (*reports, merged):
        report.assert_exact()
    assert "Exact: every source at its share, and its rows in turn, in 4 complete epochs" in str(merged)
    assert ("Counted only" in str(reports[0])) == (count > 1)


def test_faults_are_found(url):
    reader = mixture(url)
    first, second = (ids_of(reader.epoch(number)) for number in range(2))
    common = [place for place, key in enumerate(first) if key not in RARE]

    def with_key(key):
        return [key if place == common[0] else each for place, each in enumerate(first)]

    assert worker(reader, first, second, peek=first[:3]).ok
    again = worker(reader, first, first)
    assert [epoch.ok for epoch in again.epochs] == [True, False] and "out of turn" in str(again)
    assert worker(reader, with_key(first[common[1]])).epochs[0].duplicates == {first[common[1]]: 2}
    assert worker(reader, with_key(99)).epochs[0].unexpected == [99]
    assert not worker(reader, first[1:]).ok
    skewed = worker(reader, ids_of(mixture(url, rare=2)))
    assert not skewed.ok and "of the source 'common', whose share is 20.7" in str(skewed)


def test_it_follows_a_restart_under_new_weights(url):
    old, new = mixture(url), mixture(url, rare=5)
    watch(old, before := EpochValidator("id", old), 1)
    list(islice(before.watch(old), 9))
    new.load_state_dict(old.state_dict())
    (after := EpochValidator("id", new)).load_state_dict(before.state_dict())
    assert [(epoch.count, epoch.ok) for epoch in watch(new, after, 3).epochs] == [(31, True)] * 4


@pytest.mark.filterwarnings("ignore:Row 3 of")
def test_a_bad_row_that_comes_several_times_is_no_loss(url):
    reader = mixture(
        url, on_bad_row="pad", transform_spec=TransformSpec(lambda row: row if row["id"] != 3 else 0)
    )
    assert "apart from up to 2 bad rows" in str(watch(reader, EpochValidator("id", reader)))


@pytest.mark.filterwarnings("ignore:Row 3 of")
@pytest.mark.parametrize("lost", [0, 20])
def test_a_bad_row_hides_no_loss(url, lost):
    readers = mixture(
        url, on_bad_row="pad", transform_spec=TransformSpec(lambda row: row if row["id"] != 3 else 0)
    ).readers
    reader = mix(readers, {"rare": 7, "common": 43})
    validator = EpochValidator("id", reader)
    list(validator.watch(row for row in reader if row.id != lost or row.is_padding))
    report = validator.report()
    assert not report.ok and report.epochs[0].count == 48


def test_what_cannot_be_checked_is_refused(url):
    with pytest.raises(ValueError, match="'a' and 'b' both have 0"):
        EpochValidator("id", mix({"a": make_reader(url), "b": make_reader(url)}, {"a": 1, "b": 1}))
    with pytest.raises(ValueError, match="keep='samples'"):
        EpochValidator("id", mixture(url), keep="digest")
