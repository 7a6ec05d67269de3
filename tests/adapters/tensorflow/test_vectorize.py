"""`vectorize=True` with the other features, and what `explain()` says."""

import numpy as np
import pytest
import tensorflow as tf

from petastorm_repeat import make_batch_reader, make_parquet_dataset, make_petastorm_dataset, make_reader
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids

pytestmark = pytest.mark.both
as_written = tf.autograph.experimental.do_not_convert


@as_written
def encode(row):
    return {"id": row.id, "hot": tf.one_hot(row.id % 3, 3)}


@as_written
def is_kept(row):
    return row["id"] % 4 > 0


@as_written
def logarithm(row):
    return {"id": row.id, "log": tf.math.log(tf.cast(row.id, tf.float32))}


CHAINS = {
    "map, batch": lambda rows: rows.map(encode).shuffle(9).batch(4),
    "map, repeat, batch": lambda rows: rows.map(encode, 2).prefetch(3).shuffle(9).repeat(2).batch(4, True),
    "map alone": lambda rows: rows.map(encode).shuffle(9),
    "filter, batch": lambda rows: rows.shuffle(9).map(encode).filter(is_kept).batch(4),
    "filter, repeat, batch": lambda rows: rows.map(encode).filter(is_kept).repeat(2).batch(4),
    "filter, shuffle": lambda rows: rows.map(encode).filter(is_kept).shuffle(9).batch(4).repeat(2),
    "shard": lambda rows: rows.map(encode).batch(4).shard(2, 1),
    "batch, unbatch": lambda rows: rows.map(encode).batch(4).unbatch().batch(3),
    "endless": lambda rows: rows.map(encode).filter(is_kept).repeat().batch(4).take(12),
}


@pytest.fixture
def url(tmp_path):
    return write_ids(tmp_path, [7, 10, 6])


def values(elements):
    return [(each["id"].numpy().tolist(), each["hot"].numpy().tolist()) for each in elements]


@pytest.mark.parametrize("name", CHAINS)
def test_it_changes_neither_order_nor_length(url, name):
    def read(vectorize):
        with make_reader(url, seed=1) as reader:
            dataset = CHAINS[name](make_petastorm_dataset(reader, vectorize=vectorize))
            assert ("vectorized" in dataset.explain()) == vectorize
            assert ("Pass vectorize=True" in dataset.explain()) != vectorize
            return dataset.element_spec, int(dataset.cardinality()), values(dataset)

    assert read(True) == read(False)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAINS)
