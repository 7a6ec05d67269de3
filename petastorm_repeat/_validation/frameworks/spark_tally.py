"""Compares saved keys with the expected ones in Spark. Only the faults and a sample reach the driver."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import functions as sql

from petastorm_repeat._validation import keys
from petastorm_repeat._validation.judging.judge import Comparison
from petastorm_repeat._validation.judging.tally import FAULT_COLUMNS, Reference, Tally, sampled_positions
from petastorm_repeat._validation.log import Kept
from petastorm_repeat._validation.reports.saved import SavedRun, damaged

_SPARK_TYPES = {pa.int64(): "bigint", pa.uint64(): "decimal(20,0)", keys.TEXT: "string", keys.BYTES: "binary"}


class SparkTallier:
    def __init__(self, spark: Any):
        self._spark = spark

    def __call__(self, reference: Reference, comparisons: Sequence[Comparison]) -> list[Tally]:
        names = reference.schema.names
        epochs = [each.runs for each in comparisons]
        rows = self._rows([reference.pieces, *epochs], reference.schema)
        delivered = rows.where("epoch >= 0")
        # Structs are equal where their nulls are, which plain columns are not.
        wanted = (
            rows.where("epoch < 0")
            .groupBy("key", "piece")
            .agg(sql.count("*").alias("times"), sql.min("position").alias("first"))
            .groupBy("key")
            .agg(sql.max("times").alias("wanted"), sql.min("first").alias("stored_at"))
            .persist()
        )
        try:
            total = wanted.agg(sql.sum("wanted")).first()[0] or 0
            covered = [epoch for epoch, each in enumerate(comparisons) if each.cover]
            faults = _by_epoch(
                self._faults(delivered, wanted, covered).select("epoch", "key.*", *FAULT_COLUMNS)
            )
            sample = self._sampled(delivered, epochs).join(wanted.where("wanted = 1"), "key")
            points = _by_epoch(sample.select("epoch", "position", "stored_at"))
        finally:
            wanted.unpersist()

        types = [*reference.schema.types, *[pa.int64()] * len(FAULT_COLUMNS)]
        tallies = []
        for epoch in range(len(comparisons)):
            found = faults.get(epoch, [])
            columns = [_column([row[place] for row in found], kind) for place, kind in enumerate(types)]
            table = keys.in_key_order(pa.table(columns, names=[*names, *FAULT_COLUMNS]))
            pairs = np.array(sorted(points.get(epoch, [])), np.int64).reshape(-1, 2)
            tallies.append(Tally(table, total, pairs[:, 0], pairs[:, 1]))
        return tallies

    def _sampled(self, delivered: Any, epochs: Sequence[Sequence[Kept]]) -> Any:
        positions = [sampled_positions([run.count for run in runs]).tolist() for runs in epochs]
        lists = self._spark.createDataFrame(list(enumerate(positions)), "epoch int, positions array<long>")
        chosen = lists.select("epoch", sql.explode("positions").alias("position"))
        return delivered.join(sql.broadcast(chosen), ["epoch", "position"])

    def _faults(self, delivered: Any, wanted: Any, covered: list[int]) -> Any:
        seen = delivered.groupBy("epoch", "key").agg(
            sql.count("*").alias("seen"),
            sql.min("position").alias("first_at"),
            sql.max("position").alias("last_at"),
            sql.count_distinct("piece").alias("workers"),
        )
        faults = seen.join(wanted, "key", "left").where("seen > coalesce(wanted, 0)")
        if covered:
            due = wanted.withColumn("epoch", sql.explode(sql.array(*map(sql.lit, covered))))
            faults = faults.unionByName(
                due.join(seen, ["epoch", "key"], "left").where("coalesce(seen, 0) < wanted")
            )
        return faults.fillna(0, ["seen", "wanted", "workers"]).fillna(
            -1, ["stored_at", "first_at", "last_at"]
        )

    def _rows(self, groups: Sequence[Sequence[Kept]], schema: pa.Schema) -> Any:
        """Every key with its epoch (-1 if expected), its worker's place in that, and its position."""
        files: dict[Any, int] = {}
        places = []
        for epoch, runs in enumerate(groups, start=-1):
            offset = 0
            for piece, run in enumerate(runs):
                assert isinstance(run, SavedRun)
                places.append((files.setdefault(run.file, len(files)), run.number, epoch, piece, offset))
                offset += run.count
        columns = "file int, run int, epoch int, piece int, offset long"
        placed = sql.broadcast(self._spark.createDataFrame(places, columns))
        frames = [self._read(file, number, schema) for file, number in files.items()]
        while len(frames) > 1:  # In pairs: a chain of a thousand unions overflows Spark's stack.
            frames = [
                functools.reduce(lambda a, b: a.union(b), frames[i : i + 2]) for i in range(0, len(frames), 2)
            ]
        rows = frames[0].join(placed, ["file", "run"])
        rows = rows.withColumn("position", sql.col("position") + sql.col("offset"))
        self._check(rows, groups)
        return rows

    def _read(self, file: Any, number: int, schema: pa.Schema) -> Any:
        if posixpath.basename(file.path)[0] in "._":
            raise ValueError(
                f"Spark skips files whose names start with '.' or '_', such as {file.url}. Rename it."
            )
        stored = ", ".join(f"{field.name} {_SPARK_TYPES[field.type]}" for field in list(file.schema)[2:])
        reader = self._spark.read.schema(f"run int, position long, {stored}")
        url = f"file://{file.path}" if file.filesystem.type_name == "local" else file.url
        literal = "".join(f"\\{letter}" if letter in "*?[]{}\\" else letter for letter in url)
        parts = [sql.col(field.name).cast(_SPARK_TYPES[field.type]).alias(field.name) for field in schema]
        frame = reader.option("parquet.page.verify-checksum.enabled", "true").parquet(literal)
        return frame.select(sql.lit(number).alias("file"), "run", "position", sql.struct(*parts).alias("key"))

    def _check(self, rows: Any, groups: Sequence[Sequence[Kept]]) -> None:
        """Spark may be set to skip what it cannot read, and that would look like lost samples."""
        counts = {(row[0], row[1]): row[2] for row in rows.groupBy("epoch", "piece").count().collect()}
        for epoch, runs in enumerate(groups, start=-1):
            for piece, run in enumerate(runs):
                if isinstance(run, SavedRun) and counts.get((epoch, piece), 0) != run.count:
                    raise damaged(
                        run.file.url, f"Spark read {counts.get((epoch, piece), 0)} of {run.count} keys"
                    )


def _by_epoch(frame: Any) -> dict[int, list[tuple[Any, ...]]]:
    found: dict[int, list[tuple[Any, ...]]] = {}
    for epoch, *values in frame.collect():
        found.setdefault(epoch, []).append(tuple(values))
    return found


def _column(values: list[Any], kind: pa.DataType) -> pa.Array:
    plain = {pa.uint64(): int, keys.BYTES: bytes}.get(kind)
    return pa.array([plain(v) if plain and v is not None else v for v in values], kind)
