"""The real clients of GCS, Azure and the Hugging Face Hub, against small servers on loopback."""

import datetime
import socket
from types import SimpleNamespace

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest

from petastorm_repeat import make_reader
from petastorm_repeat._sources.layouts.listing import list_dataset
from petastorm_repeat._sources.stores import retries
from petastorm_repeat._sources.stores.urls import resolve
from petastorm_repeat._spark.opening import wait_for_files
from petastorm_repeat.errors import DataReadError
from petastorm_repeat.spark import make_spark_converter
from tests.support.cloud import Azure, Gcs, Hub, running
from tests.support.stores import ids_in, manifest_of

pytestmark = pytest.mark.slow
every_client = pytest.mark.parametrize(
    "store", [pytest.param("arrow_gcs", marks=pytest.mark.both), "gcsfs", "adlfs", "hub"], indirect=True
)


def parquet(columns, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, compression="none", **options)
    return sink.getvalue().to_pybytes()


def arrow_gcs(server, monkeypatch):
    limit = datetime.timedelta(seconds=1)
    client = pafs.GcsFileSystem(
        anonymous=True, scheme="http", endpoint_override=server.address(), retry_time_limit=limit
    )
    return {"filesystem": client}


def gcsfs(server, monkeypatch):
    # The package's default class also asks Google's gRPC service about a bucket, whatever the endpoint.
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    from gcsfs.core import GCSFileSystem

    return {"filesystem": GCSFileSystem("project", token="anon", endpoint_url=f"http://{server.address()}")}


def adlfs(server, monkeypatch):
    return {"storage_options": server.storage_options()}


