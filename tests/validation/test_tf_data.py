"""Watching tf.data pipelines, eagerly, in graphs and under Keras."""

import gc
import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from petastorm_repeat import EpochValidator, make_petastorm_dataset, make_reader
from petastorm_repeat._validation.recording.recorder import Recorder
from petastorm_repeat.validation import assert_exact_epochs
from tests.support.datasets import ids_of, write_ids

pytestmark = [pytest.mark.slow, pytest.mark.both, pytest.mark.filterwarnings("ignore:.*shuffle=True")]


def rows(count):
    ids = np.arange(count)
    return tf.data.Dataset.from_tensor_slices(
        {"id": ids, "name": ids.astype(str), "x": np.ones((count, 2), "f")}
    )


def passes(validator):
    return [(epoch.complete, epoch.count) for epoch in validator.report().epochs]


@pytest.mark.parametrize(
    "build",
    [
        lambda d: d,
        lambda d: d.batch(4),
        lambda d: d.batch(5, drop_remainder=True).batch(2),
        lambda d: d.filter(lambda row: True).batch(3),
        lambda d: d.map(lambda row: (row, tf.RaggedTensor.from_row_lengths([1, 2], [2]))).batch(3),
    ],
)
@pytest.mark.parametrize("keep", ["samples", "digest"])
def test_elements_structure_and_length_are_unchanged(build, keep):
    expected = [(i, str(i)) for i in range(10)]
    dataset, validator = build(rows(10)), EpochValidator(["id", "name"], expected, keep=keep)
    watched = validator.watch(dataset)
    assert watched.element_spec == dataset.element_spec
    assert watched.cardinality() == dataset.cardinality()
    assert repr(list(watched)) == repr(list(dataset))
    assert keep == "digest" or validator.report().epochs[0].samples == expected
    validator.assert_exact()


def test_options_and_an_endless_length_are_kept():
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = off = tf.data.experimental.AutoShardPolicy.OFF
    watched = EpochValidator("id").watch(rows(3).repeat().with_options(options))
    assert watched.options().experimental_distribute.auto_shard_policy == off
    assert watched.cardinality() == tf.data.INFINITE_CARDINALITY


def test_each_iteration_is_an_epoch_recorded_in_the_order_of_delivery():
    validator = EpochValidator("id", range(200))
    watched = validator.watch(rows(200).shuffle(200, seed=1))
    iter(watched)
    list(watched.take(3))
    delivered = ids_of(watched.repeat(2).batch(7))
    epochs = validator.report().epochs
    assert passes(validator) == [(False, 3), (True, 200), (True, 200)]
    assert [*epochs[1].samples, *epochs[2].samples] == delivered
    assert epochs[2].same_order is False


@pytest.mark.parametrize("keep", ["samples", "digest"])
def test_two_iterations_at_once_are_kept_apart(keep):
    validator = EpochValidator("id", range(20), keep=keep)
    watched = validator.watch(rows(20).shuffle(20).batch(3))
    list(tf.data.Dataset.zip((watched, watched)))
    assert passes(validator) == [(True, 20)] * 2
    validator.assert_exact()


@pytest.mark.parametrize("keep", ["samples", "digest"])
def test_the_end_is_seen_where_the_length_is_unknown(keep):
    validator = EpochValidator("id", range(5), keep=keep)
    list(validator.watch(rows(5).filter(lambda row: row["id"] != 2)))
    list(validator.watch(rows(5).filter(lambda row: False)))
    assert [epoch.missing for epoch in validator.report().epochs] == [[2], [0, 1, 2, 3, 4]]


def test_the_common_mistakes_are_named():
    with pytest.raises(AssertionError, match="a shuffle after a repeat"):
        assert_exact_epochs(rows(8).repeat().shuffle(8, seed=0).batch(3), "id", range(8), epoch_size=8)
    with pytest.raises(AssertionError, match=r"2 missing \(8, 9\)(.|\n)*a dropped last batch"):
        assert_exact_epochs(rows(10).batch(4, drop_remainder=True), "id", range(10))
    assert assert_exact_epochs(rows(8).shuffle(8).repeat().batch(3), "id", range(8), epoch_size=8).ok


