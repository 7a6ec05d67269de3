from itertools import islice

import pytest

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader
from petastorm_repeat.ngram import NGram
from tests.support.datasets import write_ids
from tests.support.resuming import assert_resumes_everywhere, through_json

BY_ROW = TransformSpec(lambda row, rng: {**row, "x": rng.random()}, with_rng=True)
BY_FRAME = TransformSpec(lambda frame, rng: frame.assign(x=rng.random(len(frame))), with_rng=True)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("ids"), [7, 3, 8, 5], x=float)


def draws(url, epoch=0, count=1, **options):
    options = {"seed": 1, "transform_spec": BY_ROW, **options}
    readers = [make_reader(url, cur_shard=index, shard_count=count, **options) for index in range(count)]
    return {int(row.id): row.x for reader in readers for row in reader.epoch(epoch)}


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle_buffer_size": 10},
        {"shuffle_row_drop_partitions": 2, "shuffle_rows": True},
        {"count": 3},
        {"count": 2, "virtual_shards": 4},
        {"on_bad_row": "skip"},
        {"reader_pool_type": "dummy"},
        pytest.param({"reader_pool_type": "process", "workers_count": 1}, marks=pytest.mark.slow),
    ],
)
def test_a_rows_draws_depend_on_nothing_but_the_seed_the_epoch_and_the_row(url, options):
    assert draws(url, 1, **options) == draws(url, 1)


def test_they_differ_by_each_of_those(url):
    assert (
        len({x for each in (draws(url), draws(url, 1), draws(url, seed=2)) for x in each.values()}) == 3 * 23
    )


@pytest.mark.parametrize("span_row_groups", [False, None, True])
def test_a_row_is_the_same_in_every_window(url, span_row_groups):
    ngram, expected = (
        NGram({0: ["id", "x"], 1: ["id", "x"]}, 1, "id", span_row_groups=span_row_groups),
        draws(url),
    )
    rows = [
        row for window in make_reader(url, ngram, seed=1, transform_spec=BY_ROW) for row in window.values()
    ]
    assert rows and all(row.x == expected[row.id] for row in rows)


def test_a_frames_draws_follow_its_row_group(url):
    def values(**options):
        reader = make_batch_reader(url, transform_spec=BY_FRAME, seed=1, num_epochs=2, **options)
        return sorted((int(i), x) for batch in reader for i, x in zip(batch.id, batch.x, strict=True))

    assert values() == values(shuffle_buffer_size=12, batch_size=5)
    assert len({x for _, x in values()}) == 2 * 23


@pytest.mark.parametrize(("make", "spec"), [(make_reader, BY_ROW), (make_batch_reader, BY_FRAME)])
def test_an_unseeded_reader_draws_the_same_after_any_restart(url, make, spec):
    options = {"transform_spec": spec, "num_epochs": 2, "shuffle_buffer_size": 9, "reader_pool_type": "dummy"}
    options |= {"batch_size": 4} if make is make_batch_reader else {}

    def resume(state):
        (reader := make(url, **options)).load_state_dict(through_json(state))
        return reader

    first = make(url, **options)
    assert_resumes_everywhere(lambda: (first, first.state_dict), resume, lambda each: each.x.tolist())


def test_workers_that_take_over_draw_the_same(url):
    old = [make_reader(url, seed=1, transform_spec=BY_ROW, cur_shard=n, shard_count=2) for n in range(2)]
    head = [row for reader in old for row in islice(reader, 4)]
    (new := make_reader(url, transform_spec=BY_ROW)).load_state_dict([each.state_dict() for each in old])
    assert {int(row.id): row.x for row in [*head, *new]} == draws(url)


def test_it_needs_a_function():
    with pytest.raises(ValueError, match="needs a function"):
        TransformSpec(with_rng=True)
