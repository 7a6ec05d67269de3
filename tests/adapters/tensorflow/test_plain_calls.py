"""Calls of tf.data's own that would break an epoch give the right rows, or an error."""

import numpy as np
import pytest
import tensorflow as tf

from petastorm_repeat import make_batch_reader, make_parquet_dataset, make_petastorm_dataset, make_reader
from petastorm_repeat.predicates import in_lambda
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids

pytestmark = [pytest.mark.both, pytest.mark.slow]
ROWS = 23
UNCOUNTED = {"predicate": in_lambda(["id"], lambda value: value >= 0)}
STORED = {"shuffle_row_groups": False}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("plain") / "data", [5, 9, 2, 7], x=float)


def rows(url, fuse=True, **options):
    return make_petastorm_dataset(make_reader(url, **options), fuse=fuse)


def same(element):
    return element


def always(row):
    return row.id >= 0


def parity(row):
    return row.id % 2


def batches_of(dataset):
    return [batch.id.tolist() for batch in dataset.as_numpy_iterator()]


def windows(dataset):
    return dataset.window(3).flat_map(tf.data.Dataset.zip)


def by_parity(dataset):
    return dataset.group_by_window(parity, lambda _, rows: rows.batch(4), window_size_func=lambda _: 4)


@pytest.mark.parametrize(
    ("options", "chain"),
    [
        ({}, lambda d: d.batch(4).shuffle(9)),
        ({}, lambda d: d.batch(4, drop_remainder=True).map(same).prefetch(2).shuffle(3).shuffle(3)),
        ({}, lambda d: d.map(same).batch(4).take(99).shuffle(tf.data.UNKNOWN_CARDINALITY)),
        (UNCOUNTED, lambda d: d.batch(4).map(same).shuffle(9)),
        ({}, lambda d: d.filter(always).batch(4).shuffle(9)),
        ({}, lambda d: windows(d).shuffle(9)),
        ({"num_epochs": 1}, lambda d: d.filter(always).cache().repeat().map(same).shuffle(9)),
        ({"num_epochs": 1}, lambda d: d.cache().repeat().batch(4).shuffle(9)),
        ({}, lambda d: d.batch(4).interleave(lambda b: tf.data.Dataset.from_tensor_slices(b), 3).shuffle(9)),
        ({"num_epochs": 1}, lambda d: by_parity(d.cache().repeat())),
        ({}, by_parity),
        ({}, lambda d: d.batch(4).interleave(tf.data.Dataset.from_tensor_slices, 3, num_parallel_calls=2)),
        ({}, lambda d: d.filter(always).shuffle(tf.data.UNKNOWN_CARDINALITY)),
        ({}, lambda d: d.bucket_by_sequence_length(lambda row: tf.cast(row.id, tf.int32), [5], [4, 4])),
    ],
)
def test_mixing_stays_inside_each_epoch(url, options, chain):
    dataset = chain(rows(url, **{"num_epochs": None, "seed": 0, **STORED, **options}))
    ids = ids_of(dataset.take(3 * ROWS))[: 3 * ROWS]
    assert_exact_epochs(ids, range(ROWS), 3)
    assert ids != [*range(ROWS)] * 3


@pytest.mark.parametrize(("size", "skipped"), [(2, 0), (4, 1), (30, 0)])
def test_shuffled_batches_are_those_of_tf_data_in_a_new_order_each_time(url, size, skipped):
    batches = rows(url, num_epochs=4, **STORED).batch(size).skip(skipped)
    dataset = batches.shuffle(4, seed=1)
    first, second, stored = batches_of(dataset), batches_of(dataset), batches_of(batches)
    assert sorted(first) == sorted(second) == sorted(stored)
    assert len(dataset) == len(stored)
    assert (first != second) == (size < ROWS)
    assert_exact_epochs([*range(size * skipped), *np.hstack(first)], range(ROWS), 4)


def test_shuffled_batches_follow_the_readers_seed_and_stay_endless(url):
    def dataset(seed):
        return rows(url, num_epochs=None, seed=seed, **STORED).batch(2).shuffle(9)

    assert (
        batches_of(dataset(1).take(20)) == batches_of(dataset(1).take(20)) != batches_of(dataset(2).take(20))
    )
    assert dataset(1).cardinality() == tf.data.INFINITE_CARDINALITY


@pytest.mark.parametrize(
    "chain",
    [lambda d: d.batch(2).shuffle(5), lambda d: d.interleave(tf.data.Dataset.from_tensors, 3), by_parity],
)
def test_a_checkpoint_restores_behind_it(url, tmp_path, chain):
    saved, restored = (iter(chain(rows(url, num_epochs=3))) for _ in range(2))
    head = ids_of(next(saved) for _ in range(7))
    tf.train.Checkpoint(it=restored).read(tf.train.Checkpoint(it=saved).write(str(tmp_path / "saved")))
    assert_exact_epochs(head + ids_of(restored), range(ROWS), 3)


