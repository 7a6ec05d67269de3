"""Trains a small text model from a Parquet column of tokens, in padded batches of like length.

The text is the manual of Python that comes with the interpreter (`pydoc_data`), and the task is to tell a
line of it from the same line written backwards. Tokens are bytes.
"""

import tempfile
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

from petastorm_repeat import make_parquet_dataset
from petastorm_repeat.predicates import in_pseudorandom_split


def write_lines(path):
    lines = sorted({line.strip().encode() for text in topics.values() for line in text.splitlines()})
    lines = [line for line in lines if len(line) >= 10]
    is_backwards = np.arange(len(lines)) % 2
    tokens = [list(line[::-1] if flip else line) for line, flip in zip(lines, is_backwards, strict=True)]
    columns = {
        "line": range(len(lines)),
        "tokens": pa.array(tokens, pa.list_(pa.int32())),
        "label": is_backwards,
    }
    pq.write_table(pa.table(columns), path, row_group_size=1000)


def batches(path, subset):
    return make_parquet_dataset(
        path,
        64,
        schema_fields=["tokens", "label"],
        label="label",
        pad_value=0,
        bucket_by="tokens",
        shuffle_seed=0,
        predicate=in_pseudorandom_split([0.8, 0.2], subset, "line"),
        shard_remainder="drop",  # Counts the selected rows first, so Keras knows the length.
    )


def make_model():
    layers = tf.keras.layers
    tokens = tf.keras.Input((None,), dtype="int32", name="tokens")
    features = layers.Conv1D(64, 4, activation="relu")(layers.Embedding(256, 16)(tokens))
    model = tf.keras.Model(
        {"tokens": tokens}, layers.Dense(1, "sigmoid")(layers.GlobalMaxPooling1D()(features))
    )
    model.compile(tf.keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
    return model


def main():
    tf.keras.utils.set_random_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/lines.parquet"
        write_lines(path)
        train, model = batches(path, 0), make_model()
        model.fit(train, epochs=3, shuffle=False, verbose=2)
        accuracy = model.evaluate(batches(path, 1), verbose=0)[1]
        cells = np.concatenate([features["tokens"].ravel() for features, _ in train.as_numpy_iterator()])
    print(f"Accuracy on held-out lines: {accuracy:.1%}. Padding: {np.mean(cells == 0):.1%} of the tokens.")
    assert accuracy > 0.9


if __name__ == "__main__":
    main()
