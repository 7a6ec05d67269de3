"""A Spark job writes scikit-learn's handwritten digits as PNG images, and Keras trains on them.

Needs the spark, tf and examples extras, and Java 17.
"""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import tensorflow as tf
from pyspark.sql import SparkSession
from pyspark.sql.types import IntegerType, LongType, StringType
from sklearn.datasets import load_digits

from petastorm_repeat import make_petastorm_dataset, make_reader
from petastorm_repeat.codecs import CompressedImageCodec, ScalarCodec
from petastorm_repeat.etl.dataset_metadata import materialize_dataset
from petastorm_repeat.unischema import Unischema, UnischemaField, dict_to_spark_row

EPOCHS = 8
SCHEMA = Unischema(
    "Digits",
    [
        UnischemaField("id", np.int64, (), ScalarCodec(LongType())),
        UnischemaField("split", np.str_, (), ScalarCodec(StringType())),
        UnischemaField("image", np.uint8, (8, 8), CompressedImageCodec("png")),
        UnischemaField("digit", np.int32, (), ScalarCodec(IntegerType())),
    ],
)


def write(url, rows):
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    with builder.getOrCreate() as spark, materialize_dataset(spark, url, SCHEMA, row_group_size_mb=1):
        encoded = spark.sparkContext.parallelize(rows, 2).map(lambda row: dict_to_spark_row(SCHEMA, row))
        spark.createDataFrame(encoded, SCHEMA.as_spark_schema()).write.partitionBy("split").parquet(url)


def as_example(row):
    return tf.cast(row.image, tf.float32) / 255, row.digit


def train(url):
    """Return the test accuracy, and the ids in each of three epochs."""
    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    model = tf.keras.Sequential([layers.Flatten(), layers.Dense(64, activation="relu"), layers.Dense(10)])
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf.keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])

    with make_reader(url, filters=[("split", "=", "train")], seed=0) as reader:
        rows = make_petastorm_dataset(reader, vectorize=True).shuffle(1000)  # Its maps run on whole batches.
        model.fit(rows.map(as_example).batch(64).repeat(EPOCHS), shuffle=False, verbose=0)
        epochs = [[i for batch in rows.batch(64) for i in batch.id.numpy().tolist()] for _ in range(3)]
    with make_reader(url, filters=[("split", "=", "test")]) as reader:
        test_set = make_petastorm_dataset(reader, vectorize=True).map(as_example).batch(64)
        _, accuracy = model.evaluate(test_set, verbose=0)
    return accuracy, epochs


def main():
    digits = load_digits()
    rows = [
        {
            "id": i,
            "split": "train" if i % 5 else "test",
            "image": (image * 15).astype(np.uint8),
            "digit": digit,
        }
        for i, (image, digit) in enumerate(zip(digits.images, digits.target, strict=True))
    ]
    with tempfile.TemporaryDirectory() as folder:
        url = (Path(folder) / "digits").as_uri()
        write(url, rows)
        accuracy, epochs = train(url)

    expected = Counter(row["id"] for row in rows if row["split"] == "train")
    for ids in epochs:
        seen = Counter(ids)
        print(f"{len(ids)} images, {(seen - expected).total()} repeated, {(expected - seen).total()} lost")
        assert seen == expected
    print(f"test accuracy: {accuracy:.3f}")
    assert accuracy > 0.9


if __name__ == "__main__":
    main()