def hub(server, monkeypatch):
    from huggingface_hub import constants

    endpoint = f"http://{server.address()}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.partition("/{")[2]
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", f"{endpoint}/{{{template}")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return {"storage_options": {"endpoint": endpoint, "token": False}}


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """A Python client that falls back on its public endpoint fails before it connects."""
    look_up = socket.getaddrinfo

    def checked(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise ValueError(f"A client asked for {host!r}, not for the test's server.")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", checked)


@pytest.fixture
def pauses(monkeypatch):
    """One for each retry that was made."""
    made = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=made.append))
    return made


@pytest.fixture
def store(request, monkeypatch):
    kinds = {"arrow_gcs": (Gcs, arrow_gcs), "gcsfs": (Gcs, gcsfs), "adlfs": (Azure, adlfs), "hub": (Hub, hub)}
    kind, connect = kinds[request.param]
    with running(kind) as server:
        server.options = connect(server, monkeypatch)
        for n in (1, 2):
            server.put(f"t/k={n}/a.parquet", parquet({"id": [n]}))
        yield server


@every_client
def test_a_folder_a_file_a_list_and_a_glob(store, pauses):
    first, second = (f"{store.url}/t/k={n}/a.parquet" for n in (1, 2))
    for url, ids in [
        (f"{store.url}/t", [1, 2]),
        (f"{store.url}/t/k=2", [2]),
        (first, [1]),
        ([second, first], [2, 1]),
        (f"{store.url}/t/*/*.parquet", [1, 2]),
        (f"{store.url}/t/k=[2]", [2]),
    ]:
        assert ids_in(url, **store.options) == ids
    with pytest.raises(FileNotFoundError, match="absent"):
        list_dataset(f"{store.url}/absent", **store.options)
    assert pauses == []


@every_client
@pytest.mark.parametrize("location", ["t", "t/k=*"])
def test_files_added_after_an_earlier_listing_are_read(store, location):
    assert ids_in(f"{store.url}/{location}", **store.options) == [1, 2]
    store.put("t/k=2/b.parquet", parquet({"id": [3]}))
    store.put("t/k=3/a.parquet", parquet({"id": [4]}))
    assert ids_in(f"{store.url}/{location}", **store.options) == [1, 2, 3, 4]
    store.put("t/k=2/c.parquet", parquet({"id": [5]}))
    wait_for_files([f"{store.url}/t/k=2/c.parquet"], store.options)


@every_client
@pytest.mark.parametrize("location", ["t", "t/k=1/*"])
def test_a_rewrite_of_the_same_size_is_noticed(store, location):
    manifest = manifest_of(f"{store.url}/{location}", **store.options)
    assert manifest.read(0, ["id"])["id"].to_pylist() == [1]
    assert len(parquet({"id": [7]})) == len(parquet({"id": [1]}))
    store.put("t/k=1/a.parquet", parquet({"id": [7]}))
    with pytest.raises(DataReadError, match="was rewritten"):
        manifest.read(0, ["id"])


@every_client
def test_writers_records_are_found(store):
    store.put("t/README.md", b"some words")
    store.put("t/k=2/b.parquet", parquet({"id": [3]}))
    store.put("t/_spark_metadata/0", b'v1\n{"path": "/t/k=1/a.parquet"}\n{"path": "/t/k=2/a.parquet"}')
    for location, ids in [("t", [1, 2]), ("t/k=*", [1, 2]), ("t/k=2", [2])]:
        assert ids_in(f"{store.url}/{location}", **store.options) == ids
    store.put("t/INCOMPLETE-WRITE.txt", b"some words")
    with pytest.raises(DataReadError, match="under way or was killed"):
        list_dataset(f"{store.url}/t/k=2", **store.options)


@every_client
@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_not_retried(store, pauses, status):
    manifest = manifest_of(f"{store.url}/t", **store.options)
    store.refuse(status)
    with pytest.raises(DataReadError, match="may be read"):
        manifest.read(0, ["id"])
    with pytest.raises(DataReadError, match="credentials"):
        list_dataset(f"{store.url}/t", **store.options)
    assert pauses == []


@pytest.mark.parametrize("store", ["gcsfs", "adlfs", "hub"], indirect=True)
def test_a_small_column_costs_its_own_bytes(store):
    noise = np.random.default_rng(0).bytes
    columns = {"id": range(8), "large": [noise(1 << 20) for _ in range(8)]}
    store.put("wide/a.parquet", parquet(columns, row_group_size=1, write_statistics=["id"]))
    manifest = manifest_of(f"{store.url}/wide", **store.options)
    assert store.take_traffic()[1] < 100_000
    assert [manifest.read(group, ["id"])["id"][0].as_py() for group in range(8)] == list(range(8))
    requests, bytes_sent = store.take_traffic()
    assert bytes_sent < 100_000
    assert not [request for request in requests if "/tree/" in request or "comp=list" in request]


@pytest.mark.parametrize("store", ["adlfs"], indirect=True)
@pytest.mark.parametrize(
    "root",
    [
        "abfss://box@account.dfs.core.windows.net",
        "wasbs://box@account.blob.core.windows.net",
        "abfs://account.dfs.core.windows.net/box",
        "az://box",
    ],
)
def test_spellings_of_an_azure_container(store, root, monkeypatch):
    filesystem, path = resolve(f"{root}/t", **store.options)
    assert filesystem.handler.fs.account_name == ("account" if "account" in root else None)
    assert (
        path
        == resolve(f"{root}/t", filesystem=pafs.SubTreeFileSystem("/", pafs.LocalFileSystem()))[1]
        == "box/t"
    )
    assert ids_in(f"{root}/t", filesystem=filesystem.handler.fs) == [1, 2]
    monkeypatch.setitem(fsspec.config.conf, "abfs", store.storage_options())
    assert make_spark_converter(f"{root}/t").file_urls == [f"{root}/t/k={n}/a.parquet" for n in (1, 2)]


@pytest.mark.parametrize("store", ["hub"], indirect=True)
def test_a_split_of_a_repository_on_the_hub(store):
    for number, name in enumerate(["train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"]):
        store.put(f"data/{name}.parquet", parquet({"id": [number]}))
    store.put("fr/train-00000-of-00001.parquet", parquet({"id": [3]}))
    store.put("README.md", b"---\nconfigs:\n- config_name: default\n- {config_name: fr, data_dir: fr}\n---\n")
    with make_reader(store.url, subset="fr", **store.options) as reader:
        assert [row.id for row in reader] == [3]
    with make_reader(store.url, split="train", **store.options) as reader:
        assert sorted(row.id for row in reader) == [0, 1]
    assert not any("/resolve/main/data/test" in request for request in store.take_traffic()[0])
