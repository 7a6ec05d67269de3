"""DataFrames saved as Parquet, each once."""

from __future__ import annotations

import posixpath
import threading
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from urllib.parse import unquote

from petastorm_repeat._spark import cache_folders
from petastorm_repeat._spark.frames import with_float_type
from petastorm_repeat._spark.inputs import inputs_of
from petastorm_repeat._spark.settings import parquet_options, setting

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_CODECS = {
    **{name: name for name in ("uncompressed", "snappy", "gzip", "lz4", "zstd")},
    "none": "uncompressed",
    "deflate": "gzip",  # Parquet's name for the same algorithm.
}

_saved: list[_SavedFrame] = []
_lock = threading.Lock()


class _Folder(NamedTuple):
    url: str
    file_urls: list[str]
    num_rows: int


class _SavedFrame(NamedTuple):
    df: DataFrame
    key: tuple[object, ...]
    folder: _Folder

    def holds(self, df: DataFrame, key: tuple[object, ...]) -> bool:
        return self.df.sparkSession is df.sparkSession and self.key == key and self.df.sameSemantics(df)


class CachedDataFrameMeta:
    """The settings with which a DataFrame is saved, and where. Making one saves nothing.

    Args:
        df: The DataFrame.
        parent_cache_dir_url: The folder in which its own folder is made.
        row_group_size: The size of a row group, in bytes.
        compression_codec: Spark's name for the compression, such as 'uncompressed' or 'snappy'.
        dtype: 'float32' or 'float64', for floats, arrays of floats and ML vectors; None keeps their types.

    Attributes:
        cache_dir_url: Its folder, or an empty string if it has not been saved.
    """

    def __init__(
        self,
        df: DataFrame,
        parent_cache_dir_url: str,
        row_group_size: int,
        compression_codec: str,
        dtype: Literal["float32", "float64"] | None,
    ):
        self.parent_cache_dir_url = parent_cache_dir_url
        self.row_group_size = row_group_size
        self.compression_codec = compression_codec
        self.dtype = dtype
        self.cache_dir_url = ""

    @classmethod
    def create_cached_dataframe_meta(
        cls,
        df: DataFrame,
        parent_cache_dir_url: str,
        row_group_size: int,
        compression_codec: str,
        dtype: Literal["float32", "float64"] | None,
    ) -> CachedDataFrameMeta:
        """Save a DataFrame in a new folder, which is deleted when this process exits.

        Args:
            df: The DataFrame.
            parent_cache_dir_url: The folder in which the new one is made.
            row_group_size: The size of a row group, in bytes.
            compression_codec: Spark's name for the compression.
            dtype: 'float32' or 'float64', for floats; None keeps their types.

        Returns:
            The settings, with the new folder as `cache_dir_url`.
        """
        meta = cls(df, parent_cache_dir_url, row_group_size, compression_codec, dtype)
        meta.cache_dir_url = _save(df, parent_cache_dir_url, row_group_size, compression_codec, dtype).url
        return meta


def spark_codec(name: Any) -> str:
    codec = _CODECS.get("none" if name is None else str(name).lower())
    if codec is None:
        raise RuntimeError(f"compression_codec must be None or one of {list(_CODECS)}, but got {name!r}.")
    return codec


def save_once(
    df: DataFrame, parent: str | None, group_bytes: int, codec: str, dtype: str | None
) -> tuple[str, list[str], int]:
    """The folder that holds the DataFrame, its files and its number of rows."""
    parent = cache_folders.parent_url(parent or setting(df.sparkSession, cache_folders.PARENT_URL_SETTING))
    # Spark's own comparison of plans ignores column names.
    key = (parent, group_bytes, codec, dtype, df.schema, inputs_of(df))
    with _lock:
        _saved[:] = [entry for entry in _saved if cache_folders.is_live(entry.folder.url)]
        folder = next((entry.folder for entry in _saved if entry.holds(df, key)), None)
        if folder is None:
            folder = _save(df, parent, group_bytes, codec, dtype)
            _saved.append(_SavedFrame(df, key, folder))
    return folder.url, list(folder.file_urls), folder.num_rows


def _save(df: DataFrame, parent: str, group_bytes: int, codec: str, dtype: str | None) -> _Folder:
    spark = df.sparkSession
    url = cache_folders.new_folder(parent, setting(spark, "spark.app.id") or "unknown")
    options = {**parquet_options(group_bytes), "compression": codec}
    try:
        with_float_type(df, dtype).write.options(**options).parquet(url)
        # Spark lists them, since the credentials for our own reader are given only later.
        saved = spark.read.parquet(url)
        file_urls = sorted(f"{url}/{unquote(posixpath.basename(f))}" for f in saved.inputFiles())
        return _Folder(url, file_urls, saved.count())
    except BaseException:
        cache_folders.delete_quietly(url)
        raise
