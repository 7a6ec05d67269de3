import json
import warnings

import numpy as np
import pytest

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader
from petastorm_repeat.ngram import NGram
from petastorm_repeat.predicates import in_lambda
from tests.support.datasets import ids_of, write_ids
from tests.support.processes import run_python

both_readers = pytest.mark.parametrize("make", [make_reader, make_batch_reader])


@pytest.fixture
def url(tmp_path):
    return write_ids(tmp_path, [5] * 6, other=str)


def shards_of(make, url, count, **options):
    return [list(make(url, cur_shard=index, shard_count=count, **options)) for index in range(count)]


@both_readers
@pytest.mark.parametrize(("sizes", "lengths"), [([5] * 6, [8, 8, 7, 7]), ([1, 28], [8, 7, 7, 7])])
def test_lengths_differ_by_one_at_most(make, tmp_path, sizes, lengths):
    shards = list(map(ids_of, shards_of(make, write_ids(tmp_path, sizes), np.int64(4), shuffle_rows=True)))
    assert list(map(len, shards)) == lengths
    assert sorted(row for shard in shards for row in shard) == list(range(sum(sizes)))


@pytest.mark.slow
def test_unseeded_shards_in_separate_processes_are_the_dataset(url):
    program = "import petastorm_repeat as p; print([int(r.id) for r in p.make_reader({!r}, {})])"
    outputs = [run_python(program.format(url, f"cur_shard={i}, shard_count=2")).stdout for i in range(2)]
    assert sorted(row for output in outputs for row in json.loads(output)) == list(range(30))


def test_a_shard_reads_only_the_groups_that_hold_its_rows(url, groups_read):
    assert sorted(ids_of(make_reader(url, cur_shard=1, shard_count=4))) == list(range(8, 16))
    assert sorted(group for group, _ in groups_read) == [1, 2, 3]


@both_readers
@pytest.mark.parametrize(
    "selecting", [{"predicate": in_lambda(["id"], lambda value: value < 11)}, {"filters": [("id", "<", 11)]}]
)
def test_dropping_and_padding_count_the_selected_rows(make, url, selecting):
    dropped = list(map(ids_of, shards_of(make, url, 3, shard_remainder="drop", **selecting)))
    assert list(map(len, dropped)) == [3, 3, 3]
    assert len({row for shard in dropped for row in shard} & set(range(11))) == 9
    padded = shards_of(make, url, 3, shard_remainder="pad", **selecting)
    assert [len(ids_of(shard)) for shard in padded] == [4, 4, 4]
    elements = [element for shard in padded for element in shard]
    is_padding = np.hstack([element.is_padding for element in elements])
    assert sorted(np.array(ids_of(elements))[~is_padding]) == list(range(11))


def test_counting_reads_the_predicates_columns_alone(url, groups_read):
    odd = in_lambda(["id"], lambda value: value % 2)
    assert make_reader(url, predicate=odd, cur_shard=0, shard_count=2, shard_remainder="drop").num_rows == 7
    assert sorted(groups_read) == [(group, ["id"]) for group in [0, *range(6)]]  # The first is asked twice.


def test_a_counted_predicate_is_not_asked_again_and_must_not_vary(url):
    asked = []
    odd = in_lambda(["id"], lambda value: asked.append(value) or value % 2)
    reader = make_reader(url, predicate=odd, cur_shard=0, shard_count=2, shard_remainder="drop", num_epochs=2)
    asked.clear()
    assert (len(ids_of(reader)), asked) == (14, [])
    changing = in_lambda(["id"], lambda value: asked.append(value) or asked.count(value) == 1)
    with pytest.raises(ValueError, match="must keep the same rows each time"):
        make_reader(url, predicate=changing, shard_remainder="drop")


def test_the_dropped_row_changes_between_epochs(url):
    reader = make_reader(url, cur_shard=0, shard_count=4, shard_remainder="drop", shuffle_row_groups=False)
    assert len({tuple(ids_of(reader.epoch(number))) for number in range(8)}) == 8


def test_an_empty_shard_is_padded_too(tmp_path):
    options = {"shard_remainder": "pad", "require_non_empty": False}
    shards = shards_of(make_reader, write_ids(tmp_path, [2]), 3, **options)
    assert [[bool(row.is_padding) for row in shard] for shard in shards] == [[False], [False], [True]]


def test_a_transform_may_not_undo_equal_lengths(url):
    options = {"shard_remainder": "drop", "transform_spec": TransformSpec(lambda frame: frame[1:])}
    with pytest.raises(ValueError, match="must keep the number of rows"):
        shards_of(make_batch_reader, url, 2, **options)


def test_no_ngram_window_is_lost_at_a_shards_edge(url):
    ngram = NGram({0: ["id"], 1: ["id"]}, 1, "id")
    shards = shards_of(
        make_reader, url, 4, schema_fields=ngram, shuffle_row_drop_partitions=2, shuffle_rows=True
    )
    pairs = sorted((window[0].id, window[1].id) for shard in shards for window in shard)
    assert pairs == [(row, row + 1) for row in range(29) if row != 14]  # A file ends there.


def test_resharding_follows_set_epoch_and_not_a_peek(url):
    readers = [
        make_reader(url, cur_shard=i, shard_count=2, reshard_each_epoch=True, seed=0) for i in range(2)
    ]
    deals = []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for epoch in range(3):
            for reader in readers:
                reader.set_epoch(epoch)
            next(readers[0])
            readers[0].reset()
            shards = list(map(ids_of, readers))
            assert sorted(shards[0] + shards[1]) == list(range(30))
            deals.append(frozenset(shards[0]))
    assert len(set(deals)) > 1
    readers[0].reset()
    with pytest.warns(UserWarning, match="used again.*set_epoch"):
        assert frozenset(ids_of(readers[0])) == deals[-1]