def test_a_bad_key_is_refused_at_once():
    with pytest.raises(ValueError, match=r"'idd' is not in the elements.*'id'"):
        EpochValidator("idd").watch(rows(3))
    with pytest.raises(TypeError, match="a tensor of float32"):
        EpochValidator("x").watch(rows(3))


@pytest.mark.parametrize("known", [True, False])
def test_in_tf_function(known):
    validator = EpochValidator(lambda row, label: label, range(10))

    def build():
        dataset = rows(10).map(lambda row: (row, row["id"])).batch(4)
        return dataset if known else dataset.filter(lambda *_: True)

    def total(dataset):
        watched = validator.watch(dataset)
        return watched.cardinality(), watched.reduce(np.int64(0), lambda n, pair: n + tf.reduce_sum(pair[1]))

    outside = build()
    for run in (tf.function(lambda: total(build())), tf.function(lambda: total(outside))):
        assert [int(value) for value in (*run(), *run())] == [3 if known else -2, 45] * 2
    assert passes(validator) == [(True, 10)] * 4


def test_in_a_tf1_session():
    v1, validator, delivered = tf.compat.v1, EpochValidator("id", range(10)), []
    with tf.Graph().as_default():
        watched = validator.watch(v1.data.Dataset.from_tensor_slices({"id": np.arange(10)}).batch(4))
        batch = watched.repeat(2).make_one_shot_iterator().get_next()
        with v1.Session() as session, pytest.raises(tf.errors.OutOfRangeError):
            assert session.run(tf.data.experimental.cardinality(watched)) == 3
            while True:
                delivered += session.run(batch)["id"].tolist()
    assert delivered == list(range(10)) * 2
    assert passes(validator) == [(True, 10)] * 2


def test_an_iterator_can_be_checkpointed_and_its_rest_is_no_epoch(tmp_path):
    iterator = iter(EpochValidator("id").watch(rows(10)))
    next(iterator)
    path = tf.train.Checkpoint(iterator=iterator).save(tmp_path / "checkpoint")
    validator = EpochValidator("id", range(10))
    restored = iter(validator.watch(rows(10)))
    tf.train.Checkpoint(iterator=restored).restore(path)
    assert ids_of(restored) == list(range(1, 10))
    assert [epoch.complete for epoch in validator.report().epochs] == [False]


def test_a_digest_calls_python_seldom_and_still_has_the_tail_of_an_abandoned_pass(monkeypatch):
    calls, catch_up = [], Recorder.catch_up
    monkeypatch.setattr(Recorder, "catch_up", lambda self: (calls.append(self), catch_up(self)))
    validator = EpochValidator("id", range(3000), keep="digest")
    watched = validator.watch(rows(3000).shuffle(3000).batch(3))
    list(watched.take(301))
    gc.collect()
    assert passes(validator) == [(False, 903)]
    list(watched)
    assert passes(validator) == [(False, 903), (True, 3000)]
    assert len(calls) < 30
    validator.assert_exact()


