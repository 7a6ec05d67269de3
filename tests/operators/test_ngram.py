import datetime as dt

import numpy as np
import pytest

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader
from petastorm_repeat.ngram import NGram
from petastorm_repeat.predicates import in_negate, in_set
from petastorm_repeat.validation import assert_exact_epochs
from tests.support.datasets import write_ids

pytestmark = pytest.mark.both
TIMES = [0, 1, 2, 9, 10, 10, 11, 12, 13, 14]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(
        tmp_path_factory.mktemp("series"),
        [8, 2],
        t=TIMES.__getitem__,
        when=lambda i: dt.datetime(2020, 1, 1, TIMES[i]),
        falling=lambda i: -i,
        gappy=lambda i: i or None,
    )


def pairs(url, threshold=1, timestamp="t", overlap=True, spans=None, **options):
    ngram = NGram({0: ["id"], 1: ["id"]}, threshold, timestamp, overlap, span_row_groups=spans)
    with make_reader(url, ngram, **options) as reader:
        return [(window[0].id, window[1].id) for window in reader]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle_rows": True},
        {"shuffle_row_drop_partitions": 3},
        {"shuffle_buffer_size": 5},
        {"timestamp": "when", "threshold": dt.timedelta(hours=1)},
        {"timestamp": "when", "threshold": 3600 * 10**6},
    ],
)
def test_windows_break_at_gaps_but_not_at_shuffles(url, options):
    assert sorted(pairs(url, **options)) == [(i, i + 1) for i in (0, 1, 3, 4, 5, 6, 7, 8)]
    assert sorted(pairs(url, spans=False, **options)) == [(i, i + 1) for i in (0, 1, 3, 4, 5, 6, 8)]


@pytest.mark.parametrize(
    ("groups_per_file", "time", "breaks"),
    [(4, int, []), (2, int, [499]), (4, lambda i: i % 500, [499]), (4, lambda i: i % 250, [249, 499, 749])],
)
def test_windows_run_on_within_a_file_while_the_times_do(tmp_path, groups_per_file, time, breaks):
    url = write_ids(tmp_path, [250] * 4, groups_per_file, t=time)
    assert sorted(pairs(url, 1000)) == [(i, i + 1) for i in range(999) if i not in breaks]
    with make_reader(url, NGram({0: ["id"], 1: ["id"]}, 1000, "t")) as reader:
        assert_exact_epochs(reader, "id", reader, epochs=1)


def test_windows_that_run_on_refuse_a_transform_of_their_timestamps(url):
    spec = TransformSpec(lambda row: {**row, "t": row["t"] * 2})
    with pytest.raises(ValueError, match="transform changes the timestamps 't'"):
        pairs(url, transform_spec=spec)
    assert pairs(url, spans=False, transform_spec=spec) == [(4, 5)]


def test_without_overlap_a_window_starts_strictly_after_the_last(url):
    assert sorted(pairs(url, overlap=False)) == [(0, 1), (3, 4), (6, 7), (8, 9)]


def test_windows_follow_the_predicate_and_the_transform(url):
    spec = TransformSpec(lambda row: {**row, "id": row["id"] * 10})
    found = pairs(url, 2, predicate=in_negate(in_set([1, 4, 5, 6], "id")), transform_spec=spec)
    assert sorted(found) == [(0, 20), (70, 80), (80, 90)]


def test_shards_share_out_the_windows(url):
    shards = [pairs(url, cur_shard=index, shard_count=3) for index in range(3)]
    assert sorted(pair for shard in shards for pair in shard) == sorted(pairs(url))


def test_the_callers_ngram_is_not_changed(url):
    ngram = NGram({1: ["t|id"], -1: ["id"]}, 1, "t")
    with make_reader(url, ngram, shuffle_row_groups=False) as reader:
        assert {step: row._asdict() for step, row in next(reader).items()} == {
            -1: {"id": 0},
            0: {},
            1: {"id": 2, "t": 2},
        }
        rows = [{"id": i, "t": np.int8(t)} for i, t in enumerate([-128, 125, 126, 127])]
        assert ngram.form_ngram(rows, reader.schema) == [{-1: {"id": 1}, 0: {}, 1: {"id": 3, "t": 127}}]
    assert (ngram.fields, ngram.length) == ({1: ["t|id"], -1: ["id"]}, 3)
    assert ngram == NGram({-1: ["id"], 1: ["t|id"]}, 5, "id") != reader.ngram


@pytest.mark.parametrize(
    ("timestamp", "kind", "message"),
    [
        ("falling", NotImplementedError, "sorted by 'falling'"),
        ("gappy", ValueError, "null"),
        (".*", ValueError, "exactly one"),
        ("nope", ValueError, "exactly one"),
    ],
)
def test_unfit_timestamps(url, timestamp, kind, message):
    with pytest.raises(kind, match=message):
        pairs(url, timestamp=timestamp)


@pytest.mark.parametrize(
    "arguments",
    [
        ({}, 1, "t"),
        ({0: "id"}, 1, "t"),
        ({0: [3]}, 1, "t"),
        ({0: []}, None, "t"),
        ({0: []}, 1, None),
        ({0: []}, 1, "t", 2),
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match="but got"):
        NGram(*arguments)


def test_a_batch_reader_refuses_it(url):
    with pytest.raises(ValueError, match="make_reader"):
        make_batch_reader(url, NGram({0: ["id"]}, 1, "t"))
