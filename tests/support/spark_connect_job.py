"""Writes, copies and converts through a Spark Connect server on loopback. Arguments: FOLDER PORT."""

import os
import sys
from pathlib import Path

import pyarrow.parquet as pq
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession

from petastorm_repeat import make_reader
from petastorm_repeat.etl.dataset_metadata import materialize_dataset
from petastorm_repeat.spark import SparkDatasetConverter, make_spark_converter
from petastorm_repeat.tools.copy_dataset import copy_dataset
from petastorm_repeat.unischema import dict_to_spark_row
from tests.support import every_codec


def use(spark, folder):
    url, schema = (folder / "data").as_uri(), every_codec.make_schema()
    rows = [dict_to_spark_row(schema, row) for row in every_codec.make_rows()]
    with materialize_dataset(spark, url, schema, row_group_size_mb=1):
        spark.createDataFrame(rows, schema.as_spark_schema()).write.partitionBy("part").parquet(url)
    assert spark.conf.get("parquet.block.size", None) is None
    with make_reader(url) as reader:
        every_codec.assert_rows(reader)
    copy_dataset(spark, url, folder / "copy", ["id"], None, False, 1, None)

    spark.conf.set(SparkDatasetConverter.PARENT_CACHE_DIR_URL_CONF, (folder / "cache").as_uri())
    frame = spark.createDataFrame([(Vectors.sparse(2, {1: 3}),)], ["v"])
    converter = make_spark_converter(frame)
    assert len(converter) == 1
    ranges = [make_spark_converter(spark.range(3)) for _ in range(2)]
    assert ranges[0].cache_dir_url == ranges[1].cache_dir_url
    assert pq.read_table(converter.cache_dir_url).to_pylist() == [{"v": [0, 3]}]


def main(folder, port):
    settings = {
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
    }
    server = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    from pyspark.sql.connect.session import SparkSession as Client

    client = Client.builder.remote(f"sc://127.0.0.1:{port}").create()
    # pyspark.sql.functions builds Spark Connect columns only in this mode.
    os.environ["SPARK_CONNECT_MODE_ENABLED"] = "1"
    try:
        use(client, Path(folder))
    finally:
        client.stop()
        server.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
