import numpy as np
import psutil
import pytest
import tensorflow as tf

from petastorm_repeat import TransformSpec, make_batch_reader, make_petastorm_dataset, make_reader
from petastorm_repeat.ngram import NGram
from petastorm_repeat.predicates import in_lambda
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids
from tests.support.processes import our_threads, run_python, threads_left

pytestmark = pytest.mark.both
ROWS = 53


@pytest.fixture
def url(tmp_path):
    return write_ids(tmp_path / "data", [10, 7, 20, 1, 15], x=float)


def dataset_of(url, make=make_reader, **options):
    return make_petastorm_dataset(make(url, **options))


def orders(ids, rows=ROWS):
    return {tuple(epoch) for epoch in np.reshape(ids, (-1, rows))}


def same(row):
    return row


def always(row):
    return row.id >= 0


@pytest.mark.slow
@pytest.mark.parametrize("num_epochs", [10, None])
@pytest.mark.parametrize(
    ("make", "before"),
    [
        (make_reader, same),
        (make_reader, lambda rows: rows.map(same, num_parallel_calls=2, deterministic=False)),
        (make_reader, lambda rows: rows.filter(always).prefetch(3)),
        (make_reader, lambda rows: rows.batch(3).unbatch()),
        (make_reader, lambda rows: rows.flat_map(tf.data.Dataset.from_tensors)),
        (make_batch_reader, lambda batches: batches.unbatch()),
        (make_batch_reader, lambda batches: batches.map(same).unbatch()),
    ],
)
def test_eight_rows_give_ten_permutations(tmp_path, num_epochs, make, before):
    dataset = before(dataset_of(write_ids(tmp_path, [8]), make, num_epochs=num_epochs, seed=0)).shuffle(8)
    ids = ids_of(dataset.take(80))
    assert_exact_epochs(ids, range(8), 10)
    assert len(orders(ids, 8)) >= 9


def test_a_plain_dataset_shows_the_fault_that_we_prevent(tmp_path):
    reader = make_reader(write_ids(tmp_path, [8]), num_epochs=10)
    with pytest.raises(AssertionError):
        assert_exact_epochs(
            ids_of(make_petastorm_dataset(reader, fuse=False).shuffle(8, seed=0)), range(8), 10
        )


@pytest.mark.parametrize("fuse", [True, False])
def test_shuffle_then_repeat_is_exact_after_a_peek_a_take_and_a_break(url, fuse):
    dataset = make_petastorm_dataset(make_reader(url), fuse=fuse).shuffle(20).repeat(3)
    next(iter(dataset))
    assert len(list(dataset.take(5))) == 5
    for _ in dataset:
        break
    ids = ids_of(dataset)
    assert_exact_epochs(ids, range(ROWS), 3)
    assert len(orders(ids)) == 3


def test_many_iterators_at_once_are_each_whole(url):
    dataset = dataset_of(url, shuffle_rows=True).shuffle(9)
    for column in zip(*tf.data.Dataset.zip((dataset,) * 5), strict=True):
        assert_exact_epochs(ids_of(column), range(ROWS), 1)


def test_an_error_is_sticky_and_the_next_iteration_is_whole(url):
    failures = [ValueError("bad row")]

    def fail_once(row):
        if row["id"] == 30 and failures:
            raise failures.pop()
        return row

    dataset = dataset_of(url, transform_spec=TransformSpec(fail_once), shuffle_row_groups=False)
    iterator = iter(dataset)
    for _ in range(3):
        with pytest.raises(tf.errors.OpError, match="bad row"):
            list(iterator)
    assert ids_of(dataset) == list(range(ROWS))


def test_ignore_errors_skips_a_maps_errors_but_not_the_readers(url):
    def inverse(row):
        return row._replace(x=tf.debugging.check_numerics(1 / row.x, "zero"))

    assert_exact_epochs(ids_of(dataset_of(url, num_epochs=2).map(inverse).ignore_errors()), range(1, ROWS), 2)
    failing = dataset_of(url, transform_spec=TransformSpec(lambda row: row["nope"]))
    with pytest.raises(tf.errors.OpError, match="nope"):
        list(failing.ignore_errors())


