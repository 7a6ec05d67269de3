"""A Keras 3 model that keeps the ids of each step in a weight.

So a backup holds those that it has learned from, and it works in compiled steps too.
"""

import functools

import keras
from keras import ops

MOST_STEPS, MOST_ROWS = 32, 12


class Log(keras.layers.Layer):
    def build(self, shape):
        self.ids = self.add_weight(shape=(MOST_STEPS, MOST_ROWS), initializer="zeros", trainable=False)
        self.count = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, features, training=False):
        if training:
            row = ops.concatenate([features[:, 0] + 1, ops.zeros(MOST_ROWS)])[:MOST_ROWS]
            is_next = ops.cast(ops.arange(MOST_STEPS, dtype="float32") == self.count.value, "float32")
            self.ids.assign_add(is_next[:, None] * row)
            self.count.assign_add(1.0)
        return features

    def steps(self):
        return [[int(i) - 1 for i in row if i] for row in self.ids.numpy()[: int(self.count.numpy())]]


@functools.cache
def _compiled(per_execution):
    model = keras.Sequential([keras.Input([1]), Log(), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-5), "mse", steps_per_execution=per_execution)
    model.optimizer.build(model.trainable_variables)
    return model, [(each, each.numpy()) for each in (*model.weights, *model.optimizer.variables)]


def logging_model(per_execution):
    """Compiling takes most of the time, so each fit gets the same model, with its first values put back."""
    model, first_values = _compiled(per_execution)
    for variable, value in first_values:
        variable.assign(value)
    model._initial_epoch = None
    return model
