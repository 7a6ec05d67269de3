"""Folders, files that differ, and what writers note in a footer."""

import base64
import datetime as dt
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from petastorm_repeat import make_batch_reader, make_reader
from petastorm_repeat._sources.layouts.listing import list_dataset
from petastorm_repeat._validation.reports.inspection import describe_dataset
from petastorm_repeat.errors import DataReadError
from petastorm_repeat.predicates import in_lambda, in_set
from tests.support.column_types import plain
from tests.support.reading import assert_validator_agrees, values_in
from tests.support.stores import manifest_of, write

pytestmark = [pytest.mark.both, pytest.mark.filterwarnings("error::UserWarning")]


def assert_selects(url, name, value, ids):
    for options in ({"filters": [(name, "=", value)]}, {"predicate": in_set({value}, name)}):
        assert values_in(url, schema_fields=["id"], **options)["id"] == ids
        assert_validator_agrees(url, "id", schema_fields=["id"], **options)


@pytest.mark.parametrize("has_statistics", [True, False])
@pytest.mark.parametrize(
    "files",
    [
        {"a": ["a", "b"], "day=b/f": ["b"]},
        {"day=b/f": ["b"], "z": ["a", "b"]},
        {"day=1/f": ["a"], "day=2/f": ["b"]},
        {"day=a/f": ["a"], "day=b/f": ["b", "a", None]},
        {"day=a/f": None, "day=b/f": None, "z": ["b", "a"]},
    ],
)
def test_a_stored_column_beats_a_folders_name(tmp_path, files, has_statistics):
    days = []
    for name, stored in files.items():
        new = stored or [name[4]]
        columns = {"id": range(len(days), len(days) + len(new))} | ({"day": stored} if stored else {})
        write(tmp_path / name, columns, write_statistics=has_statistics)
        days += new
    assert values_in(tmp_path) == {"id": list(range(len(days))), "day": days}
    assert_validator_agrees(tmp_path, ["id", "day"])
    for day in "ab":
        assert_selects(tmp_path, "day", day, [i for i, each in enumerate(days) if each == day])
    nulls = {
        column["name"]: column["nulls"] for column in describe_dataset(list_dataset(tmp_path))["columns"]
    }
    assert nulls == {"id": 0, "day": days.count(None)}


@pytest.mark.parametrize("has_statistics", [True, False])
@pytest.mark.parametrize(
    "values", [["a", "b"], [1, 2], [0.5, 1.5], [dt.date(2020, 1, 1), dt.date(2020, 1, 2)]]
)
def test_folders_that_agree_with_their_files_still_rule_files_out(tmp_path, values, has_statistics):
    for i, value in enumerate(values):
        write(tmp_path / f"k={value}" / "f", {"id": [i], "k": [value]}, write_statistics=has_statistics)
    (tmp_path / f"k={values[1]}" / "unfinished").write_bytes(b"PAR1")
    with make_reader(tmp_path, filters=[("k", "=", values[0])]) as reader:
        assert (reader.num_rows, len(reader.dataset.pieces)) == (1, 1)
        assert [plain(list(row)) for row in reader] == [plain([values[0], 0])]


def test_a_stored_column_that_only_a_file_of_another_partition_has(tmp_path):
    write(tmp_path / "year=1" / "day=a" / "f", {"id": [0]})
    write(tmp_path / "year=2" / "f", {"id": [1], "day": ["a"]})
    assert values_in(tmp_path, filters=[("year", "=", 1), ("day", "=", "a")]) == {
        "year": [1],
        "id": [0],
        "day": ["a"],
    }


@pytest.mark.parametrize(
    "values",
    [
        [False, True],
        [0.5, 1.0],
        ["1", "2"],
        ["1", "NULL"],
        [b"1", b"2"],
        [Decimal("1.50"), Decimal("2.25")],
        [dt.date(2020, 1, 1), dt.date(2020, 1, 2)],
        pd.to_datetime([1, 2]),
        pd.to_datetime([1, 2], unit="s", utc=True).tz_convert("Asia/Tokyo"),
        pd.to_timedelta([1, 2], "s"),
    ],
    ids=lambda values: str(values[1]),
)
def test_partitions_have_the_type_that_pandas_noted(tmp_path, values):
    pd.DataFrame({"id": [0, 1], "k": values}).to_parquet(tmp_path, partition_cols=["k"])
    values = [getattr(value, "asm8", value) for value in values]
    expected = plain(values)
    assert [(type(value), value) for value in values_in(tmp_path)["k"]] == [(type(v), v) for v in expected]
    assert values_in(tmp_path, filters=[("k", "=", values[1])])["id"] == [1]


