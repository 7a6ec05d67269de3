"""Eight workers deliver a billion keys, one of them in another's place. Their digests must name both."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import psutil

from benchmarks.contenders import peak_bytes
from benchmarks.measuring import show
from petastorm_repeat.validation import EpochReport, EpochValidator

WORKERS, BATCH = 8, 8192
STRIDE = 2_147_483_647  # A prime above the number of keys, so its multiples visit each key once.


def work(rank, count, lost, doubled, path):
    EpochValidator("id", range(1), keep="digest").report()  # pyarrow imports pandas on first use.
    idle = psutil.Process().memory_info().rss
    validator = EpochValidator("id", range(count), keep="digest", share=(rank, WORKERS))

    def batches():
        for start in range(rank * BATCH, count, WORKERS * BATCH):
            keys = np.arange(start, min(start + BATCH, count)) * STRIDE % count
            keys[keys == lost] = doubled
            yield {"id": keys}

    for _ in validator.watch(batches()):
        pass
    validator.report().save(path)
    return {"idle": idle, "peak": peak_bytes(), "report": os.path.getsize(path)}


def in_new_process(arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def measure(settings):
    count = max(settings.rows(10**9), 2)
    lost, doubled = np.random.default_rng(0).choice(count, 2, replace=False).tolist()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        paths = [f"{folder}/{rank}.parquet" for rank in range(WORKERS)]
        start = time.perf_counter()
        workers = list(pool.map(in_new_process, [(r, count, lost, doubled, p) for r, p in enumerate(paths)]))
        merging = time.perf_counter()
        (epoch,) = EpochReport.merge(paths).epochs
        end = time.perf_counter()
    if (epoch.count, epoch.missing, epoch.duplicates) != (count, [lost], {doubled: 2}):
        raise RuntimeError(f"{lost} was replaced by {doubled}, but the report has {epoch}.")
    result = {
        "keys": count,
        "seconds": merging - start,
        "merge_seconds": end - merging,
        "process_megabytes": max(each["peak"] for each in workers) / 1e6,
        "added_megabytes": max(each["peak"] - each["idle"] for each in workers) / 1e6,
        "report_megabytes": max(each["report"] for each in workers) / 1e6,
    }
    rows = [[name.replace("_", " "), f"{round(value, 2):,}"] for name, value in result.items()]
    show(f"Named {lost:,} as missing and {doubled:,} as repeated, over {WORKERS} workers", ["", ""], rows)
    return result
