"""Locations, discovery and partitions."""

import datetime
import json
import os
import pickle
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from petastorm_repeat._schema.stored import ROW_GROUPS_PER_FILE_KEY, UNISCHEMA_KEY
from petastorm_repeat._schema.unischema import Unischema, UnischemaField
from petastorm_repeat._sources.layouts import sidecar
from petastorm_repeat._sources.layouts.listing import list_dataset
from petastorm_repeat.errors import DataReadError, PetastormMetadataError
from tests.support.stores import ids_in, manifest_of, table_of, write, write_sidecar

pytestmark = pytest.mark.both


def lay_out(folder, *names):
    """One row in each file, whose id is the name's place."""
    return [write(folder / name, {"id": [number]}) for number, name in enumerate(names)]


def schema_of(**dtypes):
    return Unischema(
        "S", [UnischemaField(n, t, (), None, True) for n, t in {"id": np.int64, **dtypes}.items()]
    )


@pytest.mark.parametrize("name", ["plain", "a b é", "what?#", "[1]*", "100%20"])
@pytest.mark.parametrize("spelling", ["{}", "{}/", "file://{}", "file:{}", "file://localhost{}/"])
def test_spellings_of_a_local_folder(tmp_path, name, spelling):
    lay_out(tmp_path / name, "a")
    listing = list_dataset(spelling.format(tmp_path / name))
    assert listing.root == listing.paths == str(tmp_path / name)
    assert [file.relative_path for file in listing.files] == ["a"]


def test_path_objects_escaped_urls_relative_paths_and_home(tmp_path, monkeypatch):
    lay_out(tmp_path / "a b", "a")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for url in (tmp_path / "a b", (tmp_path / "a b").as_uri(), "a b", "./a b", "~/a b"):
        assert list_dataset(url).root == str(tmp_path / "a b")


def test_files_are_numbered_by_their_path_as_text(tmp_path):
    lay_out(tmp_path, "k=007/a", "k=10/a", "k=2-x/a", "k=2/a", "k=2/deeper/a", "z")
    assert ids_in(tmp_path) == list(range(6))


@pytest.mark.filterwarnings("ignore:.* is listed 2 times")
def test_a_list_keeps_its_order_its_repeats_and_its_partitions(tmp_path):
    a, b, _ = lay_out(tmp_path, "y=1/m=1/a", "y=1/m=2/a", "y=2/m=1/a")
    assert table_of([b, a, b]).to_pydict() == {"y": [1, 1, 1], "m": [2, 1, 2], "id": [1, 0, 1]}
    assert table_of([b]).to_pydict() == {"y": [1], "m": [2], "id": [1]}
    assert table_of((tmp_path / "y=2", a)).to_pydict() == {"y": [2, 1], "m": [1, 1], "id": [2, 0]}


def test_folders_above_what_was_named_are_no_partitions(tmp_path):
    (file,) = lay_out(tmp_path, "y=1/m=2/a")
    assert table_of(file).column_names == ["id"]
    assert table_of(tmp_path / "y=1").column_names == table_of([tmp_path / "y=1"]).column_names == ["m", "id"]


@pytest.mark.parametrize(
    ("glob", "ids"),
    [
        ("*.parquet", [0]),
        ("**/*.parquet", [0, 1, 3, 4]),
        ("k=*/*.parquet", [1, 3]),
        ("k=[2-9]", [3, 4]),
        ("k=?/b.*", [2]),
        ("**", [0, 1, 2, 3, 4]),
    ],
)
def test_globs(tmp_path, glob, ids):
    lay_out(
        tmp_path, "a.parquet", "k=1/a.parquet", "k=1/b.pq", "k=2/a.parquet", "k=2/x/a.parquet", "_t/a.parquet"
    )
    assert ids_in(f"{tmp_path}/{glob}") == ids


def test_a_glob_keeps_partitions_and_the_stored_schema(tmp_path):
    lay_out(tmp_path, "k=1/a", "k=2/a")
    write_sidecar(tmp_path, unischema=schema_of(k=np.str_))
    assert table_of(f"{tmp_path}/k=2/../k=[2]").to_pydict() == {"k": ["2"], "id": [1]}


def test_markers_checksums_and_empty_files_are_skipped(tmp_path):
    lay_out(tmp_path, "a.parquet", "no_extension", "z/_k=1/a", "_temporary/0/a", ".cache/a")
    for name in ("_SUCCESS", "_committed_1", "_started_1", ".a.parquet.crc", "a.crc", "z_$folder$"):
        (tmp_path / name).write_text("not Parquet")
    (tmp_path / "zero.parquet").touch()
    write(tmp_path / "0-no-rows.parquet", {"id": pa.array([], pa.string())})
    assert ids_in(tmp_path) == [0, 1, 2]


@pytest.mark.parametrize("record", ["key", "summary"])
def test_a_zero_byte_file_that_should_have_rows(tmp_path, record):
    _, lost = lay_out(tmp_path, "a", "b")
    if record == "key":
        write_sidecar(tmp_path, {ROW_GROUPS_PER_FILE_KEY: json.dumps({"a": 1, "b": 1})})
    else:
        summary = pq.read_metadata(lost)
        summary.set_file_path("b")
        summary.write_metadata_file(tmp_path / "_metadata")
    lost.write_bytes(b"")
    with pytest.raises(DataReadError, match=r"/b has no bytes.*1 row groups"):
        list_dataset(tmp_path)


