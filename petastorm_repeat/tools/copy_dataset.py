"""Copy a Petastorm dataset with Spark, keeping some of its fields and rows. Cells are not decoded."""

from __future__ import annotations

import argparse
import os
import posixpath
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from petastorm_repeat._checks import optional_whole_number
from petastorm_repeat._petastorm.parquet_dataset import ParquetDataset
from petastorm_repeat._schema.unischema import Unischema
from petastorm_repeat._sources.layouts.listing import list_dataset
from petastorm_repeat._sources.stores.urls import Location, parse_url, resolve
from petastorm_repeat._spark.command_line import HDFS_DRIVER_HELP, errors_as_messages
from petastorm_repeat._spark.frames import column, read_stored, spark_url
from petastorm_repeat._writing.destination import Destination
from petastorm_repeat.etl.dataset_metadata import get_schema, materialize_dataset
from petastorm_repeat.tools.spark_session_cli import add_configure_spark_arguments, configure_spark

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


__all__ = ["args_parser", "copy_dataset", "main"]


def copy_dataset(
    spark: SparkSession,
    source_url: Location,
    target_url: Location,
    field_regex: Sequence[str] | None,
    not_null_fields: Sequence[str] | None,
    overwrite_output: bool,
    partitions_count: int | None,
    row_group_size_mb: float | None,
    hdfs_driver: str = "libhdfs3",
) -> None:
    """Copy a dataset. The copy is uncompressed, and has no partition folders and no indexes.

    Args:
        spark: A Spark session.
        source_url: The dataset to copy.
        target_url: The copy's folder. Neither of the two may lie inside the other.
        field_regex: Names or patterns of the fields to keep; None keeps all.
        not_null_fields: Rows in which one of these is null are left out.
        overwrite_output: Replace a dataset at the target, as `write_dataset` does: a failed copy leaves it.
        partitions_count: The number of files to write; None leaves it to Spark.
        row_group_size_mb: As for `materialize_dataset`.
        hdfs_driver: Has no effect.

    Raises:
        ValueError: One folder lies inside the other, no field matches `field_regex`, one of `not_null_fields`
            is unknown, or a number is not positive.
        FileExistsError: The target holds data and `overwrite_output` is False, or holds other files than a
            dataset's.
        PetastormMetadataError: The source has no usable stored schema.
    """
    partitions_count = optional_whole_number("partitions_count", partitions_count, minimum=1)
    _check_apart(source_url, target_url)
    listing = list_dataset(source_url)
    schema = get_schema(ParquetDataset(listing))
    kept = _kept_fields(schema, field_regex)
    if unknown := [name for name in not_null_fields or () if name not in schema.fields]:
        raise ValueError(f"not_null_fields must be among {list(schema.fields)}, but got {unknown}.")

    frame = read_stored(spark, source_url, listing)
    for name in not_null_fields or ():
        frame = frame.filter(column(name).isNotNull())
    frame = frame.select([column(name) for name in kept.fields])
    if partitions_count is not None:
        frame = frame.repartition(partitions_count)
    destination = Destination(*resolve(target_url), overwrite_output)
    staging_url = f"{spark_url(target_url).rstrip('/')}/{posixpath.basename(destination.staging)}"
    try:
        with materialize_dataset(spark, staging_url, kept, row_group_size_mb):
            frame.write.option("compression", "none").parquet(staging_url)
        destination.commit()
    except BaseException:
        destination.discard()
        raise


def _kept_fields(schema: Unischema, field_regex: Sequence[str] | None) -> Unischema:
    kept = schema.create_schema_view(field_regex) if field_regex else schema
    if not kept.fields:
        raise ValueError(f"No field matches {field_regex}. Choose among {list(schema.fields)}.")
    return kept


def _check_apart(source_url: Location, target_url: Location) -> None:
    """A folder's subfolders are part of its dataset, so one would be replaced or read with the other."""
    source, target = parse_url(source_url), parse_url(target_url)
    if source.store != target.store:
        return
    is_local = source.store[0] == "file"
    paths = [os.path.realpath(resolve(url.text)[1]) if is_local else url.path for url in (source, target)]
    outer, inner = sorted((path.rstrip("/") + "/" for path in paths), key=len)
    if inner.startswith(outer):
        raise ValueError(f"The copy must lie apart from its source, but got {source_url} and {target_url}.")


def args_parser() -> argparse.ArgumentParser:
    """Make the parser of the arguments of `petastorm-repeat-copy-dataset`."""
    parser = argparse.ArgumentParser(prog="petastorm-repeat-copy-dataset", description=__doc__)
    parser.add_argument("source_url", help="the dataset to copy")
    parser.add_argument("target_url", help="the copy's folder")
    parser.add_argument("--overwrite-output", action="store_true", help="replace a dataset at the target")
    parser.add_argument("--field-regex", nargs="+", help="names or patterns of the fields to keep")
    parser.add_argument("--not-null-fields", nargs="+", help="leave out rows in which one of these is null")
    parser.add_argument("--partition-count", type=int, help="the number of files to write")
    parser.add_argument("--row-group-size-mb", type=float, help="the size of a row group")
    parser.add_argument("--hdfs-driver", default="libhdfs3", help=HDFS_DRIVER_HELP)
    add_configure_spark_arguments(parser)
    return parser


def _main(sys_argv: Sequence[str]) -> None:
    options = args_parser().parse_args(sys_argv)
    try:
        from pyspark.sql import SparkSession
    except ImportError as error:
        raise SystemExit("error: copying needs Spark: pip install pyspark") from error

    is_ours = SparkSession.getActiveSession() is None
    with errors_as_messages():
        spark = configure_spark(SparkSession.builder.appName("petastorm-repeat-copy"), options).getOrCreate()
        try:
            copy_dataset(
                spark,
                options.source_url,
                options.target_url,
                options.field_regex,
                options.not_null_fields,
                options.overwrite_output,
                options.partition_count,
                options.row_group_size_mb,
            )
        finally:
            if is_ours:
                spark.stop()


def main() -> None:
    """Run `petastorm-repeat-copy-dataset` with the process's arguments. See its `--help`.

    Raises:
        SystemExit: The arguments are not valid, pyspark is not installed, or the copy is refused.
    """
    _main(sys.argv[1:])


if __name__ == "__main__":
    main()
