"""Writing and reading the metadata that makes a folder of Parquet files a Petastorm dataset."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from petastorm_repeat._petastorm.parquet_dataset import ParquetDataset, Piece
from petastorm_repeat._schema.stored import ROW_GROUPS_PER_FILE_KEY, UNISCHEMA_KEY, dump_schema
from petastorm_repeat._schema.unischema import Unischema
from petastorm_repeat._sources.layouts.listing import list_dataset
from petastorm_repeat._sources.stores.urls import Filesystem, Location
from petastorm_repeat._spark.settings import parquet_settings
from petastorm_repeat._writing.groups import schema_of
from petastorm_repeat._writing.part_files import row_group_bytes
from petastorm_repeat._writing.sidecar import stamp
from petastorm_repeat.errors import PetastormMetadataError, PetastormMetadataGenerationError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


__all__ = [
    "ROW_GROUPS_PER_FILE_KEY",
    "UNISCHEMA_KEY",
    "PetastormMetadataError",
    "PetastormMetadataGenerationError",
    "get_schema",
    "get_schema_from_dataset_url",
    "infer_or_load_unischema",
    "load_row_groups",
    "materialize_dataset",
]


@contextlib.contextmanager
def materialize_dataset(
    spark: SparkSession | None,
    dataset_url: Location,
    schema: Unischema,
    row_group_size_mb: float | None = None,
    use_summary_metadata: bool = False,
    filesystem_factory: Callable[[], Filesystem] | None = None,
) -> Iterator[None]:
    """Wrap the Spark job that writes Parquet to `dataset_url`, to make the result a Petastorm dataset.

    When the block ends, the metadata is replaced in one step. If the block raises, none is written.
    Either way the session's settings are restored. An empty block gives existing files new metadata.

    Args:
        spark: The session that writes, classic or Spark Connect. None if Spark is not the writer.
        dataset_url: The folder that the job writes.
        schema: The schema that the rows were encoded with.
        row_group_size_mb: The size of a row group; by default Spark's own, 128.
        use_summary_metadata: Also write `_metadata`, which holds every file's footer.
        filesystem_factory: Returns the pyarrow or fsspec filesystem through which to reach the folder.

    Raises:
        ValueError: On entry, the schema cannot be stored, or `row_group_size_mb` is not a positive number.
        FileNotFoundError: When the block ends, there are no data files in the folder.
        PetastormMetadataGenerationError: A summary is needed, but the files differ in their schemas.
    """
    dump_schema(schema)  # Refuse now, not after the job.
    group_bytes = None if row_group_size_mb is None else row_group_bytes(row_group_size_mb)
    with contextlib.nullcontext() if spark is None else parquet_settings(spark, group_bytes):
        yield
    filesystem = None if filesystem_factory is None else filesystem_factory()
    stamp(dataset_url, schema, with_summary=use_summary_metadata, filesystem=filesystem)


def get_schema(dataset: ParquetDataset) -> Unischema:
    """Give the schema that is stored with a dataset.

    Args:
        dataset: A reader's `dataset`.

    Raises:
        PetastormMetadataError: No schema is stored, or it cannot be loaded.
    """
    schema = dataset.listing.stored_schema
    if schema is None:
        raise PetastormMetadataError(
            f"{dataset.paths} has no stored schema. Plain Parquet needs none for make_batch_reader. "
            "To add one, use materialize_dataset or petastorm-repeat-generate-metadata."
        )
    return schema


def get_schema_from_dataset_url(
    dataset_url_or_urls: Location | Sequence[Location],
    hdfs_driver: str = "libhdfs3",
    storage_options: Mapping[str, Any] | None = None,
    filesystem: Filesystem | None = None,
) -> Unischema:
    """Give the schema that is stored with a dataset. No data file is opened.

    Args:
        dataset_url_or_urls: The dataset's URL or path, or a list of them.
        hdfs_driver: Has no effect: HDFS is always reached through libhdfs.
        storage_options: Arguments for the filesystem that the scheme chooses, such as credentials.
        filesystem: A pyarrow or fsspec filesystem to use. By default the URL's scheme chooses one.

    Raises:
        FileNotFoundError: There are no data files at the URL.
        PetastormMetadataError: No schema is stored, or it cannot be loaded.
    """
    listing = list_dataset(dataset_url_or_urls, filesystem=filesystem, storage_options=storage_options)
    return get_schema(ParquetDataset(listing))


def infer_or_load_unischema(dataset: ParquetDataset) -> Unischema:
    """Give a dataset's stored schema, or that of its columns if none is stored.

    Args:
        dataset: A reader's `dataset`.

    Raises:
        PetastormMetadataError: A schema is stored, but it cannot be loaded.
    """
    stored = dataset.listing.stored_schema
    return schema_of(dataset.manifest) if stored is None else stored


def load_row_groups(dataset: ParquetDataset) -> list[Piece]:
    """List a dataset's row groups, in the order in which indexes number them.

    Args:
        dataset: A reader's `dataset`.

    Returns:
        A piece for each row group, with the attributes `path`, `row_group` and `partition_keys`.
    """
    return dataset.row_group_pieces()
