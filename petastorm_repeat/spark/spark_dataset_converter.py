"""Saves a Spark DataFrame as Parquet once, and feeds it to TensorFlow or PyTorch in exact passes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from petastorm_repeat._checks import one_of, optional_whole_number, whole_number
from petastorm_repeat._sources.parquet.manifest import load_manifest
from petastorm_repeat._sources.stores.urls import file_url, parse_url
from petastorm_repeat._sources.tables import Snapshot, TableObject, is_table_object, open_dataset
from petastorm_repeat._spark import cache_folders
from petastorm_repeat._spark.cached_frames import CachedDataFrameMeta, save_once, spark_codec
from petastorm_repeat._spark.opening import log_unexpected_shard, wait_for_files
from petastorm_repeat.reader import make_batch_reader

if TYPE_CHECKING:
    import tensorflow as tf
    from pyspark.sql import DataFrame


__all__ = [
    "DEFAULT_ROW_GROUP_SIZE_BYTES",
    "CachedDataFrameMeta",
    "SparkDatasetConverter",
    "TFDatasetContextManager",
    "TorchDatasetContextManager",
    "make_spark_converter",
    "register_delete_dir_handler",
]

DEFAULT_ROW_GROUP_SIZE_BYTES = 32 * 1024 * 1024


def make_spark_converter(
    df: DataFrame | str | os.PathLike[str] | TableObject,
    parquet_row_group_size_bytes: int = DEFAULT_ROW_GROUP_SIZE_BYTES,
    compression_codec: str | None = None,
    dtype: Literal["float32", "float64"] | None = "float32",
    *,
    parent_cache_dir_url: str | None = None,
    split: str | None = None,
    subset: str | None = None,
) -> SparkDatasetConverter:
    """Save a DataFrame under the session's `PARENT_CACHE_DIR_URL_CONF` setting, and return its converter.

    A DataFrame that reads only plain files is saved once, as long as they and the arguments stay the same.
    The copy is deleted by `delete()`, or when this process exits.

    Args:
        df: A DataFrame, classic or Spark Connect. Or the URL of a Parquet folder, or a table as for
            `make_reader`. Those are read in place and unconverted, as they are now, and are never deleted.
        parquet_row_group_size_bytes: The size of a row group.
        compression_codec: None, 'uncompressed', 'snappy', 'gzip', 'deflate', 'lz4' or 'zstd'.
        dtype: 'float32' or 'float64', for floats, arrays of floats and ML vectors; None keeps their types.
        parent_cache_dir_url: Is used in place of the setting, which some sessions do not take.
        split: For a folder in Hugging Face's layout, as for `make_reader`.
        subset: For such a folder too.

    Raises:
        ValueError: The setting is not a URL, or `df`, the size or `dtype` is not valid.
        RuntimeError: `compression_codec` is unknown. The type is Petastorm's.
    """
    group_bytes = whole_number("parquet_row_group_size_bytes", parquet_row_group_size_bytes, minimum=1)
    codec = spark_codec(compression_codec)
    one_of("dtype", dtype, ("float32", "float64", None))
    if isinstance(df, str | os.PathLike):
        return _converter_in_place(cache_folders.normalize_url(os.fspath(df)), split, subset)
    if is_table_object(df):
        return _converter_in_place(df, split, subset)
    if not hasattr(df, "sameSemantics"):
        raise ValueError(
            f"df must be a Spark DataFrame or a Parquet folder's URL, or a table, but got a {type(df)}."
        )
    if split is not None or subset is not None:
        raise ValueError(
            f"A DataFrame has no splits or subsets, but got split={split!r} and subset={subset!r}. Choose "
            "rows with its filter method."
        )
    saved = save_once(df, parent_cache_dir_url, group_bytes, codec, dtype)
    return SparkDatasetConverter(*saved, _owns_files=True)


def register_delete_dir_handler(handler: Callable[[str], object] | None) -> None:
    """Choose how cache folders are deleted from now on, by `delete()` and at exit.

    Args:
        handler: Is called with each folder's URL. None restores the default.
    """
    cache_folders.set_delete_handler(handler)


class SparkDatasetConverter:
    """A saved DataFrame. It holds nothing of Spark, so it can be pickled and sent to training workers.

    `make_spark_converter` makes one. A converter that is made directly never deletes its files.

    Args:
        cache_dir_url: The folder that holds the files.
        file_urls: The Parquet files to read. For a table, it holds the table alone, pinned to its version.
        dataset_size: Their number of rows, which `len()` gives.
    """

    PARENT_CACHE_DIR_URL_CONF = cache_folders.PARENT_URL_SETTING

    def __init__(
        self, cache_dir_url: str, file_urls: Sequence[Any], dataset_size: int, *, _owns_files: bool = False
    ):
        self.cache_dir_url = cache_dir_url
        self.file_urls = file_urls
        self.dataset_size = dataset_size
        self._owns_files = _owns_files
        self._is_deleted = False

    def __len__(self) -> int:
        return self.dataset_size

    def make_tf_dataset(
        self,
        batch_size: int | None = None,
        prefetch: int | None = None,
        num_epochs: int | None = None,
        workers_count: int | None = None,
        shuffling_queue_capacity: int | None = None,
        *,
        pad_value: float | str | bytes | Mapping[str, Any] | None = None,
        **petastorm_reader_kwargs: Any,
    ) -> TFDatasetContextManager:
        """A context manager that gives a `tf.data.Dataset` of batches, as named tuples.

        Each pass holds every row once, and no shuffle crosses its end; a batch may span two passes.

        Args:
            batch_size: 32 by default.
            prefetch: Batches to prepare ahead; by default TensorFlow decides.
            num_epochs: Passes in each iteration. **The default, None, is endless.**
            workers_count: 4 by default.
            shuffling_queue_capacity: Rows to shuffle at once; by default only row groups are shuffled.
            pad_value: Pads lists to each batch's longest. A dict gives each column its own value.
            **petastorm_reader_kwargs: For `make_batch_reader`, such as `seed`, `cur_shard` and `shard_count`.

        Raises:
            RuntimeError: The converter's files were deleted.
            ValueError: A size is not valid, or a dataset's URL is among the reader's arguments.
        """
        options = self._reader_options(petastorm_reader_kwargs, num_epochs, workers_count)
        return TFDatasetContextManager(
            self.file_urls, batch_size, prefetch, options, shuffling_queue_capacity, pad_value=pad_value
        )

    def make_torch_dataloader(
        self,
        batch_size: int = 32,
        num_epochs: int | None = None,
        workers_count: int | None = None,
        shuffling_queue_capacity: int = 0,
        data_loader_fn: Callable[..., Iterable[Any]] | None = None,
        *,
        pad_value: float | Mapping[str, float] | None = None,
        **petastorm_reader_kwargs: Any,
    ) -> TorchDatasetContextManager:
        """A context manager that gives a `pytorch.DataLoader` of batches, as dicts of tensors.

        Each pass holds every row once, and no shuffle crosses its end; a batch may span two passes.

        Args:
            batch_size: The number of rows in a batch.
            num_epochs: Passes in each loop. **The default, None, is endless.**
            workers_count: 4 by default.
            shuffling_queue_capacity: Rows to shuffle at once; by default only row groups are shuffled.
            data_loader_fn: Makes another loader in its place. It is called with the keywords `reader`,
                `batch_size` and `shuffling_queue_capacity`, and with `pad_value` if that is given.
            pad_value: Pads lists of numbers to each batch's longest. A dict gives each column its own value.
            **petastorm_reader_kwargs: For `make_batch_reader`, such as `seed`, `cur_shard` and `shard_count`.

        Raises:
            RuntimeError: The converter's files were deleted.
            ValueError: A size is not valid, or a dataset's URL is among the reader's arguments.
        """
        options = self._reader_options(petastorm_reader_kwargs, num_epochs, workers_count)
        return TorchDatasetContextManager(
            self.file_urls, batch_size, options, shuffling_queue_capacity, data_loader_fn, pad_value=pad_value
        )

    def delete(self) -> None:
        """Delete the copy that `make_spark_converter` saved. Files that it did not write stay."""
        if self._owns_files:
            cache_folders.delete_folder(self.cache_dir_url)
            self._is_deleted = True

    def _reader_options(self, options: dict[str, Any], num_epochs: Any, workers_count: Any) -> dict[str, Any]:
        if self._is_deleted:
            raise RuntimeError("This converter's files were deleted. Call make_spark_converter again.")
        if "dataset_url" in options or "dataset_url_or_urls" in options:
            raise ValueError("A converter reads its own files, so it takes no dataset_url. Leave it out.")
        log_unexpected_shard(options)
        return {
            **options,
            "num_epochs": num_epochs,
            "workers_count": 4 if workers_count is None else workers_count,
        }


class _ReaderContext:
    """Opens a reader on entry and stops it on exit."""

    def __init__(self, urls: Sequence[str], batch_size: Any, reader_options: dict[str, Any], capacity: Any):
        self.parquet_file_url_list = urls
        self.batch_size = optional_whole_number("batch_size", batch_size, minimum=1) or 32
        self.petastorm_reader_kwargs = reader_options
        self.shuffling_queue_capacity = (
            optional_whole_number("shuffling_queue_capacity", capacity, minimum=0) or 0
        )
        self._entered: list[contextlib.ExitStack] = []

    def _enter(self, wrap: Callable[[Any], Any]) -> Any:
        urls = list(self.parquet_file_url_list)
        if not any(map(is_table_object, urls)):
            wait_for_files(urls, self.petastorm_reader_kwargs)
        with contextlib.ExitStack() as stack:
            self.reader = stack.enter_context(make_batch_reader(urls, **self.petastorm_reader_kwargs))
            batches = wrap(self.reader)
            self._entered.append(stack.pop_all())
        return batches

    def __exit__(self, exc_type: object, exc_value: object, exc_traceback: object) -> None:
        self._entered.pop().close()


class TFDatasetContextManager(_ReaderContext):
    """What `make_tf_dataset` returns. Inside the block, `reader` is the reader beneath the dataset.

    Args:
        parquet_file_url_list: The files to read.
        batch_size: The number of rows in a batch; None means 32.
        prefetch: Batches to prepare ahead; with None TensorFlow decides.
        petastorm_reader_kwargs: The arguments of `make_batch_reader`.
        shuffling_queue_capacity: Rows to shuffle at once; None or 0 for no such shuffle.
        pad_value: Pads lists, as for `make_tf_dataset`.

    Raises:
        ValueError: A size is not valid.
        RuntimeError: On entry, a file does not appear within 30 seconds.
    """

    def __init__(
        self,
        parquet_file_url_list: Sequence[str],
        batch_size: int | None,
        prefetch: int | None,
        petastorm_reader_kwargs: dict[str, Any],
        shuffling_queue_capacity: int | None,
        *,
        pad_value: Any = None,
    ):
        super().__init__(parquet_file_url_list, batch_size, petastorm_reader_kwargs, shuffling_queue_capacity)
        self.prefetch = optional_whole_number("prefetch", prefetch, minimum=-1)
        self.pad_value = pad_value

    def __enter__(self) -> tf.data.Dataset:
        return self._enter(self._dataset)

    def _dataset(self, reader: Any) -> Any:
        import tensorflow as tf

        from petastorm_repeat._spark.padded_batches import padded_batches
        from petastorm_repeat.tf_utils import make_petastorm_dataset

        capacity = self.shuffling_queue_capacity
        if self.pad_value is None:
            rows = make_petastorm_dataset(reader).unbatch()
            batches = (rows.shuffle(capacity) if capacity else rows).batch(self.batch_size)
        else:
            batches = padded_batches(reader, self.batch_size, capacity, self.pad_value)
        if self.prefetch == 0:
            return batches
        return batches.prefetch(tf.data.AUTOTUNE if self.prefetch is None else self.prefetch)


class TorchDatasetContextManager(_ReaderContext):
    """What `make_torch_dataloader` returns. Inside the block, `reader` is the reader beneath the loader.

    Args:
        parquet_file_url_list: The files to read.
        batch_size: The number of rows in a batch.
        petastorm_reader_kwargs: The arguments of `make_batch_reader`.
        shuffling_queue_capacity: Rows to shuffle at once; 0 for no such shuffle.
        data_loader_fn: Makes the loader, as for `make_torch_dataloader`; None means `pytorch.DataLoader`.
        pad_value: Pads lists of numbers, as for `make_torch_dataloader`.

    Raises:
        ValueError: A size is not valid.
        RuntimeError: On entry, a file does not appear within 30 seconds.
    """

    def __init__(
        self,
        parquet_file_url_list: Sequence[str],
        batch_size: int,
        petastorm_reader_kwargs: dict[str, Any],
        shuffling_queue_capacity: int,
        data_loader_fn: Callable[..., Iterable[Any]] | None,
        *,
        pad_value: Any = None,
    ):
        super().__init__(parquet_file_url_list, batch_size, petastorm_reader_kwargs, shuffling_queue_capacity)
        self.data_loader_fn, self.pad_value = data_loader_fn, pad_value

    def __enter__(self) -> Any:
        return self._enter(self._loader)

    def _loader(self, reader: Any) -> Any:
        from petastorm_repeat.pytorch import DataLoader

        padding = {} if self.pad_value is None else {"pad_value": self.pad_value}
        return (self.data_loader_fn or DataLoader)(
            reader=reader,
            batch_size=self.batch_size,
            shuffling_queue_capacity=self.shuffling_queue_capacity,
            **padding,
        )


def _converter_in_place(url: Any, split: str | None, subset: str | None) -> SparkDatasetConverter:
    listing = open_dataset(url, split=split, subset=subset)
    rows = int(load_manifest(listing).group_rows.sum())
    if isinstance(listing, Snapshot):
        return SparkDatasetConverter(str(listing.paths), [listing.origin], rows)
    parsed = parse_url(url)
    if listing.is_local:
        file_urls = [file_url(file.path) for file in listing.files]
    else:  # A store's paths may start with a bucket or a container, which the URL has in its host.
        start = max(len(listing.paths) - len(parsed.path.rstrip("/")), 0)
        file_urls = [f"{parsed.scheme}://{parsed.host}/{f.path[start:].lstrip('/')}" for f in listing.files]
    return SparkDatasetConverter(url, file_urls, rows)
