"""Real Spark as the writer and as the reader: version 4 in the current environment, 3.5 in the legacy one."""

import argparse
import importlib
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest

from petastorm_repeat import make_reader, write_dataset
from petastorm_repeat.codecs import NdarrayCodec
from petastorm_repeat.etl.dataset_metadata import materialize_dataset
from petastorm_repeat.spark_utils import dataset_as_rdd
from petastorm_repeat.tools import copy_dataset as tool
from petastorm_repeat.tools.spark_session_cli import configure_spark
from petastorm_repeat.unischema import Unischema, UnischemaField, dict_to_spark_row
from tests.support import every_codec
from tests.support.faulty_disk import snapshot

pytestmark = [pytest.mark.slow, pytest.mark.both]
ID = UnischemaField("id", np.int64, ())


def write_with_spark(spark, package, url, **options):
    """The same program for both packages."""
    unischema, metadata, indexing = (
        importlib.import_module(f"{package}.{name}")
        for name in ("unischema", "etl.dataset_metadata", "etl.rowgroup_indexing")
    )
    schema = every_codec.make_schema(package, with_pyspark=True)
    with metadata.materialize_dataset(spark, url, schema, **options):
        rows = spark.sparkContext.parallelize(every_codec.make_rows(), 1)
        frame = spark.createDataFrame(
            rows.map(lambda row: unischema.dict_to_spark_row(schema, row)), schema.as_spark_schema()
        )
        frame.write.partitionBy("part", "level").parquet(url)
    indexing.build_rowgroup_index(url, spark.sparkContext, every_codec.make_indexers(package))
    return url


def read(url):
    with make_reader(url) as reader:
        return list(reader)


@pytest.fixture(scope="module")
def written(spark, tmp_path_factory):
    return write_with_spark(spark, "petastorm_repeat", (tmp_path_factory.mktemp("spark") / "data").as_uri())


def test_we_read_what_spark_writes(written):
    every_codec.assert_dataset("petastorm_repeat", written)


def test_petastorm_reads_it_too_with_or_without_a_summary(spark, written, tmp_path, legacy_python):
    summarised = write_with_spark(
        spark, "petastorm_repeat", (tmp_path / "data").as_uri(), use_summary_metadata=True
    )
    assert pq.read_metadata(tmp_path / "data" / "_metadata").num_rows == every_codec.NUM_ROWS
    assert spark.read.parquet(summarised).schema == spark.read.parquet(written).schema
    command = [legacy_python, "-m", "tests.support.every_codec", written, summarised]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.legacy
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_we_read_what_petastorm_writes(spark, tmp_path):
    every_codec.assert_dataset(
        "petastorm_repeat", write_with_spark(spark, "petastorm", (tmp_path / "data").as_uri())
    )


def test_spark_reads_what_write_dataset_writes(spark, tmp_path):
    schema = every_codec.make_schema()
    write_dataset(tmp_path, schema, every_codec.make_rows(), partition_by="part")
    frame = spark.read.parquet(tmp_path.as_uri()).select(*schema.fields).orderBy("id")
    assert [f.dataType for f in frame.schema] == [f.dataType for f in schema.as_spark_schema()]
    assert frame.collect() == [dict_to_spark_row(schema, row) for row in every_codec.make_rows()]


def test_row_groups_have_the_size_asked_for_and_appending_adds_rows(spark, tmp_path):
    schema = Unischema("S", [ID, UnischemaField("noise", np.uint8, (100_000,), NdarrayCodec())])
    rng = np.random.default_rng(0)
    for ids in (range(40), range(40, 42)):
        rows = [
            dict_to_spark_row(schema, {"id": i, "noise": rng.integers(256, size=100_000, dtype=np.uint8)})
            for i in ids
        ]
        with materialize_dataset(spark, tmp_path.as_uri(), schema, row_group_size_mb=1):
            spark.createDataFrame(rows, schema.as_spark_schema()).coalesce(1).write.mode("append").parquet(
                tmp_path.as_uri()
            )
    footers = [pq.read_metadata(path) for path in tmp_path.glob("*.parquet")]
    assert 5 <= max(f.row_group(i).num_rows for f in footers for i in range(f.num_row_groups)) <= 12
    assert sorted(row.id for row in read(tmp_path)) == list(range(42))


def test_settings_are_restored_after_an_error_and_no_metadata_is_written(spark, tmp_path):
    spark.conf.set("parquet.block.size", "12345678")
    before = sorted(spark.sql("SET").collect())
    try:
        with (
            pytest.raises(ZeroDivisionError),
            materialize_dataset(spark, tmp_path.as_uri(), Unischema("S", [ID]), 2),
        ):
            assert spark.conf.get("parquet.block.size") == str(2 * 2**20)
            raise ZeroDivisionError
        assert sorted(spark.sql("SET").collect()) == before
    finally:
        spark.conf.unset("parquet.block.size")
    assert snapshot(tmp_path) == {}


def test_dataset_as_rdd(spark, written):
    every_codec.assert_rows(dataset_as_rdd(written, spark).collect())
    schema = every_codec.make_schema()
    assert dataset_as_rdd(written, spark, [schema.level, schema.id]).first()._asdict() == {
        "level": 0,
        "id": 0,
    }


def test_copying_with_the_script_keeps_the_callers_session(spark, written, tmp_path):
    tool._main([written, str(tmp_path), "--not-null-fields", "words", "small", "--partition-count", "3"])
    every_codec.assert_rows(read(tmp_path), [i for i in range(every_codec.NUM_ROWS) if i % 3])
    assert len(list(tmp_path.glob("*.parquet"))) == 3
    with pytest.raises(SystemExit, match="already holds"):
        tool._main([written, str(tmp_path)])
    tool._main(
        [
            written,
            str(tmp_path),
            "--overwrite-output",
            "--field-regex",
            "id",
            "p.g",
            "--not-null-fields",
            "small",
        ]
    )
    rows = read(tmp_path)
    assert (rows[0]._fields, sorted(row.id for row in rows)) == (
        ("id", "png"),
        [i for i in range(24) if i % 6],
    )
    assert spark.read.parquet(tmp_path.as_uri()).count() == 20


def test_a_copy_keeps_partition_text_and_never_harms_its_source(spark, tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    write_dataset(
        source,
        Unischema("S", [ID, UnischemaField("a.k", np.str_, ())]),
        [{"id": 1, "a.k": "007"}],
        partition_by="a.k",
    )
    before = snapshot(tmp_path)
    refused = [
        (source, None, None),
        (tmp_path, None, None),
        (source / "in", None, None),
        (target, ["typo"], None),
        (target, None, ["typo"]),
    ]
    for url, fields, not_null in refused:
        with pytest.raises(ValueError, match=r"apart|typo"):
            tool.copy_dataset(spark, source.as_uri(), url, fields, not_null, True, None, None)
    assert snapshot(tmp_path) == before
    tool.copy_dataset(spark, source, target, None, None, False, None, None)
    assert read(target) == [(1, "007")]


def test_session_options():
    from pyspark.sql import SparkSession

    options = tool.args_parser().parse_args(
        ["a", "b", "--master", "local[1]", "--spark-session-config", "k=-Dx=y"]
    )
    builder = configure_spark(SparkSession.builder, options)
    assert (builder._options["spark.master"], builder._options["k"]) == ("local[1]", "-Dx=y")
    with pytest.raises(ValueError, match="KEY=VALUE"):
        configure_spark(builder, argparse.Namespace(master=None, spark_session_config=["k"]))
    with pytest.raises(RuntimeError, match="add_configure_spark_arguments"):
        configure_spark(builder, argparse.Namespace())
