"""A Spark barrier job in which each task trains on one shard, and each epoch is exact across the tasks.

Run it with no arguments, with Java installed: it uses a local Spark and merges the tasks' reports.
On a cluster, the dataset and the reports must be on storage that all executors share.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import BarrierTaskContext
from pyspark.sql import SparkSession

from petastorm_repeat import EpochValidator, make_batch_reader
from petastorm_repeat.validation import EpochReport

TASKS, EPOCHS, ROWS, BATCH_SIZE = 2, 3, 1009, 24


def train(url, folder):
    context = BarrierTaskContext.get()
    index, count = context.partitionId(), len(context.getTaskInfos())
    slope = 0.0
    with make_batch_reader(
        url, cur_shard=index, shard_count=count, shuffle_buffer_size=200, batch_size=BATCH_SIZE
    ) as reader:
        validator = EpochValidator("id", expected=reader)
        for epoch in range(EPOCHS):
            for batch in validator.watch(reader.epoch(epoch)):
                slope -= 0.1 * float(np.sum((slope * batch.x - batch.y) * batch.x)) / BATCH_SIZE
            # The tasks average their models after each epoch.
            slope = float(np.mean([json.loads(other) for other in context.allGather(json.dumps(slope))]))
    path = str(Path(folder, f"report-{index}.parquet"))
    validator.report().save(path)
    return [(path, slope)]


def main():
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    builder = (
        SparkSession.builder.master(f"local[{TASKS}]")
        .config("spark.driver.host", "127.0.0.1")
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
    )
    with tempfile.TemporaryDirectory() as folder, builder.getOrCreate() as spark:
        x = np.random.default_rng(0).normal(size=ROWS)
        url = str(Path(folder, "data.parquet"))
        pq.write_table(pa.table({"id": np.arange(ROWS), "x": x, "y": 3 * x}), url, row_group_size=150)
        tasks = spark.sparkContext.parallelize(range(TASKS), TASKS).barrier()
        paths, slopes = zip(*tasks.mapPartitions(lambda _: train(url, folder)).collect(), strict=True)
        report = EpochReport.merge(paths)
        print(report)
        report.assert_exact()
        assert [epoch.count for epoch in report.epochs] == [ROWS] * EPOCHS
        assert all(abs(slope - 3) < 0.1 for slope in slopes), f"the slope should be near 3, but is {slopes}"
        print(f"{EPOCHS} exact epochs of {ROWS} rows on {TASKS} workers")


if __name__ == "__main__":
    main()
