"""Against a real S3 server, through a proxy that counts requests and plants faults."""

import importlib.util
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest

from petastorm_repeat import make_reader
from petastorm_repeat._petastorm.parquet_dataset import ParquetDataset
from petastorm_repeat._sources.layouts.listing import list_dataset
from petastorm_repeat._sources.parquet.manifest import load_manifest
from petastorm_repeat._sources.stores import retries
from petastorm_repeat._sources.stores.urls import resolve
from petastorm_repeat.errors import DataReadError
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids
from tests.support.needs import missing
from tests.support.s3 import BUCKET, PASSING_FAULTS, FaultProxy, s3_server, upload
from tests.support.stores import ids_in, manifest_of, write

pytestmark = [pytest.mark.slow, pytest.mark.both]


@pytest.fixture(scope="module")
def server():
    beside = Path(__file__).parents[3] / ".venv" / "current" / "bin" / "python"
    python = sys.executable if importlib.util.find_spec("moto") else beside
    if not Path(python).exists():
        missing("needs moto[server], here or in the current environment")
    with s3_server(python) as running:
        yield running


@pytest.fixture
def proxy(server, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", [0.001] * len(retries.PAUSES))
    with FaultProxy(server) as running:
        yield running


@pytest.fixture
def bare(proxy):
    """A client that retries nothing itself, so that every fault reaches our code."""
    return proxy.filesystem(retry_strategy=pafs.AwsStandardS3RetryStrategy(max_attempts=1))


@pytest.fixture(scope="module")
def url(server, tmp_path_factory):
    folder = write_ids(tmp_path_factory.mktemp("ids"), [10] * 6, x=float, name=str)
    return upload(server, folder, "ids")


def kinds(proxy):
    return Counter(request.kind for request in proxy.take_requests())


@pytest.mark.parametrize("scheme", ["s3", "s3a", "s3n"])
def test_s3fs_options_open_every_s3_scheme(proxy, url, scheme):
    assert ids_in(scheme + url[2:] + "/", storage_options=proxy.storage_options) == list(range(60))


def test_fsspecs_variables_are_honoured(server, proxy, url):
    program = "import sys; from tests.support.stores import ids_in; print(len(ids_in(sys.argv[1])))"
    variables = {"FSSPEC_S3_KEY": "testing", "FSSPEC_S3_SECRET": "testing"}
    variables["FSSPEC_S3_ENDPOINT_URL"] = f"http://127.0.0.1:{proxy.port}"
    variables["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.port}"  # Even a failure stays on loopback.
    assert (
        subprocess.check_output([sys.executable, "-c", program, url], env=os.environ | variables) == b"60\n"
    )
    assert kinds(proxy)["LIST"] == 1


def test_a_file_a_list_and_a_glob(proxy, url):
    first, second = f"{url}/part-00000.parquet", f"{url}/part-00003.parquet"
    options = {"storage_options": proxy.storage_options}
    assert ids_in(first, **options) == list(range(30))
    assert ids_in([second, first], **options) == [*range(30, 60), *range(30)]
    assert ids_in(f"{url}/part-?0003.*", **options) == list(range(30, 60))


def test_partitions_spaces_and_markers(server, proxy, tmp_path):
    write(tmp_path / "k=a%20b" / "é 1.parquet", {"id": [1]})
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "k=a%20b_$folder$").touch()
    listing = list_dataset(upload(server, tmp_path, "odd names"), storage_options=proxy.storage_options)
    assert ParquetDataset(listing).read().to_pylist() == [{"k": "a b", "id": 1}]


def test_missing_prefix_and_bucket(proxy):
    with pytest.raises(FileNotFoundError, match="datasets/nothing"):
        list_dataset(f"s3://{BUCKET}/nothing", storage_options=proxy.storage_options)
    with pytest.raises(FileNotFoundError, match="absent/nothing"):
        list_dataset("s3://absent/nothing", storage_options=proxy.storage_options)


def test_one_listing_and_footers_in_parallel_and_once(server, proxy, tmp_path):
    for number in range(40):
        write(tmp_path / f"k={number % 8}" / f"{number:02}.parquet", {"id": [number] * 4}, row_group_size=2)
    listing = list_dataset(upload(server, tmp_path, "many"), storage_options=proxy.storage_options)
    assert kinds(proxy) == {"LIST": 1}
    proxy.latency = 0.1
    manifest = load_manifest(listing)
    assert kinds(proxy) == {"HEAD": 40, "GET": 40}
    assert proxy.most_at_once >= 8
    proxy.latency = 0
    for group in range(4):
        manifest.read(group, ["id", "k"])
    assert kinds(proxy) == {"GET": 4, "HEAD": 4}
    assert manifest.read(0, ["k"]).num_rows == 2
    assert kinds(proxy) == {}


def test_near_columns_share_a_request_and_far_ones_skip_the_gap(server, proxy, tmp_path):
    noise = np.random.default_rng(0).bytes
    columns = {"a": [1], "small": [noise(1000)], "b": [2], "large": [noise(3 << 20)], "c": [3]}
    write(tmp_path / "wide.parquet", columns)
    manifest = manifest_of(upload(server, tmp_path, "wide"), storage_options=proxy.storage_options)
    proxy.take_requests()
    sent = proxy.bytes_sent
    assert manifest.read(0, ["b", "a"]).to_pylist() == [{"b": 2, "a": 1}]
    assert kinds(proxy)["GET"] == 1
    assert manifest.read(0, ["a", "c"]).to_pylist() == [{"a": 1, "c": 3}]
    assert kinds(proxy)["GET"] == 2
    assert proxy.bytes_sent - sent < 10_000


def test_streaming_fetches_as_it_goes(server, proxy, tmp_path):
    values = np.random.default_rng(0).integers(2**62, size=2_500_000)
    write(tmp_path / "large.parquet", {"id": values}, row_group_size=len(values), use_dictionary=False)
    manifest = manifest_of(upload(server, tmp_path, "large"), storage_options=proxy.storage_options)
    pieces = manifest.stream(0, ["id"], 100_000)
    first = next(pieces)
    assert proxy.bytes_sent < values.nbytes / 2
    assert np.array_equal(pa.concat_tables([first, *pieces])["id"], values)


@pytest.mark.parametrize("fault", PASSING_FAULTS)
def test_every_request_survives_two_faults_in_a_row(proxy, bare, url, fault):
    seen = Counter()

    def twice(request):
        seen[request] += 1
        return fault if seen[request] % 3 else None

    proxy.fault = twice
    manifest = manifest_of(url, filesystem=bare)
    assert ParquetDataset(manifest.listing, manifest).read()["id"].to_pylist() == list(range(60))
    assert [i for table in manifest.stream(1, ["id"], 3) for i in table["id"].to_pylist()] == [*range(10, 20)]
    assert len(proxy.faults) > 20


@pytest.mark.parametrize("fault", PASSING_FAULTS)
def test_a_lasting_fault_ends_in_an_error_that_names_the_file(proxy, bare, url, fault):
    manifest = manifest_of(url, filesystem=bare)
    proxy.fault = lambda request: fault if request.kind == "GET" else None
    with pytest.raises(DataReadError, match=r"row group 1 of datasets/ids/part-00003.parquet.*be reached"):
        manifest.read(4, ["id"])
    # curl itself tries once more when a connection that it had kept is reset.
    assert len(proxy.faults) - (fault == "reset") == 3 * len(retries.PAUSES) + 1
    proxy.fault = None
    assert manifest.read(4, ["id"])["id"].to_pylist() == list(range(40, 50))


def test_an_outage_at_the_footers_does_not_blame_the_file(proxy, bare, url):
    listing = list_dataset(url, filesystem=bare)
    proxy.fault = lambda request: "throttle"
    with pytest.raises(DataReadError, match=r"part-00000.parquet.*be reached"):
        load_manifest(listing)


def test_a_refusal_is_not_retried(proxy, url):
    proxy.fault = lambda request: "deny"
    with pytest.raises(DataReadError, match=r"datasets/ids.*credentials"):
        list_dataset(url, storage_options=proxy.storage_options)
    assert len(proxy.faults) == 1


def test_an_epoch_is_exact_although_its_keys_expire_twice(proxy, url):
    asked, requests, proxy.valid_key = [], count(1), "first"

    def expire(request):
        proxy.valid_key = {2: "second", 9: "third"}.get(next(requests), proxy.valid_key)

    def options():
        asked.append(proxy.valid_key)
        return proxy.storage_options | {"key": proxy.valid_key}

    with make_reader(url, storage_options=options, workers_count=2) as reader:
        proxy.fault = expire
        assert sorted(ids_of(reader)) == list(range(60))
    assert asked[0] == "first" and asked[-1] == "third" and len(asked) <= 3


def test_a_function_for_keys_goes_to_other_processes(proxy, url, tmp_path):
    def expire(key):
        (tmp_path / "key").write_text(key)
        proxy.valid_key = key

    expire("first")
    settings = proxy.storage_options
    reader = make_reader(url, storage_options=lambda: settings | {"key": (tmp_path / "key").read_text()})
    copy = pickle.loads(pickle.dumps(reader))
    expire("second")
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(len(list(reader))), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 60 and sorted(ids_of(copy)) == list(range(60))


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (lambda settings: settings, r"part-00000.parquet.*status 400.*If keys have expired"),
        (lambda settings: settings["absent"], r"asking for new ones failed with KeyError\('absent'\)"),
        (lambda settings: None, "must return a dict, but returned a NoneType"),
    ],
)
def test_a_function_that_gives_no_good_keys(proxy, url, later, message):
    def options():
        return later(proxy.storage_options) if proxy.valid_key else proxy.storage_options

    with make_reader(url, storage_options=options, shuffle_row_groups=False) as reader:
        proxy.valid_key = "another"
        with pytest.raises(DataReadError, match=message):
            next(reader)


