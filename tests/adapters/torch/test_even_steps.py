"""Ranks make equal steps with no padding, and one rank's state serves all at every step."""

from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petastorm_repeat.pytorch import make_parquet_loader
from tests.support.datasets import ids_of, write_ids
from tests.support.resuming import through_json


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("ids"), [400, 1, 600], tokens=lambda i: [i] * (1 + i % 5))


def ranks(url, count, size, rows=1001, **options):
    options = {"filters": [("id", "<", rows)], "virtual_shards": 12, "reader_pool_type": "dummy", **options}
    options |= {"pad_value": 0} if options.get("bucket_by") else {"schema_fields": ["id"]}
    return [make_parquet_loader(url, size, cur_shard=n, shard_count=count, **options) for n in range(count)]


def batches_of(loader):
    return [ids_of([batch]) for batch in loader]


def test_a_rank_that_would_be_a_step_short_splits_its_last_batch(url):
    first, second = map(list, ranks(url, 2, 10))
    assert sorted(ids_of(first + second)) == list(range(1001))
    assert [[len(batch["id"]) for batch in each[-3:]] for each in (first, second)] == [
        [10, 10, 1],
        [10, 9, 1],
    ]
    assert not any(batch["is_padding"].any() for batch in first + second)


def test_a_collate_fn_need_not_know_of_padding(url):
    loaders = ranks(url, 2, 10, collate_fn=lambda rows: [row["id"] for row in rows])
    assert sorted(i for loader in loaders for batch in loader for i in batch) == list(range(1001))


@pytest.mark.slow
@settings(max_examples=25)
@given(st.integers(2, 4), st.integers(2, 3), st.integers(1, 3), st.integers(0, 7), st.booleans(), st.data())
def test_any_ranks_state_resumes_all_after_every_step(url, count, size, steps, extra, is_bucketed, data):
    rows = count * size * steps + extra
    options = {"rows": rows, "bucket_by": "tokens" if is_bucketed else None}
    whole = list(map(batches_of, ranks(url, count, size, **options)))
    assert sorted(i for rank in whole for batch in rank for i in batch) == list(range(rows))
    old = ranks(url, count, size, **options)
    loops = list(map(iter, old))
    assert {len(loader) for loader in old} == set(map(len, whole)) == {-(-rows // (count * size))}
    new = ranks(url, count, size, **options)
    for done in range(1, len(whole[0]) + 1):
        list(map(next, loops))
        states = [through_json(loader.state_dict()) for loader in old]
        state = data.draw(st.sampled_from([*states, states]))
        for loader, expected in zip(new, whole, strict=True):
            loader.load_state_dict(state)
            assert (loader.batches_left, batches_of(loader)) == (len(expected) - done, expected[done:])
        if not is_bucketed:
            assert states == states[:1] * count
            (one,) = ranks(url, 1, count * size, **options)
            one.load_state_dict(state)
            assert sorted(ids_of(one)) == sorted(i for rank in whole for batch in rank[done:] for i in batch)


def test_fewer_rows_left_than_ranks_is_an_error_unless_padding_is_asked_for(url):
    (one,) = ranks(url, 1, 20)
    last = ids_of(islice(ranks(url, 1, 20)[0], 50, None))
    list(islice(one, 50))
    with pytest.raises(ValueError, match=r"has 1 left for 2 ranks.*shard_remainder='pad'"):
        ranks(url, 2, 10)[0].load_state_dict(one.state_dict())
    padded = ranks(url, 2, 10, shard_remainder="pad")
    for loader in padded:
        loader.load_state_dict(one.state_dict())
    (first,), (second,) = padded
    assert (ids_of([first]), first["is_padding"].tolist(), second["is_padding"].tolist()) == (
        last,
        [False],
        [True],
    )


def test_batches_of_one_row_pad_and_a_collate_fn_must_then_keep_the_flag(url):
    first, second = map(list, ranks(url, 2, 1, rows=5))
    assert [batch["is_padding"].item() for batch in first + second] == [False] * 5 + [True]
    with pytest.raises(ValueError, match="collate_fn leaves out 'is_padding'"):
        list(ranks(url, 2, 1, rows=5, collate_fn=len)[0])
    assert list(ranks(url, 2, 1, rows=5, collate_fn=len, shard_remainder="pad")[1]) == [1, 1, 1]
    assert list(ranks(url, 2, 1, rows=4, collate_fn=len)[1]) == [1, 1]
