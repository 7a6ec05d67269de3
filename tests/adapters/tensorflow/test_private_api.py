"""Each private member of tf.data and Keras that we use, on this version, and what we do without it."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from petastorm_repeat import make_petastorm_dataset, make_reader
from petastorm_repeat._adapters.tensorflow import private_api
from petastorm_repeat._adapters.tensorflow.keras import private_api as keras_api
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids

pytestmark = pytest.mark.both
Dataset = tf.data.Dataset
IS_KERAS_3 = hasattr(tf.keras, "ops")
as_written = tf.autograph.experimental.do_not_convert
doubled = as_written(lambda number: 2 * number)


def values(dataset):
    return [int(each) for each in dataset]


def test_no_member_of_a_dataset_is_missing():
    assert private_api.missing_members() == []


def test_a_deferred_dataset_is_built_once_when_it_is_needed():
    made = []
    dataset = private_api.DeferredDataset(
        lambda: made.append(1) or Dataset.range(3), tf.TensorSpec([], "int64")
    )
    assert (dataset.element_spec.dtype, made) == (tf.int64, [])
    assert (values(dataset), values(Dataset.zip(dataset).take(2)), made) == ([0, 1, 2], [0, 1], [1])
    assert private_api.inputs_of(dataset) == [private_api.plain(dataset)]


def test_a_traced_function_runs_in_a_raw_op_that_keeps_the_options():
    options = tf.data.Options()
    options.deterministic = False
    template = Dataset.range(0).map(doubled)
    function = private_api.traced_function(template)
    source = Dataset.range(3).with_options(options)
    again = private_api.apply_raw_op(tf.raw_ops.MapDataset, source, template, f=function, other_arguments=[])
    assert values(again) == [0, 2, 4]
    assert private_api.options_of(again).deterministic is False


def test_a_function_is_stateful_if_it_draws():
    drawing = as_written(lambda _: tf.random.uniform([]))
    assert [private_api.is_stateful(Dataset.range(0).map(each)) for each in (doubled, drawing)] == [
        False,
        True,
    ]


def test_a_maps_hints_are_found():
    assert private_api.map_hints(Dataset.range(0).map(doubled)) == {}
    if IS_KERAS_3:  # TensorFlow 2.15 has none.
        assert private_api.map_hints(Dataset.range(0).map(doubled, synchronous=True)) == {
            "force_synchronous": True
        }
        unbounded = Dataset.range(0).map(doubled, 2, use_unbounded_threadpool=True)
        assert private_api.map_hints(unbounded) == {"use_unbounded_threadpool": True}


def test_a_chain_of_plain_calls_can_be_read_back():
    dataset, calls = Dataset.range(9).shuffle(2).map(doubled).batch(4).prefetch(1).take(1), []
    while private_api.inputs_of(dataset):
        calls.append((private_api.call_of(dataset), private_api.batch_size_of(dataset)))
        (dataset,) = private_api.inputs_of(dataset)
    assert calls == [(None, None), ("prefetch", None), ("batch", 4), ("map", None), ("shuffle", None)]


def test_a_dataset_gets_the_methods_of_version_1():
    dataset = private_api.as_version_1(Dataset.range(2))
    assert isinstance(dataset, tf.compat.v1.data.Dataset)
    assert values(dataset) == [0, 1]


def test_without_a_member_only_a_plain_dataset_can_be_made(tmp_path, monkeypatch):
    monkeypatch.setattr(private_api, "_NEEDED", ("_gone",))
    with make_reader(write_ids(tmp_path, [4, 5])) as reader:
        with pytest.raises(RuntimeError, match=r"lacks \['_gone'\].*fuse=False"):
            make_petastorm_dataset(reader)
        dataset = make_petastorm_dataset(reader, fuse=False)
        assert not isinstance(dataset, private_api.DeferredDataset)
        assert_exact_epochs(ids_of(dataset.shuffle(4).repeat(2)), range(9), 2)


def test_without_a_member_that_only_saves_work_nothing_is_guessed():
    bare = SimpleNamespace(options=lambda: "options")
    assert (private_api.inputs_of(bare), private_api.call_of(bare)) == ((), None)
    assert (private_api.batch_size_of(bare), private_api.options_of(bare)) == (None, "options")


def model_with(optimizer="sgd", **arguments):
    model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])
    model.compile(optimizer, "mse", **arguments)
    return model


def fit(model, epochs=1, **hooks):
    """Three steps an epoch."""
    callback = tf.keras.callbacks.LambdaCallback(**hooks)
    data = Dataset.from_tensor_slices((np.ones([3, 1, 1], "f"), np.ones([3, 1, 1], "f")))
    return model.fit(data, epochs=epochs, verbose=0, callbacks=[callback]).epoch


def test_every_step_counts_as_an_update():
    accumulating = {"gradient_accumulation_steps": 2} if IS_KERAS_3 else {}
    scaled = tf.keras.mixed_precision.LossScaleOptimizer(tf.keras.optimizers.SGD(), initial_scale=1.0)
    for optimizer in (tf.keras.optimizers.SGD(**accumulating), scaled):
        fit(model := model_with(optimizer))
        assert (keras_api.count_updates(model), keras_api.is_loss_scaled(optimizer)) == (
            3,
            optimizer is scaled,
        )


def test_steps_per_execution_are_found():
    assert [keras_api.steps_per_execution(model_with(steps_per_execution=n)) for n in (1, 4)] == [1, 4]


def test_a_fit_can_be_started_at_an_epoch_once():
    model = model_with()
    assert fit(model, 3, on_train_begin=lambda _: keras_api.start_fit_at(model, 2, 0)) == [2]
    keras_api.forget_start(model)
    assert fit(model, 2) == [0, 1]


def test_the_version_and_backend_are_told():
    assert (keras_api.is_keras_2(model_with()), keras_api.backend()) == (not IS_KERAS_3, "tensorflow")


@pytest.mark.skipif(not IS_KERAS_3, reason="Keras 2 has no such loop")
def test_the_loop_of_a_running_fit_can_leave_out_steps_and_end_early():
    """keras/test_backends.py uses these members, and the state of a JAX model, on the other backends."""
    model, steps = model_with(), []

    def begin(epoch, logs):
        loop = keras_api.Loop.of_running_fit(model)
        if epoch == 0:
            loop.open_epoch_with(lambda iterator: 1)
        elif epoch == 1:
            loop.end_next_iterator_after(1)
        else:
            loop.open_epoch_with(lambda iterator: loop.count_as_taken(1) or 0)

    fit(model, 3, on_epoch_begin=begin, on_batch_end=lambda step, logs: steps.append(step))
    assert steps == [1, 2, 0, 0, 1]
    assert keras_api.Loop.of_running_fit(model) is None


def test_one_step_can_be_replaced_and_is_shown_the_iterator():
    model, seen = model_with(), []

    def skipping(train, iterator):
        seen.append(next(iterator))

    fit(model, on_batch_begin=lambda step, logs: step == 1 and keras_api.replace_next_step(model, skipping))
    assert (len(seen), keras_api.count_updates(model)) == (1, 2)
    original = model.train_function
    keras_api.replace_next_step(model, skipping)
    keras_api.restore_step(model)
    assert model.train_function is original
