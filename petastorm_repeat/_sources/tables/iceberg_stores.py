"""pyiceberg reads through a FileIO, and we through a file system. This makes each from the other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pyarrow.fs as pafs
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io import FileIO
from pyiceberg.io.pyarrow import PyArrowFile, PyArrowFileIO
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import DataScan

from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.urls import StorageOptions, as_arrow_filesystem, renewal, resolve


class _OnStore(PyArrowFileIO):
    def __init__(self, store: Store):
        super().__init__()
        self.store = store

    def new_input(self, location: str) -> PyArrowFile:
        path = resolve(location, filesystem=self.store.filesystem)[1]
        if self.store.can_renew:
            self.store.version(path)  # That replaces keys which have expired.
        return PyArrowFile(location, path, self.store.filesystem)


def scan_of_file(url: str, store: Store) -> DataScan:
    """Unlike pyiceberg's StaticTable, it lets no property in the file choose a class or an endpoint."""
    io = _OnStore(store)
    return DataScan(FromInputFile.table_metadata(io.new_input(url)), io)


class LatestIO:
    """Finds a FileIO with newer keys: that of the user's table or scan, or else one from its catalog."""

    def __init__(self, holder: Any, scan: DataScan):
        self._holder, self._seen = holder, (scan.io, dict(scan.io.properties))
        catalog, self._identifier = scan.catalog, scan.table_identifier
        # A catalog holds connections, which neither a pickle nor a fork can take along.
        self._connect: Callable[[], Any] | None = None
        if catalog is not None and not isinstance(catalog, NoopCatalog):
            self._connect = partial(type(catalog), catalog.name, **catalog.properties)
        self._io = scan.io

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_holder": None, "_seen": None}

    def __call__(self) -> FileIO:
        held = None if self._holder is None else (self._holder.io, dict(self._holder.io.properties))
        if held is not None and held != self._seen:
            # A FileIO keeps its clients, even when its properties change.
            self._io = held[0] if held[0] is not self._seen[0] else type(held[0])(held[1])
            self._seen = held
        elif self._connect is not None:
            self._io = self._connect().load_table(self._identifier).io
        return self._io


def located(
    scan: DataScan,
    urls: Sequence[str],
    filesystem: Any,
    storage_options: StorageOptions | None,
    latest_io: LatestIO,
) -> tuple[Store, list[str]]:
    """The store of these data files, and their paths. The scan's FileIO tells, unless the user has."""
    if not urls:
        return Store(pafs.LocalFileSystem()), []
    if filesystem is not None or storage_options is not None:
        found, _ = resolve(urls[0], filesystem=filesystem, storage_options=storage_options)
        store = Store(found, renewal(urls[0], filesystem, storage_options))
    elif isinstance(scan.io, _OnStore):
        store = scan.io.store
    else:
        renew = partial(_renewed, latest_io, urls[0])
        filesystems, urls = zip(*(_behind(scan.io.new_input(url)) for url in urls), strict=True)
        store = Store(as_arrow_filesystem(filesystems[0]), renew)
    return store, [resolve(url, filesystem=store.filesystem)[1] for url in urls]


def _renewed(latest_io: LatestIO, url: str) -> pafs.FileSystem:
    return as_arrow_filesystem(_behind(latest_io().new_input(url))[0])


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