def test_a_seed_that_is_no_constant(url):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        unknown = tf.compat.v1.placeholder(tf.int64, [])
        iterator = rows(url, num_epochs=2).shuffle(9, unknown).batch(99).make_initializable_iterator()
        session.run(iterator.initializer, {unknown: 3})
        assert_exact_epochs(session.run(iterator.get_next()).id.tolist(), range(ROWS), 2)
        with pytest.raises(ValueError, match="constant seed"):
            rows(url, num_epochs=2).shuffle(unknown, unknown)


def test_shuffled_batches_in_a_graph(url):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        dataset = rows(url, num_epochs=None).batch(2).map(same).shuffle(5)
        tensors = dataset.make_one_shot_iterator().get_next()
        assert_exact_epochs(ids_of(session.run(tensors) for _ in range(ROWS)), range(ROWS), 2)


def test_a_function_is_traced_once_however_often_its_call_is_made(url):
    dataset, traces = rows(url, num_epochs=2), []
    for step in (1, 10):

        def add(row):
            traces.append(step)  # noqa: B023
            if tf.reduce_all(row.id >= 0):
                row = row._replace(id=row.id + step)  # noqa: B023
            return row

        dataset = dataset.interleave(lambda row: tf.data.Dataset.from_tensors(add(row)), 2)
    dataset = dataset.batch(2).map(lambda batch: add(batch))
    step = 100
    assert_exact_epochs(ids_of(dataset.shuffle(3)), range(21, ROWS + 21), 2)
    assert traces == [1, 10, 10]


def test_an_unordered_call_over_several_epochs_keeps_the_order(url):
    def slow_at_the_end(batch):
        delay = tf.numpy_function(lambda ids: np.int64(sum(range(10**6 * (21 in ids)))), [batch.id], tf.int64)
        return batch._replace(id=batch.id + 0 * tf.ensure_shape(delay, []))

    dataset = rows(url, num_epochs=2, **STORED).batch(2).map(slow_at_the_end, 4, deterministic=False)
    assert ids_of(dataset) == [*range(ROWS)] * 2


@pytest.mark.parametrize(
    ("options", "chain"),
    [
        (UNCOUNTED, lambda d: d.batch(4, drop_remainder=True).shuffle(9)),
        (UNCOUNTED, lambda d: d.take(99).shuffle(9)),
        ({}, lambda d: d.enumerate().interleave(lambda *pair: tf.data.Dataset.from_tensors(pair), 2)),
        ({}, lambda d: d.snapshot("never written")),
    ],
)
def test_mixing_that_cannot_be_kept_inside_an_epoch_is_refused(url, options, chain):
    with pytest.raises(ValueError, match=r"one-epoch reader, and call repeat\(\) after"):
        chain(rows(url, num_epochs=2, **options))


@pytest.mark.parametrize(
    ("num_epochs", "chain"),
    [
        (2, lambda d: d.batch(4)),
        (2, lambda d: d.map(same).batch(4).shuffle(3).map(same)),
        (1, lambda d: d.cache().shuffle(9).batch(4)),
    ],
)
def test_a_late_shard_is_exact_with_no_seed(url, num_epochs, chain):
    shards = [ids_of(chain(rows(url, num_epochs=num_epochs)).shard(3, index)) for index in range(3)]
    assert sorted(np.hstack(shards)) == sorted([*range(ROWS)] * num_epochs)
    for shard in shards:
        assert_exact_epochs(shard, set(shard), num_epochs)


def test_endless_batches_of_one_call_can_be_sharded_and_shuffled(url):
    def ids(dataset, batches):
        return np.hstack([batch["id"] for batch in dataset.take(batches)])

    dataset = make_parquet_dataset(url, 2, num_epochs=None)
    assert_exact_epochs(ids(dataset.shuffle(5), ROWS), range(ROWS), 2)
    first, second = (set(ids(dataset.shard(2, index), 12)) for index in range(2))
    assert sorted([*first, *second]) == list(range(ROWS))


@pytest.mark.parametrize(
    "chain",
    [lambda d: d.take(9), lambda d: d.enumerate(), lambda d: d.repeat(2).batch(4, drop_remainder=True)],
)
def test_a_shard_of_a_shuffled_order_is_refused(url, chain):
    with pytest.raises(ValueError, match="cur_shard"):
        chain(rows(url)).shard(2, 0)
    chain(rows(url, **STORED)).shard(2, 0)


@pytest.mark.parametrize("before", [lambda d: d.repeat(2).batch(1), lambda d: d.take(99).repeat(2)])
def test_a_late_ignore_errors_skips_a_maps_errors_but_not_the_readers(url, before):
    def inverse(row):
        return row._replace(x=tf.debugging.check_numerics(1 / row.x, "zero"))

    assert_exact_epochs(ids_of(before(rows(url)).map(inverse).ignore_errors()), range(1, ROWS), 2)
    failing = rows(url, predicate=in_lambda(["id"], lambda value: value.nope))
    with pytest.raises(tf.errors.OpError, match="nope"):
        list(before(failing).ignore_errors())


