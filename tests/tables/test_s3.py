"""Tables on a real S3 server. Every client is given its endpoint, its region and keys."""

import contextlib
import json
import pickle
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import DeltaTable
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.table import StaticTable

from petastorm_repeat import make_reader
from petastorm_repeat._sources.stores.access import _UNWRITTEN
from petastorm_repeat._sources.stores.s3 import s3_settings
from petastorm_repeat._sources.stores.urls import resolve
from petastorm_repeat._sources.tables.delta_stores import our_options
from tests.support import delta
from tests.support.iceberg import delete_positions, new_table
from tests.support.s3 import BUCKET, FaultProxy, s3_server, upload
from tests.support.stores import write
from tests.support.tables import ids_in

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with s3_server() as running, pytest.MonkeyPatch.context() as patch:
        # Even a client that loses its settings stays on loopback.
        for name in ("AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT"):
            patch.setenv(name, "http://127.0.0.1:1")
        patch.setenv("AWS_ACCESS_KEY_ID", "unused")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "unused")
        patch.setenv("AWS_REGION", "us-east-1")
        yield running


@pytest.mark.parametrize(
    ("name", "rows"), [("log-replay-dv-key-cases", 47), ("data-reader-escaped-chars", 3)]
)
def test_delta(server, shared_data, name, rows):
    folder = shared_data / "delta" / name / "delta"
    url, expected = upload(server, folder, name), make_reader(folder).dataset.read()
    theirs = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}", "AWS_ALLOW_HTTP": "true"}
    theirs |= {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing", "AWS_REGION": "us-east-1"}
    for location, options in [
        (url, {"storage_options": server.storage_options}),
        (url.removeprefix("s3://"), {"filesystem": server.filesystem()}),
        (DeltaTable(url, storage_options=theirs), {}),
    ]:
        with make_reader(location, **options) as reader:
            assert reader.num_rows == len(list(reader)) == rows and reader.dataset.read() == expected


def test_iceberg_and_the_list_of_its_files(server, tmp_path):
    theirs = {"s3.endpoint": f"http://127.0.0.1:{server.port}", "s3.region": "us-east-1"}
    theirs |= {"s3.access-key-id": "testing", "s3.secret-access-key": "testing"}
    rows, ours = pa.table({"id": range(4)}), {"storage_options": server.storage_options}
    table = new_table(tmp_path, rows.schema, f"s3://{BUCKET}/warehouse", **theirs)
    table.append(rows)
    delete_positions(table, lambda _: [1])
    assert ids_in(table) == ids_in(table.metadata_location, **ours) == [0, 2, 3]
    with pytest.raises(ValueError, match="It deletes 1 of the rows"):
        make_reader([task.file.file_path for task in table.scan().plan_files()], **ours)


def test_a_vector_may_end_with_any_byte_and_a_path_may_start_at_the_bucket(server, tmp_path):
    delta.convert(tmp_path, pa.schema({"id": pa.int64()}), [write(tmp_path / "a", {"id": range(2000)})])
    (add,) = delta.live_files(tmp_path).values()
    for position in range(2000):  # The check for short answers plants a byte at the end.
        vector = delta.write_vector(tmp_path, [position])
        if (path := next(tmp_path.glob("*.bin"))).read_bytes()[-1] == _UNWRITTEN[-1]:
            break
        path.unlink()
    delta.commit(tmp_path, {"remove": add}, {"add": add | {"path": "/ends/a", "deletionVector": vector}})
    found = ids_in(upload(server, tmp_path, "ends"), storage_options=server.storage_options)
    assert found == [i for i in range(2000) if i != position]


def test_a_delta_tables_settings_reach_our_client():
    theirs = {"AWS_DEFAULT_REGION": "eu-west-3", "aws_virtual_hosted_style_request": "true", "token": "t"}
    theirs |= {"endpoint": "http://bucket.localhost:1", "access_key_id": "a", "secret_access_key": "b"}
    settings = s3_settings(resolve("s3://bucket/t", storage_options=our_options("s3://bucket/t", theirs))[0])
    wanted = {"region": "eu-west-3", "force_virtual_addressing": True, "endpoint_override": "localhost:1"}
    assert settings.items() >= (wanted | {"session_token": "t"}).items()
    assert our_options("s3://bucket/t", theirs | {"AWS_REGION": "us-west-1"})["region"] == "us-west-1"


class Keys:
    """Hands out the proxy's valid key, as a catalog does."""

    def __init__(self, proxy):
        self.proxy, self.asked, self._numbers = proxy, 0, count()
        self.expire()

    def expire(self):
        self.proxy.valid_key = f"key{next(self._numbers)}"

    def valid(self):
        self.asked += 1
        return self.proxy.valid_key

    def for_iceberg(self):
        theirs = {"s3.endpoint": f"http://127.0.0.1:{self.proxy.port}", "s3.region": "us-east-1"}
        return theirs | {"s3.access-key-id": self.valid(), "s3.secret-access-key": "testing"}

    def assert_exact_although_they_expire_twice(self, reader, expected):
        """By requests, since the reader reads ahead of its rows."""
        requests = count(1)
        self.proxy.fault = lambda _: self.expire() if next(requests) in (3, 15) else None
        with reader:
            assert sorted(row.id for row in reader) == expected
        assert next(requests) > 15 and self.proxy.faults.count("expired") >= 2


@pytest.fixture
def keys(server):
    with FaultProxy(server) as proxy:
        yield Keys(proxy)


@pytest.fixture(scope="module")
def delta_url(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("delta")
    file = write(folder / "a", {"id": range(40)}, row_group_size=2)
    delta.convert(folder, pa.schema({"id": pa.int64()}), [file])
    delta.delete_by_vectors(folder, lambda _: [0])
    return upload(server, folder, "expiring")


@pytest.fixture(scope="module")
def iceberg_table(server, tmp_path_factory):
    theirs = {"s3.endpoint": f"http://127.0.0.1:{server.port}", "s3.region": "us-east-1"}
    theirs |= {"s3.access-key-id": "testing", "s3.secret-access-key": "testing"}
    rows = pa.table({"id": range(40)})
    table = new_table(
        tmp_path_factory.mktemp("iceberg"), rows.schema, f"s3://{BUCKET}/expiring-too", **theirs
    )
    table.transaction().set_properties({"write.parquet.row-group-limit": "2"}).commit_transaction()
    table.append(rows)
    return table


@contextlib.contextmanager
def catalog_server(answer):
    """`answer(path)` gives the JSON for a request that has the token."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            self.send_response(200 if self.headers["Authorization"] == "Bearer secret" else 401)
            self.end_headers()
            self.wfile.write(json.dumps(answer(self.path.partition("?")[0])).encode())

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def run_the_manuals_example(word, host):
    manual = (Path(__file__).parents[2] / "docs" / "tables.md").read_text()
    (code,) = [each for each in re.findall(r"```text\n(.*?)```", manual, re.DOTALL) if word in each]
    exec(code, names := {"host": host, "token": "secret", "make_reader": make_reader})
    return names


def test_keys_from_unity_catalog(keys, delta_url, monkeypatch):
    def answer(path):
        if path == "/api/2.1/unity-catalog/tables/main.shop.events":
            return {"table_id": "1", "storage_location": delta_url}
        assert path == "/api/2.1/unity-catalog/temporary-table-credentials"
        given = {"access_key_id": keys.valid(), "secret_access_key": "testing", "session_token": "testing"}
        return {"aws_temp_credentials": given}

    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{keys.proxy.port}")
    with catalog_server(answer) as host:
        reader = run_the_manuals_example("unity-catalog", host)["reader"]
        keys.expire()
        assert reader.dataset.listing.origin.open().version() == 1  # as the validator does
        keys.assert_exact_although_they_expire_twice(reader, list(range(1, 40)))


def test_keys_from_an_iceberg_rest_catalog(keys, iceberg_table):
    def answer(path):
        if path == "/v1/config":
            return {"defaults": {}, "overrides": {}}
        assert path == "/v1/namespaces/shop/tables/events"
        metadata = json.loads(iceberg_table.metadata.model_dump_json())
        location = iceberg_table.metadata_location
        return {"metadata-location": location, "metadata": metadata, "config": keys.for_iceberg()}

    with catalog_server(answer) as host:
        names = run_the_manuals_example("load_catalog", host)
        copy = pickle.loads(pickle.dumps(names["reader"]))
        for reader in (names["reader"], copy):
            keys.assert_exact_although_they_expire_twice(reader, list(range(40)))
        assert ids_in(names["table"].scan("id < 2")) == [0, 1]  # The table's own keys have expired.


@pytest.mark.parametrize("how", ["a new FileIO", "new properties"])
def test_a_file_io_that_the_user_renews_is_followed(keys, iceberg_table, how):
    table = StaticTable.from_metadata(iceberg_table.metadata_location, keys.for_iceberg())
    with make_reader(table) as reader:
        keys.expire()
        if how == "a new FileIO":
            table.io = PyArrowFileIO(keys.for_iceberg())
        else:
            table.io.properties.update(keys.for_iceberg())
        assert sorted(row.id for row in reader) == list(range(40))


def test_a_function_gives_the_keys_for_a_metadata_file(keys, iceberg_table):
    def options():
        return keys.proxy.storage_options | {"key": keys.valid()}

    reader = make_reader(iceberg_table.metadata_location, storage_options=options)
    keys.assert_exact_although_they_expire_twice(reader, list(range(40)))
    assert keys.asked <= 4  # The threads share each new key.
