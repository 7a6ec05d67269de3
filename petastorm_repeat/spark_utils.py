"""Reading a dataset into Spark."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from petastorm_repeat._schema.unischema import UnischemaField, row_class, select_fields
from petastorm_repeat._sources.parquet.manifest import Manifest, load_manifest
from petastorm_repeat._sources.stores.urls import Location
from petastorm_repeat._sources.tables import TableObject, open_dataset
from petastorm_repeat._writing.groups import decoded_rows, distribute, schema_of

if TYPE_CHECKING:
    from pyspark import RDD
    from pyspark.sql import SparkSession


__all__ = ["dataset_as_rdd"]


def dataset_as_rdd(
    dataset_url: Location | TableObject,
    spark_session: SparkSession,
    schema_fields: Iterable[UnischemaField | str] | None = None,
    hdfs_driver: str = "libhdfs3",
) -> RDD[Any]:
    """Read a dataset into Spark. The executors need this package.

    Args:
        dataset_url: The dataset's URL or path, or a table as for `make_reader`.
        spark_session: A classic session, since Spark Connect has no RDDs.
        schema_fields: The fields, names or patterns to read; by default all fields.
        hdfs_driver: Has no effect: HDFS is always reached through libhdfs.

    Returns:
        An RDD of the named tuples that `make_reader` gives, in storage order.

    Raises:
        FileNotFoundError: There are no data files at the URL.
        RuntimeError: No field matches `schema_fields`.
    """
    manifest = load_manifest(open_dataset(dataset_url))
    schema = select_fields(schema_of(manifest), schema_fields)

    def read(manifest: Manifest, groups: Iterable[int]) -> Iterator[Any]:
        for group in groups:
            yield from map(
                row_class(schema)._make, decoded_rows(manifest, group, list(schema.fields.values()))
            )

    return distribute(spark_session.sparkContext, manifest, read)