def test_a_checkpoint_restores_at_every_position(url, name, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    with make_reader(url, seed=1) as reader, make_reader(url, seed=1) as other:
        elements, whole = iter(CHAINS[name](make_petastorm_dataset(reader, vectorize=True))), []
        paths = [tf.train.Checkpoint(it=elements).write(folder / "0")]
        for element in elements:
            whole += values([element])
            paths.append(tf.train.Checkpoint(it=elements).write(folder / str(len(whole))))
        again = CHAINS[name](make_petastorm_dataset(other, vectorize=True))
        for position, path in enumerate(paths):
            tf.train.Checkpoint(it=(restored := iter(again))).read(path)
            assert values(restored) == whole[position:]


@pytest.mark.parametrize("name", ["map, batch", "map alone", "filter, batch"])
@pytest.mark.parametrize("saved_with", [False, True])
def test_a_checkpoint_of_the_other_setting_is_refused(url, name, saved_with, tmp_path_factory):
    with make_reader(url, seed=1) as reader:
        saved, other = (
            iter(CHAINS[name](make_petastorm_dataset(reader, vectorize=setting)))
            for setting in (saved_with, not saved_with)
        )
        next(saved)
        path = tf.train.Checkpoint(it=saved).write(tmp_path_factory.mktemp("saved") / "it")
        with pytest.raises(tf.errors.NotFoundError):
            tf.train.Checkpoint(it=other).read(path)


@pytest.mark.parametrize("batch", [None, 4])
def test_a_count_of_rows_resumes_behind_a_vectorized_map(url, batch):
    def dataset_of(reader):
        rows = make_petastorm_dataset(reader, vectorize=True).map(encode).shuffle(9)
        return rows.batch(batch) if batch else rows

    with make_reader(url, seed=1) as reader, make_reader(url, seed=1) as other:
        whole = ids_of(dataset_of(reader))
        other.load_state_dict(reader.state_dict(consumed=8))
        assert ids_of(dataset_of(other)) == whole[8:]


def test_a_map_of_batches_keeps_the_fast_path_and_the_length(url):
    with make_batch_reader(url, num_epochs=2) as reader:
        dataset = make_petastorm_dataset(reader, vectorize=True).map(encode).unbatch().shuffle(9).batch(4)
        assert len(dataset) == 12
        assert "shuffle(9)  on columns" in dataset.explain() and "row by row" not in dataset.explain()
        assert_exact_epochs(ids_of(dataset), range(23), 2)


def test_any_map_of_batches_keeps_the_length_if_one_result_shows_it(url):
    with make_batch_reader(url) as reader:
        batches = make_petastorm_dataset(reader, vectorize=True)
        kept = batches.map(logarithm).unbatch()
        assert len(kept) == len(list(kept)) == 23
        assert "its op Log may round differently" in kept.explain()
        for change, count in (lambda ids: ids[1:], 20), (lambda ids: tf.concat([ids, ids], 0), 46):
            rows = batches.map(as_written(lambda batch, change=change: change(batch.id))).unbatch()
            assert (rows.cardinality(), len(list(rows))) == (tf.data.UNKNOWN_CARDINALITY, count)


def test_a_function_that_makes_much_of_a_row_gets_few_rows_at_once(url):
    with make_reader(url) as reader:
        rows = make_petastorm_dataset(reader, vectorize=True)
        huge = rows.map(as_written(lambda row: (row.id, tf.one_hot(row.id, 1 << 20))))
        assert sorted((int(id_), int(np.argmax(hot))) for id_, hot in huge) == [(n, n) for n in range(23)]


def test_an_endless_filter_that_keeps_nothing_ends(url):
    with make_reader(url, num_epochs=None) as reader:
        rows = make_petastorm_dataset(reader, vectorize=True)
        assert list(rows.filter(as_written(lambda row: row.id < 0)).batch(4)) == []


def test_a_parser_is_vectorized(url):
    parser = as_written(lambda row: {"id": row["id"], "twice": 2 * row["id"]})
    fast, slow = (
        make_parquet_dataset(url, 4, parser_fn=parser, label="twice", shuffle_seed=0, vectorize=setting)
        for setting in (True, False)
    )
    assert "vectorized" in fast.explain()
    assert [label.numpy().tolist() for _, label in fast] == [label.numpy().tolist() for _, label in slow]


def test_explain_gives_each_calls_reason_and_then_the_stats(tmp_path):
    url = write_ids(tmp_path, [5, 5], tokens=lambda number: [1] * number)
    with make_reader(url, ["id"]) as reader, make_reader(url) as with_lists:
        dataset = make_petastorm_dataset(reader, vectorize=True).shuffle(9).map(logarithm).batch(4).take(9)
        assert [" ".join(line.split()) for line in dataset.explain().splitlines()[:5]] == [
            "read on columns, in the reader",
            "shuffle(9) on columns, in the reader",
            "map row by row, since its op Log may round differently on a batch",
            "batch row by row, since it follows map()",
            "take on batches",
        ]
        assert "The consumer took" not in dataset.explain()
        list(dataset)
        assert "The consumer took 10 rows" in dataset.explain()
        uneven = make_petastorm_dataset(with_lists, vectorize=True).map(encode)
        assert "the shape of 'tokens' may vary" in uneven.explain()


def test_it_needs_fusing(url):
    with make_reader(url) as reader, pytest.raises(ValueError, match="needs fuse=True"):
        make_petastorm_dataset(reader, fuse=False, vectorize=True)
