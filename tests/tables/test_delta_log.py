"""What the Delta protocol allows in a log, and what writers leave there."""

import datetime
import json
import os
import shutil
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from petastorm_repeat import make_reader
from petastorm_repeat.errors import DataReadError
from petastorm_repeat.validation import assert_exact_epochs
from tests.support import delta
from tests.support.reading import values_in
from tests.support.stores import write
from tests.support.tables import ids_in, stored

UTC = datetime.timezone.utc
IDS = pa.schema({"id": pa.int64()})


def table_of(folder, files=1, rows=4):
    paths = [write(folder / f"{n:04}", {"id": range(n * rows, (n + 1) * rows)}) for n in range(files)]
    delta.convert(folder, IDS, paths)
    return folder


def add_again(folder, **changes):
    (add,) = delta.live_files(folder).values()
    delta.commit(folder, {"remove": add}, {"add": add | changes})


def assert_is_beyond_deltalake(reader, why):
    with pytest.raises(ValueError, match=f"it has {why}. Pass the expected keys"):
        reader.dataset.listing.origin.open()
    assert_exact_epochs(reader, "id", reader)


def test_a_thousand_files_with_a_vector_each(tmp_path):
    delta.delete_by_vectors(table_of(tmp_path, 1000, 2), lambda _: [1])
    with make_reader(tmp_path) as reader:
        assert reader.num_rows == 1000
        assert_is_beyond_deltalake(reader, "over 256 deletion vectors")


@pytest.mark.parametrize("storage", [{"storage": "i"}, {"storage": "p", "prefix": "a b"}, {"prefix": "ab"}])
@pytest.mark.parametrize("positions", [[0, 3], [1, 2, 3]])
def test_each_kind_of_vector(tmp_path, storage, positions):
    delta.delete_by_vectors(table_of(tmp_path), lambda _: positions, **storage)
    assert ids_in(tmp_path) == [i for i in range(4) if i not in positions]
    assert_exact_epochs(make_reader(tmp_path), "id", tmp_path)  # That asks deltalake.


def test_vectors_may_share_a_file(tmp_path):
    adds, shared, actions = delta.live_files(table_of(tmp_path, 3)).values(), b"\1", []
    for position, add in enumerate(adds):
        vector = delta.write_vector(tmp_path, [position], "p")
        own = next(tmp_path.glob("*.bin"))
        vector |= {"pathOrInlineDv": (tmp_path / "all").as_uri(), "offset": len(shared)}
        actions += [{"add": add | {"deletionVector": vector}}, {"remove": add}]
        shared += own.read_bytes()[1:]
        own.unlink()
    (tmp_path / "all").write_bytes(shared)
    delta.commit(tmp_path, *actions)
    assert ids_in(tmp_path) == [i for i in range(12) if i % 5]


def test_every_damage_to_a_vector_is_an_error(tmp_path):
    delta.delete_by_vectors(table_of(tmp_path), lambda _: [1])
    whole = (path := next(tmp_path.glob("*.bin"))).read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :] for at in range(1, len(whole))]
    for damaged in [*flipped, whole[:-1], b""]:
        path.write_bytes(damaged)
        with pytest.raises(DataReadError, match=rf"vector of .*0000, in .*{path.name}, is damaged"):
            make_reader(tmp_path)
    path.unlink()
    with pytest.raises(DataReadError, match=r"deletion_vector_.* is missing. VACUUM"):
        make_reader(tmp_path)


@pytest.mark.parametrize(
    ("positions", "changes", "message"),
    [
        ([4], {}, "deletes rows past the end of"),
        ([2**63], {}, "deletes rows past the end of"),
        ([1], {"cardinality": 2**40}, "deletes rows past the end of"),
        ([1], {"cardinality": 2}, "it deletes 1 rows, but the log says 2"),
        ([1], {"sizeInBytes": 9}, "in the log, is damaged"),
        ([1], {"storageType": "x"}, "unknown storageType 'x'"),
    ],
)
def test_a_vector_that_does_not_fit(tmp_path, positions, changes, message):
    add_again(table_of(tmp_path), deletionVector=delta.write_vector(tmp_path, positions, "i") | changes)
    with pytest.raises(DataReadError, match=message):
        make_reader(tmp_path)


def test_the_vector_of_a_file_that_is_ruled_out_is_not_read(tmp_path):
    write_deltalake(tmp_path, pa.table({"id": [1, 2]}), configuration=delta.VECTORS)
    delta.delete_by_vectors(tmp_path, lambda _: [0])
    write_deltalake(tmp_path, pa.table({"id": [3]}), mode="append")
    next(tmp_path.glob("*.bin")).unlink()
    assert ids_in(tmp_path, filters=[("id", ">", 2)]) == [3]


