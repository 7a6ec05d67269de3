"""Write scikit-learn's digits to Parquet, train Keras on them, and show that each epoch was exact.

python examples/train_digits.py [--epochs 10] [--html epochs.html]
"""

import argparse
import os
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

from petastorm_repeat import EpochValidator, make_petastorm_dataset, make_reader, write_dataset
from petastorm_repeat.codecs import NdarrayCodec
from petastorm_repeat.unischema import Unischema, UnischemaField

SCHEMA = Unischema(
    "Digits",
    [
        UnischemaField("id", np.int64, ()),
        UnischemaField("image", np.uint8, (8, 8), NdarrayCodec()),
        UnischemaField("digit", np.int64, ()),
    ],
)
BATCH_SIZE = 32


def write_digits(train_url, test_url):
    digits = load_digits()
    rows = [
        {"id": number, "image": image.astype(np.uint8), "digit": digit}
        for number, (image, digit) in enumerate(zip(digits.images, digits.target, strict=True))
    ]
    write_dataset(train_url, SCHEMA, (row for row in rows if row["id"] % 5))
    write_dataset(test_url, SCHEMA, (row for row in rows if not row["id"] % 5))


def to_example(digits):
    """Takes one row or a batch."""
    return tf.cast(digits.image, tf.float32) / 16, digits.digit


def build_model():
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [tf.keras.Input((8, 8)), layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(10, "softmax")]
    )
    model.compile(tf.keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--html", type=Path, help="also write the report, with a plot of each epoch")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error(f"--epochs must be at least 1, but got {arguments.epochs}")
    tf.keras.utils.set_random_seed(0)
    model = build_model()

    with tempfile.TemporaryDirectory() as folder:
        train_url, test_url = Path(folder, "train").as_uri(), Path(folder, "test").as_uri()
        write_digits(train_url, test_url)

        with make_reader(train_url, seed=0) as reader:
            dataset = make_petastorm_dataset(reader).shuffle(2000).repeat(arguments.epochs).batch(BATCH_SIZE)
            validator = EpochValidator(key="id", expected=reader)
            watched = validator.watch(dataset, epoch_size=reader.num_rows)
            # The dataset holds all the epochs and knows its length, so Keras reads it once, to its end.
            model.fit(watched.map(to_example), shuffle=False, verbose=0)

        with make_reader(test_url) as reader:
            test_set = make_petastorm_dataset(reader, vectorize=True).map(to_example).batch(BATCH_SIZE)
            _, accuracy = model.evaluate(test_set, verbose=0)
            print(f"Accuracy on {reader.num_rows} held-out digits: {accuracy:.1%}\n")

    report = validator.report()
    print(report)
    if arguments.html:
        report.to_html(arguments.html)
    report.assert_exact()


if __name__ == "__main__":
    main()