def test_a_range_index_of_pandas_is_a_column(tmp_path):
    for name, ids in (
        ("a", pd.RangeIndex(10, 15)),
        ("b", pd.RangeIndex(9, 3, -2)),
        ("c", pd.Index([1, 0, 2])),
    ):
        pd.DataFrame({"x": list(ids)}, ids.rename("id")).to_parquet(tmp_path / name, row_group_size=2)
    ids = [10, 11, 12, 13, 14, 9, 7, 5, 1, 0, 2]
    assert values_in(tmp_path) == {"x": ids, "id": ids}
    assert_selects(tmp_path, "id", 13, [13])
    assert_validator_agrees(tmp_path, "id")
    for columns in (["id"], ["x", "id"]):
        assert [table["id"].to_pylist() for table in manifest_of(tmp_path).stream(1, columns, 1)] == [
            [12],
            [13],
        ]


def test_a_stored_column_beats_a_range_index(tmp_path):
    pd.DataFrame({"id": [7, 3]}, pd.RangeIndex(2, name="id")).to_parquet(tmp_path / "f")
    assert values_in(tmp_path) == {"id": [7, 3]}
    assert_validator_agrees(tmp_path, "id")


def test_a_range_index_that_was_cut_up_is_reported(tmp_path):
    frame = pd.DataFrame({"x": [1, 2, 3]}, pd.RangeIndex(5, 8, name="item"))
    write(tmp_path / "f", pa.Table.from_pandas(frame)[1:])
    with pytest.warns(UserWarning, match="'item'.*/f .*index=True"):
        assert values_in(tmp_path) == {"x": [2, 3]}
    assert values_in(tmp_path, schema_fields=["x"]) == {"x": [2, 3]}


def test_periods_are_reported(tmp_path):
    pd.DataFrame({"id": [0], "month": [pd.Period("2020-01")]}).to_parquet(tmp_path / "f")
    with pytest.warns(UserWarning, match="'month' holds pandas Periods.*to_timestamp"):
        assert values_in(tmp_path)["month"] == [600]
    assert values_in(tmp_path, schema_fields=["id"]) == {"id": [0]}


def test_a_column_that_is_not_read_does_not_matter(tmp_path):
    write(tmp_path / "a", pa.table([[0], [1], [2], [3]], names=["id", "v", "twin", "twin"]))
    write(tmp_path / "b", {"id": [1], "v": ["one"]})
    assert values_in(tmp_path, schema_fields=["id"]) == {"id": [0, 1]}
    assert_validator_agrees(tmp_path, "id", schema_fields=["id"])
    for options in (
        {"schema_fields": ["v"]},
        {"schema_fields": ["id"], "filters": [("v", "=", 1)]},
        {"schema_fields": ["id"], "predicate": in_lambda(["v"], bool)},
    ):
        with pytest.raises(DataReadError, match=r"'v' is int64 in \S+/a but string in \S+/b.*schema_fields"):
            make_reader(tmp_path, **options)


@pytest.mark.parametrize("blank", ["a", "c"])
@pytest.mark.parametrize("value", ["text", ["list"], {"part": 1}, True])
def test_a_column_of_nulls_takes_the_other_files_type(tmp_path, blank, value):
    write(tmp_path / blank, {"id": [0, 1], "v": pa.nulls(2, pa.float64())}, row_group_size=1)
    write(tmp_path / "b", {"id": [2], "v": [value]})
    values = values_in(tmp_path)
    assert dict(zip(values["id"], values["v"], strict=True)) == {0: None, 1: None, 2: value}
    if value == "text":
        assert_selects(tmp_path, "v", "text", [2])
        assert_validator_agrees(tmp_path, "v", fill_nulls={"v": "?"})
    write(tmp_path / "d", {"id": [3, 4], "v": [None, 0.5]}, row_group_size=1)
    with pytest.raises(DataReadError, match=r"/b but double in \S+/d"):
        make_reader(tmp_path)


@pytest.mark.parametrize(
    ("texts", "values"),
    [(["1", "NULL"], [1, None]), (["NULL", "a"], ["NULL", "a"]), (["NULL"], ["NULL"])],
)
def test_null_among_integer_folders(tmp_path, texts, values):
    for i, text in enumerate(texts):
        write(tmp_path / f"k={text}" / "f", {"id": [i]})
    assert values_in(tmp_path)["k"] == values


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a": {"ID": [1]}, "b": {"id": [2]}}, "/a has 'ID' and .*/b has 'id'"),
        ({"a": {"s": [[{"X": 1}]]}, "b": {"s": [[{"x": 1}]]}}, "/a has 's.X' and .*/b has 's.x'"),
        ({"K=1/f": {"x": [1]}, "k=2/f": {"x": [1]}}, "has 'K' and .* has 'k'"),
    ],
)
def test_names_that_differ_in_case(tmp_path, files, words):
    for name, columns in files.items():
        write(tmp_path / name, columns | {"other": [0]})
    with pytest.raises(DataReadError, match=words):
        make_reader(tmp_path).stop()
    assert values_in(tmp_path, schema_fields=["other"]) == {"other": [0, 0]}


