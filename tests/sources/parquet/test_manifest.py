"""Row groups: their numbers, types and identity."""

import datetime
import pickle
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from petastorm_repeat._petastorm.parquet_dataset import ParquetDataset
from petastorm_repeat._sources.layouts.listing import list_dataset
from petastorm_repeat._sources.parquet.manifest import load_manifest
from petastorm_repeat._sources.stores.file_bytes import merge_ranges
from petastorm_repeat._sources.stores.retries import in_parallel_if_waiting
from petastorm_repeat.errors import DataReadError
from tests.support.datasets import write_ids
from tests.support.stores import manifest_of, table_of, write

pytestmark = pytest.mark.both


def test_groups_are_numbered_in_storage_order_empty_ones_included(tmp_path):
    manifest = manifest_of(write_ids(tmp_path, [2, 0, 3, 1]))
    assert manifest.group_file.tolist() == [0, 0, 0, 1]
    assert manifest.group_index.tolist() == [0, 1, 2, 0]
    assert manifest.group_rows.tolist() == [2, 0, 3, 1]
    assert [manifest.read(g, ["id"])["id"].to_pylist() for g in range(4)] == [[0, 1], [], [2, 3, 4], [5]]
    assert manifest.describe(2) == f"row group 2 of {tmp_path}/part-00000.parquet"


@pytest.mark.parametrize("columns", [[], ["k"], ["a.b"], ["a"], ["z", "a.b"], ["z", "k", "a", "a.b"]])
def test_just_the_columns_asked_for_in_their_order(tmp_path, columns):
    stored = {"a": [{"b": i, "c": -i} for i in range(7)], "a.b": [0.5] * 7, "z": list(range(7))}
    write(tmp_path / "k=1" / "f", stored)
    manifest = manifest_of(tmp_path)
    pieces = list(manifest.stream(0, columns, 3))
    assert [piece.num_rows for piece in pieces] == [3, 3, 1]
    assert manifest.read(0, columns).num_rows == 7
    for table in (manifest.read(0, columns), pa.concat_tables(pieces)):
        assert list(table.to_pydict().items()) == [(name, stored.get(name, [1] * 7)) for name in columns]


def test_an_unknown_column(tmp_path):
    with pytest.raises(ValueError, match=r"\['di'\].*\['id'\]"):
        manifest_of(write_ids(tmp_path, [1])).read(0, ["di"])


def delivered_types():
    words, texts = pa.dictionary(pa.int32(), pa.string()), ["a", None, "a" * 20]
    lists = [texts, None, []]
    yield pa.array(texts), pa.large_string()
    yield pa.array([b"a", None]), pa.large_binary()
    yield pa.array(texts, words), pa.large_string()
    yield pa.array(lists), pa.large_list(pa.string())
    yield pa.array(lists, pa.list_(words)), pa.large_list(pa.string())
    yield pa.array([{"w": "a"}, None], pa.struct({"w": words})), pa.struct({"w": pa.string()})
    yield pa.array([[("k", "v")], None], pa.map_(pa.string(), words)), pa.map_(pa.string(), pa.string())
    yield pa.array([["a", "b"]], pa.list_(words, 2)), pa.list_(pa.string(), 2)
    if hasattr(pa, "list_view"):
        yield pa.array(texts, pa.string_view()), pa.large_string()
        yield pa.array([b"a", None], pa.binary_view()), pa.large_binary()
        yield pa.array(lists, pa.list_(pa.string_view())), pa.large_list(pa.large_string())


@pytest.mark.parametrize(
    ("stored", "kind"), list(delivered_types()), ids=lambda x: str(getattr(x, "type", ""))
)
def test_delivered_types(tmp_path, stored, kind):
    table = table_of(write(tmp_path / "f", {"c": stored}))
    table.validate(full=True)
    assert table["c"].type == kind
    assert table["c"].to_pylist() == stored.to_pylist()


def test_field_metadata_and_sparks_are_kept(tmp_path):
    spark = {b"org.apache.spark.sql.parquet.row.metadata": b"{}"}
    fields = [
        pa.field("n", pa.int8(), metadata={"unit": "m"}),
        pa.field("s", pa.string(), metadata={"a": "b"}),
    ]
    write(tmp_path / "f", pa.table([[1], ["x"]], schema=pa.schema(fields, {**spark, b"other": b"1"})))
    for field in fields:
        schema = manifest_of(tmp_path).read(0, [field.name]).schema
        assert (schema.metadata, schema.field(0).metadata) == (spark, field.metadata)


