"""From a Spark DataFrame with an ML vector column to Keras, on scikit-learn's breast cancer data.

Needs the spark, tf and examples extras, and Java 17.
"""

import tempfile
from pathlib import Path

import tensorflow as tf
from pyspark.ml.feature import StandardScaler
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession
from sklearn.datasets import load_breast_cancer

from petastorm_repeat.spark import SparkDatasetConverter, make_spark_converter

NUM_FEATURES = 30


def prepare(spark):
    """Return converters of the training rows and the test rows."""
    features, labels = load_breast_cancer(return_X_y=True)
    rows = [(i, Vectors.dense(features[i]), int(label)) for i, label in enumerate(labels)]
    frame = spark.createDataFrame(rows, ["id", "raw", "label"])
    splits = frame.where("id % 5 != 0"), frame.where("id % 5 = 0")
    scaler = StandardScaler(withMean=True, inputCol="raw", outputCol="features").fit(splits[0])
    return [make_spark_converter(scaler.transform(split).drop("raw")) for split in splits]


def as_example(batch):
    return tf.reshape(batch.features, (-1, NUM_FEATURES)), batch.label


def main(cache_folder):
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    with builder.getOrCreate() as spark:
        spark.conf.set(SparkDatasetConverter.PARENT_CACHE_DIR_URL_CONF, Path(cache_folder).as_uri())
        train, test = prepare(spark)

    tf.keras.utils.set_random_seed(0)
    model = tf.keras.Sequential([tf.keras.layers.Dense(1, activation="sigmoid")])
    model.compile(tf.keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"])

    # With num_epochs=1 the dataset knows its length, so Keras needs no steps_per_epoch.
    with train.make_tf_dataset(32, num_epochs=1, shuffling_queue_capacity=200, seed=0) as batches:
        model.fit(batches.map(as_example), epochs=5, shuffle=False, verbose=0)
        ids = [i for batch in batches for i in batch.id.numpy().tolist()]
    with test.make_tf_dataset(32, num_epochs=1) as batches:
        _, accuracy = model.evaluate(batches.map(as_example), verbose=0)

    print(f"a pass has {len(ids)} of {len(train)} rows, {len(ids) - len(set(ids))} repeated")
    assert sorted(ids) == [i for i in range(len(train) + len(test)) if i % 5]
    print(f"test accuracy: {accuracy:.3f}")
    assert accuracy > 0.9
    train.delete()
    test.delete()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
