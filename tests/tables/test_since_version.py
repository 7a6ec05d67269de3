"""Only the rows that were appended after a version."""

import json
import pickle
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.io.pyarrow import _dataframe_to_data_files
from pyiceberg.table.snapshots import Operation
from pyiceberg.types import LongType

from petastorm_repeat import make_batch_reader, make_reader
from petastorm_repeat.cli import main
from petastorm_repeat.errors import DataReadError, NoDataAvailableError
from petastorm_repeat.pytorch import make_parquet_loader
from petastorm_repeat.validation import assert_exact_epochs
from tests.support import delta
from tests.support.iceberg import delete_positions, new_table
from tests.support.resuming import through_json
from tests.support.stores import write
from tests.support.tables import ids_in, in_any_order, stored, through_shards_and_a_resume

NEW = list(range(10, 30))


def rows(ids):
    return pa.table({"id": ids, "k": [str(i % 2) for i in ids]})


def append(folder, ids, **options):
    write_deltalake(folder, rows(ids), mode="append", **options)


def merge(folder, ids):
    return DeltaTable(folder).merge(rows(ids), "s.id = t.id", source_alias="s", target_alias="t")


def ids_of(batches):
    return [i for batch in batches for i in batch["id"].tolist()]


def write_files(table, ids, operation, replaced=()):
    """One snapshot with that operation. pyiceberg itself neither compacts nor merges so."""
    with table.transaction() as transaction, transaction.update_snapshot().overwrite() as update:
        for file in replaced:
            update.delete_data_file(file)
        for file in _dataframe_to_data_files(table.metadata, rows(ids), table.io):
            update.append_data_file(file)
    path = Path(table.metadata_location.removeprefix("file://"))
    metadata = json.loads(path.read_text())
    metadata["snapshots"][-1]["summary"]["operation"] = operation.value
    path.write_text(json.dumps(metadata))
    table.refresh()


def compact(table):
    files = [task.file for task in table.scan().plan_files()]
    write_files(table, table.scan().to_arrow()["id"].to_pylist(), Operation.REPLACE, files)


def snapshots(table):
    return [each.snapshot_id for each in table.snapshots()]


@pytest.fixture
def folder(tmp_path):
    """Versions 0 to 2 append ten rows each, and version 3 compacts them."""
    for first in (0, 10, 20):
        append(tmp_path / "delta", range(first, first + 10), partition_by="k")
    DeltaTable(tmp_path / "delta").optimize.compact()
    return tmp_path / "delta"


@pytest.fixture
def table(tmp_path):
    """The same history in Iceberg."""
    table = new_table(tmp_path / "iceberg", rows([0]).schema)
    for first in (0, 10, 20):
        table.append(rows(range(first, first + 10)))
    compact(table)
    return table


@pytest.fixture(params=["delta", "iceberg"])
def history(request):
    """A location, its four versions, and a function that appends to it."""
    if request.param == "delta":
        folder = request.getfixturevalue("folder")
        return folder, range(4), lambda ids: append(folder, ids)
    table = request.getfixturevalue("table")
    return table, snapshots(table), lambda ids: table.append(rows(ids))


def test_one_row_and_then_optimize(tmp_path):
    append(tmp_path, range(100))
    append(tmp_path, [100])
    assert DeltaTable(tmp_path).optimize.compact()["numFilesRemoved"] == 2
    assert ids_in(tmp_path, since_version=0) == ids_in(DeltaTable(tmp_path), since_version=0) == [100]


def test_appends_count_and_compactions_do_not(history, tmp_path):
    location, versions, _ = history
    since = {"since_version": versions[0]}
    assert in_any_order(stored(location, **since)) == in_any_order(rows(NEW))
    assert ids_in(location, **since, table_version=versions[1]) == NEW[:10]
    assert ids_in(location, **since, filters=[("k", "=", "1"), ("id", ">", 24)]) == [25, 27, 29]
    assert sorted(row["id"] for row in through_shards_and_a_resume(location, 2, 3, **since)) == NEW
    with make_reader(location, **since, seed=0) as reader:
        assert reader.table_version == versions[3]
        with pickle.loads(pickle.dumps(reader)) as copy:
            assert sorted(row.id for row in copy) == NEW
        assert_exact_epochs(reader, "id", reader)
    cache = {"cache_type": "local-disk", "cache_location": str(tmp_path / "cache"), "cache_size_limit": 10**8}
    for start, expected in ((versions[1], NEW[10:]), (versions[0], NEW), (None, list(range(30)))):
        assert ids_in(location, since_version=start, **cache) == expected
    with pytest.raises(ValueError, match=f"since_version={versions[2]} .*is later than"):
        make_reader(location, since_version=versions[2], table_version=versions[1])


