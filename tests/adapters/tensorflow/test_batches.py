import gc
import itertools
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from petastorm_repeat import TransformSpec, make_parquet_dataset, tf_utils
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids
from tests.support.forks import TENSORFLOW, run_forked
from tests.support.processes import our_threads, threads_left

pytestmark = pytest.mark.slow

ROWS = 503


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    columns = {"my label": lambda i: i % 2}
    return write_ids(tmp_path_factory.mktemp("table"), [100, 3, 250, 150], **columns)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """Lengths are spread evenly from 1 to 1,000."""
    tokens = lambda i: np.full(1 + i * 617 % 1000, i + 1, np.int32)  # noqa: E731
    return write_ids(tmp_path_factory.mktemp("texts"), [500] * 4 + [3], tokens=tokens)


@pytest.fixture
def short(tmp_path):
    return write_ids(tmp_path, [3], tokens=lambda i: [i + 1] * [2, 0, 3][i], words=lambda i: ["w"] * i)


def parse(row):
    return {**row, "id": row["id"] + 1000}


def same(row):
    return row


def run_in_graph(make):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tensors, batches = tf.compat.v1.data.make_one_shot_iterator(make()).get_next(), []
        with pytest.raises(tf.errors.OutOfRangeError):
            while True:
                batches.append(session.run(tensors))
    return batches


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("drop", [False, True])
@pytest.mark.parametrize("parser", [None, parse])
def test_unshuffled_batches_over_the_grid(url, in_graph, drop, parser):
    for size, epochs, reads in itertools.product([7, ROWS], [1, 3], [1, 4]):
        options = {
            "num_epochs": epochs,
            "num_parallel_reads": reads,
            "drop_final_batch": drop,
            "parser_fn": parser,
        }

        def make(size=size, options=options):
            dataset = make_parquet_dataset(url, size, shuffle=False, **options)
            assert dataset.element_spec["id"].shape.as_list() == [size if drop else None]
            return dataset

        batches = run_in_graph(make) if in_graph else list(make().as_numpy_iterator())
        ids = [row + 1000 * bool(parser) for row in range(ROWS)] * epochs
        expected = [ids[first : first + size] for first in range(0, len(ids) - (size - 1) * drop, size)]
        assert [batch["id"].tolist() for batch in batches] == expected
        assert in_graph or len(make()) == len(expected)