@pytest.mark.slow
def test_spark_vectors_are_as_in_plain_parquet(tmp_path, spark):
    from pyspark.ml.linalg import Vectors

    rows = [(1, Vectors.dense([1, 2]), [Vectors.dense([5])]), (2, Vectors.sparse(2, {1: 3}), [])]
    frame = spark.createDataFrame(rows, ["id", "features", "inner"])
    frame.coalesce(1).write.parquet(str(tmp_path / "plain"))
    table = shutil.copytree(tmp_path / "plain", tmp_path / "table")
    delta.convert(table, IDS, list(table.glob("*.parquet")))
    delta.change_fields(table, lambda fields: fields.extend(frame.schema.jsonValue()["fields"][1:]))
    options = {"schema_fields": ["id", "features"]}
    assert values_in(table, **options) == values_in(tmp_path / "plain", **options)
    assert values_in(table, **options)["features"] == [[1, 2], [0, 3]]
    assert stored(table).to_pylist() == stored(tmp_path / "plain").to_pylist()
    assert_is_beyond_deltalake(make_reader(table), "a user-defined type")


def test_widened_types(tmp_path):
    day = datetime.date(2020, 1, 2)
    narrow = {
        "id": pa.int8(),
        "f": pa.float32(),
        "n": pa.int32(),
        "d": pa.date32(),
        "l": pa.list_(pa.int16()),
    }
    old = pa.table({"id": [1], "f": [0.1], "n": [7], "d": [day], "l": [[3]]}, pa.schema(narrow))
    delta.convert(tmp_path, old.schema, [write(tmp_path / "a", old)])
    add_again(tmp_path, stats=json.dumps({"minValues": {"f": 0.1}, "maxValues": {"f": 0.1}}))
    delta.require_features(tmp_path, "typeWidening", "timestampNtz")

    def widen(fields):
        for field, kind in zip(fields[:4], ["long", "double", "decimal(12,2)", "timestamp_ntz"], strict=True):
            changes = [{"fromType": field["type"], "toType": kind}]
            field |= {"type": kind, "metadata": {"delta.typeChanges": changes}}
        fields[4]["type"]["elementType"] = "double"

    delta.change_fields(tmp_path, widen)
    (row,) = stored(tmp_path).to_pylist()
    assert row == {
        "id": 1,
        "f": old["f"][0].as_py(),
        "n": Decimal(7),
        "d": datetime.datetime(2020, 1, 2),
        "l": [3],
    }
    assert ids_in(tmp_path, filters=[("f", ">", 0.1)]) == [1]
    assert_is_beyond_deltalake(make_reader(tmp_path), "the feature typeWidening")


def test_an_unknown_type_is_refused_by_name(tmp_path):
    delta.change_fields(table_of(tmp_path), lambda fields: fields[0].update(type="quaternion"))
    with pytest.raises(ValueError, match="lacks: the type 'quaternion'"):
        make_reader(tmp_path)


def test_a_mapping_mode_counts_only_with_its_feature(tmp_path):
    table_of(tmp_path)
    metadata = json.loads(next(tmp_path.glob("_delta_log/*")).read_text().splitlines()[1])["metaData"]
    delta.commit(tmp_path, {"metaData": metadata | {"configuration": {"delta.columnMapping.mode": "name"}}})
    assert ids_in(tmp_path) == ids_in([tmp_path / "0000"]) == [0, 1, 2, 3]
    delta.change_fields(tmp_path, lambda fields: fields[0].update(delta.mapped_field("id", "long", 1)))
    with pytest.raises(DataReadError, match="maps its columns, but lacks the feature columnMapping"):
        make_reader(tmp_path)


def test_partitions_of_every_type(tmp_path):
    values = {"text": "a b%/é", "data": b"\0a\xff", "day": datetime.date(1, 2, 3), "flag": True, "x": -1.5}
    values |= {"amount": Decimal("1.50"), "local": datetime.datetime(2020, 1, 2, 3, 4, 5, 6)}
    values["time"] = values["local"].replace(tzinfo=UTC)
    rows = pa.Table.from_pylist([{"id": 1, **values}, {"id": 2}])
    write_deltalake(tmp_path, rows, partition_by=list(values))
    assert stored(tmp_path).sort_by("id").to_pylist() == rows.to_pylist()