def test_no_request_follows_one_that_stalled_while_its_reader_was_stopped(proxy, url):
    manifest = manifest_of(url, storage_options=proxy.storage_options | {"request_timeout": 1})
    proxy.take_requests()
    proxy.fault = lambda request: "stall"

    def check_running():
        if proxy.faults:
            raise RuntimeError("stopped")

    with pytest.raises(RuntimeError, match="stopped"):
        retries.while_running(check_running, manifest.read, 0, ["id"])
    assert kinds(proxy) == {"GET": 1}


def test_leaving_the_block_during_a_stall_starts_no_request(proxy, url):
    options, stalled = proxy.storage_options | {"request_timeout": 2}, threading.Event()
    with ThreadPoolExecutor(1) as consumer:
        with make_reader(url, storage_options=options, workers_count=1) as reader:
            proxy.take_requests()
            proxy.fault = lambda request: stalled.set() or "stall"
            reading = consumer.submit(next, reader)
            assert stalled.wait(60)
        assert "has been stopped" in str(reading.exception())
    assert kinds(proxy) == {"GET": 1}


def test_an_object_replaced_just_before_its_bytes_are_sent(server, proxy, tmp_path):
    path = write(tmp_path / "a.parquet", {"id": [1, 2, 3]}, compression="none")
    size = path.stat().st_size
    manifest = manifest_of(upload(server, tmp_path, "replaced"), storage_options=proxy.storage_options)
    assert write(path, {"id": [4, 5, 6]}, compression="none").stat().st_size == size

    def replace(request):
        if request.kind == "GET":
            upload(server, tmp_path, "replaced")

    proxy.fault = replace
    with pytest.raises(DataReadError, match=r"replaced/a.parquet was rewritten"):
        manifest.read(0, ["id"])