@pytest.mark.both
@pytest.mark.parametrize("parser", [None, same])
def test_a_small_dataset_is_shuffled_whole_and_a_seed_repeats_it(url, parser):
    def run(seed, **options):
        return ids_of(
            make_parquet_dataset(url, 7, num_epochs=2, shuffle_seed=seed, parser_fn=parser, **options)
        )

    ids = run(0)
    assert_exact_epochs(ids, range(ROWS), 2)
    assert ids == run(0, num_parallel_reads=1) != run(1)
    assert {row // 126 for row in ids[:28]} == {0, 1, 2, 3}


def test_the_default_buffer_is_sized_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(tf_utils, "DEFAULT_SHUFFLE_BYTES", 100_000)
    url = write_ids(tmp_path, [25] * 40, blob=lambda i: i.to_bytes(2, "big") * 500)
    first = next(iter(make_parquet_dataset(url, 90, shuffle_seed=0)))
    assert len(set(first["id"].numpy() // 25)) == 4


@pytest.mark.parametrize("parser", [None, same])
def test_a_label_is_split_off_and_endless_batches_are_static(url, parser):
    dataset = make_parquet_dataset(url, 7, label="my label", num_epochs=None, parser_fn=parser)
    assert dataset.element_spec == ({"id": tf.TensorSpec([7], tf.int64)}, tf.TensorSpec([7], tf.int64))
    assert all((x["id"] % 2 == y).all() for x, y in dataset.take(80).as_numpy_iterator())


def test_a_petastorm_dataset_is_decoded(shared_data):
    url = shared_data / "petastorm-legacy" / "0.7.6"
    dataset = make_parquet_dataset(url, 30, schema_fields=["id", "image_png"], filters=[("id", "<", 40)])
    assert [batch["image_png"].shape for batch in dataset] == [(30, 32, 16, 3), (10, 32, 16, 3)]


def test_it_frees_its_reader(url):
    before = our_threads()
    iterator = iter(make_parquet_dataset(url, 7, num_epochs=None).map(same))
    gc.collect()
    assert len([next(iterator) for _ in range(200)]) == 200
    del iterator
    assert not threads_left(before)


@pytest.mark.both
@pytest.mark.parametrize("parser", [None, same])
@pytest.mark.parametrize("value", [0, -1, 99])
@pytest.mark.parametrize("at_start", [False, True])
def test_each_batch_is_padded_to_its_longest(short, parser, value, at_start):
    padding = {"pad_value": {"tokens": value, "words": "-"}, "pad_at_start": at_start}
    first, last = make_parquet_dataset(
        short, 2, shuffle=False, parser_fn=parser, **padding
    ).as_numpy_iterator()
    assert (first["tokens"].tolist(), last["tokens"].tolist()) == ([[1, 1], [value, value]], [[3, 3, 3]])
    assert first["words"].tolist() == [[b"-"], [b"w"]]
    (whole,) = make_parquet_dataset(short, 3, shuffle=False, parser_fn=parser, **padding).as_numpy_iterator()
    assert whole["tokens"][0].tolist() == ([value, 1, 1] if at_start else [1, 1, value])


def test_a_parsed_matrix_is_padded_on_both_axes(short):
    def square(row):
        return row["tokens"][:, None] * row["tokens"]

    options = {"shuffle": False, "parser_fn": square, "pad_value": 7, "pad_at_start": True}
    assert next(iter(make_parquet_dataset(short, 3, **options)))[0].numpy().tolist() == [
        [7, 7, 7],
        [7, 1, 1],
        [7, 1, 1],
    ]


@pytest.mark.parametrize("parser", [None, same])
def test_ragged_fields_are_ragged_and_others_ask_for_an_option(short, parser):
    options = {"shuffle": False, "parser_fn": parser, "schema_fields": ["tokens"]}
    (batch,) = make_parquet_dataset(short, 3, ragged_fields=["tokens"], **options)
    assert batch["tokens"].to_list() == [[1, 1], [], [3, 3, 3]]
    with pytest.raises(tf.errors.OpError, match=r"(?s)'tokens(?=.*pad_value)(?=.*ragged_fields)"):
        list(make_parquet_dataset(short, 3, **options))


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": False}, {"shuffle_buffer_size": 1000, "parser_fn": same}]
)
def test_bucketing_pads_little_and_keeps_epochs_exact(texts, options):
    dataset = make_parquet_dataset(
        texts, 16, num_epochs=2, pad_value=0, bucket_by="tokens", shuffle_seed=0, **options
    )
    batches = list(dataset.as_numpy_iterator())
    assert_exact_epochs(ids_of(batches), range(2003), 2)
    assert [len(batch["id"]) for batch in batches] == [16] * 250 + [6]
    assert all((batch["tokens"][:, 0] == batch["id"] + 1).all() for batch in batches)
    assert sum((b["tokens"] == 0).sum() for b in batches) < 0.1 * sum(b["tokens"].size for b in batches)
    widths = [batch["tokens"].shape[1] for batch in batches]
    assert widths[0] == 1000
    assert (widths[:20] == sorted(widths[:20], reverse=True)) == (options == {"shuffle": False})


def test_a_transform_goes_with_bucketing(short):
    doubled = TransformSpec(lambda row: {"tokens": np.tile(row["tokens"], 2)})
    options = {
        "schema_fields": ["tokens"],
        "transform_spec": doubled,
        "bucket_by": "tokens",
        "shuffle": False,
    }
    assert [batch["tokens"].shape[1] for batch in make_parquet_dataset(short, 1, **options)] == [6, 4, 0]


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (0, {}, "batch_size .* got 0"),
        (2.5, {}, "batch_size .* got 2.5"),
        (2, {"label": "nope"}, "label .*nope.* Choose from .*tokens"),
        (2, {"label": "nope", "parser_fn": same}, "label .*nope"),
        (2, {"bucket_by": "nope"}, "bucket_by .*nope.* Choose from .*tokens"),
        (2, {"bucket_by": "id"}, "holds scalars"),
        (2, {"batches_per_sort": 3}, "Pass bucket_by"),
        (2, {"pad_at_start": True}, "Pass pad_value"),
        (2, {"pad_value": 0.5}, "pad_value must fit"),
        (2, {"pad_value": 0.5, "parser_fn": same}, "pad_value must fit"),
        (4, {"drop_final_batch": True}, "3 rows and batch_size is 4"),
        (2, {"seed": 1, "shuffle_seed": 2}, "given twice"),
    ],
)
def test_bad_arguments_are_refused(short, size, options, message):
    with pytest.raises(ValueError, match=message):
        make_parquet_dataset(short, size, **options)


def test_the_text_example_learns():
    result = run_forked(TENSORFLOW, Path(__file__).parents[3] / "examples" / "text_model.py")
    assert result.returncode == 0, result.stderr
    assert "Accuracy on held-out lines" in result.stdout
