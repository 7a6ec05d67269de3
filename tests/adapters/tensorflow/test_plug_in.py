"""Petastorm's own reader: how it fails with its own dataset, and is exact with ours."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from petastorm_repeat import make_batch_reader, make_petastorm_dataset, make_reader
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*make_batch_reader")
ROWS = 1009


@pytest.fixture
def petastorm():
    import petastorm
    import petastorm.tf_utils

    return petastorm


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return "file://" + write_ids(tmp_path_factory.mktemp("data"), [101] * 9 + [100])


@pytest.fixture(scope="module")
def spark_url(spark, tmp_path_factory):
    url = f"file://{tmp_path_factory.mktemp('spark')}/data"
    spark.range(ROWS).repartition(7).write.parquet(url)
    return url


def repeats_and_losses(ids):
    counts = Counter(ids[:ROWS])
    return sum(counts.values()) - len(counts), ROWS - len(counts)


def shuffle_over_epochs(make, to_dataset, url):
    with make(url, num_epochs=3) as reader:
        return ids_of(to_dataset(reader).unbatch().shuffle(500).batch(ROWS))


def peek_then_read(make, to_dataset, url):
    with make(url) as reader:
        dataset = to_dataset(reader).unbatch().shuffle(200)
        next(iter(dataset))
        return ids_of(dataset.repeat(3).batch(ROWS))


@pytest.mark.both
@pytest.mark.slow
@pytest.mark.parametrize("case", [shuffle_over_epochs, peek_then_read])
def test_our_epochs_of_data_from_spark_are_exact(spark_url, case):
    assert_exact_epochs(case(make_batch_reader, make_petastorm_dataset, spark_url), range(ROWS), 3)


@pytest.mark.legacy
@pytest.mark.slow
@pytest.mark.parametrize("case", [shuffle_over_epochs, peek_then_read])
def test_petastorm_repeats_and_loses_rows_of_the_same_data(petastorm, spark_url, case):
    ids = case(petastorm.make_batch_reader, petastorm.tf_utils.make_petastorm_dataset, spark_url)
    assert min(repeats_and_losses(ids)) > 10


@pytest.mark.legacy
@pytest.mark.parametrize("pool", ["thread", "dummy"])
@pytest.mark.parametrize("kind", ["make_reader", "make_batch_reader"])
@pytest.mark.parametrize("as_function", [False, True])
def test_petastorms_reader_is_exact_after_a_peek_and_a_take(petastorm, url, pool, kind, as_function):
    made = []

    def make():
        made.append(getattr(petastorm, kind)(url, reader_pool_type=pool, workers_count=2))
        return made[-1]

    if not as_function:
        next(make())
    dataset = make_petastorm_dataset(make if as_function else made[0])
    rows = (dataset.unbatch() if made[0].batched_output else dataset).shuffle(200)
    next(iter(rows))
    assert len(list(rows.take(5))) == 5
    ids = ids_of(rows.repeat(3).batch(100))
    assert_exact_epochs(ids, range(ROWS), 3)
    assert ids[:ROWS] != ids[ROWS : 2 * ROWS]
    assert [reader.stopped for reader in made[-3:]] == [as_function] * min(len(made), 3)
    for reader in made:
        reader.stop()


@pytest.mark.legacy
@pytest.mark.parametrize("pool", ["thread", "dummy"])
def test_an_unread_reader_is_not_read_twice(petastorm, url, pool):
    calls = []
    spec = petastorm.TransformSpec(lambda frame: calls.append(1) or frame)
    with petastorm.make_batch_reader(url, transform_spec=spec, reader_pool_type=pool) as reader:
        assert len(list(make_petastorm_dataset(reader))) == len(calls) == 10


@pytest.mark.legacy
def test_an_end_that_petastorm_reports_too_early_loses_nothing(petastorm, url, monkeypatch):
    from petastorm.workers_pool import EmptyResultError

    with petastorm.make_batch_reader(url) as reader:
        get_results, calls = reader._workers_pool.get_results, []

        def racing():
            calls.append(None)
            if len(calls) == 9:
                raise EmptyResultError
            return get_results()

        monkeypatch.setattr(reader._workers_pool, "get_results", racing)
        assert_exact_epochs(ids_of(make_petastorm_dataset(reader).repeat(2)), range(ROWS), 2)


@pytest.mark.legacy
def test_two_iterators_at_once_need_a_function(petastorm, url):
    dataset = make_petastorm_dataset(lambda: petastorm.make_batch_reader(url, workers_count=1))
    for column in zip(*tf.data.Dataset.zip((dataset, dataset)), strict=True):
        assert_exact_epochs(ids_of(column), range(ROWS), 1)
    with petastorm.make_batch_reader(url, workers_count=1) as reader:
        dataset = make_petastorm_dataset(reader)
        with pytest.raises(tf.errors.OpError, match="a function that makes the reader"):
            list(tf.data.Dataset.zip((dataset, dataset)))


@pytest.mark.legacy
@pytest.mark.parametrize(
    ("pool", "num_epochs", "as_function"),
    [
        ("thread", 3, False),
        ("thread", None, False),
        ("dummy", None, True),
        pytest.param("process", 3, False, marks=pytest.mark.slow),
    ],
)
def test_each_epoch_of_petastorms_reader_is_exact(petastorm, url, pool, num_epochs, as_function):
    made = []

    def make():
        made.append(
            petastorm.make_batch_reader(url, reader_pool_type=pool, workers_count=2, num_epochs=num_epochs)
        )
        return made[-1]

    dataset = make_petastorm_dataset(make if as_function else make()).unbatch().shuffle(500).batch(ROWS)
    next(iter(dataset))
    assert_exact_epochs(ids_of(dataset.take(4)), range(ROWS), num_epochs or 4)
    for reader in made:
        reader.stop()


@pytest.mark.legacy
def test_options_with_which_petastorm_loses_rows_are_refused(petastorm, url):
    options = {"shuffle_rows": True, "shuffle_row_drop_partitions": 2, "seed": 1, "workers_count": 2}
    with petastorm.make_batch_reader(url, **options) as reader:
        assert sorted(ids_of(reader)) != list(range(ROWS))
        with pytest.raises(ValueError, match="Leave shuffle_rows off"):
            make_petastorm_dataset(reader)
    with petastorm.make_reader(url, **options) as reader:
        assert_exact_epochs(ids_of(make_petastorm_dataset(reader).batch(99)), range(ROWS), 1)


@pytest.mark.legacy
def test_only_an_unshuffled_reader_of_petastorms_can_be_split_or_sharded(petastorm, url):
    with petastorm.make_batch_reader(url, shuffle_row_groups=False, workers_count=2) as reader:
        dataset = make_petastorm_dataset(reader)
        for parts in ([dataset.take(3), dataset.skip(3)], [dataset.shard(2, 0), dataset.shard(2, 1)]):
            assert_exact_epochs([row for part in parts for row in ids_of(part)], range(ROWS), 1)
    with petastorm.make_batch_reader(url) as reader, pytest.raises(ValueError, match="cur_shard"):
        make_petastorm_dataset(reader).shard(2, 0)


@pytest.mark.legacy
@pytest.mark.parametrize("as_ngram", [False, True])
def test_elements_are_petastorms_in_either_mode(petastorm, shared_data, as_ngram):
    import petastorm.ngram

    import petastorm_repeat.ngram

    url = f"file://{shared_data}/petastorm-legacy/0.7.6"
    names = ["id", "image_png", "matrix_uint16", "matrix_string", "sensor_name", "decimal"]

    def leaves(make, ngram, to_dataset):
        fields = ngram({0: ["id"], 1: names}, 10**6, "id") if as_ngram else names
        with make(url, fields, shuffle_row_groups=False, reader_pool_type="dummy") as reader:
            dataset = to_dataset(reader)
            first, spec = next(dataset.as_numpy_iterator()), dataset.element_spec
        first, spec = (first[1], spec[1]) if as_ngram else (first, spec)
        return {n: (getattr(spec, n), np.asarray(getattr(first, n)).tolist()) for n in names}

    theirs = leaves(petastorm.make_reader, petastorm.ngram.NGram, petastorm.tf_utils.make_petastorm_dataset)
    assert leaves(petastorm.make_reader, petastorm.ngram.NGram, make_petastorm_dataset) == theirs
    assert leaves(make_reader, petastorm_repeat.ngram.NGram, make_petastorm_dataset) == theirs


def test_a_function_may_make_our_reader(url):
    dataset = make_petastorm_dataset(lambda: make_reader(url, seed=0)).shuffle(50).batch(100)
    first, second = ids_of(dataset), ids_of(dataset)
    assert_exact_epochs(first + second, range(ROWS), 2)
    assert (len(dataset), first == second) == (11, False)
