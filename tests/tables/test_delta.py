import datetime
import json
import multiprocessing
import os
import pickle
import sys
from decimal import Decimal
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader, write_dataset
from petastorm_repeat._sources.parquet import source
from petastorm_repeat.errors import DataReadError
from petastorm_repeat.ngram import NGram
from petastorm_repeat.predicates import in_lambda, in_set
from petastorm_repeat.spark import make_spark_converter
from petastorm_repeat.unischema import Unischema, UnischemaField
from tests.support import delta
from tests.support.resuming import through_json
from tests.support.tables import ids_in, stored, through_shards_and_a_resume

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
# The first and last rows of groups, a whole group, and one that keeps a single row.
DELETED = [0, 9, 10, *range(20, 30), *range(31, 40), 55]
LIVE = [i for i in range(60) if i not in DELETED]
UTC = datetime.timezone.utc


def write_table(folder):
    """Version 0 has the ids 0 to 59, in groups of 10. Version 1 has those in LIVE."""
    folder.mkdir()
    rows = pa.table({"id": range(60), "text": [f"row {i}" for i in range(60)]})
    pq.write_table(rows, folder / "part.parquet", 10)
    delta.convert(folder, rows.schema, [folder / "part.parquet"])
    delta.delete_by_vectors(folder, lambda _: DELETED)
    return folder


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "a table")


@pytest.fixture(params=["whole groups", "in pieces"])
def any_groups(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(source, "LARGE_GROUP_BYTES", 100)
        monkeypatch.setattr(source, "PIECE_BYTES", 100)


@pytest.mark.usefixtures("any_groups")
@pytest.mark.parametrize(
    ("options", "keeps"),
    [
        ({}, lambda i: True),
        ({"shuffle_row_drop_partitions": 3}, lambda i: True),
        ({"virtual_shards": 4, "shuffle_buffer_size": 8}, lambda i: True),
        ({"virtual_shards": 4, "filters": [("id", ">", 12)]}, lambda i: i > 12),
        ({"filters": [("id", "<", 45)]}, lambda i: i < 45),
        ({"predicate": in_lambda(["id"], lambda i: i % 2 == 1)}, lambda i: i % 2 == 1),
        ({"predicate": in_set({0, 1, 55, 56}, "id")}, lambda i: i in (1, 56)),
    ],
)
def test_row_ids_count_live_rows(table, options, keeps):
    with make_reader(table, row_id_field="row", **options) as reader:
        rows = sorted((row.row, row.id, row.text) for row in reader)
    assert rows == [(row, i, f"row {i}") for row, i in enumerate(LIVE) if keeps(i)]


@pytest.mark.usefixtures("any_groups")
def test_shards_and_a_resume_with_no_stored_column(table):
    rows = through_shards_and_a_resume(table, 3, 5, row_id_field="row", schema_fields=["row"])
    assert sorted(row["row"] for row in rows) == list(range(len(LIVE)))


def test_an_ngram_does_not_see_deleted_rows(table):
    with make_reader(table, NGram({0: ["id"], 1: ["id"]}, 1, "id", span_row_groups=True)) as reader:
        starts = sorted(window[0].id for window in reader)
    assert starts == [i for i in LIVE if i + 1 in LIVE]


def test_an_error_names_the_stored_row(table):
    def fail(row):
        assert row["id"] != 57
        return row

    with pytest.raises(AssertionError) as caught:
        ids_in(table, transform_spec=TransformSpec(fail))
    assert "row 7 of row group 5" in caught.value.__notes__[0]


def test_versions_share_a_cache_only_where_their_rows_agree(table, tmp_path, groups_read):
    cache = {"cache_type": "local-disk", "cache_location": tmp_path / "cache", "cache_size_limit": 10**7}
    cache["cache_extra_settings"] = {"cleanup": False}
    assert ids_in(table, table_version=0, **cache) == list(range(60))
    groups_read.clear()
    assert ids_in(table, **cache) == LIVE
    assert sorted(group for group, _ in groups_read) == [0, 1, 3, 5]


def test_a_reader_stays_on_its_version_and_a_state_names_it(table):
    handle = DeltaTable(table)
    with make_reader(handle, seed=0) as reader:
        head, state = [row.id for row in islice(reader, 7)], through_json(reader.state_dict())
        write_deltalake(handle, pa.table({"id": [99], "text": ["new"]}), mode="overwrite")
        copy, rest = pickle.loads(pickle.dumps(reader)), [row.id for row in reader]
        assert sorted(head + rest) == LIVE and reader.table_version == 1
        assert sorted(row.id for row in copy.epoch(0)) == LIVE
    with pytest.raises(ValueError, match=r"at version 2\. Open it with table_version=1,"):
        make_reader(table, seed=0).load_state_dict(state)
    with make_reader(handle, seed=0, table_version=1) as reader:
        reader.load_state_dict(state)
        assert [row.id for row in reader] == rest
    assert handle.version() == 2


def test_a_checkpoint_of_the_log_keeps_the_order(tmp_path):
    for i in range(5):
        write_deltalake(tmp_path, pa.table({"id": [i]}), mode="append")
    before = stored(tmp_path)
    DeltaTable(tmp_path).create_checkpoint()
    assert stored(tmp_path) == before and len(before) == 5


def test_a_time_chooses_a_version(table):
    for day, path in enumerate(sorted((table / "_delta_log").iterdir()), 1):
        os.utime(path, (datetime.datetime(2020, 1, 2 * day, tzinfo=UTC).timestamp(),) * 2)
    assert make_reader(table, table_version=datetime.datetime(2020, 1, 3)).table_version == 0
    assert make_reader(table, table_version=datetime.datetime(2020, 1, 4, tzinfo=UTC)).table_version == 1
    with pytest.raises(ValueError, match="before the oldest version"):
        make_reader(table, table_version=datetime.datetime(2020, 1, 1))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"table_version": 7}, DataReadError, "Cannot open version 7 of the Delta table.*from 0 to 1[.]"),
        ({"table_version": -1}, DataReadError, "Cannot open version -1.*from 0 to 1[.]"),
        ({"table_version": "1"}, ValueError, "table_version must be an integer"),
        ({"split": "train"}, ValueError, "A table has no splits"),
        ({"filters": [("absent", "=", 1)]}, ValueError, "does not have"),
        ({"filters": [("id", "=", "one")]}, ValueError, "'id'"),
    ],
)
def test_bad_arguments(table, options, error, message):
    with pytest.raises(error, match=message):
        make_reader(table, **options)


