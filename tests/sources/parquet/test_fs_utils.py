"""Filesystems that are passed in, and those that are made from a URL."""

import ntpath
import os
import pickle
import time
from types import SimpleNamespace
from urllib.parse import urlparse

import fsspec
import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from petastorm_repeat import fs_utils, make_batch_reader
from petastorm_repeat._sources.stores import retries, urls
from petastorm_repeat._sources.stores import s3 as s3_module
from petastorm_repeat._sources.stores.urls import resolve
from petastorm_repeat.errors import DataReadError
from tests.support.datasets import ids_of, write_ids
from tests.support.faulty_disk import LikeHdfs
from tests.support.stores import ids_in, manifest_of, write

pytestmark = pytest.mark.both


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize(
    "make",
    [
        pafs.LocalFileSystem,
        lambda: fsspec.filesystem("file"),
        lambda: pafs.PyFileSystem(pafs.FSSpecHandler(fsspec.filesystem("file"))),
    ],
)
def test_local_filesystem_objects(tmp_path, make, scheme):
    url = scheme + write_ids(tmp_path, [2, 3])
    with make_batch_reader(url, filesystem=make(), shuffle_row_groups=False) as reader:
        assert ids_of(reader) == list(range(5))


def test_a_subtree(tmp_path):
    write_ids(tmp_path / "inner", [2, 3])
    assert ids_in("inner", filesystem=pafs.SubTreeFileSystem(str(tmp_path), pafs.LocalFileSystem())) == [
        *range(5)
    ]


def test_an_fsspec_scheme(tmp_path):
    memory, root = fsspec.filesystem("memory"), tmp_path.name

    def put(ids):
        with memory.open(f"/{root}/k=1/f", "wb") as file:
            pq.write_table(pa.table({"id": ids}), file, compression="none")

    put([1, 2])
    try:
        assert ids_in(root, filesystem=memory) == ids_in(f"memory://{root}/*/f") == [1, 2]
        manifest = manifest_of(f"memory://{root}")
        assert manifest.read(0, ["k", "id"]).to_pydict() == {"k": [1, 1], "id": [1, 2]}
        put([3, 4])
        with pytest.raises(DataReadError, match="was rewritten"):
            manifest.read(0, ["id"])
    finally:
        memory.rm(f"/{root}", recursive=True)


class FlakyDisk(LocalFileSystem):
    """It has fsspec's own find(), as the clients of SFTP and WebHDFS do."""

    cachable = False

    def __init__(self, folder, failures):
        super().__init__()
        self.folder, self.failures = str(folder), failures

    def ls(self, path, *args, **kwargs):
        if os.path.normpath(path).lstrip("/") == self.folder.lstrip("/") and self.failures:
            self.failures -= 1
            raise ConnectionResetError("planted")
        return super().ls(path, *args, **kwargs)


@pytest.mark.parametrize(
    "wrap", [lambda disk: disk, lambda disk: DirFileSystem("/", disk), pafs.FSSpecHandler]
)
@pytest.mark.parametrize("folder", ["", "a=1", "a=1/b=1"])
def test_a_failed_listing_is_retried_or_raised(tmp_path, monkeypatch, wrap, folder):
    def read(failures):
        disk = wrap(FlakyDisk(tmp_path / folder, failures))
        disk = pafs.PyFileSystem(disk) if wrap is pafs.FSSpecHandler else disk
        return ids_in(tmp_path, filesystem=disk)

    monkeypatch.setattr(retries, "PAUSES", [0] * 6)
    for number in range(3):
        write(tmp_path / f"a={number}" / "b=1" / "f", {"id": [number]})
    assert read(1) == read(3) == [0, 1, 2]
    with pytest.raises(DataReadError, match="planted"):
        read(100)


def test_a_hidden_folder_need_not_be_listed(tmp_path):
    write_ids(tmp_path, [2])
    (tmp_path / ".private").mkdir()
    assert ids_in(tmp_path, filesystem=FlakyDisk(tmp_path / ".private", 100)) == [0, 1]


class LikeSftp(LocalFileSystem):
    protocol, cachable = ("sftp", "ssh"), False
    at_once = most_at_once = 0

    def cat_file(self, *args, **kwargs):
        self.at_once += 1
        time.sleep(0.005)
        self.most_at_once = max(self.most_at_once, self.at_once)
        self.at_once -= 1
        return super().cat_file(*args, **kwargs)


