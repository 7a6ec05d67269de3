"""A struct's member in `schema_fields`."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from petastorm_repeat import make_batch_reader, make_reader
from petastorm_repeat.errors import DataReadError
from tests.support.reading import assert_validator_agrees
from tests.support.stores import write

CTX = [
    {"tags": [("k", 1)], "page": "home", "hour": 9, "geo": {"city": "Oslo", "ids": [1, 2]}},
    None,
    {"tags": [], "page": "cart", "hour": 9, "geo": None},
]
GEO = pa.struct({"city": pa.string(), "ids": pa.list_(pa.int64())})
KIND = pa.struct(
    {"tags": pa.map_(pa.string(), pa.int64()), "page": pa.string(), "hour": pa.int32(), "geo": GEO}
)
TABLE = pa.table({"id": [0, 1, 2], "ctx": pa.array(CTX, KIND)})


def columns(location, fields, **options):
    with make_reader(location, fields, shuffle_row_groups=False, **options) as reader:
        found = [row._asdict() for row in reader]
    return {name: [np.asarray(row[name]).tolist() for row in found] for name in found[0]}


def damage(path, leaf):
    metadata = pq.read_metadata(path).row_group(0)
    (chunk,) = (c for c in map(metadata.column, range(metadata.num_columns)) if c.path_in_schema == leaf)
    with open(path, "r+b") as file:
        file.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
        file.write(b"\xff" * chunk.total_compressed_size)


@pytest.mark.both
def test_members_at_any_depth_and_nothing_else_is_read(tmp_path):
    pq.write_table(TABLE, path := tmp_path / "f.parquet")
    assert columns(path, ["ctx.page", "ctx"])["ctx.page"] == ["home", None, "cart"]
    damage(path, "ctx.page")
    assert list(columns(path, iter(["ctx.geo.ids", "ctx.hour", "id", "ctx.geo.city"])).items()) == [
        ("id", [0, 1, 2]),
        ("ctx.hour", [9, None, 9]),
        ("ctx.geo.city", ["Oslo", None, None]),
        ("ctx.geo.ids", [[1, 2], None, None]),
    ]
    with pytest.raises(DataReadError):
        columns(path, ["ctx"])


@pytest.mark.both
def test_files_that_lack_the_member_or_the_struct(tmp_path):
    pq.write_table(TABLE, tmp_path / "a.parquet")
    write(tmp_path / "b.parquet", {"id": [3], "ctx": [{"page": "x"}]})
    write(tmp_path / "c.parquet", {"id": [4]})
    write(tmp_path / "d.parquet", {"id": [5], "ctx": [{"hour": 2**40, "page": "y"}]})
    assert columns(tmp_path, ["ctx.hour"]) == {"ctx.hour": [9, None, 9, None, None, 2**40]}
    assert columns(tmp_path, ["ctx.hour"], filters=[("id", ">", 3)]) == {"ctx.hour": [None, 2**40]}


@pytest.mark.parametrize("column", ["ctx.hour", "ctx_hour"])
def test_a_column_wins(tmp_path, column):
    pq.write_table(TABLE.append_column(column, pa.array([5, 6, 7])), tmp_path / "f.parquet")
    assert columns(tmp_path, ["ctx.hour"]) == {column: [5, 6, 7]}
    assert list(columns(tmp_path, ["ctx.*"])) == ["ctx", column]


def test_a_member_is_a_column_to_the_other_options(tmp_path):
    pq.write_table(TABLE, tmp_path / "f.parquet", row_group_size=2)
    grouped = columns(tmp_path, ["id", "ctx.hour"], group_by="ctx.hour", fill_nulls={int: -1})
    assert grouped == {"id": [[0, 2], [1]], "ctx.hour": [9, -1]}
    with (
        make_batch_reader(
            tmp_path,
            ["id", "ctx.hour", "ctx.geo.ids"],
            batch_size=3,
            shuffle_row_groups=False,
            fill_nulls={"ctx.hour": 0, list: []},
            ragged_fields=["ctx.geo.ids"],
            stack_fields={"dense": ["ctx.hour", "id"]},
        ) as reader,
        pickle.loads(pickle.dumps(reader)) as copy,
    ):
        batch = next(copy)._asdict()
    assert batch["dense"].tolist() == [[9, 0], [0, 1], [9, 2]]
    assert [list(ids) for ids in batch["ctx.geo.ids"]] == [[1, 2], [], []]


def test_the_validator_knows_members(tmp_path):
    pq.write_table(TABLE, tmp_path / "f.parquet", row_group_size=2)
    fields = ["id", "ctx.hour", "ctx.page"]
    assert_validator_agrees(tmp_path, "ctx.page", schema_fields=fields, fill_nulls={str: ""})
    assert_validator_agrees(tmp_path, "id", schema_fields=fields, group_by="ctx.hour")
    assert_validator_agrees(
        tmp_path, "id", schema_fields=fields, group_by="ctx.hour", fill_nulls={"ctx.h.*": np.nan}
    )


def test_a_fill_of_the_struct_would_not_reach_its_member(tmp_path):
    with pytest.raises(ValueError, match=r"Name 'ctx\.hour' there"):
        make_reader(
            write(tmp_path / "f", {"ctx": [{"hour": 9}]}), ["ctx.hour"], fill_nulls={"ctx": {"hour": -1}}
        )


def test_a_cache_tells_members_from_their_struct(tmp_path):
    path = write(tmp_path / "f", {"ctx": [{"hour": 9}]})
    cache = {"cache_type": "local-disk", "cache_location": tmp_path / "cache", "cache_size_limit": 1 << 20}
    cache["cache_row_size_estimate"] = 8
    assert columns(path, ["ctx"], **cache) == {"ctx": [{"hour": 9}]}
    assert columns(path, ["ctx.hour"], **cache) == {"ctx.hour": [9]}


@pytest.mark.slow
def test_a_delta_table(tmp_path):
    from deltalake import write_deltalake

    write_deltalake(tmp_path, TABLE)
    assert_validator_agrees(tmp_path, "id", schema_fields=["id", "ctx.hour"], group_by="ctx.hour")
    damage(*tmp_path.glob("*.parquet"), "ctx.page")
    found = columns(tmp_path, ["ctx.hour", "ctx.geo.city"])
    assert found == {"ctx.hour": [9, None, 9], "ctx.geo.city": ["Oslo", None, None]}


@pytest.mark.slow
def test_an_iceberg_table_with_renamed_and_added_members(tmp_path):
    from pyiceberg.types import LongType

    from tests.support.iceberg import new_table

    data = pa.table({"ctx": [{"a": 1, "page": "home", "hour": 9}, None]})
    table = new_table(tmp_path, data.schema)
    table.append(data)
    with table.update_schema() as update:
        update.rename_column("ctx.hour", "time").add_column(("ctx", "added"), LongType())
    damage(*tmp_path.rglob("*.parquet"), "ctx.page")
    assert columns(table, ["ctx.time", "ctx.added"]) == {"ctx.time": [9, None], "ctx.added": [None, None]}
