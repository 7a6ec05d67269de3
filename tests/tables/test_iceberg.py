import datetime
import json
import pickle
import uuid
from decimal import Decimal
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.expressions import And, EqualTo, GreaterThan
from pyiceberg.io.fsspec import FsspecFileIO
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.transforms import IdentityTransform, TruncateTransform
from pyiceberg.typedef import Record
from pyiceberg.types import LongType

from petastorm_repeat import make_reader
from petastorm_repeat._validation.expected.table_rows import table_batches
from petastorm_repeat.errors import DataReadError
from tests.support.iceberg import delete_positions, new_table
from tests.support.tables import ids_in, in_any_order, stored

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LIVE = [1, 2, 4, 6, 7, 9]


def local(url):
    return Path(url.removeprefix("file://"))


def rows(ids):
    return pa.table({"id": ids, "k": [str(i // 5) for i in ids]})


@pytest.fixture
def table(tmp_path):
    """Two files of five rows, the second in a partition, less their first and fourth."""
    table = new_table(tmp_path, rows([0]).schema)
    table.append(rows(range(5)))
    with table.update_spec() as update:
        update.add_identity("k")
    table.append(rows(range(5, 10)))
    delete_positions(table, lambda _: [0, 3])
    return table


def test_a_table_a_scan_and_a_metadata_file(table):
    through_fsspec = table.scan().update(io=FsspecFileIO({}))
    for location in (table, table.scan(), table.metadata_location, through_fsspec):
        reader = pickle.loads(pickle.dumps(make_reader(location)))
        assert (reader.num_rows, reader.table_version) == (6, table.current_snapshot().snapshot_id)
        assert sorted((row.id, row.k) for row in reader) == [(i, str(i // 5)) for i in LIVE]
    with pytest.raises(ValueError, match=r"Iceberg format.*pyiceberg Table"):
        make_reader(table.location())


@pytest.mark.parametrize("test", ["id > 1 and id != 7", "k = '1'", "id in (2, 3, 9) or k is null"])
def test_a_scans_filter_and_columns_are_kept(table, test):
    scan = table.scan(test, selected_fields=("id",))
    assert in_any_order(stored(scan)) == in_any_order(scan.to_arrow())
    theirs = pa.Table.from_batches(table_batches(make_reader(scan).dataset.listing.origin, ["id"]))
    assert in_any_order(theirs) == in_any_order(scan.to_arrow())
    with pytest.raises(ValueError, match="no limit"):
        make_reader(table.scan(limit=3))


def test_a_state_names_its_snapshot(table):
    with make_reader(table, seed=0) as reader:
        list(islice(reader, 2))
        state = json.loads(json.dumps(reader.state_dict()), parse_int=float)
        table.append(rows([20]))
        version, rest = reader.table_version, list(reader)
    with pytest.raises(ValueError, match=f"table_version={version},"):
        make_reader(table, seed=0).load_state_dict(state)
    with make_reader(table, seed=0, table_version=version) as reader:
        reader.load_state_dict(state)
        assert list(reader) == rest and len(rest) == 4


def test_a_state_is_refused_where_its_snapshot_now_has_other_columns(tmp_path):
    rows = pa.table({"id": [1, 2], "k": [7, 8]})
    table = new_table(tmp_path, rows.schema)
    table.append(rows)
    table.update_schema().rename_column("k", "old").commit()
    table.update_schema().add_column("k", LongType(), default_value=1).commit()
    reader, then = make_reader(table, ["id", "k"]), table.metadata_location
    table.append(pa.table({"id": [20]}))
    with pytest.raises(ValueError, match="field ids was 'id=1 k=3' and is now 'id=1 k=2'"):
        make_reader(table, ["id", "k"], table_version=reader.table_version).load_state_dict(
            reader.state_dict()
        )
    (resumed := make_reader(then, ["id", "k"])).load_state_dict(reader.state_dict())
    assert {row.k for row in resumed} == {1}


def test_a_time_chooses_a_snapshot(table):
    time = datetime.datetime.fromtimestamp(table.history()[0].timestamp_ms / 1000, datetime.timezone.utc)
    assert ids_in(table, table_version=time) == list(range(5))
    for version in (time - datetime.timedelta(seconds=1), 0):
        with pytest.raises(ValueError, match="has no snapshot for table_version="):
            make_reader(table, table_version=version)


def test_columns_match_by_field_id_at_any_depth(tmp_path):
    member = pa.struct({"x": pa.int32(), "y": pa.int64()})
    kinds = {"id": pa.int32(), "a": pa.int64(), "m": pa.map_(pa.string(), member)}
    old = pa.table({"id": [1, 2], "a": [7, 8], "m": [[("k", {"x": 1, "y": 2})], []]}, pa.schema(kinds))
    table = new_table(tmp_path, old.schema)
    table.append(old)
    with table.update_schema() as update:
        update.delete_column("a")
    with table.update_schema() as update:
        update.add_column("a", LongType())
        update.move_after("a", "id")
    table.append(old.slice(1))  # The same names and types as the first file, but another id.
    with table.update_schema() as update:
        update.update_column("id", LongType())
        update.rename_column(("m", "value", "x"), "z")
        update.delete_column(("m", "value", "y"))
    found = stored(table).sort_by([("id", "ascending"), ("a", "ascending")]).to_pydict()
    assert found == {"id": [1, 2, 2], "a": [None, 8, None], "m": [[("k", {"z": 1})], [], []]}
    assert ids_in(table, filters=[("a", ">", 0), ("id", ">", 1)]) == [2]


def test_a_default_fills_only_older_files(table):
    with table.update_schema() as update:
        update.add_column("n", LongType(), default_value=42)
    assert ids_in(table, table_version=table.current_snapshot().snapshot_id, filters=[("n", "=", 42)]) == LIVE
    table.append(rows([20]).append_column("n", pa.nulls(1, pa.int64())))
    assert ids_in(table, filters=[("n", "=", 42)]) == LIVE
    assert ids_in(table, filters=[("n", "in", [None])]) == [20]


def test_partitions_of_every_type(tmp_path):
    values = {
        "day": datetime.date(2020, 1, 2),
        "time": datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.timezone.utc),
        "amount": Decimal("1.50"),
        "flag": True,
        "data": b"\0a",
    }
    written = pa.Table.from_pylist([{"id": 1, **values}, {"id": 200}])
    written = written.append_column("key", pa.array([uuid.UUID(int=1).bytes, None], pa.uuid()))
    table = new_table(tmp_path, written.schema)
    with table.update_spec() as update:
        update.add_field("id", TruncateTransform(100))
        for name in values:
            update.add_field(name, IdentityTransform())
    table.append(written)
    found = stored(table).sort_by("id")
    assert found.drop_columns("key").to_pylist() == written.drop_columns("key").to_pylist()
    assert found["key"].to_pylist() == [uuid.UUID(int=1).bytes, None]
    for name, value in values.items():
        assert make_reader(table, filters=[(name, "=", value)]).num_rows == 1


def add_file(table, path, file_format=FileFormat.PARQUET, partition=(), wrong_by=0):
    file = DataFile.from_args(
        content=DataFileContent.DATA,
        file_path=str(path),
        file_format=file_format,
        partition=Record(*partition),
        record_count=1,
        file_size_in_bytes=path.stat().st_size + wrong_by,
    )
    with table.transaction() as change, change.update_snapshot().fast_append() as append:
        append.append_data_file(file)


def test_a_file_from_hive_needs_a_name_mapping_and_gets_its_partition(table, tmp_path):
    pq.write_table(pa.table({"old": [30]}), tmp_path / "hive.parquet")
    add_file(table, tmp_path / "hive.parquet", partition=["6"])
    with pytest.raises(DataReadError, match="no field ids, and the table has no name mapping"):
        make_reader(table)
    with table.transaction() as change:
        change.set_properties({"schema.name-mapping.default": '[{"field-id": 1, "names": ["id", "old"]}]'})
    assert ids_in(table, filters=[("k", "=", "6")]) == [30]


@pytest.mark.parametrize("name", ["ORC", "AVRO"])
def test_other_file_formats_are_refused_by_name(table, tmp_path, name):
    (tmp_path / "other").write_bytes(b"data")
    add_file(table, tmp_path / "other", FileFormat[name], ["0"])
    with pytest.raises(ValueError, match=f"has {name} files"):
        make_reader(table)


def test_a_missing_file_matters_only_if_the_manifests_cannot_rule_it_out(table):
    local(next(iter(table.scan("id < 5").plan_files())).file.file_path).unlink()
    assert ids_in(table, filters=[("id", ">", 4)]) == ids_in(table, filters=[("k", "=", "1")]) == [6, 7, 9]
    with pytest.raises(DataReadError, match="expiring snapshots"):
        make_reader(table)


def test_a_table_with_no_snapshot_is_empty(tmp_path):
    with pytest.warns(UserWarning, match="The reader is empty"):
        reader = make_reader(new_table(tmp_path, rows([0]).schema))
    assert (list(reader), list(reader.schema.fields), reader.table_version) == ([], ["id", "k"], None)


@pytest.mark.parametrize("change", ["delete", "rewrite", "rename"])
def test_the_list_of_files_is_refused_once_it_misleads(tmp_path, change):
    table = new_table(tmp_path, rows([0]).schema)
    table.append(rows(range(3)))
    files = [task.file.file_path for task in table.scan().plan_files()]
    assert ids_in(files) == [0, 1, 2]
    if change == "delete":
        delete_positions(table, lambda _: [0])
    elif change == "rewrite":
        table.delete("id = 0")
    else:
        table.update_schema().rename_column("k", "key").commit()
    with pytest.raises(
        ValueError, match=r"lie in the Iceberg table.*\. (It deletes|\S+ is no part|It has ren)"
    ):
        make_reader(files)


def test_a_scan_filters_on_names_with_dots_and_on_defaults(tmp_path):
    written = pa.table({"id": [1, 2, 3], "sepal.length": [1.0, 5.0, 6.0], "s": [{"x": i} for i in (7, 7, 8)]})
    table = new_table(tmp_path, written.schema)
    table.append(written)
    table.update_schema().add_column("n", LongType(), default_value=42).commit()
    scan = table.scan(And(GreaterThan("sepal.length", 2.0), EqualTo("s.x", 7), EqualTo("n", 42)))
    assert stored(scan).to_pylist() == [{"id": 2, "sepal.length": 5.0, "s": {"x": 7}, "n": 42}]


@pytest.mark.parametrize("wrong_by", [-4, 4])
def test_a_wrong_size_in_a_manifest_is_passed_over_if_the_rows_agree(tmp_path, wrong_by):
    table, path = new_table(tmp_path, pa.schema({"id": pa.int64()})), tmp_path / "added.parquet"
    pq.write_table(pa.table({"id": [30]}, table.schema().as_arrow()), path)
    add_file(table, path, wrong_by=wrong_by)
    assert ids_in(table) == table.scan().to_arrow()["id"].to_pylist() == [30]
    pq.write_table(pa.table({"id": range(20)}, table.schema().as_arrow()), path)
    with pytest.raises(DataReadError, match=r"added.parquet was changed from"):
        make_reader(table)