def test_files_with_other_column_orders_and_a_gained_column(tmp_path):
    required = pa.schema([pa.field("new", pa.string(), False), ("x", pa.float64()), ("id", pa.int64())])
    write(tmp_path / "a", {"id": [0], "x": [0.5]})
    write(tmp_path / "b", pa.table([["n"], [1.5], [1]], schema=required))
    table = table_of(tmp_path)
    assert list(table.to_pydict().items()) == [("id", [0, 1]), ("x", [0.5, 1.5]), ("new", [None, "n"])]
    assert table.schema.field("new").nullable


NOON = datetime.datetime(2020, 1, 2, 12)


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    ("narrow", "wide", "values"),
    [
        (pa.array([1], pa.int32()), pa.array([2**53 + 1]), [1, 2**53 + 1]),
        (pa.array([255], pa.uint8()), pa.array([-1], pa.int8()), [255, -1]),
        (pa.array([0.5], pa.float32()), pa.array([0.1]), [0.5, 0.1]),
        (pa.array([1]), pa.array([0.5]), [1.0, 0.5]),
        (pa.array([None]), pa.array(["a"]), [None, "a"]),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.large_string()), ["a", "b"]),
        (pa.array([Decimal("10.5")]), pa.array([Decimal("0.125")]), [Decimal("10.5"), Decimal("0.125")]),
        (pa.array([NOON], pa.timestamp("ms")), pa.array([NOON], pa.timestamp("us")), [NOON, NOON]),
        (pa.array([[]]), pa.array([[1, None]]), [[], [1, None]]),
        (pa.array([[1]], pa.list_(pa.int8(), 1)), pa.array([[1, 300]]), [[1], [1, 300]]),
        (pa.array([{"a": 1}]), pa.array([{"b": "x", "a": 2}]), [{"a": 1, "b": None}, {"a": 2, "b": "x"}]),
        (
            pa.array([[{"a": 1}, None]]),
            pa.array([[{"b": 2}]]),
            [[{"a": 1, "b": None}, None], [{"a": None, "b": 2}]],
        ),
    ],
)
def test_widened_types(tmp_path, narrow, wide, values, is_reversed):
    step = -1 if is_reversed else 1
    paths = [write(tmp_path / "narrow", {"c": narrow}), write(tmp_path / "wide", {"c": wide})]
    assert table_of(paths[::step])["c"].to_pylist() == values[::step]


def test_conflicting_files_are_both_named(tmp_path):
    for name, value in (("a", None), ("b", 1), ("c", "one")):
        write(tmp_path / name, {"v": [value]})
    with pytest.raises(DataReadError, match=r"'v' is int64 in \S+/b but string in \S+/c"):
        table_of(tmp_path)


def test_widening_never_rounds(tmp_path):
    write(tmp_path / "a", {"v": [2**53 + 1]})
    write(tmp_path / "b", {"v": [0.5]})
    with pytest.raises(DataReadError, match=r"/a: column 'v' is int64 here and must become double"):
        table_of(tmp_path)


def test_repeated_column_names(tmp_path):
    with pytest.raises(DataReadError, match="several columns named 'a'"):
        table_of(write(tmp_path / "f", pa.table([[1], [2]], names=["a", "a"])))


def test_only_the_chosen_footers_are_read(tmp_path):
    write(tmp_path / "a", {"id": [1]})
    (tmp_path / "b").write_text("never opened")
    listing = list_dataset(tmp_path)
    assert load_manifest(listing, listing.files[:1]).group_rows.tolist() == [1]
    nothing = load_manifest(listing, [])
    assert (nothing.group_rows.tolist(), nothing.arrow_schema.names) == ([], ["id"])


def test_sizes_are_those_in_memory_not_on_disk(tmp_path):
    columns = {"n": np.zeros(10_000), "text": ["x" * 100] * 10_000, "list": [[1, 2, 3]] * 10_000}
    manifest = manifest_of(write(tmp_path / "f", columns))
    assert manifest.group_bytes.tolist() == [10_000 * (8 + 108 + 24)]
    assert manifest.group_bytes[0] == pytest.approx(manifest.read(0, list(columns)).nbytes, rel=0.1)