def test_ignore_errors_is_refused_where_it_would_never_end(url):
    with pytest.raises(ValueError, match="straight after the map"):
        rows(url).cache().ignore_errors()


@pytest.mark.parametrize(
    ("options", "one", "other"),
    [
        ({}, lambda d: d.take(8), lambda d: d.skip(8)),
        ({}, lambda d: d.take(8), lambda d: d.skip(10)),
        ({}, lambda d: d.map(same).take(8), lambda d: d.batch(4).skip(2)),
        ({}, lambda d: d.batch(4).take(1), lambda d: d.batch(4).skip(1)),
        ({}, lambda d: d.skip(4).take(4), lambda d: d.skip(8)),
        (STORED, lambda d: d.take(8), lambda d: d.shuffle(9).skip(8)),
        (STORED, lambda d: d.take(8), lambda d: d.map(same, 2, deterministic=False).skip(8)),
        ({"num_epochs": None, **STORED}, lambda d: d.take(8), lambda d: d.skip(8)),
    ],
)
def test_a_split_whose_parts_would_overlap_is_refused(url, options, one, other):
    for first, second in ((one, other), (other, one)):
        dataset = rows(url, **options)
        first(dataset)
        with pytest.raises(ValueError, match="in_pseudorandom_split"):
            second(dataset)


def test_a_split_by_the_numbers_of_enumerate_is_disjoint_or_refused(url):
    def split(dataset):
        dataset.enumerate().filter(lambda _, row: row.id > 3)  # It takes no number.
        held_out = dataset.enumerate().filter(lambda number, _: number % 5 == 0)
        return held_out, dataset.enumerate().filter(lambda number, _: number % 5 != 0)

    assert sorted(int(row.id) for part in split(rows(url, **STORED)) for _, row in part) == list(range(ROWS))
    with pytest.raises(ValueError, match="Two filters on the numbers"):
        split(rows(url))
    dataset = rows(url)
    for _ in range(2):
        assert len(list(dataset.enumerate().filter(lambda number, _: number % 5 == 0))) == 5


def test_a_take_or_a_skip_that_is_no_split_runs(url):
    dataset = rows(url)
    cuts = [dataset.take(1), dataset.skip(8), dataset.skip(8).take(3), dataset.take(20).skip(2)]
    assert [len(ids_of(cut)) for cut in cuts] == [1, 15, 3, 18]


def test_a_split_of_a_fixed_order_is_disjoint(url):
    dataset = rows(url, **STORED).shuffle(99, reshuffle_each_iteration=False)
    held_out, training = dataset.take(8), dataset.skip(8)
    assert_exact_epochs(ids_of(held_out) + ids_of(training.shuffle(9).repeat().take(15)), range(ROWS), 1)
    assert set(ids_of(held_out.shuffle(9).take(8))) == set(ids_of(held_out))


def even_ids(batch):
    return tf.boolean_mask(batch.id, batch.id % 2 == 0)


@pytest.mark.parametrize(
    "chain",
    [
        lambda d: d.map(even_ids),
        lambda d: d.map(lambda batch: batch.id[1:]),
        lambda d: d.map(tf.function(lambda batch: tf.concat([batch.id, batch.id], 0))),
        lambda d: d.take(9).map(even_ids).prefetch(1),
        lambda d: d.unbatch().repeat(2).batch(4, drop_remainder=True).map(lambda batch: batch.id[:2]),
        lambda d: d.unbatch().map(lambda row: tf.stack([row.id, row.id])).unbatch(),
    ],
)
def test_a_count_is_refused_behind_a_step_that_changes_the_number_of_rows(url, chain):
    with make_batch_reader(url, batch_size=4) as reader:
        next(iter(chain(make_petastorm_dataset(reader))))
        with pytest.raises(ValueError, match=r"number of rows in a batch|of single rows"):
            reader.state_dict(consumed=2)


@pytest.mark.parametrize(
    "function",
    [
        lambda batch: tf.math.log(batch.x) + tf.random.uniform(tf.shape(batch.x), dtype=tf.float64),
        tf.function(lambda batch: tf.reshape(tf.stack([batch.x, batch.x], 1), [-1, 1, 2])),
        lambda batch: (tf.numpy_function(same, [batch.x], tf.float64), batch.id),
        lambda batch: (tf.cond(batch.id[0] > 3, lambda: batch.x, lambda: -batch.x), batch.id),
    ],
)
def test_a_count_holds_behind_a_map_that_keeps_the_rows(url, function):
    with make_batch_reader(url, batch_size=4, **STORED) as reader:
        next(iter(make_petastorm_dataset(reader).map(function)))
        reader.load_state_dict(reader.state_dict(consumed=4))
        assert ids_of(reader) == list(range(4, ROWS))