@pytest.mark.parametrize("since", [0, 2])
def test_a_time_is_compared_with_the_commits_own_times(tmp_path, since):
    def day(number):
        return datetime.datetime(2020, 1, number, tzinfo=UTC)

    table_of(tmp_path)
    for _ in range(4):
        delta.commit(tmp_path)
    for version, path in enumerate(sorted(tmp_path.glob("_delta_log/*"))):
        time = day(2 + 2 * version).timestamp()
        if version >= since:  # The file's own time is now, as after a copy.
            path.write_text(
                f'{{"commitInfo": {{"inCommitTimestamp": {time * 1000:.0f}}}}}\n{path.read_text()}'
            )
        else:
            os.utime(path, (time, time))
    found = [make_reader(tmp_path, table_version=day(number)).table_version for number in range(2, 13)]
    assert found == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 4]
    with pytest.raises(ValueError, match="before the oldest version"):
        make_reader(tmp_path, table_version=day(1))


@pytest.mark.parametrize(
    ("value", "bound"),
    [
        # Paris was 9 minutes and 21 seconds ahead, and Monrovia 44 minutes and 30 seconds behind.
        (datetime.datetime(1905, 1, 1, tzinfo=UTC), "1905-01-01T00:09:21.000+00:09"),
        (datetime.datetime(1971, 1, 1, 1, tzinfo=UTC), "1971-01-01T00:15:30.000-00:44"),
        (datetime.date(1500, 1, 1), "1500-01-10"),
        ("a" * 32 + "\U0001f600", "a" * 32 + "\ufffd"),
        (float("inf"), None),
        (float("inf"), "Infinity"),
        (2**60 + 1, float(2**60)),
    ],
)
def test_a_bound_is_trusted_only_as_far_as_it_is_right(tmp_path, value, bound):
    rows = pa.table({"id": [1], "x": [value]})
    delta.convert(tmp_path, rows.schema, [write(tmp_path / "a", rows)])
    least = bound[:32] if isinstance(value, str) else bound
    add_again(tmp_path, stats=json.dumps({"minValues": {"x": least}, "maxValues": {"x": bound}}))
    assert ids_in(tmp_path, filters=[("x", "=", value)]) == [1]


@pytest.mark.parametrize("name", ["a%20b", "a b", "a%2", "a#b+é"])
def test_any_name_of_a_folder_or_a_file(tmp_path, name):
    table = table_of(tmp_path / name)
    (tmp_path / "a b").mkdir(exist_ok=True)
    moved = (table / "0000").rename(table / name)
    escaped = moved.as_uri().removeprefix("file://")
    last = escaped.rpartition("/")[2]
    for path in (last, f"./{last}", f"../{last}/{last}", escaped, f"file:{escaped}", f"file://{escaped}"):
        add_again(table, path=path)
        assert ids_in(table) == [0, 1, 2, 3]


def test_a_file_on_another_store_is_an_error(tmp_path):
    add_again(table_of(tmp_path), path="elsewhere://bucket/0000")
    with pytest.raises(DataReadError, match="has a file on another store, elsewhere://bucket/0000"):
        make_reader(tmp_path)


@pytest.fixture
def checkpoint(tmp_path):
    """Of version 2, whose files hold the ids 1 and 2. Version 3 adds the 3."""
    for i in range(4):
        write_deltalake(tmp_path, pa.table({"id": [i]}), mode="overwrite" if i < 2 else "append")
    DeltaTable(tmp_path, 2).create_checkpoint()
    (path,) = tmp_path.glob("_delta_log/*.parquet")
    rows = pq.read_table(path)
    path.unlink()
    return rows, lambda ending: path.with_name(f"{2:020}.checkpoint.{ending}")


def forget_early_commits(folder):
    for version in range(3):
        (folder / "_delta_log" / f"{version:020}.json").unlink()


def test_a_checkpoint_in_parts_counts_only_when_it_is_whole(tmp_path, checkpoint):
    rows, named = checkpoint
    named("parquet").touch()
    pq.write_table(rows[:2], named(f"{1:010}.{2:010}.parquet"))
    assert ids_in(tmp_path) == [1, 2, 3]
    forget_early_commits(tmp_path)
    with pytest.raises(DataReadError, match="its log lacks the commit 0"):
        make_reader(tmp_path)
    pq.write_table(rows[2:], named(f"{2:010}.{2:010}.parquet"))
    assert ids_in(tmp_path) == [1, 2, 3]