def test_an_iteration_reserves_its_epochs_when_first_read(url):
    reader = make_reader(url, seed=0, num_epochs=2, shuffle_rows=True)
    dataset = make_petastorm_dataset(reader).repeat(3).prefetch(2)
    iterator = iter(dataset)
    assert reader.current_epoch == 0
    next(iterator)
    assert reader.current_epoch == 6
    assert ids_of(dataset) == [row for epoch in range(6, 12) for row in ids_of(reader.epoch(epoch))]
    reader.set_epoch(1)
    assert ids_of(dataset.take(ROWS)) == ids_of(reader.epoch(1))
    assert len(list(reader)) == 2 * ROWS


def test_a_billion_repeats_build_at_once(url):
    dataset = dataset_of(url, make_batch_reader, seed=0).unbatch().repeat(10**9).batch(ROWS)
    assert len(dataset) == 10**9
    ids = ids_of(dataset.take(3))
    assert_exact_epochs(ids, range(ROWS), 3)
    assert len(orders(ids)) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options", "chain", "expected"),
    [
        (make_reader, {"num_epochs": 2}, lambda d: d.shuffle(5).batch(10), 11),
        (make_reader, {}, lambda d: d.map(same).batch(10).repeat(2), 12),
        (make_reader, {}, lambda d: d.map(same).batch(10, drop_remainder=True).unbatch(), 50),
        (make_reader, {}, lambda d: d.map(same).batch(10).unbatch(), ROWS),
        (make_batch_reader, {}, lambda d: d.shuffle(3).repeat(2), 10),
        (make_batch_reader, {}, lambda d: d.shuffle(3).unbatch(), ROWS),
        (make_batch_reader, {"num_epochs": 3}, lambda d: d.unbatch(), 3 * ROWS),
        (
            make_batch_reader,
            {"batch_size": 10, "drop_final_batch": True},
            lambda d: d.map(same).unbatch(),
            50,
        ),
        (make_batch_reader, {}, lambda d: d.map(same).unbatch(), None),
        (make_reader, {}, lambda d: d.filter(always), None),
        (make_reader, {"predicate": in_lambda(["id"], lambda value: value > 3)}, lambda d: d.batch(4), None),
    ],
)
def test_the_cardinality_is_right_or_unknown(url, make, options, chain, expected):
    dataset = chain(dataset_of(url, make, **options))
    assert dataset.cardinality() == (tf.data.UNKNOWN_CARDINALITY if expected is None else expected)
    assert expected in (None, sum(1 for _ in dataset))


def test_endless_is_infinite_unless_empty(url):
    assert dataset_of(url, num_epochs=None).cardinality() == tf.data.INFINITE_CARDINALITY
    empty = dataset_of(url, cur_shard=59, shard_count=60, require_non_empty=False)
    assert list(empty.repeat()) == list(empty.filter(always).shuffle(2).repeat()) == []


@pytest.mark.slow
def test_a_filter_that_rejects_everything_ends_an_endless_repeat(url):
    assert list(dataset_of(url).filter(lambda row: row.id < 0).repeat()) == []
    assert len(list(dataset_of(url).filter(lambda row: row.id < 1).repeat().take(7))) == 7


@pytest.mark.slow
@pytest.mark.parametrize("before", [same, lambda rows: rows.filter(always)])
def test_the_arguments_of_shuffle_keep_their_meaning(url, before):
    def run(**arguments):
        return ids_of(before(dataset_of(url, shuffle_row_groups=False)).shuffle(30, **arguments).repeat(2))

    assert run(seed=0) == run(seed=0) != run(seed=1)
    assert run() != run()
    assert len(orders(run(seed=0))) == 2
    assert len(orders(run(reshuffle_each_iteration=False))) == 1
    tf.random.set_seed(5)
    assert run() == run()