def test_no_new_rows(history):
    location, versions, _ = history
    for since in versions[2:]:
        with make_batch_reader(location, since_version=since, filters=[("k", "=", "1")]) as reader:
            assert (reader.num_rows, list(reader), set(reader.schema.fields)) == (0, [], {"id", "k"})
    for rank, ranks in ((None, None), (0, 3), (2, 3)):
        place = {"cur_shard": rank, "shard_count": ranks, "drop_last": rank == 2}
        with make_parquet_loader(location, 4, since_version=versions[2], **place) as loader:
            loader.load_state_dict(through_json(loader.state_dict()))
            assert (loader.reader.num_rows, len(loader), list(loader), list(loader)) == (0, 0, [], [])


def test_fewer_new_rows_than_ranks(folder):
    append(folder, [30])
    options = {"since_version": 3, "cur_shard": 1, "shard_count": 2}
    with pytest.raises(NoDataAvailableError, match="leaves 1 for 2 ranks"):
        make_parquet_loader(folder, 4, **options)
    with make_parquet_loader(folder, 4, shard_remainder="pad", **options) as loader:
        assert [batch["is_padding"].tolist() for batch in loader] == [[True]]


def test_a_loader_resumes_after_the_table_has_grown(history):
    location, versions, grow = history
    with make_parquet_loader(location, 4, since_version=versions[0]) as loader:
        whole = ids_of(loader)
        loader.set_epoch(0)
        first, state = ids_of(islice(loader, 2)), through_json(loader.state_dict())
    assert [int(state["order"][f"{name}_version"]) for name in ("since", "table")] == [*versions[::3]]
    grow([30, 31])
    with make_parquet_loader(location, 4, since_version=versions[0]) as loader:
        assert loader.reader.num_rows == 22
        loader.load_state_dict(state)
        assert first + ids_of(loader) == whole and sorted(whole) == NEW
    with (
        make_parquet_loader(location, 4, since_version=versions[1]) as loader,
        pytest.raises(ValueError, match=f"since_version was '?{versions[0]}'? and is now '?{versions[1]}"),
    ):
        loader.load_state_dict(state)
    with make_reader(location) as reader:
        assert "since_version" not in reader.state_dict()["order"]


def test_a_dict_of_locations(folder):
    urls = {"new": folder, "all": folder}
    options = {"weights": {"new": 1, "all": 3}, "batch_size": 8}
    with make_parquet_loader(urls, since_version={"new": 1}, **options) as loader:
        assert sorted(ids_of(loader)) == sorted([*range(30), *range(20, 30)])
        assert loader.reader.table_version == {"new": 3, "all": 3}
    for wrong in (1, {"other": 1}):
        with pytest.raises(ValueError, match="since_version must be a dict by the names"):
            make_parquet_loader(urls, since_version=wrong, **options)
    for name in ("since_version", "table_version"):
        with pytest.raises(ValueError, match=f"{name} must be an integer"):
            make_parquet_loader(folder, 8, **{name: {"new": 1}})


