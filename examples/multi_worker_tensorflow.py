"""Two processes train one model under MultiWorkerMirroredStrategy, and each epoch is exact across them.

Run with no arguments, it writes a small dataset, starts the workers locally, and merges their reports.
On a cluster, run `train` on each machine with its own TF_CONFIG.
"""

import json
import multiprocessing
import os
import socket
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from petastorm_repeat import EpochValidator, make_reader
from petastorm_repeat.validation import EpochReport

WORKERS, EPOCHS, ROWS, BATCH_SIZE = 2, 3, 1009, 24


def train(url, report_path):
    import tensorflow as tf

    from petastorm_repeat import make_petastorm_dataset

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])
        optimizer = tf.keras.optimizers.SGD(0.1)

    def step(batch):
        with tf.GradientTape() as tape:
            errors = model(batch.x[:, None])[:, 0] - batch.y
            # A worker whose shard has ended gets empty batches until the others' have too.
            loss = tf.reduce_sum(errors**2) / (BATCH_SIZE * strategy.num_replicas_in_sync)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    distributed_step = tf.function(lambda batch: strategy.run(step, (batch,)), reduce_retracing=True)

    # No seed is needed: shards are disjoint and complete without one.
    with make_reader(url, cur_shard=strategy.cluster_resolver.task_id, shard_count=WORKERS) as reader:
        validator = EpochValidator("id", expected=reader)
        batches = strategy.distribute_datasets_from_function(
            lambda context: validator.watch(make_petastorm_dataset(reader).shuffle(200).batch(BATCH_SIZE))
        )
        for _ in range(EPOCHS):
            for batch in batches:
                distributed_step(batch)
    validator.report().save(report_path)
    slope = model.get_weights()[0].item()
    assert abs(slope - 3) < 0.1, f"the slope should be near 3, but is {slope}"


def worker(addresses, index, url, report_path):
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    train(url, report_path)


def free_addresses():
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(WORKERS)]
    addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]
    for each in sockets:
        each.close()
    return addresses


def run_all(processes):
    """If one worker fails, the others would wait for it for ever."""
    running = {}
    for process in processes:
        process.start()
        running[process.sentinel] = process
    while running:
        process = running.pop(wait(list(running))[0])
        process.join()
        if process.exitcode:
            for other in running.values():
                other.kill()
            raise SystemExit(f"A worker ended with status {process.exitcode}.")


def main():
    with tempfile.TemporaryDirectory() as folder:
        x = np.random.default_rng(0).normal(size=ROWS).astype(np.float32)
        url = str(Path(folder, "data.parquet"))
        pq.write_table(pa.table({"id": np.arange(ROWS), "x": x, "y": 3 * x + 1}), url, row_group_size=150)
        paths = [Path(folder, f"report-{index}.parquet") for index in range(WORKERS)]
        addresses, spawn = free_addresses(), multiprocessing.get_context("spawn")
        run_all([spawn.Process(target=worker, args=(addresses, i, url, paths[i])) for i in range(WORKERS)])
        report = EpochReport.merge(paths)
        print(report)
        report.assert_exact()
        assert [epoch.count for epoch in report.epochs] == [ROWS] * EPOCHS
        print(f"{EPOCHS} exact epochs of {ROWS} rows on {WORKERS} workers")


if __name__ == "__main__":
    main()