def test_an_object_cut_short_or_removed(server, proxy, tmp_path):
    path = write(tmp_path / "a.parquet", {"pad": list(range(1000)), "id": list(range(1000))})
    manifest = manifest_of(upload(server, tmp_path, "gone"), storage_options=proxy.storage_options)
    path.write_bytes(path.read_bytes()[:100])
    upload(server, tmp_path, "gone")
    for column in ("pad", "id"):
        with pytest.raises(DataReadError, match=r"gone/a.parquet was rewritten"):
            manifest.read(0, [column])
    server.filesystem().delete_file(f"{BUCKET}/gone/a.parquet")
    with pytest.raises(DataReadError, match=r"gone/a.parquet was removed"):
        manifest.read(0, ["id"])


def test_a_pickle_carries_the_footers(proxy, url):
    copy = pickle.loads(pickle.dumps(manifest_of(url, storage_options=proxy.storage_options)))
    proxy.take_requests()
    assert copy.read(5, ["id"])["id"].to_pylist() == list(range(50, 60))
    assert kinds(proxy)["GET"] == 1


def test_forked_children_read_beside_their_parent(proxy, url):
    manifest = manifest_of(url, storage_options=proxy.storage_options)

    def read_often(group):
        for _ in range(8):
            assert manifest.read(group, ["id"])["id"].to_pylist() == list(range(10 * group, 10 * group + 10))

    read_often(0)
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=read_often, args=(group,), daemon=True) for group in (1, 4)]
    for child in children:
        child.start()
    read_often(2)
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0]
    read_often(3)


def test_a_writer_can_use_the_resolved_filesystem(proxy):
    filesystem, path = resolve(f"s3a://{BUCKET}/written/a.parquet", storage_options=proxy.storage_options)
    pq.write_table(pa.table({"id": [7]}), path, filesystem=filesystem)
    assert ids_in(f"{BUCKET}/written", filesystem=filesystem) == [7]


def test_epochs_stay_exact_under_random_faults(proxy, bare, url):
    from petastorm_repeat import make_batch_reader

    # Never more faults in a row for one request than are retried, whatever the threads' timing.
    draw, streaks = random.Random(0), Counter()

    def fault(request):
        is_planted = draw.random() < 0.3 and streaks[request] < 2
        streaks[request] = streaks[request] + 1 if is_planted else 0
        return draw.choice(PASSING_FAULTS) if is_planted else None

    proxy.fault = fault
    with make_batch_reader(url, filesystem=bare, num_epochs=4, seed=0) as reader:
        assert_exact_epochs(ids_of(reader), range(60), 4)
    assert len(proxy.faults) > 5


def test_a_reader_fetches_each_group_once_and_nothing_else(proxy, url):
    with make_reader(url, storage_options=proxy.storage_options) as reader:
        assert sorted(ids_of(reader)) == list(range(60))
    assert kinds(proxy) == {"LIST": 1, "GET": 2 + 6, "HEAD": 2 + 6}


def test_a_legacy_dataset_with_its_stored_schema(server, proxy, shared_data):
    url = upload(server, shared_data / "petastorm-legacy" / "0.7.6", "legacy")
    with make_reader(url, ["id", "image_png"], storage_options=proxy.storage_options) as reader:
        rows = list(reader)
    assert sorted(ids_of(rows)) == list(range(100))
    assert rows[0].image_png.ndim == 3
