"""pyiceberg reads through a FileIO, and we through a file system. This makes each from the other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow.fs as pafs
from pyiceberg.io.pyarrow import PyArrowFile, PyArrowFileIO
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import DataScan

from petastorm_repeat._sources.parquet.access import Store
from petastorm_repeat._sources.parquet.urls import resolve


class _OnFilesystem(PyArrowFileIO):
    def __init__(self, filesystem: pafs.FileSystem):
        super().__init__()
        self._store = Store(filesystem)

    def new_input(self, location: str) -> PyArrowFile:
        filesystem, path = resolve(location, filesystem=self._store.filesystem)
        return PyArrowFile(location, path, filesystem)


def scan_of_file(url: str, filesystem: pafs.FileSystem) -> DataScan:
    """Unlike pyiceberg's StaticTable, it lets no property in the file choose a class or an endpoint."""
    io = _OnFilesystem(filesystem)
    return DataScan(FromInputFile.table_metadata(io.new_input(url)), io)


def located(
    scan: DataScan, urls: Sequence[str], filesystem: Any, storage_options: Mapping[str, Any] | None
) -> tuple[Store, list[str]]:
    """The store of these data files, and their paths. The scan's FileIO tells, unless the user has."""
    if not urls:
        return Store(pafs.LocalFileSystem()), []
    if filesystem is None and storage_options is None:
        filesystems, urls = zip(*(_behind(scan.io.new_input(url)) for url in urls), strict=True)
        filesystem = filesystems[0]
    filesystem, _ = resolve(urls[0], filesystem=filesystem, storage_options=storage_options)
    return Store(filesystem), [resolve(url, filesystem=filesystem)[1] for url in urls]


def _behind(file: Any) -> tuple[Any, str]:
    """pyiceberg's two kinds of file show these only as private members."""
    members = vars(file)
    if isinstance(file, PyArrowFile):
        return members["_filesystem"], members["_path"]
    if "_fs" in members:
        return members["_fs"], file.location
    raise ValueError(
        f"The table's FileIO must give files of pyarrow or fsspec, but gives a {type(file).__name__}. Pass "
        "filesystem or storage_options for the data files."
    )