def test_a_digest_takes_labels_and_leaves_out_padding():
    ids = np.arange(256)
    table = {"id": ids % 250, "is_padding": ids >= 250, "label": (ids // 64).astype(str)}
    validator = EpochValidator("id", range(250), label="label", keep="digest")
    dataset = tf.data.Dataset.from_tensor_slices(table)
    list(validator.watch(dataset.batch(64)))
    list(validator.watch(dataset.shuffle(256, seed=0).batch(64)))
    validator.assert_exact()
    assert [e.label_mixing for e in validator.report().epochs] == pytest.approx([0, 1], abs=0.1)


@pytest.mark.parametrize("keep", ["samples", "digest"])
@pytest.mark.parametrize("known", [True, False])
def test_with_its_state_a_checkpointed_epoch_is_audited_whole(tmp_path, keep, known):
    def start():
        validator, dataset = EpochValidator("id", range(301), keep=keep), rows(300)
        return validator, iter(validator.watch(dataset if known else dataset.filter(lambda _: True)))

    validator, iterator = start()
    for _ in range(150):
        next(iterator)
    path = tf.train.Checkpoint(iterator=iterator).save(tmp_path / "checkpoint")
    for _ in range(20):  # As a prefetch may do.
        next(iterator)
    state = json.dumps(validator.state_dict())
    validator, iterator = start()
    tf.train.Checkpoint(iterator=iterator).restore(path)
    validator.load_state_dict(json.loads(state))
    assert ids_of(iterator) == list(range(150, 300))
    assert [(e.complete, e.count, e.missing) for e in validator.report().epochs] == [(True, 300, [300])]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_our_dataset_is_recorded_where_it_is_watched(tmp_path):
    url = write_ids(tmp_path, [5, 7, 3])
    options = {"shuffle_row_groups": False, "cur_shard": 1, "shard_count": 2, "shard_remainder": "pad"}
    with make_reader(url, **options) as reader:
        validator = EpochValidator("id", reader)
        watched = validator.watch(make_petastorm_dataset(reader))
        gc.collect()  # Only `watched` keeps the dataset alive.
        assert len(ids_of(watched.shuffle(8).batch(3).repeat(2))) == 16
    assert [epoch.samples for epoch in validator.report().epochs] == [list(range(8, 15))] * 2
    validator.assert_exact()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("keep", ["samples", "digest"])
def test_a_refusal_to_shard_our_dataset_still_names_the_remedy(tmp_path, keep):
    from tensorflow.python.distribute.input_ops import auto_shard_dataset

    with make_reader(write_ids(tmp_path, [5, 7])) as reader:
        watched = EpochValidator("id", keep=keep).watch(make_petastorm_dataset(reader).batch(4))
        with pytest.raises(tf.errors.OpError, match="cur_shard_and_shard_count"):
            list(auto_shard_dataset(watched, 2, 0))


def fit(validator, dataset, on_fault, **options):
    model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    pairs = dataset.map(lambda batch: (batch["x"], batch["x"][:, :1]))
    callbacks = [validator.keras_callback(on_fault)]
    return len(model.fit(pairs, epochs=3, verbose=0, callbacks=callbacks, **options).history["loss"])


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("known", [True, False])
def test_right_pipelines_pass_under_keras(known):
    validator, dataset = EpochValidator("id"), rows(50).shuffle(50).batch(4)
    assert fit(validator, validator.watch(dataset if known else dataset.filter(lambda _: True)), "raise") == 3
    assert [epoch.count for epoch in validator.report().epochs if epoch.complete] == [50] * 3


@pytest.mark.parametrize(("on_fault", "epochs_run"), [("warn", 3), ("stop", 1)])
def test_the_callback_warns_or_stops(on_fault, epochs_run):
    validator = EpochValidator("id", range(10))
    with pytest.warns(UserWarning, match="a dropped last batch"):
        assert fit(validator, validator.watch(rows(10).batch(4, drop_remainder=True)), on_fault) == epochs_run


def test_the_callback_warns_once_of_poor_mixing_and_goes_on():
    validator = EpochValidator("id", range(1000), label=lambda batch: batch["id"] // 100, keep="digest")
    with pytest.warns(UserWarning, match="label_mixing is 0.00.*virtual_shards") as caught:
        assert fit(validator, validator.watch(rows(1000).batch(100)), "raise") == 3
    assert sum("label_mixing" in str(each.message) for each in caught) == 1


def test_the_callback_tells_when_nothing_was_watched():
    with pytest.raises(AssertionError, match="nothing was recorded"):
        fit(EpochValidator("id"), rows(10).batch(4), "raise")


@pytest.mark.parametrize("keep", ["samples", "digest"])
def test_under_a_distribution_strategy(keep):
    validator = EpochValidator("id", range(50), keep=keep)
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        fit(validator, validator.watch(rows(50).shuffle(50).batch(4)), "raise")
    assert [epoch.count for epoch in validator.report().epochs if epoch.complete] == [50] * 3


def test_the_process_may_exit_while_prefetching():
    code = (
        "import tensorflow as tf, petastorm_repeat\n"
        "watched = tf.data.Dataset.range(10**9)\n"
        "for keep in ('samples', 'digest'):\n"
        "    watched = petastorm_repeat.EpochValidator(lambda n: n, keep=keep).watch(watched)\n"
        "iterator = iter(watched.prefetch(10**6))\n"
        "print(int(next(iterator)))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout) == (0, "0\n")