def test_another_tools_metadata_and_files_added_later(tmp_path):
    lay_out(tmp_path, "a", "b")
    write_sidecar(tmp_path, {"theirs": "x"})
    assert list_dataset(tmp_path).stored_schema is None
    write_sidecar(tmp_path, {ROW_GROUPS_PER_FILE_KEY: '{"a": 1}'}, schema_of())
    assert ids_in(tmp_path) == [0, 1]


def test_the_summary_stands_in_for_the_common_metadata(tmp_path):
    lay_out(tmp_path, "a")
    write_sidecar(tmp_path, unischema=schema_of())
    (tmp_path / "_common_metadata").rename(tmp_path / "_metadata")
    assert list(list_dataset(tmp_path).stored_schema.fields) == ["id"]


def test_several_datasets_need_one_stored_schema(tmp_path):
    lay_out(tmp_path, "one/a", "two/a")
    both = [tmp_path / "one", tmp_path / "two"]
    for folder in both:
        write_sidecar(folder, unischema=schema_of())
    assert list(list_dataset(both).stored_schema.fields) == ["id"]
    write_sidecar(both[1], unischema=schema_of(id=np.int32))
    with pytest.raises(PetastormMetadataError, match=r"one and .*two have different"):
        list_dataset(both)


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["-3", "0", "12"], [-3, 0, 12]),
        (["007", "7"], ["007", "7"]),
        (["1", "9" * 19], ["1", "9" * 19]),
        (["1", "__HIVE_DEFAULT_PARTITION__"], [1, None]),
        (["%C3%A9", "%FF", "", "a%20b%2Fc", "a+b=c"], ["é", "%FF", "", "a b/c", "a+b=c"]),
    ],
)
def test_inferred_partition_values(tmp_path, texts, values):
    lay_out(tmp_path, *(f"k={text}/a" for text in texts))
    listing = list_dataset(tmp_path)
    assert table_of(tmp_path)["k"].to_pylist() == values
    assert [listing.partition_values(file)["k"] for file in listing.files] == values


@pytest.mark.parametrize(
    ("dtype", "text", "value"),
    [
        (np.str_, "7", "7"),
        (np.int16, "007", 7),
        (np.bool_, "false", False),
        (np.bool_, "True", True),
        (np.float32, "1.0E7", 1e7),
        (np.float16, "0.5", 0.5),
        (np.bytes_, "a", b"a"),
        (Decimal, "1.50", Decimal("1.50")),
        (np.datetime64, "2020-01-02", datetime.date(2020, 1, 2)),
        (np.datetime64, "2020-01-02 03%3A04%3A05", datetime.datetime(2020, 1, 2, 3, 4, 5)),
    ],
)
def test_declared_partition_values(tmp_path, dtype, text, value):
    lay_out(tmp_path, f"k={text}/a", "k=__HIVE_DEFAULT_PARTITION__/a")
    write_sidecar(tmp_path, unischema=schema_of(k=dtype))
    assert table_of(tmp_path).sort_by("id")["k"].to_pylist() == [value, None]


def test_partition_folders_that_make_no_sense(tmp_path):
    lay_out(tmp_path, "misfit/k=300/a", "twice/k=1/k=2/a")
    write_sidecar(tmp_path / "misfit", unischema=schema_of(k=np.int8))
    with pytest.raises(PetastormMetadataError, match=r"k=.*300"):
        table_of(tmp_path / "misfit")
    with pytest.raises(ValueError, match="two values"):
        list_dataset(tmp_path / "twice")


def test_uneven_partition_levels_give_nulls(tmp_path):
    lay_out(tmp_path, "a=1/b=2/f", "a=2/f", "b=3/a=4/f")
    assert table_of(tmp_path).to_pydict() == {"a": [1, 2, 4], "b": [2, None, 3], "id": [0, 1, 2]}


@pytest.mark.parametrize(
    ("log", "remedy"),
    [
        ("_delta_log/00000000000000000000.json", "Delta Lake.*DeltaTable"),
        (".hoodie/hoodie.properties", "Hudi.*inputFiles"),
        ("metadata/v1.metadata.json", "Iceberg.*pyiceberg Table"),
        ("metadata/00001-3dd7ff4a-a81f.metadata.json", "Iceberg.*pyiceberg Table"),
    ],
)
def test_tables_are_refused_but_their_file_lists_are_read(tmp_path, log, remedy):
    table = tmp_path / "table"
    partition = "data/k=1" if "metadata" in log else "k=1"
    _, current = lay_out(table, f"{partition}/old", f"{partition}/new")
    (table / log).parent.mkdir()
    (table / log).write_text("{}")
    for url in (table, tmp_path, table / partition, f"{table}/**/*e*", f"{table}/[dk]*"):
        with pytest.raises(ValueError, match=f"{table} is a table in {remedy}"):
            list_dataset(url)
    assert table_of([current]).to_pydict() == {"k": [1], "id": [1]}
    lay_out(tmp_path, "beside/a")
    assert ids_in(f"{tmp_path}/b*/*") == [0]


