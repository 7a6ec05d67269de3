"""Tables on a real S3 server. Every client is given its endpoint, its region and keys."""

import pyarrow as pa
import pytest
from deltalake import DeltaTable

from petastorm_repeat import make_reader
from tests.support.iceberg import delete_positions, new_table
from tests.support.s3 import BUCKET, s3_server, upload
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
    with pytest.warns(UserWarning, match="It has deletes"):
        assert ids_in([task.file.file_path for task in table.scan().plan_files()], **ours) == [0, 1, 2, 3]
