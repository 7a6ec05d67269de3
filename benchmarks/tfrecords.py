"""The same rows as TFRecords, and a tuned pipeline over them."""

import numpy as np
import pyarrow.parquet as pq
import tensorflow as tf

from benchmarks.workloads import FLOATS, parts

NPY_HEADER_BYTES = 128


def record_path(part):
    return part.parent.with_name(f"{part.parent.name}-{part.stem}.tfrecord")


def write_records(folder, name):
    for part in parts(folder):
        if not record_path(part).exists():
            table, unfinished = pq.read_table(part), record_path(part).with_suffix(".unfinished")
            with tf.io.TFRecordWriter(str(unfinished)) as writer:
                for record in table_records(table) if name == "table" else image_records(table, name):
                    writer.write(record)
            unfinished.rename(record_path(part))


def example(number, **features):
    features["id"] = tf.train.Feature(int64_list={"value": [number]})
    return tf.train.Example(features={"feature": features}).SerializeToString()


def image_records(table, name):
    skipped = 0 if name == "jpeg" else NPY_HEADER_BYTES
    for number, cell in zip(table["id"].to_pylist(), table["image"].to_pylist(), strict=True):
        yield example(number, image=tf.train.Feature(bytes_list={"value": [cell[skipped:]]}))


def table_records(table):
    """Patches each row's values into one Example, since building millions of them would take minutes."""
    marks = {name: np.float32(1000.1 + number) for number, name in enumerate(FLOATS)}
    template = example(
        2**28 - 1, **{name: tf.train.Feature(float_list={"value": [v]}) for name, v in marks.items()}
    )
    records = np.tile(np.frombuffer(template, np.uint8), (table.num_rows, 1))
    for name, mark in marks.items():
        at = template.index(mark.tobytes())
        records[:, at : at + 4] = table[name].to_numpy().view(np.uint8).reshape(-1, 4)
    at = template.index(b"\xff\xff\xff\x7f")
    records[:, at : at + 4] = table["id"].to_numpy()[:, None] >> [0, 7, 14, 21] & 127 | [128, 128, 128, 0]
    return map(bytes, records)


def read_records(folder, name, buffer, batch):
    """Records are shuffled while serialized, and parsed a batch at a time on all cores."""
    features = {"id": tf.io.FixedLenFeature([], tf.int64)}
    if name == "table":
        features |= {column: tf.io.FixedLenFeature([], tf.float32) for column in FLOATS}
    else:
        features["image"] = tf.io.FixedLenFeature([], tf.string)

    def parse_batch(serialized):
        columns = tf.io.parse_example(serialized, features)
        if name != "table":
            columns["image"] = tf.reshape(tf.io.decode_raw(columns["image"], tf.uint8), [-1, 28, 28])
        return columns

    def parse_jpeg(serialized):
        row = tf.io.parse_single_example(serialized, features)
        return {**row, "image": tf.ensure_shape(tf.io.decode_jpeg(row["image"], 3), [224, 224, 3])}

    files = [str(record_path(part)) for part in parts(folder)]
    records = tf.data.TFRecordDataset(files, buffer_size=8 << 20).shuffle(buffer)
    if name == "jpeg":
        return records.map(parse_jpeg, tf.data.AUTOTUNE).batch(batch).prefetch(tf.data.AUTOTUNE)
    return records.batch(batch).map(parse_batch, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
