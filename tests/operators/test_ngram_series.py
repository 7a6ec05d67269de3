"""Windows that follow series through row groups and files."""

import datetime
import tempfile
from itertools import islice, pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petastorm_repeat import make_reader
from petastorm_repeat.ngram import NGram
from petastorm_repeat.predicates import in_lambda
from petastorm_repeat.validation import assert_exact_epochs
from tests.support.datasets import write_ids
from tests.support.resuming import assert_resumes_everywhere, through_json


def ngram(length, gap=100, **options):
    return NGram(
        {step: ["id"] for step in range(length)}, gap, "time", **{"span_row_groups": True, **options}
    )


def ids_in(window):
    return tuple(int(row.id) for row in window.values())


def plain_windows(rows, length, gap, overlap):
    """`rows` are (series, time, id)."""
    windows = []
    for series in {row[0] for row in rows}:
        own, ended = sorted(row[1:] for row in rows if row[0] == series), -1
        for first in range(len(own) - length + 1):
            times, ids = zip(*own[first : first + length], strict=True)
            if all(b - a <= gap for a, b in pairwise(times)) and (overlap or times[0] > ended):
                windows.append(ids)
                ended = times[-1]
    return sorted(windows)


@settings(max_examples=60)
@given(
    st.data(),
    st.lists(st.integers(1, 8), min_size=1, max_size=6),
    st.integers(1, 5),
    st.booleans(),
    st.booleans(),
)
def test_every_window_comes_once_through_shards_and_a_hand_over(data, groups, length, overlap, spans):
    cell = st.tuples(st.sampled_from(["a", "b", None]), st.integers(0, 20))
    cells = data.draw(st.lists(cell, min_size=sum(groups), max_size=sum(groups)))
    group_of = [number for number, size in enumerate(groups) for _ in range(size)]
    rows = [
        ((name, 0 if spans else group_of[i]), time, i) for i, (name, time) in enumerate(cells) if i % 7 != 3
    ]
    expected = plain_windows(rows, length, 5, overlap)
    wanted = ngram(length, 5, timestamp_overlap=overlap, span_row_groups=spans, group_by="name")
    options = {"shuffle_buffer_size": 6, "seed": 0, "require_non_empty": False, "reader_pool_type": "dummy"}
    options["predicate"] = in_lambda(["id"], lambda i: i % 7 != 3)
    with tempfile.TemporaryDirectory() as folder:
        url = write_ids(Path(folder), groups, 2, name=lambda i: cells[i][0], time=lambda i: cells[i][1])
        old = [make_reader(url, wanted, cur_shard=n, shard_count=3, **options) for n in range(3)]
        head = [window for reader in old for window in islice(reader, 2)]
        (new := make_reader(url, wanted, **options)).load_state_dict([each.state_dict() for each in old])
        assert sorted(map(ids_in, [*head, *new])) == expected
        assert sum(reader.num_rows for reader in old) == len(expected)
        if expected:
            assert_exact_epochs(whole := make_reader(url, wanted, **options), "id", whole, epochs=1)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    def day(i):
        return datetime.date(2020, 1, 1 + i // 2)

    return write_ids(
        tmp_path_factory.mktemp("days"), [7, 1, 9, 6], time=day, shop=lambda i: i % 2, tags=lambda i: [i]
    )


def test_it_resumes_everywhere_and_shards_can_be_equal(url):
    def reader(index=1):
        shard = {"cur_shard": index, "shard_count": 2, "shard_remainder": "drop"}
        return make_reader(url, ngram(3, 1, group_by=["shop"]), shuffle_buffer_size=5, num_epochs=2, **shard)

    def resume(state):
        (new := reader()).load_state_dict(through_json(state))
        return new

    first = reader()
    whole = assert_resumes_everywhere(lambda: (first, first.state_dict), resume, ids_in)
    whole += map(ids_in, reader(0))
    assert len(whole) == 2 * 18 and set(whole) == {(i, i + 2, i + 4) for i in range(19)}
    with pytest.raises(ValueError, match="NGram was"):
        make_reader(url, ngram(3, 1)).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("group_by", "message"),
    [("absent", "group_by must name fields"), ("tags", "single values"), (3, "must be a field")],
)
def test_bad_series(url, group_by, message):
    with pytest.raises(ValueError, match=message):
        make_reader(url, ngram(2, group_by=group_by))