def test_a_file_may_have_both_spellings(tmp_path):
    write(tmp_path / "a", {"X": [1], "x": [2]})
    write(tmp_path / "b", {"x": [3]})
    assert values_in(tmp_path) == {"X": [1, None], "x": [2, 3]}


def test_a_file_that_is_listed_twice(tmp_path):
    path = write(tmp_path / "data" / "f", {"id": [0]})
    (tmp_path / "link").symlink_to(path)
    (tmp_path / "latest").symlink_to(path.parent)
    for other in (path.parent, f"{path.parent}/*", tmp_path / "latest"):
        assert values_in([path, other]) == values_in([other, path]) == {"id": [0]}
    for other in (path, tmp_path / "link"):
        with pytest.warns(UserWarning, match="data/f is listed 2 times"):
            assert values_in([path, other]) == {"id": [0, 0]}


@pytest.mark.parametrize("unit", ["us", "ms"])
def test_far_int96_dates(tmp_path, unit):
    times = [dt.datetime(9999, 12, 31, 1, 2, 3, 4000), dt.datetime(2020, 1, 1), None]
    columns = {"id": range(3), "until": times, "all": [[time] for time in times]}
    write(tmp_path / "f", columns, use_deprecated_int96_timestamps=True)
    with pytest.raises(DataReadError, match="int96_unit='us'"):
        values_in(tmp_path)
    assert values_in(tmp_path, int96_unit=unit) == plain(columns | {"id": [0, 1, 2]})
    valid = {"int96_unit": unit, "filters": [("until", ">", dt.datetime(3000, 1, 1))]}
    assert values_in(tmp_path, **valid)["id"] == [0]
    assert_validator_agrees(tmp_path, "id", **valid)
    with make_batch_reader(tmp_path, int96_unit=unit) as reader, pickle.loads(pickle.dumps(reader)) as copy:
        assert next(copy).until.dtype == np.dtype(f"M8[{unit}]")


def test_an_int96_that_overflowed_in_spark(shared_data):
    with pytest.raises(DataReadError, match="overflow in its writer"):
        values_in(shared_data / "parquet-testing" / "int96_from_spark.parquet", int96_unit="ms")
    with pytest.raises(ValueError, match="int96_unit must be one of 'ns', 'us', 'ms', but got 's'"):
        make_reader(shared_data, int96_unit="s")


def write_encrypted(path, table, secret):
    from pyarrow.parquet import encryption

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return base64.b64encode(key)

    settings = encryption.EncryptionConfiguration(
        footer_key="footer", column_keys={"column": secret}, plaintext_footer=True
    )
    factory = encryption.CryptoFactory(lambda _: Keys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    pq.write_table(table, path, row_group_size=2, encryption_properties=properties)


def test_plain_columns_beside_encrypted_ones(tmp_path):
    others = {f"c{i}": [0.5] * 3 for i in range(15)}
    table = pa.table(
        {"name": ["a", "b", "c"], "id": [0, 1, 2], "pay": [1, 2, 3], "city": list("xyz"), **others}
    )
    write_encrypted(tmp_path / "f", table, ["name", "pay"])
    assert values_in(tmp_path, schema_fields=["id", "city"]) == {"id": [0, 1, 2], "city": ["x", "y", "z"]}
    assert_selects(tmp_path, "city", "z", [2])
    for options in ({}, {"schema_fields": ["pay"]}, {"schema_fields": ["id"], "filters": [("pay", "=", 1)]}):
        with pytest.raises(DataReadError, match=r"/f: its column '(name|pay)' is encrypted.*schema_fields"):
            make_reader(tmp_path, **options)
    types = [column["type"] for column in describe_dataset(list_dataset(tmp_path))["columns"]]
    assert types[:4] == ["string (encrypted)", "int64", "int64 (encrypted)", "string"]
    metadata = pickle.loads(pickle.dumps(manifest_of(tmp_path).file_metadata(0)))
    assert metadata.num_rows == 3


@pytest.mark.slow
def test_what_spark_writes_in_its_legacy_calendar_and_its_zone(tmp_path, spark):
    session = spark.newSession()
    session.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    session.conf.set("spark.sql.parquet.datetimeRebaseModeInWrite", "LEGACY")
    columns = "date'1000-01-01' born, timestamp'2020-01-01 09:00:00' at, timestamp'9999-12-31 09:00:00' until"
    session.sql(f"select {columns}").write.partitionBy("at").parquet(str(tmp_path / "data"))
    values = values_in(tmp_path / "data", int96_unit="us")
    assert values["born"] == plain([dt.date(1000, 1, 1)])
    assert (values["at"], values["until"]) == (["2020-01-01 09:00:00"], plain([dt.datetime(9999, 12, 31)]))
