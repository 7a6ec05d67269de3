"""Layouts, filters and faults, as the public readers show them."""

import datetime

import pandas as pd
import pytest

from petastorm_repeat import make_batch_reader, make_reader
from petastorm_repeat.errors import DataReadError
from petastorm_repeat.predicates import in_set
from tests.support.datasets import ids_of, write_ids
from tests.support.stores import table_of, write

either_reader = pytest.mark.parametrize("make", [make_reader, make_batch_reader])
DAY = datetime.date(2020, 1, 2)
COLUMNS = {"id": [0, 1, 2, 3], "k": ["a b/c", "007", None, "é"], "day": [DAY, DAY, DAY, DAY.replace(day=3)]}


def by_id(folder, name):
    return table_of(folder).sort_by("id")[name].to_pylist()


@either_reader
def test_filters_on_a_stored_column(tmp_path, make):
    url = write_ids(tmp_path, [5] * 6)
    with make(url, filters=[("id", "<", 7)]) as reader:
        assert sorted(ids_of(reader)) == list(range(7))
    with pytest.raises(ValueError, match="'di'"):
        make(url, filters=[("di", "<", 3)])


@either_reader
def test_other_partitions_are_never_opened(tmp_path, make):
    write(tmp_path / "a=1" / "b=2" / "f", {"id": [0, 1, 2]})
    for folder in ("a=0/b=2", "a=1/b=1"):
        write(tmp_path / folder / "f", {"id": [9]}).write_text("an error if opened")
    with make(tmp_path, filters=[("a", "=", 1), ("b", "=", 2), ("id", ">", 0)]) as reader:
        assert sorted(ids_of(reader)) == [1, 2]


@either_reader
def test_a_removed_file_is_an_error_not_a_short_epoch(tmp_path, make):
    with make(write_ids(tmp_path, [5] * 6), reader_pool_type="dummy") as reader:
        (tmp_path / "part-00003.parquet").unlink()
        with pytest.raises(DataReadError, match=r"part-00003\.parquet was removed"):
            list(reader)


def test_written_by_pandas(tmp_path):
    pd.DataFrame(COLUMNS).to_parquet(tmp_path, partition_cols=["k"])
    assert (by_id(tmp_path, "k"), by_id(tmp_path, "day")) == (COLUMNS["k"], COLUMNS["day"])


def test_written_by_duckdb(tmp_path):
    import duckdb

    rows = duckdb.from_arrow(table_of(write(tmp_path / "source", COLUMNS)))
    rows.query("rows", f"COPY rows TO '{tmp_path}/out' (FORMAT parquet, PARTITION_BY (k))")
    assert (by_id(tmp_path / "out", "k"), by_id(tmp_path / "out", "day")) == (COLUMNS["k"], COLUMNS["day"])


def test_written_by_polars_which_keeps_partition_types_in_the_files(tmp_path):
    import polars

    polars.DataFrame(COLUMNS).write_parquet(tmp_path, partition_by=["day", "k"])
    assert (by_id(tmp_path, "k"), by_id(tmp_path, "day")) == (COLUMNS["k"], COLUMNS["day"])
    for options in ({"filters": [("day", "=", DAY)]}, {"predicate": in_set({DAY}, "day")}):
        with make_batch_reader(tmp_path, ["id"], **options) as reader:
            assert sorted(ids_of(reader)) == [0, 1, 2]


@pytest.mark.slow
def test_written_by_spark(tmp_path, spark):
    rows = list(zip(*COLUMNS.values(), strict=True))
    spark.createDataFrame(rows, "id long, k string, day date").write.partitionBy("k").parquet(
        f"{tmp_path}/out"
    )
    assert (by_id(tmp_path / "out", "k"), by_id(tmp_path / "out", "day")) == (COLUMNS["k"], COLUMNS["day"])