def test_the_command_line(folder, capsys):
    def run(command, since):
        assert main([command, str(folder), "--since-version", since, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert [run("inspect", since)["rows"] for since in "03"] == [20, 0]
    assert run("audit", "0")["ok"] and run("profile", "1")["rows"] == 10


def test_bad_arguments(tmp_path):
    write(tmp_path / "plain", {"id": [1]})
    with pytest.raises(ValueError, match="since_version=0 needs a Delta or Iceberg table"):
        make_reader(tmp_path, since_version=0)
    for wrong in (True, -1, 1.0, "1"):
        with pytest.raises(ValueError, match="since_version must be an integer of at least 0"):
            make_reader(tmp_path, since_version=wrong)


@pytest.mark.parametrize(
    ("operation", "change"),
    [
        ("DELETE", lambda folder: DeltaTable(folder).delete("id = 1")),
        ("UPDATE", lambda folder: DeltaTable(folder).update({"id": "id + 100"}, predicate="id = 1")),
        ("MERGE", lambda folder: merge(folder, [1]).when_matched_update_all().execute()),
        ("WRITE", lambda folder: write_deltalake(folder, rows([1]), mode="overwrite")),
        ("RESTORE", lambda folder: DeltaTable(folder).restore(0)),
    ],
)
def test_a_delta_commit_that_changes_rows(folder, operation, change):
    change(folder)
    append(folder, [50])
    with pytest.raises(ValueError, match=rf"commit 4 .*\({operation}\).*table_version=3.*since_version=4"):
        make_reader(folder, since_version=0)
    assert ids_in(folder, since_version=0, table_version=3) == NEW
    assert ids_in(folder, since_version=4) == [50]


def test_a_restore_that_only_adds_files(folder):
    DeltaTable(folder).delete("k = '1'")
    assert DeltaTable(folder).restore(3)["numRemovedFile"] == 0
    with pytest.raises(ValueError, match=r"commit 5 .*\(RESTORE\)"):
        make_reader(folder, since_version=4)


def test_a_merge_that_only_inserts_and_an_added_column(folder):
    merge(folder, [1, 30]).when_not_matched_insert_all().execute()
    write_deltalake(folder, rows([31]).append_column("x", [[7]]), mode="append", schema_mode="merge")
    expected = [{"id": 30, "k": "0", "x": None}, {"id": 31, "k": "1", "x": 7}]
    assert in_any_order(stored(folder, since_version=3)) == in_any_order(expected)


@pytest.mark.skipif(not delta.writes_mapped_columns(), reason="This deltalake cannot write mapped columns.")
def test_a_renamed_delta_column(tmp_path):
    append(tmp_path, [0], configuration={"delta.columnMapping.mode": "name"})
    append(tmp_path, [1])
    delta.change_fields(tmp_path, lambda fields: fields[1].update(name="kind"))
    assert stored(tmp_path, since_version=0).to_pylist() == [{"id": 1, "kind": "1"}]


def test_a_vacuumed_file_and_an_expired_log(folder):
    DeltaTable(folder).create_checkpoint()
    for number in (0, 1):
        (folder / "_delta_log" / f"{number:020}.json").unlink()
    assert ids_in(folder, since_version=1) == NEW[10:]
    with pytest.raises(DataReadError, match=r"since_version=0 needs commit 1 .* expired"):
        make_reader(folder, since_version=0)
    assert DeltaTable(folder).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(DataReadError, match=r"\.parquet, which commit 2 appended .* VACUUM"):
        make_reader(folder, since_version=1)


def test_tables_that_spark_wrote(shared_data):
    for name, since in (("data-reader-timestamp_ntz-id-mode", 0), ("v2-checkpoint-parquet", 1)):
        folder = shared_data / "delta" / name / "delta"  # Each was empty until then.
        assert stored(folder, since_version=since) == stored(folder)
    for name, operation in (("basic-with-inserts-merge", "MERGE"), ("log-replay-dv-key-cases", "DELETE")):
        with pytest.raises(ValueError, match=rf"commit 1 .*\({operation}\)"):
            make_reader(shared_data / "delta" / name / "delta", since_version=0)


@pytest.mark.parametrize(
    ("operation", "change"),
    [
        ("overwrite", lambda table: table.delete("id = 1")),
        ("delete", lambda table: table.overwrite(rows([1]))),
        ("delete", lambda table: delete_positions(table, lambda _: [0])),
    ],
)
def test_an_iceberg_snapshot_that_changes_rows(table, operation, change):
    change(table)
    ids = snapshots(table)
    table.append(rows([50]))
    with pytest.raises(ValueError, match=rf"commit {ids[4]} .*\({operation}\).*table_version={ids[3]}"):
        make_reader(table, since_version=ids[0])
    assert ids_in(table, since_version=ids[-1]) == [50]


def test_iceberg_scans_columns_and_partitions(table):
    ids = snapshots(table)
    write_files(table, [30], Operation.OVERWRITE)  # as some writers' MERGE that only inserts
    with table.update_spec() as update:
        update.add_identity("k")
    with table.transaction() as transaction:
        transaction.set_properties({"commit.manifest-merge.enabled": "true"})
        transaction.set_properties({"commit.manifest.min-count-to-merge": "1"})
    table.append(rows([31]))
    table.append(rows([32]))
    with table.update_schema() as update:
        update.rename_column("k", "kind").add_column("x", LongType())
    expected = [{"id": i, "kind": str(i % 2), "x": None} for i in range(20, 33)]
    assert in_any_order(stored(table.metadata_location, since_version=ids[1])) == in_any_order(expected)
    assert ids_in(table, since_version=snapshots(table)[-2]) == [32]
    with make_reader(table.scan("id < 23", selected_fields=("id",)), since_version=ids[1]) as reader:
        assert reader.dataset.read().to_pydict() == {"id": [20, 21, 22]}
        assert_exact_epochs(reader, "id", reader)


def test_iceberg_history_that_is_gone(table):
    ids = snapshots(table)
    (task,) = table.scan("id = 10", snapshot_id=ids[1]).plan_files()
    Path(task.file.file_path.removeprefix("file://")).unlink()
    with pytest.raises(DataReadError, match=f"which commit {ids[1]} appended"):
        make_reader(table, since_version=ids[0])
    with pytest.raises(ValueError, match=r"since_version=5 .* is unknown, or has expired"):
        make_reader(table, since_version=5)
    table.maintenance.expire_snapshots().by_id(ids[1]).commit()
    with pytest.raises(ValueError, match="the snapshots between them have expired"):
        make_reader(table, since_version=ids[0])
    table.manage_snapshots().rollback_to_snapshot(ids[2]).commit()
    table.append(rows([50]))
    assert ids_in(table, since_version=ids[2]) == [50]
    with pytest.raises(ValueError, match="is no ancestor"):
        make_reader(table, since_version=ids[3])