def test_a_vacuumed_file_is_a_clear_error(table):
    reader = make_reader(table)
    (table / "part.parquet").unlink()
    for read in (lambda: list(reader), lambda: make_reader(table)):
        with pytest.raises(DataReadError, match=r"part.parquet was removed after this version.*VACUUM"):
            read()


def test_a_version_whose_log_has_expired_is_a_clear_error(table):
    DeltaTable(table).create_checkpoint()
    (table / "_delta_log" / f"{0:020}.json").unlink()
    assert ids_in(table) == LIVE
    with pytest.raises(DataReadError, match=r"Cannot open version 0 .*Open a later table_version"):
        make_reader(table, table_version=0)


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ("teleport", "needs what this reader lacks.*teleport"),
        ("variantShredding-preview", "needs what this reader lacks.*variantShredding-preview"),
        ("catalogManaged", "has the feature catalogManaged: only its catalog"),
        ("catalogOwned-preview", "has the feature catalogOwned-preview: only its catalog"),
    ],
)
def test_a_feature_that_cannot_be_read_is_refused_by_name(table, feature, message):
    delta.require_features(table, "deletionVectors", "variantType", feature)
    with pytest.raises(ValueError, match=message):
        make_reader(table)


@pytest.mark.skipif(not delta.writes_mapped_columns(), reason="this deltalake cannot write the table")
@pytest.mark.parametrize("mode", ["name", "id"])
def test_mapped_columns_follow_renames_and_drops_at_any_depth(tmp_path, mode):
    rows = pa.table({"id": [1, 2], "a": [10, 20], "b": [5, 6], "s": [[{"x": 1, "y": 2}, None], None]})
    write_deltalake(tmp_path, rows, configuration={"delta.columnMapping.mode": mode})

    def change(fields):
        _, a, b, s = fields
        a["name"], b["name"] = "b", "a"
        members = s["type"]["elementType"]["fields"]
        members[:] = [delta.mapped_field("x", "long", 100), members[1] | {"name": "z"}]
        if mode == "id":
            a["metadata"]["delta.columnMapping.physicalName"] = "another"

    delta.change_fields(tmp_path, change)
    expected = {"id": [1, 2], "b": [10, 20], "a": [5, 6], "s": [[{"x": None, "z": 2}, None], None]}
    assert stored(tmp_path).to_pydict() == expected
    assert ids_in(tmp_path, filters=[("b", ">", 15)]) == [2]
    assert stored(tmp_path, table_version=0).to_pydict() == rows.to_pydict()


def test_files_take_the_tables_spelling_and_types(tmp_path):
    far = datetime.datetime(9999, 1, 1, tzinfo=UTC)
    rows = pa.table({"ID": pa.array([1], pa.int32()), "time": [far], "dropped": [0]})
    pq.write_table(rows, tmp_path / "a", use_deprecated_int96_timestamps=True, store_schema=False)
    schema = pa.schema({"id": pa.int64(), "time": pa.timestamp("us", "UTC"), "new": pa.list_(pa.int8())})
    delta.convert(tmp_path, schema, [tmp_path / "a"])
    found = stored(tmp_path)
    assert found.to_pydict() == {"id": [1], "time": [far], "new": [None]} and found["id"].type == pa.int64()


def test_a_file_may_lie_outside_the_table(table, tmp_path):
    (add,) = delta.live_files(table).values()
    moved = (table / "part.parquet").rename(tmp_path / "else where.parquet")
    delta.commit(table, {"remove": add}, {"add": add | {"path": moved.as_uri()}})
    assert ids_in(table) == LIVE