def test_a_checkpoint_in_json_with_a_sidecar_and_parsed_statistics(tmp_path, checkpoint):
    rows, named = checkpoint
    adds = [add for add in rows["add"].to_pylist() if add]
    for add in adds:
        add["stats_parsed"] = json.loads(add.pop("stats"))
        del add["partitionValues"], add["tags"]
    sidecar = write(tmp_path / "_delta_log" / "_sidecars" / "a b.parquet", {"add": adds})
    actions = [{name: rows[name].drop_null()[0].as_py()} for name in ("protocol", "metaData")]
    actions.append({"sidecar": {"path": "a%20b.parquet"}})
    named("80a083e8-7026-4e79-81be-64bd76c43a11.json").write_text("\n".join(map(json.dumps, actions)))
    forget_early_commits(tmp_path)
    assert ids_in(tmp_path) == [1, 2, 3]
    (tmp_path / next(add["path"] for add in adds if add["stats_parsed"]["minValues"]["id"] == 1)).unlink()
    assert ids_in(tmp_path, filters=[("id", ">", 1)]) == [2, 3]
    sidecar.unlink()
    with pytest.raises(DataReadError, match=r"a b.parquet is missing"):
        make_reader(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"add": {"path": "x"', r"01.json is damaged \(JSONDecodeError"),
        ('{"add": {"path": "x"}}', r"01.json is damaged \(KeyError: 'size'"),
        ("[]", r"01.json is damaged"),
        ('{"metaData": {"schemaString": "{}"}}', "Cannot open version 1.*KeyError: 'fields'"),
        ('{"add": {"path": "./0000", "size": 1, "modificationTime": 0}}', "it lists .*0000 2 times"),
    ],
)
def test_a_damaged_commit(tmp_path, text, message):
    (table_of(tmp_path) / "_delta_log" / f"{1:020}.json").write_text(text)
    with pytest.raises(DataReadError, match=message):
        make_reader(tmp_path)
    assert ids_in(tmp_path, table_version=0) == [0, 1, 2, 3]


def test_a_file_that_is_replaced_by_one_of_the_same_size(tmp_path):
    path = write(tmp_path / "a", {"id": [1, 2]}, compression="none")
    delta.convert(tmp_path, IDS, [path])
    os.utime(path, (0, 0))
    with make_reader(tmp_path) as reader:
        size = path.stat().st_size
        assert write(path, {"id": [3, 4]}, compression="none").stat().st_size == size
        with pytest.raises(DataReadError, match="a was rewritten after this version"):
            list(reader)


def test_every_file_of_a_list_is_checked(tmp_path):
    plain, table = write(tmp_path / "plain" / "a", {"id": [99]}), table_of(tmp_path / "table", 3)
    delta.delete_by_vectors(table, lambda add: [0] * (add["path"] == "0001"))
    delta.commit(table, {"remove": delta.live_files(table)["0002"]})
    assert ids_in([plain, table / "0000"]) == [0, 1, 2, 3, 99]
    for name, message in {"0001": "It deletes 1 of the rows in 0001", "0002": "0002 is no part of"}.items():
        with pytest.raises(ValueError, match=f"lie in the Delta Lake table .*{message}"):
            make_reader([plain, table / name, write(tmp_path / "plain" / "b", {"id": [100]})])
    assert ids_in([write(table / "_change_data" / "a", {"id": [5]})]) == [5]
    (table / "_delta_log" / f"{0:020}.json").unlink()
    with pytest.raises(ValueError, match=r"Its log.*cannot be read.*lacks the commit 0"):
        make_reader([table / "0000"])


def test_a_link_into_a_table_is_checked(tmp_path):
    write_deltalake(
        table := tmp_path / "table", pa.table({"id": [0, 1], "p": ["a", "a"]}), partition_by=["p"]
    )
    for name in ("folders", "files"):
        (tmp_path / name).mkdir()
    for link in ("train", "folders/p=a"):
        (tmp_path / link).symlink_to(table / "p=a")
    (tmp_path / "files" / "a").symlink_to(next(table.glob("p=a/*")))
    locations = [f"{tmp_path}/{name}" for name in ("train", "train/*.parquet", "folders", "files")]
    assert [ids_in(each) for each in locations] == [[0, 1]] * 4
    DeltaTable(table).delete("id = 0")
    for location in locations:
        with pytest.raises(ValueError, match="is no part of its latest version"):
            make_reader(location)


@pytest.mark.parametrize(
    ("name", "values", "wanted"),
    [("t", ["", "a"], None), ("t", [b"\0", b"a"], b"\0"), ("a%20b", ["x", "a"], "x")],
)
def test_the_validator_passes_what_deltalake_misreads(tmp_path, name, values, wanted):
    write_deltalake(tmp_path / "new", pa.table({"id": [0, 1], "p": values}), partition_by=["p"])
    with make_reader((tmp_path / "new").rename(tmp_path / name), filters=[("p", "in", [wanted])]) as reader:
        assert [row.id for row in reader] == [0]
        assert_exact_epochs(reader, "id", reader, epochs=1)