def test_streaming_holds_little_of_a_large_group(tmp_path):
    values = np.arange(8_000_000)
    options = {"row_group_size": len(values), "compression": "none", "use_dictionary": False}
    manifest = manifest_of(write(tmp_path / "f", {"id": values}, **options))
    before, most, position = pa.total_allocated_bytes(), 0, 0
    for piece in manifest.stream(0, ["id"], 100_000):
        most = max(most, pa.total_allocated_bytes() - before)
        assert np.array_equal(piece["id"], values[position : position + 100_000])
        position += piece.num_rows
    assert position == len(values)
    assert most < values.nbytes / 4


def test_the_fingerprint_follows_the_content_not_the_path(tmp_path):
    write(tmp_path / "one" / "k=1" / "f", {"id": [1, 2]})
    write(tmp_path / "values" / "k=1" / "f", {"id": [1, 3]})
    write(tmp_path / "folder" / "k=2" / "f", {"id": [1, 2]})
    shutil.copytree(tmp_path / "one", tmp_path / "copy")
    one, copy, *others = (manifest_of(tmp_path / n).fingerprint for n in ("one", "copy", "values", "folder"))
    assert one == copy
    assert one not in others


def test_cache_keys_tell_groups_columns_types_and_versions_apart(tmp_path):
    write(tmp_path / "a", {"id": pa.array([1, 2], pa.int32()), "x": [1, 2]}, row_group_size=1)
    manifest = manifest_of(tmp_path)
    keys = [manifest.cache_key(g, columns) for g in (0, 1) for columns in (["id"], ["id", "x"], ["x", "id"])]
    assert manifest_of(tmp_path).cache_key(np.int64(0), ("id",)) == keys[0]
    write(tmp_path / "b", {"id": [1]})
    keys.append(manifest_of(tmp_path).cache_key(0, ["id"]))
    write(tmp_path / "a", {"id": pa.array([3, 4], pa.int32()), "x": [1, 2]}, row_group_size=1)
    keys.append(manifest_of(tmp_path / "a").cache_key(0, ["id"]))
    assert len(set(keys)) == len(keys)


def test_threads_pickles_and_release(tmp_path):
    manifest = manifest_of(write_ids(tmp_path, [5] * 20))
    copy = pickle.loads(pickle.dumps(manifest))
    manifest.release()
    for each in (manifest, copy):
        with ThreadPoolExecutor(8) as pool:
            tables = pool.map(each.read, list(range(20)) * 5, [["id"]] * 100)
        assert pa.concat_tables(tables)["id"].to_pylist() == list(range(100)) * 5


def test_merging_ranges():
    megabyte = 1 << 20
    assert merge_ranges([(50, 60), (0, 10), (10, 20)]) == [(0, 60)]
    for apart in (
        [(0, 10), (2 * megabyte, 3 * megabyte)],
        [(0, 30 * megabyte), (30 * megabyte, 60 * megabyte)],
    ):
        assert merge_ranges(apart) == apart


def test_the_stand_in_for_the_legacy_dataset(tmp_path):
    write(tmp_path / "k=a" / "f", {"id": [0, 1, 2]}, row_group_size=2)
    write(tmp_path / "k=b" / "f", {"id": [3]})
    pq.write_metadata(pa.schema([("id", pa.int64())], {"key": "value"}), tmp_path / "_common_metadata")
    dataset = pickle.loads(pickle.dumps(ParquetDataset(list_dataset(tmp_path))))
    assert dataset.paths == str(tmp_path)
    assert [piece.get_metadata().num_rows for piece in dataset.pieces] == [3, 1]
    assert dataset.schema.to_arrow_schema().names == ["id"]
    assert dataset.partitions.partition_names == {"k"}
    assert dataset.partitions.levels[0].keys == ["a", "b"]
    assert dataset.common_metadata.metadata[b"key"] == b"value"
    assert (dataset.common_metadata_path, dataset.metadata) == (f"{tmp_path}/_common_metadata", None)
    pieces = dataset.row_group_pieces()
    assert [(p.row_group, p.partition_keys) for p in pieces] == [
        (0, [("k", 0)]),
        (1, [("k", 0)]),
        (0, [("k", 1)]),
    ]
    assert [piece.read(["id"])["id"].to_pylist() for piece in pieces] == [[0, 1], [2], [3]]
    assert dataset.pieces[0].read().to_pydict() == {"k": ["a"] * 3, "id": [0, 1, 2]}


def test_footers_on_a_slow_mount_are_read_in_threads():
    def wait(item):
        time.sleep(0.003)
        return item, threading.current_thread() is threading.main_thread()

    items, on_main_thread = zip(*in_parallel_if_waiting(wait, range(12), 4), strict=True)
    assert items == tuple(range(12))
    assert not on_main_thread[-1]