def test_a_client_with_one_connection_gets_one_request_at_a_time(tmp_path):
    client = LikeSftp()
    assert ids_in(write_ids(tmp_path, [1] * 8, groups_per_file=1), filesystem=client) == list(range(8))
    assert client.most_at_once == 1
    assert pickle.loads(pickle.dumps(manifest_of(tmp_path, filesystem=client))).read(0, ["id"]).num_rows == 1


def test_one_file_on_hdfs(tmp_path):
    assert ids_in(write(tmp_path / "f", {"id": [1]}), filesystem=pafs.PyFileSystem(LikeHdfs())) == [1]


def test_a_drive_in_a_file_url(monkeypatch):
    monkeypatch.setattr(urls, "os", SimpleNamespace(path=ntpath, sep="\\", PathLike=os.PathLike))
    assert resolve("file:///C:/data")[1] == "C:/data"
    assert urls.file_url("C:/data") == "file:///C:/data"


def test_something_that_is_no_filesystem(tmp_path):
    with pytest.raises(ValueError, match="filesystem must be"):
        resolve(tmp_path, filesystem="local")


def test_the_resolver(tmp_path):
    resolver = fs_utils.FilesystemResolver(f"file://{tmp_path}")
    assert resolver.get_dataset_path() == resolver.parsed_dataset_url().path == str(tmp_path)
    assert pickle.loads(pickle.dumps(resolver.filesystem_factory()))() == resolver.filesystem()
    with pytest.raises(RuntimeError, match="filesystem_factory"):
        pickle.dumps(resolver)


def test_paths():
    assert fs_utils.get_filesystem_and_path_or_paths("file:///a")[1] == "/a"
    assert fs_utils.get_filesystem_and_path_or_paths(["file:///a", "/b"])[1] == ["/a", "/b"]
    texts = ("file:///a%20b", "hdfs://node:1/a", "s3://bucket/a")
    assert [fs_utils.get_dataset_path(urlparse(url)) for url in texts] == ["/a%20b", "/a", "bucket/a"]
    assert fs_utils.normalize_dir_url("s3://bucket/a/") == "s3://bucket/a"
    with pytest.raises(ValueError, match="path or a URL"):
        fs_utils.normalize_dir_url(None)


def test_hdfs_name_services_go_to_the_first_node_that_answers(monkeypatch):
    asked = []

    def connect(host, port, user):
        asked.append((host, port, user))
        if host == "hdfs://standby":
            raise OSError("standby")
        return pafs.LocalFileSystem()

    monkeypatch.setattr(pafs, "HadoopFileSystem", connect)
    configuration = {
        "fs.defaultFS": "hdfs://Service",
        "dfs.ha.namenodes.Service": "a,b",
        "dfs.namenode.rpc-address.Service.a": "standby:1",
        "dfs.namenode.rpc-address.Service.b": "active:2",
    }
    assert fs_utils.FilesystemResolver("hdfs:///data", configuration, user="u").get_dataset_path() == "/data"
    resolve("hdfs://Service/data")
    assert asked == [("hdfs://standby", 1, "u"), ("hdfs://active", 2, "u"), ("hdfs://Service", 0, None)]


def test_s3_options_are_translated_or_refused(monkeypatch):
    monkeypatch.setattr(pafs, "S3FileSystem", dict)
    monkeypatch.setattr(pafs, "resolve_s3_region", {"bucket": "eu-west-1"}.get)
    monkeypatch.setattr(s3_module.importlib.util, "find_spec", lambda name: None)
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name, raising=False)
    options = {"anon": True, "token": None, "config_kwargs": {"read_timeout": 9}}
    expected = {"anonymous": True, "request_timeout": 9, "region": "eu-west-1"}
    assert s3_module.s3_filesystem("bucket", options) == expected
    with pytest.raises(ValueError, match=r"\['profile'\].*pip install s3fs"):
        s3_module.s3_filesystem("bucket", {"profile": "work"})


def test_s3_options_come_before_fsspecs_settings(monkeypatch):
    monkeypatch.setattr(pafs, "S3FileSystem", dict)
    monkeypatch.setattr(s3_module.importlib.util, "find_spec", lambda name: None)
    settings = {"endpoint_url": "http://127.0.0.1:1", "anon": True, "default_block_size": 9}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    options = {"key": "k", "secret": "s", "region": "r"}
    expected = {"access_key": "k", "secret_key": "s", "region": "r", "scheme": "http"}
    assert s3_module.s3_filesystem("bucket", options) == {**expected, "endpoint_override": "127.0.0.1:1"}
    options["client_kwargs"] = {"endpoint_url": "http://127.0.0.1:2"}
    assert s3_module.s3_filesystem("bucket", options) == {**expected, "endpoint_override": "127.0.0.1:2"}
