"""From URLs and plain paths to a filesystem and paths on it. No store is listed or read."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from urllib.parse import unquote, urlparse

import pyarrow.fs as pafs

from petastorm_repeat._sources.stores.access import Renew
from petastorm_repeat._sources.stores.fsspec_stores import FsspecHandler, fsspec_behind, protocols
from petastorm_repeat._sources.stores.hdfs import hadoop_filesystem
from petastorm_repeat._sources.stores.s3 import S3_SCHEMES, s3_filesystem

if TYPE_CHECKING:
    import fsspec

Location: TypeAlias = str | os.PathLike[str]
Filesystem: TypeAlias = "pafs.FileSystem | fsspec.AbstractFileSystem"
StorageOptions: TypeAlias = Mapping[str, Any] | Callable[[], Mapping[str, Any]]

# Not urlparse: "?" and "#" are ordinary characters in a file name or a glob.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):(?://([^/]*)|(?=/))(.*)", re.DOTALL)
_HADOOP_SCHEMES = ("hdfs", "viewfs")
_AZURE_SCHEMES = ("abfs", "abfss", "az", "wasb", "wasbs")


class Url(NamedTuple):
    text: str
    scheme: str  # empty for a plain path
    host: str
    path: str

    @property
    def store(self) -> tuple[str, str]:
        if self.scheme in ("", "file"):
            return "file", ""
        return "s3" if self.scheme in S3_SCHEMES else self.scheme, self.host

    @property
    def store_path(self) -> str:
        """Object stores take the bucket as the first part of a path."""
        if self.scheme in _AZURE_SCHEMES:
            container, at, _ = self.host.partition("@")
            is_account = not at and self.host.endswith(".core.windows.net")
            return self.path.lstrip("/") if is_account else container + self.path
        return self.path if self.scheme in ("", "file", *_HADOOP_SCHEMES) else self.host + self.path


def parse_url(url: Any) -> Url:
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(text, str) or not text:
        raise ValueError(
            f"A dataset's location must be a path or a URL, but got {url!r}. "
            "Pass something like '/data/train', 'file:///data/train' or 's3://bucket/train'."
        )
    match = _URL.fullmatch(text)
    if match is None:
        return Url(text, "", "", text)
    url = Url(text, match[1].lower(), match[2] or "", match[3])
    # Databricks mounts Unity Catalog's volumes at /Volumes on every machine.
    if url.scheme == "dbfs" and (mounted := "/" + url.store_path.lstrip("/")).startswith("/Volumes/"):
        return Url(text, "file", "", mounted)
    return url


def file_url(path: str) -> str:
    """The URL of an absolute local path, which on Windows starts with a drive."""
    return "file:///" + path.removeprefix("/")


def resolve(
    url: Any, *, filesystem: Any = None, storage_options: StorageOptions | None = None
) -> tuple[pafs.FileSystem, str]:
    """The filesystem that holds `url`, and the path on it."""
    found, (path,) = resolve_all([url], filesystem=filesystem, storage_options=storage_options)
    return found, path


def resolve_all(
    urls: Sequence[Any], *, filesystem: Any = None, storage_options: StorageOptions | None = None
) -> tuple[pafs.FileSystem, list[str]]:
    if not urls:
        raise ValueError("A list of dataset locations must not be empty. Pass at least one path or URL.")
    if not (storage_options is None or isinstance(storage_options, Mapping) or callable(storage_options)):
        raise ValueError(
            "storage_options must be a dict, or a function that returns one, but got a "
            f"{type(storage_options).__name__}."
        )
    first, *_ = parsed = [parse_url(url) for url in urls]
    for url in parsed:
        if url.store != first.store:
            raise ValueError(
                f"All URLs of a dataset must have one scheme and host, but got {first.text!r} and "
                f"{url.text!r}. Make a reader for each store."
            )
    if filesystem is None:
        filesystem = _connect(first, _present(storage_options))
    found = as_arrow_filesystem(filesystem)
    return found, [_path_on(found, url) for url in parsed]


def renewal(url: Any, filesystem: Any, storage_options: StorageOptions | None) -> Renew | None:
    """How to connect with new credentials, if the user has given a way."""
    is_used = filesystem is None and callable(storage_options)
    return partial(_reconnect, url, storage_options) if is_used else None


def _reconnect(url: Any, storage_options: StorageOptions | None) -> pafs.FileSystem:
    return resolve(url, storage_options=storage_options)[0]


def _present(storage_options: StorageOptions | None) -> dict[str, Any]:
    if not callable(storage_options):
        return dict(storage_options or {})
    if not isinstance(options := storage_options(), Mapping):
        raise ValueError(
            f"The function in storage_options must return a dict, but returned a {type(options).__name__}. "
            "Return the client's settings, such as its keys."
        )
    return dict(options)


def as_arrow_filesystem(filesystem: Any) -> pafs.FileSystem:
    if isinstance(filesystem, pafs.FileSystem):
        wrapped = fsspec_behind(filesystem)
        if wrapped is None or isinstance(filesystem.handler, FsspecHandler):
            return filesystem
        return pafs.PyFileSystem(FsspecHandler(wrapped))
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    # Not isinstance: a subclass was made to do something else than the local disk does.
    if type(filesystem) is LocalFileSystem:
        return pafs.LocalFileSystem()
    if isinstance(filesystem, fsspec.AbstractFileSystem):
        return pafs.PyFileSystem(FsspecHandler(filesystem))
    if type(filesystem).__module__ == "pyarrow.filesystem" and type(filesystem).__name__ == "LocalFileSystem":
        return pafs.LocalFileSystem()
    raise ValueError(
        f"filesystem must be a pyarrow.fs or an fsspec filesystem, but got {filesystem!r}. "
        "Leave it out to have it chosen by the URL's scheme."
    )


def _connect(url: Url, options: dict[str, Any]) -> Any:
    if url.scheme in ("", "file"):
        return pafs.LocalFileSystem()
    if url.scheme in _HADOOP_SCHEMES:
        return hadoop_filesystem(urlparse(url.text), **options)
    if not url.host and url.scheme in (*S3_SCHEMES, "gs", "gcs"):
        raise ValueError(f"{url.text!r} names no bucket. Write it as {url.scheme}://bucket/path.")
    if url.scheme in S3_SCHEMES:
        return s3_filesystem(url.host, options)
    import fsspec

    try:
        kind = fsspec.get_filesystem_class("abfs" if url.scheme in _AZURE_SCHEMES else url.scheme)
    except (ImportError, ValueError) as error:
        if url.scheme in ("gs", "gcs") and not options:
            return pafs.GcsFileSystem()
        raise ValueError(
            f"No filesystem is installed for the scheme of {url.text!r}: {error}. "
            "Check the scheme, install its fsspec package, or pass filesystem=."
        ) from error
    from_url = kind._get_kwargs_from_urls(url.text)
    return kind(**{**from_url, **options})


def _path_on(filesystem: pafs.FileSystem, url: Url) -> str:
    if url.scheme == "file" and url.host not in ("", "localhost"):
        raise ValueError(
            f"A file URL has three slashes before an absolute path, but got {url.text!r}. "
            f"Write 'file:///{url.host}{url.path}', or pass a plain path."
        )
    if isinstance(filesystem, pafs.LocalFileSystem):
        return _local_path(url)
    path = url.store_path
    wrapped = fsspec_behind(filesystem)
    if wrapped is not None:
        named = url.text if url.scheme in protocols(wrapped) else path
        path = wrapped._strip_protocol(named)
    return path.rstrip("/") or path


def _local_path(url: Url) -> str:
    path = url.store_path
    if url.scheme and os.path.splitdrive(path[1:])[0]:  # file:///C:/data, on Windows
        path = path[1:]
    # Partition folders have "%20" in their real names, while Path.as_uri() and Spark escape a space so.
    if url.scheme and "%" in path and not os.path.exists(path) and os.path.exists(unquote(path)):
        path = unquote(path)
    return os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")