def test_mixing_is_that_of_tf_data(tmp_path):
    reader = make_reader(write_ids(tmp_path, [2000] * 20), shuffle_row_groups=False)

    def measures(fuse):
        order = np.array(
            ids_of(make_petastorm_dataset(reader, fuse=fuse).shuffle(2000, seed=1).batch(40_000))
        )
        groups = [len(set(batch)) for batch in order.reshape(-1, 250) // 2000]
        return np.abs(order - np.arange(len(order))).mean(), np.mean(groups)

    assert measures(True) == pytest.approx(measures(False), rel=0.03)


def test_a_function_is_traced_once_with_its_closure_of_that_time(url):
    dataset, traces = dataset_of(url, shuffle_row_groups=False), []
    for step in (1, 10):

        def add(row):
            traces.append(step)  # noqa: B023
            return row._replace(id=row.id + step)  # noqa: B023

        dataset = dataset.map(add).filter(always)
    assert_exact_epochs(ids_of(dataset.shuffle(4).repeat(2)), range(11, ROWS + 11), 2)
    assert traces == [1, 10]


def test_a_map_keeps_its_captures_and_draws_anew_in_each_epoch(url):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.array([0]), np.array([7])), -1)
    noisy = (
        dataset_of(url)
        .filter(lambda row: row.id == 0)
        .map(lambda r: (table[r.id], tf.random.uniform([], seed=1)))
    )
    looked_up, noise = zip(*noisy.shuffle(2).repeat(3).as_numpy_iterator(), strict=True)
    assert (looked_up, len(set(noise))) == ((7, 7, 7), 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "before", "lengths"),
    [
        (make_reader, lambda d: d.shuffle(9).map(same), [14, 13, 13, 13]),
        (make_reader, lambda d: d.shuffle(9).batch(5), [3, 3, 3, 2]),
        (make_batch_reader, same, [2, 1, 1, 1]),
        (make_batch_reader, lambda d: d.unbatch(), [14, 13, 13, 13]),
    ],
)
def test_shard_is_exact_with_no_seed_and_after_a_peek(url, make, before, lengths):
    shards = [before(dataset_of(url, make, shuffle_rows=True)).shard(4, index) for index in range(4)]
    next(iter(shards[0]))
    assert [len(shard) for shard in shards] == lengths
    assert_exact_epochs([row for shard in shards for row in ids_of(shard)], range(ROWS), 1)


def test_shard_reads_its_own_data_alone(url, groups_read):
    assert_exact_epochs(ids_of(dataset_of(url, num_epochs=2).shard(4, 3)), range(40, ROWS), 2)
    assert {group for group, _ in groups_read} == {4}
    with pytest.raises(ValueError, match="num_shards=4 and index=4"):
        dataset_of(url).shard(4, 4)


@pytest.mark.slow
def test_it_works_in_a_function_and_in_a_graph(url):
    reader = make_reader(url, num_epochs=2)

    def total(dataset):
        result = tf.constant(0, tf.int64)
        for batch in dataset:
            result += tf.reduce_sum(batch.id)
        return result

    def chain():
        return make_petastorm_dataset(reader).filter(always).shuffle(8).batch(4)

    captured = chain()

    def capturing():
        return total(captured)

    def building():
        return total(chain())

    sums = [tf.function(total)(chain()), tf.function(capturing)(), tf.function(building)()]
    assert sums == [ROWS * (ROWS - 1)] * 3
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        one_shot, iterator = (
            chain().make_one_shot_iterator().get_next(),
            chain().make_initializable_iterator(),
        )
        assert chain().output_types.id == tf.int64
        for tensors in (one_shot, iterator.get_next(), iterator.get_next()):
            session.run(iterator.initializer)
            assert_exact_epochs(ids_of(session.run(tensors) for _ in range(27)), range(ROWS), 2)
            with pytest.raises(tf.errors.OutOfRangeError):
                session.run(tensors)


@pytest.mark.slow
def test_keras_needs_no_steps_per_epoch(url):
    class Counting(tf.keras.metrics.Sum):
        def update_state(self, y_true, y_pred, sample_weight=None):
            return super().update_state(y_true)

    def pairs(batch):
        return batch.x[:, None], batch.x[:, None]

    dataset = dataset_of(url, make_batch_reader).unbatch().shuffle(16).batch(8).map(pairs)
    model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])
    model.compile("adam", "mse", metrics=[Counting(name="seen")])
    history = model.fit(dataset, validation_data=dataset, epochs=3, shuffle=False, verbose=0).history
    assert history["seen"] == history["val_seen"] == [sum(range(ROWS))] * 3
    assert model.evaluate(dataset, verbose=0)[1] == sum(range(ROWS))
    assert len(model.predict(dataset, verbose=0)) == ROWS


