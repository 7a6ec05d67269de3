"""The table in Delta format with 1% of its rows deleted by vectors, and the same files as plain Parquet."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.measuring import medians, show
from benchmarks.scaling import ours
from benchmarks.workloads import WORKLOADS, made, parts
from tests.support import delta

PLAIN, DELTA = "plain Parquet", "Delta, 1% deleted"


def measure(settings):
    rows = settings.rows(WORKLOADS["table"].rows)
    folder = made(settings.data, "table", rows)
    with tempfile.TemporaryDirectory(dir=settings.data) as table:
        deleted = write_delta(folder, Path(table))
        results = medians(
            settings, {PLAIN: (ours(folder), rows), DELTA: (ours(Path(table), imports=["deltalake"]),)}
        )
    expected = rows - len(deleted), rows * (rows - 1) // 2 - int(deleted.sum())
    if (results[DELTA]["rows"], results[DELTA]["id_sum"]) != expected:
        raise RuntimeError(f"The Delta table did not deliver its live rows: {results[DELTA]}")
    lines = [
        (k, f"{r['speed']:,.0f}", f"{r['speed'] / results[PLAIN]['speed']:.0%}") for k, r in results.items()
    ]
    show("the table as Delta", ("case", "rows/s", "of plain"), lines)
    return results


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
