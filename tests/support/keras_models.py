"""A Keras model that tells which ids each replica trained on. It imports TensorFlow."""

import keras
import numpy as np
import tensorflow as tf

IS_KERAS_3 = keras.__version__.startswith("3")


def as_example(row):
    """The id is the one feature."""
    ids = row["id"] if isinstance(row, dict) else row.id
    feature = tf.cast(ids, tf.float32)[..., None]
    return feature, feature / 100


def recording_model(record, optimizer=None, **compile_options):
    """`record` gets the list of ids of each batch that reaches `train_step`."""

    def note(features):
        record([int(value) for value in features[:, 0]])
        return np.float32(0)

    class Recording(keras.Model):
        def train_step(self, data):
            features, *rest = data
            noted = tf.ensure_shape(tf.numpy_function(note, [features], tf.float32), [])
            return super().train_step((features + noted, *rest))

    inputs = keras.Input((1,))
    model = Recording(inputs, keras.layers.Dense(1, kernel_initializer="zeros")(inputs))
    model.compile(optimizer or keras.optimizers.SGD(1e-5), "mse", jit_compile=False, **compile_options)
    return model
