"""From a dataset's URL to a filesystem and a path. Every filesystem returned is a `pyarrow.fs.FileSystem`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, Protocol
from urllib.parse import ParseResult, urlparse

import pyarrow.fs as pafs

from petastorm_repeat._sources.stores.hdfs import HdfsConnector, connect_by_configuration
from petastorm_repeat._sources.stores.urls import (
    Filesystem,
    Location,
    Url,
    as_arrow_filesystem,
    parse_url,
    resolve,
    resolve_all,
)

__all__ = ["FilesystemResolver", "get_dataset_path", "get_filesystem_and_path_or_paths", "normalize_dir_url"]


class _Configuration(Protocol):
    def get(self, key: str, /) -> str | None: ...


class _Connector(Protocol):
    def hdfs_connect_namenode(self, url: ParseResult, driver: str, /, *, user: str | None) -> Filesystem: ...

    def connect_to_either_namenode(self, addresses: list[str], /, *, user: str | None) -> Filesystem: ...


class FilesystemResolver:
    """Finds the filesystem of a URL or a plain path, and the dataset's path on it. It cannot be pickled.

    Args:
        dataset_url: A URL, parsed or not, or a path.
        hadoop_configuration: Anything with a `get(key)`, such as Spark's. It is asked for HDFS's default
            filesystem and name services. Without it, libhdfs reads Hadoop's configuration files.
        connector: For HDFS, a class with the methods `hdfs_connect_namenode` and
            `connect_to_either_namenode`.
        hdfs_driver: Is passed to the connector. The default one always uses libhdfs.
        user: The user as whom to connect to HDFS.
        storage_options: Arguments for any other filesystem, such as credentials.

    Raises:
        ValueError: The URL is not valid, or no filesystem is installed for its scheme.
        OSError: HDFS cannot be reached.
        RuntimeError: Hadoop's configuration lacks a name node's address.
    """

    def __init__(
        self,
        dataset_url: Location | ParseResult,
        hadoop_configuration: _Configuration | None = None,
        connector: _Connector = HdfsConnector,
        hdfs_driver: str = "libhdfs3",
        user: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ):
        url = parse_url(dataset_url.geturl() if isinstance(dataset_url, ParseResult) else dataset_url)
        self._parsed_url = urlparse(url.text)
        if url.scheme == "hdfs":
            connect = connect_by_configuration(url.text, hadoop_configuration, connector, hdfs_driver, user)
            self._factory: Callable[[], pafs.FileSystem] = partial(_connected, connect)
            self._filesystem, self._path = self._factory(), url.path
        else:
            self._factory = partial(_resolved, url.text, storage_options)
            self._filesystem, self._path = resolve(url.text, storage_options=storage_options)

    def filesystem(self) -> pafs.FileSystem:
        """The filesystem that holds the dataset."""
        return self._filesystem

    def filesystem_factory(self) -> Callable[[], pafs.FileSystem]:
        """A function that can be pickled, and connects anew wherever it is called."""
        return self._factory

    def get_dataset_path(self) -> str:
        """The dataset's path on `filesystem()`."""
        return self._path

    def parsed_dataset_url(self) -> ParseResult:
        """The URL, as `urllib.parse.urlparse` splits it."""
        return self._parsed_url

    def __reduce__(self) -> NoReturn:
        raise RuntimeError("A FilesystemResolver cannot be pickled. Send its filesystem_factory() instead.")


def get_filesystem_and_path_or_paths(
    url_or_urls: Location | Sequence[Location],
    hdfs_driver: str = "libhdfs3",
    storage_options: Mapping[str, Any] | None = None,
    filesystem: Filesystem | None = None,
) -> tuple[pafs.FileSystem, str | list[str]]:
    """Find the filesystem of one URL or several, and their paths on it.

    Args:
        url_or_urls: A URL or a path, or a list of them with one scheme and host.
        hdfs_driver: Has no effect: HDFS is always reached through libhdfs.
        storage_options: Arguments for the filesystem that the scheme chooses, such as credentials.
        filesystem: A pyarrow or fsspec filesystem to use. By default the URL's scheme chooses one.

    Returns:
        The filesystem, with a path for a URL or a list of paths for a list.

    Raises:
        ValueError: The list is empty or mixes stores, a URL is not valid, or no filesystem is installed for
            its scheme.
    """
    is_list = isinstance(url_or_urls, Sequence) and not isinstance(url_or_urls, str | bytes)
    urls: Any = url_or_urls if is_list else [url_or_urls]
    found, paths = resolve_all(urls, filesystem=filesystem, storage_options=storage_options)
    return found, paths if is_list else paths[0]


def get_dataset_path(parsed_url: ParseResult) -> str:
    """The path of a URL; for an object store, with the bucket before it.

    Args:
        parsed_url: The URL, as `urllib.parse.urlparse` splits it.
    """
    return Url(parsed_url.geturl(), parsed_url.scheme, parsed_url.netloc, parsed_url.path).store_path


def normalize_dir_url(dataset_url: Location) -> str:
    """A folder's location as text, without one trailing slash.

    Args:
        dataset_url: A URL or a path.

    Raises:
        ValueError: It is empty, or is neither text nor a path.
    """
    text = parse_url(dataset_url).text
    return text.removesuffix("/") or text


def _resolved(url: str, storage_options: Mapping[str, Any] | None) -> pafs.FileSystem:
    return resolve(url, storage_options=storage_options)[0]


def _connected(connect: Callable[[], Any]) -> pafs.FileSystem:
    return as_arrow_filesystem(connect())