def test_an_ngram_is_a_dict_of_rows(url):
    ngram = NGram({-1: ["id"], 1: ["id", "x"]}, 1, "id")
    batches = list(dataset_of(url, schema_fields=ngram).shuffle(9).batch(100))
    assert (batches[0][1].x == tf.cast(batches[0][-1].id + 2, tf.float64)).numpy().tolist() == [True] * 49
    assert batches[0][0] == ()


def test_a_dataset_used_after_its_reader_fails_at_once(url):
    with make_reader(url, num_epochs=None, shuffle_row_groups=False) as reader:
        dataset = make_petastorm_dataset(reader)
        started = iter(dataset)
        next(started)
    for use in (
        lambda: list(dataset.batch(2)),
        lambda: make_petastorm_dataset(reader),
        lambda: list(started),
    ):
        with pytest.raises((RuntimeError, tf.errors.OpError), match="reader has been stopped"):
            use()


def test_anything_else_is_refused(url):
    with pytest.raises(ValueError, match="make_parquet_dataset"):
        make_petastorm_dataset(url)


@pytest.mark.slow
def test_sixty_folds_leave_no_threads_or_blocks_behind(tmp_path):
    url = write_ids(tmp_path, [500] * 4, blob=lambda i: i.to_bytes(2, "big") * 1000)
    this, before, sizes = psutil.Process(), our_threads(), []
    for fold in range(60):
        reader = make_reader(url, num_epochs=None)
        next(iter(make_petastorm_dataset(reader).shuffle(1000).batch(8)))
        if fold % 2:
            reader.stop()
        if fold % 20 == 19:
            del reader
            assert not threads_left(before)
            sizes.append((this.memory_info().rss, this.num_threads()))
    assert sizes[-1][1] <= sizes[0][1] + 4
    assert sizes[-1][0] - sizes[0][0] < 150 * (1 << 20)  # Each fold holds over 10 MB while it is open.


@pytest.mark.slow
def test_a_process_can_exit_while_prefetching(url):
    result = run_python(f"""
        import sys
        import time
        from petastorm_repeat import TransformSpec, make_petastorm_dataset, make_reader
        slow = TransformSpec(lambda row: time.sleep(0.002) or row)
        iterators = [
            iter(make_petastorm_dataset(make_reader({url!r}, num_epochs=None, **options)).prefetch(10**6))
            for options in ({{}}, {{"transform_spec": slow}}, {{"reader_pool_type": "dummy"}})
        ]
        for iterator in iterators:
            next(iterator)
        print("exit", file=sys.stderr, flush=True)
    """)
    assert (result.returncode, result.stderr.partition("exit\n")[1:]) == (0, ("exit\n", ""))


@pytest.mark.slow
def test_a_shard_after_a_dropped_remainder_drops_no_more(url):
    def shards(dataset):
        return [ids_of(dataset.shard(3, index)) for index in range(3)]

    whole_batches = shards(dataset_of(url).map(same).batch(16, drop_remainder=True))
    assert list(map(len, whole_batches)) == [16, 16, 16]
    trimming = {"batch_size": 16, "drop_final_batch": True, "shuffle_row_groups": False}
    assert_exact_epochs(
        np.hstack(shards(dataset_of(url, make_batch_reader, **trimming).unbatch())), range(48), 1
    )
    filtered = dataset_of(url, shuffle_row_groups=False).filter(lambda row: row.id % 2 == 0)
    assert_exact_epochs(np.hstack(shards(filtered.batch(12, drop_remainder=True))), range(0, 48, 2), 1)
    with pytest.raises(ValueError, match="cur_shard"):
        dataset_of(url).filter(always).batch(12, drop_remainder=True).shard(3, 0)


def test_an_endless_repeat_of_a_dropped_batch_ends(url):
    assert list(dataset_of(url).map(same).batch(200, drop_remainder=True).repeat()) == []


def test_a_pass_that_is_empty_by_chance_does_not_end_an_endless_dataset(tmp_path):
    seen = tf.Variable(0)
    dataset = dataset_of(write_ids(tmp_path, [2]), num_epochs=None)
    assert len(list(dataset.filter(lambda row: seen.assign_add(1) % 20 == 0).take(2))) == 2
