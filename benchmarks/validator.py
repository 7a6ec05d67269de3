"""What the validator costs: time added to batched pipelines, and memory for each key that it keeps."""

import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measuring import show
from petastorm_repeat import EpochValidator, make_batch_reader

KEPT_EPOCHS = 3
KEEPS = ("samples", "digest")


def write_table(folder, rows):
    rng = np.random.default_rng(0)
    columns = {"id": np.arange(rows), **{f"x{n}": rng.random(rows, np.float32) for n in range(40)}}
    pq.write_table(pa.table(columns), f"{folder}/table.parquet", row_group_size=100_000, use_dictionary=False)


def write_arrays(folder, rows):
    pixels = np.random.default_rng(0).integers(256, size=rows * 784, dtype=np.uint8)
    table = pa.table({"id": np.arange(rows), "image": pa.FixedSizeListArray.from_arrays(pixels, 784)})
    pq.write_table(table, f"{folder}/arrays.parquet", row_group_size=2500)


def compare(prepare, dataset, reader, runs):
    """Medians over rounds of runs, whose order turns round so that drift favours none."""
    validators = {keep: EpochValidator("id", reader, keep=keep) for keep in KEEPS}
    epochs = {"plain": prepare(dataset)} | {keep: prepare(v.watch(dataset)) for keep, v in validators.items()}
    seconds = {name: [] for name in epochs}
    for run in range(runs + 1):
        for name in sorted(epochs, reverse=run % 2 == 1):
            start = time.perf_counter()
            epochs[name]()
            seconds[name].append(time.perf_counter() - start)
    plain = np.array(seconds["plain"][1:])  # The first round warms up.
    result = {"rows": reader.num_rows, "plain_seconds": statistics.median(plain)}
    for keep, validator in validators.items():
        report = validator.report()
        report.assert_exact()
        assert sum(epoch.complete for epoch in report.epochs) == runs + 1
        result[f"{keep}_added_percent"] = 100 * (statistics.median(seconds[keep][1:] / plain) - 1)
    return result


def loop(batches):
    return lambda: sum(len(batch.id) for batch in batches)


def added_time(scale, runs):
    import tensorflow as tf

    from petastorm_repeat import make_petastorm_dataset

    def read_only(dataset):
        return tf.function(lambda: dataset.reduce(0, lambda rows, batch: rows + tf.size(batch.id)))

    def train(dataset, hidden=None):
        layers = tf.keras.layers
        hidden = hidden or [layers.Dense(128, "relu")]
        model = tf.keras.Sequential([tf.keras.Input((784,)), *hidden, layers.Dense(10)])
        model.compile("adam", tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        pairs = dataset.map(lambda batch: (tf.cast(batch.image, tf.float32) / 255, batch.id % 10))
        return lambda: model.fit(pairs, shuffle=False, verbose=0)

    def convolve(dataset):
        layers = tf.keras.layers
        stack = [layers.Reshape((28, 28, 1)), layers.Conv2D(8, 3, 2, activation="relu"), layers.Flatten()]
        return train(dataset, stack)

    models = {"Keras fit, one dense layer": train, "Keras fit, one convolution": convolve}
    results = {}
    for name, write, rows, buffer, batch, consumers in [
        ("table", write_table, 2_000_000, 100_000, 1024, {"reading alone": read_only}),
        ("arrays", write_arrays, 240_000, 10_000, 256, {"reading alone": read_only, **models}),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            write(folder, max(int(rows * scale), batch))
            with make_batch_reader(folder, seed=0) as reader:
                dataset = make_petastorm_dataset(reader).unbatch().shuffle(buffer).batch(batch)
                for consumer, prepare in consumers.items():
                    results[f"{name}, batches of {batch}, {consumer}"] = compare(
                        prepare, dataset, reader, runs
                    )
            with make_batch_reader(folder, seed=0, shuffle_buffer_size=buffer, batch_size=batch) as reader:
                results[f"{name}, batches of {batch}, Python loop"] = compare(
                    loop, reader.epoch(0), reader, runs
                )
    return results


def memory(scale):
    """The growth of the whole process, so that what the allocators hold back counts too."""
    count = max(int(20_000_000 * scale), 1024)
    order, process = np.random.default_rng(0).permutation(count), psutil.Process()
    validator = EpochValidator("id", range(count))
    before = process.memory_info().rss
    for _ in range(KEPT_EPOCHS):
        for _ in validator.watch({"id": order[start : start + 1024]} for start in range(0, count, 1024)):
            pass
    start = time.perf_counter()
    report = validator.report()
    seconds = time.perf_counter() - start
    report.assert_exact()
    return {
        "keys": count,
        "epochs": KEPT_EPOCHS,
        "bytes_per_key_per_epoch": (process.memory_info().rss - before) / count / KEPT_EPOCHS,
        "report_seconds_per_epoch": seconds / KEPT_EPOCHS,
    }


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(settings):
    times = in_new_process(added_time, settings.scale, 2 * settings.repeats + 1)
    kept = in_new_process(memory, settings.scale)
    rows = [
        [name, f"{each['plain_seconds']:.2f}", *(f"{each[f'{keep}_added_percent']:.1f}%" for keep in KEEPS)]
        for name, each in times.items()
    ]
    show("Time added by watch()", ["pipeline", "plain seconds", *KEEPS], rows)
    print(
        "{keys:,} integer keys, {epochs} epochs kept: {bytes_per_key_per_epoch:.1f} bytes a key and epoch; "
        "the report takes {report_seconds_per_epoch:.2f} s an epoch.".format(**kept)
    )
    return {"time": times, "memory": kept}