@pytest.mark.parametrize(
    "options",
    [
        {"filters": [("day", "=", datetime.date(2020, 1, 2))]},
        {"filters": [("id", ">=", 2), ("id", "<", 3)]},
        {"filters": [("text", "in", ["2"])]},
        {"predicate": in_lambda(["day"], lambda day: str(day).startswith("2020-01-02"))},
    ],
)
def test_files_that_the_log_rules_out_are_not_opened(tmp_path, options):
    days = [datetime.date(2020, 1, i) for i in (1, 2, 3)]
    rows = pa.table({"id": [1, 2, 3], "text": ["1", "2", "3"], "day": days})
    write_deltalake(tmp_path, rows, partition_by=["day"], configuration={"delta.columnMapping.mode": "name"})
    for path, add in delta.live_files(tmp_path).items():
        if "2020-01-02" not in add["partitionValues"].values():
            (tmp_path / path).unlink()
    assert make_reader(tmp_path, **options).num_rows == 1
    assert ids_in(tmp_path, **options) == [2]


def test_rounded_statistics_lose_no_row(tmp_path):
    time, amount = datetime.datetime(2020, 1, 1, 0, 0, 0, 999, UTC), Decimal("10000000000000000.01")
    rows = {"id": [1, 2], "time": [time] * 2, "text": ["abc"] * 2, "amount": [amount] * 2}
    write_deltalake(tmp_path, pa.table(rows | {"x": [float("nan"), 1], "maybe": [None, 1]}))
    (add,) = delta.live_files(tmp_path).values()
    bounds = {"time": "2020-01-01T00:00:00.000Z", "text": "ab", "amount": 1e16, "x": 1, "maybe": 1}
    stats = json.loads(add["stats"]) | {"minValues": bounds, "maxValues": bounds}
    delta.commit(tmp_path, {"add": add | {"stats": json.dumps(stats)}})
    for name in ("time", "text", "amount"):
        assert ids_in(tmp_path, filters=[(name, "=", rows[name][0])]) == [1, 2]
    assert ids_in(tmp_path, filters=[("x", "!=", 1)]) == [1]
    assert ids_in(tmp_path, filters=[("maybe", "in", [None])]) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("location", [str, DeltaTable])
def test_a_converter_is_pinned_and_can_be_sent(table, location):
    converter = pickle.loads(pickle.dumps(make_spark_converter(location(table))))
    DeltaTable(table).delete("id < 50")
    converter.delete()
    with converter.make_torch_dataloader(num_epochs=1, data_loader_fn=lambda reader, **_: reader) as reader:
        assert sorted(i for batch in reader for i in batch.id) == LIVE and len(converter) == len(LIVE)


def test_only_the_whole_table_is_read_and_none_is_written_to(tmp_path):
    write_deltalake(tmp_path / "t", pa.table({"id": [1], "k": [1]}), partition_by=["k"])
    schema = Unischema("Ids", [UnischemaField("id", int, ())])
    for call in (make_batch_reader, lambda url: write_dataset(url / "t", schema, [{"id": 1}])):
        with pytest.raises(ValueError, match="is a table in Delta Lake format"):
            call(tmp_path)
    assert ids_in(DeltaTable(tmp_path / "t").file_uris()) == [1]
    with pytest.raises(ValueError, match="needs a Delta or Iceberg table"):
        make_reader(DeltaTable(tmp_path / "t").file_uris(), table_version=0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_and_opens(table):
    reader = make_reader(table)

    def child():
        assert sorted(row.id for row in reader) == LIVE
        assert ids_in(table) == LIVE

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_without_the_extra_the_error_says_what_to_install(table, monkeypatch):
    for library in ("deltalake", "pyroaring", "pyiceberg.conversions"):
        monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, "petastorm_repeat._sources.tables.iceberg", raising=False)
    for url, names in ((table, "deltalake pyroaring"), (table / "v1.metadata.json", "pyiceberg")):
        with pytest.raises(ModuleNotFoundError, match=f"pip install {names}"):
            make_reader(url)
    assert ids_in(table, table_version=0) == list(range(60))  # Only a vector needs a library.


SAMPLE = Path(__file__).parents[1] / "samples" / "v0_2_0" / "table"
SAMPLE_OPTIONS = {"seed": 5, "shuffle_buffer_size": 12}


def test_a_sample_state_is_followed_by_its_rows():
    sample = json.loads(SAMPLE.with_suffix(".json").read_text())
    with make_reader(SAMPLE, table_version=1, **SAMPLE_OPTIONS) as reader:
        reader.load_state_dict(sample["saved"])
        assert [row.id for row in reader] == sample["following"]
    with pytest.raises(ValueError, match="table_version=1"):
        make_reader(SAMPLE, table_version=0, **SAMPLE_OPTIONS).load_state_dict(sample["saved"])


if __name__ == "__main__":  # Records the sample, unless there is one.
    with make_reader(write_table(SAMPLE), **SAMPLE_OPTIONS) as recorded:
        list(islice(recorded, 11))
        values = {"saved": recorded.state_dict(), "following": [int(row.id) for row in recorded]}
    SAMPLE.with_suffix(".json").write_text(json.dumps(values) + "\n")
