"""Row-group indexes, through which a reader's `rowgroup_selector` skips data without opening it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from petastorm_repeat._petastorm.parquet_dataset import ParquetDataset
from petastorm_repeat._schema.indexers import RowGroupIndexerBase
from petastorm_repeat._schema.stored import ROWGROUPS_INDEX_KEY, load_indexes
from petastorm_repeat._sources.layouts.listing import list_dataset
from petastorm_repeat._sources.parquet.manifest import load_manifest
from petastorm_repeat._sources.stores.urls import Location
from petastorm_repeat._writing.groups import build_indexes

if TYPE_CHECKING:
    from pyspark import SparkContext


__all__ = ["ROWGROUPS_INDEX_KEY", "build_rowgroup_index", "get_row_group_indexes"]


def build_rowgroup_index(
    dataset_url: Location,
    spark_context: SparkContext | None,
    indexers: Iterable[RowGroupIndexerBase],
    hdfs_driver: str = "libhdfs3",
) -> None:
    """Build indexes and store them in the dataset's metadata, in one step.

    Stored indexes of other names stay, unless the files have changed since they were built.

    Args:
        dataset_url: The dataset's folder.
        spark_context: Where to do the work. With None it is done in this process.
        indexers: The indexes to build, each with a name of its own. These objects are not changed.
        hdfs_driver: Has no effect: HDFS is always reached through libhdfs.

    Raises:
        ValueError: There are no indexers, two share a name, one names an unknown field or is of a class that
            is not registered, or the URL is not a folder.
        FileNotFoundError: There are no data files at the URL.
    """
    manifest = load_manifest(list_dataset(dataset_url))
    build_indexes(manifest, list(indexers), spark_context)


def get_row_group_indexes(dataset: ParquetDataset) -> dict[str, RowGroupIndexerBase]:
    """Give the indexes that are stored with a dataset, by name.

    Args:
        dataset: A reader's `dataset`.

    Raises:
        ValueError: The dataset has no indexes.
        PetastormMetadataError: They cannot be loaded.
    """
    listing = dataset.listing
    if ROWGROUPS_INDEX_KEY not in listing.sidecar:
        raise ValueError(f"{listing.paths} has no row-group indexes. Make them with build_rowgroup_index.")
    return load_indexes(listing.sidecar[ROWGROUPS_INDEX_KEY])
