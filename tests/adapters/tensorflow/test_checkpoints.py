import itertools
import json

import pytest
import tensorflow as tf

from petastorm_repeat import make_batch_reader, make_parquet_dataset, make_petastorm_dataset, make_reader
from petastorm_repeat._operators import batch, shuffle
from petastorm_repeat.predicates import in_lambda
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids
from tests.support.forks import TENSORFLOW, run_forked
from tests.support.resuming import assert_resumes_everywhere

pytestmark = pytest.mark.slow

NOT_THIRDS = in_lambda(["id"], lambda value: value % 3 > 0)


@pytest.fixture
def url(tmp_path):
    return write_ids(tmp_path / "data", [4, 1, 6, 2], tokens=lambda i: [i] * (1 + i * 7 % 5))


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """So that a small dataset crosses the bounds of many chunks."""
    monkeypatch.setattr(batch, "_CHUNK_BYTES", 24)
    monkeypatch.setattr(shuffle, "_SMALL_STEP_BYTES", 1)


def ids(url, make=make_reader, **options):
    return make_petastorm_dataset(make(url, ["id"], **options))


def not_five(row):
    return row.id != 5


def same(row):
    return row


def long_chain(url):
    rows = ids(url, make_batch_reader).shard(1, 0).unbatch().map(same).filter(not_five)
    return rows.shuffle(4).batch(3).repeat(2).prefetch(2)


@pytest.mark.both
@pytest.mark.parametrize(
    "make",
    [
        long_chain,
        lambda url: ids(url, num_epochs=2, shuffle_buffer_size=5),
        lambda url: ids(url, seed=0).shard(2, 1).shuffle(2).shuffle(3).repeat(3),
        lambda url: ids(url).shuffle(2).repeat(3).batch(4),
        lambda url: ids(url).shuffle(3).batch(4, drop_remainder=True).repeat(2),
        lambda url: ids(url, predicate=NOT_THIRDS).shuffle(3).repeat(2).batch(3),
        lambda url: ids(url, make_batch_reader, shuffle_buffer_size=5).shuffle(2).repeat(2),
        lambda url: make_parquet_dataset(
            url, 3, num_epochs=3, pad_value=0, bucket_by="tokens", batches_per_sort=2
        ),
    ],
)
def test_an_iterator_restores_at_every_position(url, tmp_path, make):
    paths, restored = (str(tmp_path / f"step{step}") for step in itertools.count()), make(url)

    def begin():
        iterator = iter(make(url))
        next(iterator)  # Until then an unseeded iterator has no order to save.
        return iterator, lambda: tf.train.Checkpoint(data=iterator).write(next(paths))

    def resume(path):
        iterator = iter(restored)
        tf.train.Checkpoint(data=iterator).read(path).assert_consumed()
        return iterator

    assert_resumes_everywhere(begin, resume, lambda element: ids_of([element]))


def test_an_unseeded_iterator_restores_in_a_new_process(url, tmp_path):
    iterator = iter(long_chain(url))
    head = ids_of(itertools.islice(iterator, 2))
    path = tf.train.Checkpoint(data=iterator).write(str(tmp_path / "saved"))
    (tmp_path / "restore.py").write_text(f"""
from tests.adapters.tensorflow.test_checkpoints import ids_of, long_chain, tf
iterator = iter(long_chain({url!r}))
tf.train.Checkpoint(data=iterator).read({path!r})
print(ids_of(iterator))
""")
    rest = json.loads(run_forked(TENSORFLOW, tmp_path / "restore.py").stdout)
    assert rest == ids_of(iterator)
    assert_exact_epochs(head + rest, [row for row in range(13) if row != 5], 2)


def test_a_restored_iterator_moves_the_counter_and_refuses_other_data(url, tmp_path):
    def restored(reader):
        iterator = iter(make_petastorm_dataset(reader).repeat(3))
        tf.train.Checkpoint(data=iterator).read(path)
        return ids_of(iterator)

    first, second = make_reader(url, ["id"]), make_reader(url, ["id"])
    first.set_epoch(40)
    iterator = iter(make_petastorm_dataset(first).repeat(3))
    next(iterator)
    path = tf.train.Checkpoint(data=iterator).write(str(tmp_path / "saved"))
    assert restored(second) == ids_of(iterator)
    assert second.current_epoch == 43
    with pytest.raises(tf.errors.OpError, match="checkpoint of other data"):
        restored(make_reader(write_ids(tmp_path / "other", [13])))


def test_restoring_late_in_a_shuffle_reads_little_of_what_came_before(tmp_path, groups_read):
    url = write_ids(tmp_path / "data", [10] * 100)
    with make_reader(url, shuffle_row_groups=False) as reader:
        iterator = iter(make_petastorm_dataset(reader).shuffle(10).batch(10))
        list(itertools.islice(iterator, 95))
        path = tf.train.Checkpoint(data=iterator).write(str(tmp_path / "saved"))
        rest = ids_of(iterator)
    groups_read.clear()
    iterator = iter(ids(url, shuffle_row_groups=False).shuffle(10).batch(10))
    tf.train.Checkpoint(data=iterator).read(path)
    assert ids_of(iterator) == rest
    assert len(groups_read) < 20


@pytest.mark.parametrize("options", [{}, {"predicate": NOT_THIRDS}])
def test_a_state_continues_a_dataset(url, options):
    reader, other = (make_reader(url, ["id"], shuffle_buffer_size=5, **options) for _ in range(2))
    whole = ids_of(make_petastorm_dataset(reader).map(same).batch(2).prefetch(4))
    other.load_state_dict(state := reader.state_dict(consumed=6))
    rest = make_petastorm_dataset(other)
    next(iter(rest))
    assert ids_of(rest) == whole[6:]
    other.load_state_dict(state)
    rest = make_petastorm_dataset(other)
    assert ids_of(rest.repeat(2)) == whole[6:] + ids_of(reader.epoch(1))
    assert options or (len(rest), len(rest.batch(2).repeat(2))) == (7, 4 + 7)
    other.reset()
    assert sorted(ids_of(make_petastorm_dataset(other))) == sorted(whole)


@pytest.mark.parametrize(
    "chain",
    [lambda d: d.batch(2).shuffle(3), lambda d: d.filter(not_five), lambda d: d.skip(1)],
)
def test_consumed_is_refused_where_the_order_is_not_the_readers(url, chain):
    reader = make_reader(url, ["id"])
    next(iter(chain(make_petastorm_dataset(reader))))
    with pytest.raises(ValueError, match=r"shuffle_buffer_size.*tf\.train\.Checkpoint"):
        reader.state_dict(consumed=1)


def test_consumed_is_refused_behind_a_batch_that_drops_rows_of_each_epoch(url):
    reader = make_reader(url, ["id"])
    next(iter(make_petastorm_dataset(reader).map(same).batch(4, drop_remainder=True).repeat(2)))
    with pytest.raises(ValueError, match=r"batch\(\)"):
        reader.state_dict(consumed=4)


@pytest.mark.parametrize(("shard", "buffer"), [(1, 2), (0, 3)])
def test_a_checkpoint_of_another_chain_is_refused(url, tmp_path, shard, buffer):
    saved, other = iter(ids(url).shard(2, 0).shuffle(2)), iter(ids(url).shard(2, shard).shuffle(buffer))
    next(saved)
    tf.train.Checkpoint(data=other).read(tf.train.Checkpoint(data=saved).write(str(tmp_path / "saved")))
    with pytest.raises(tf.errors.OpError, match="Make the dataset as it was"):
        list(other)