def test_nothing_there(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no file or folder at .*absent. Check the spelling"):
        list_dataset(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"No data file matches .*\*.parquet"):
        list_dataset(f"{tmp_path}/*.parquet")
    (tmp_path / "_SUCCESS").touch()
    with pytest.raises(FileNotFoundError, match=r"no data files in .*has finished"):
        list_dataset(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        list_dataset([*lay_out(tmp_path, "a"), tmp_path / "absent"])


def test_links_are_followed_and_a_broken_one_is_an_error(tmp_path):
    (target,) = lay_out(tmp_path, "blobs/a")
    (tmp_path / "view").mkdir()
    os.symlink(target, tmp_path / "view" / "link")
    assert ids_in(tmp_path / "view") == [0]
    os.symlink(tmp_path / "gone", tmp_path / "view" / "broken")
    with pytest.raises(DataReadError, match="broken is a broken link"):
        list_dataset(tmp_path / "view")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (None, "must be a path or a URL"),
        ("", "must be a path or a URL"),
        (b"/data", "must be a path or a URL"),
        ([], "must not be empty"),
        (["/a", 1], "must be a path or a URL"),
        (["/a", "s3://bucket/a"], "one scheme and host"),
        (["s3://one/a", "s3://two/a"], "one scheme and host"),
        ("file://data/train", "file:///data/train"),
        ("s3:///train", "names no bucket"),
        ("nosuch://host/a", "No filesystem is installed"),
    ],
)
def test_bad_locations(url, message):
    with pytest.raises(ValueError, match=message):
        list_dataset(url)


@pytest.mark.parametrize("content", [b"", b"PAR1 cut", b"PAR1" + b"x" * 9 + b"\xff\xff\xff\x7fPAR1"])
def test_a_damaged_sidecar_is_never_taken_for_none(tmp_path, content):
    lay_out(tmp_path, "a")
    (tmp_path / "_common_metadata").write_bytes(content)
    with pytest.raises(PetastormMetadataError, match=r"_common_metadata.*generate-metadata"):
        list_dataset(tmp_path)


def test_a_sidecar_has_a_size_limit(tmp_path, monkeypatch):
    lay_out(tmp_path, "a")
    write_sidecar(tmp_path, {"filler": "x" * 5000})
    monkeypatch.setattr(sidecar, "LARGEST_SIDECAR", 4000)
    with pytest.raises(PetastormMetadataError, match="at most 4000"):
        list_dataset(tmp_path)


def test_a_damaged_schema_names_the_dataset_and_can_still_be_listed(tmp_path):
    lay_out(tmp_path, "a")
    write_sidecar(tmp_path, {UNISCHEMA_KEY: b"junk"})
    listing = list_dataset(tmp_path)
    with pytest.raises(PetastormMetadataError, match=str(tmp_path)):
        _ = listing.stored_schema


@pytest.mark.parametrize(
    "counts", ["[1]", "{", '{"a": -1}', '{"a": 1e99}', '{"a": true}', "[" * 100_000, "9" * 5000], ids=range(7)
)
def test_impossible_counts(tmp_path, counts):
    lay_out(tmp_path, "a")
    write_sidecar(tmp_path, {ROW_GROUPS_PER_FILE_KEY: counts})
    with pytest.raises(PetastormMetadataError, match="JSON object of paths and counts"):
        manifest_of(tmp_path).check_index_is_current()


def test_the_sidecar_can_add_no_file_and_no_row(tmp_path):
    lay_out(tmp_path, "data/a", "secret")
    write_sidecar(tmp_path / "data", {ROW_GROUPS_PER_FILE_KEY: '{"a": 2000000000, "../secret": 1}'})
    assert ids_in(tmp_path / "data") == [0]


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"a": 1}, "b is new"),
        ({"a": 1, "b": 1, "c": 1}, "c is missing"),
        ({"a": 2, "b": 1}, "a has 1 row groups, not 2"),
        (None, "does not say"),
    ],
)
def test_stale_indexes(tmp_path, counts, message):
    lay_out(tmp_path, "a", "b")
    write_sidecar(tmp_path, {ROW_GROUPS_PER_FILE_KEY: '{"b": 1, "a": 1, "emptied": 0}'})
    manifest_of(tmp_path).check_index_is_current()
    write_sidecar(tmp_path, {} if counts is None else {ROW_GROUPS_PER_FILE_KEY: json.dumps(counts)})
    with pytest.raises(PetastormMetadataError, match=f"{message}.*build_rowgroup_index"):
        manifest_of(tmp_path).check_index_is_current()


def test_old_datasets(shared_data):
    folders = list((shared_data / "petastorm-legacy").glob("0.*"))
    assert folders
    for folder in folders:
        manifest = pickle.loads(pickle.dumps(manifest_of(folder)))
        manifest.check_index_is_current()
        assert "image_png" in manifest.listing.stored_schema.fields
        assert sorted(ids_in(folder)) == list(range(100))
