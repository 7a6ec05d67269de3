"""Delta tables with deletion vectors: their speed against plain Parquet, and the time to open many files."""

import os
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measuring import medians, show
from benchmarks.scaling import ours
from benchmarks.workloads import WORKLOADS, made, parts
from petastorm_repeat import make_batch_reader
from tests.support import delta

PLAIN, DELTA = "plain Parquet", "Delta, 1% deleted"


def measure(settings):
    rows = settings.rows(WORKLOADS["table"].rows)
    folder = made(settings.data, "table", rows)
    with tempfile.TemporaryDirectory(dir=settings.data) as table:
        deleted = write_delta(folder, Path(table))
        results = medians(
            settings, {PLAIN: (ours(folder), rows), DELTA: (ours(Path(table), imports=["pyroaring"]),)}
        )
    expected = rows - len(deleted), rows * (rows - 1) // 2 - int(deleted.sum())
    if (results[DELTA]["rows"], results[DELTA]["id_sum"]) != expected:
        raise RuntimeError(f"The Delta table did not deliver its live rows: {results[DELTA]}")
    lines = [
        (k, f"{r['speed']:,.0f}", f"{r['speed'] / results[PLAIN]['speed']:.0%}") for k, r in results.items()
    ]
    show("the table as Delta", ("case", "rows/s", "of plain"), lines)
    return results | {"opening": opening(settings)}


def opening(settings):
    """Tables in which every file has 100 rows, and a deletion vector for one of them."""
    seconds = {settings.rows(files): [] for files in (1000, 10_000)}
    with tempfile.TemporaryDirectory(dir=settings.data) as scratch:
        for files in seconds:
            write_small_files(Path(scratch, str(files)), files)
        for _ in range(1 + settings.repeats):  # The first turn imports, and is left out.
            for files, times in seconds.items():
                start = time.perf_counter()
                with make_batch_reader(Path(scratch, str(files))) as reader:
                    times.append(time.perf_counter() - start)
                    if reader.num_rows != 99 * files:
                        raise RuntimeError(f"The table of {files} files has {reader.num_rows} live rows.")
    results = {files: median(times[1:]) for files, times in seconds.items()}
    lines = [(f"{files:,}", f"{s:.2f}", f"{s / results[min(results)]:.1f}x") for files, s in results.items()]
    show("opening a Delta table with a vector for each file", ("files", "seconds", "of the first"), lines)
    return results


def write_small_files(table, files):
    table.mkdir()
    paths = [table / f"part-{number:05}.parquet" for number in range(files)]
    for number, path in enumerate(paths):
        pq.write_table(pa.table({"id": np.arange(100) + 100 * number}), path)
    delta.convert(table, pq.read_schema(paths[0]), paths)
    delta.delete_by_vectors(table, lambda _: [50])


def write_delta(folder, table):
    """Returns the deleted ids. They are scattered, which is the slowest case."""
    for part in parts(folder):
        os.link(part, table / part.name)
    delta.convert(table, pq.read_schema(parts(folder)[0]), parts(table))
    random, deleted = np.random.default_rng(0), []

    def choose(add):
        positions = random.choice(delta.rows_in(add), delta.rows_in(add) // 100, replace=False)
        deleted.append(pq.read_table(table / add["path"], columns=["id"])["id"].to_numpy()[positions])
        return positions

    delta.delete_by_vectors(table, choose)
    return np.concatenate(deleted)
