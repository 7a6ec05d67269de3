"""DataFrames saved as Parquet, each once."""

from __future__ import annotations

import posixpath
import threading
from typing import Any
from urllib.parse import unquote

from petastorm_repeat._spark import cache_folders
from petastorm_repeat._spark.frames import with_float_type
from petastorm_repeat._spark.settings import parquet_options

_CODECS = {
    **{name: name for name in ("uncompressed", "snappy", "gzip", "lz4", "zstd")},
    "none": "uncompressed",
    "deflate": "gzip",  # Parquet's name for the same algorithm.
}

_saved: list[CachedDataFrameMeta] = []
_lock = threading.Lock()


class CachedDataFrameMeta:
    """A DataFrame, the settings with which it was saved, and where."""

    def __init__(
        self,
        df: Any,
        parent_cache_dir_url: str,
        row_group_size: int,
        compression_codec: str,
        dtype: str | None,
    ):
        self.parent_cache_dir_url = parent_cache_dir_url
        self.row_group_size = row_group_size
        self.compression_codec = compression_codec
        self.dtype = dtype
        self.cache_dir_url = ""
        self._df = df
        # Spark's own comparison of plans ignores column names, and which files a folder now holds.
        self._key = (
            parent_cache_dir_url,
            row_group_size,
            compression_codec,
            dtype,
            df.schema,
            sorted(df.inputFiles()),
        )
        self._file_urls: list[str] = []
        self._num_rows = 0

    @classmethod
    def create_cached_dataframe_meta(
        cls,
        df: Any,
        parent_cache_dir_url: str,
        row_group_size: int,
        compression_codec: str,
        dtype: str | None,
    ) -> CachedDataFrameMeta:
        """Save the DataFrame in a new folder, which is deleted when this process exits."""
        meta = cls(df, parent_cache_dir_url, row_group_size, compression_codec, dtype)
        meta._save()
        return meta

    def _save(self) -> None:
        spark = self._df.sparkSession
        app_id = spark.conf.get("spark.app.id", None) or "unknown"
        url = cache_folders.new_folder(self.parent_cache_dir_url, app_id)
        options = {**parquet_options(self.row_group_size), "compression": self.compression_codec}
        try:
            with_float_type(self._df, self.dtype).write.options(**options).parquet(url)
            # Spark lists them, since the credentials for our own reader are given only later.
            saved = spark.read.parquet(url)
            self._file_urls = sorted(f"{url}/{unquote(posixpath.basename(f))}" for f in saved.inputFiles())
            self._num_rows = saved.count()
        except BaseException:
            cache_folders.delete_quietly(url)
            raise
        self.cache_dir_url = url

    def _holds(self, other: CachedDataFrameMeta) -> bool:
        is_same_session = self._df.sparkSession is other._df.sparkSession
        return is_same_session and self._key == other._key and self._df.sameSemantics(other._df)


def spark_codec(name: Any) -> str:
    codec = _CODECS.get("none" if name is None else str(name).lower())
    if codec is None:
        raise RuntimeError(f"compression_codec must be None or one of {list(_CODECS)}, but got {name!r}.")
    return codec


def save_once(df: Any, group_bytes: int, codec: str, dtype: str | None) -> tuple[str, list[str], int]:
    """The folder that holds the DataFrame, its files and its number of rows."""
    parent = cache_folders.parent_url(df.sparkSession.conf.get(cache_folders.PARENT_URL_SETTING, None))
    wanted = CachedDataFrameMeta(df, parent, group_bytes, codec, dtype)
    with _lock:
        _saved[:] = [meta for meta in _saved if cache_folders.is_live(meta.cache_dir_url)]
        meta = next((meta for meta in _saved if meta._holds(wanted)), wanted)
        if meta is wanted:
            meta._save()
            _saved.append(meta)
    return meta.cache_dir_url, list(meta._file_urls), meta._num_rows
