import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from petastorm_repeat import make_batch_reader, make_reader
from petastorm_repeat._sources.stores.urls import resolve
from petastorm_repeat._spark import cache_folders, opening
from petastorm_repeat._spark.settings import parquet_settings
from petastorm_repeat.spark import SparkDatasetConverter, make_spark_converter
from petastorm_repeat.spark.spark_dataset_converter import register_delete_dir_handler
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids
from tests.support.faulty_disk import snapshot
from tests.support.stores import write

SETTING = SparkDatasetConverter.PARENT_CACHE_DIR_URL_CONF
slow, both = pytest.mark.slow, pytest.mark.both


@pytest.fixture
def session(spark, tmp_path):
    spark.conf.set(SETTING, f"file://{tmp_path}/cache folder")
    yield spark
    spark.conf.unset(SETTING)


def folder_of(converter):
    return Path(converter.cache_dir_url.removeprefix("file://"))


def ids_in(converter):
    with make_batch_reader(converter.file_urls) as reader:
        return sorted(ids_of(reader))


def plain_reader(reader, batch_size, shuffling_queue_capacity):
    return reader


@slow
@both
def test_default_arguments_are_endless_and_each_pass_is_exact(session):
    converter = pickle.loads(pickle.dumps(make_spark_converter(session.range(0, 103, 1, 4))))
    assert len(converter) == 103
    for capacity in (None, 50):
        with converter.make_tf_dataset(shuffling_queue_capacity=capacity) as dataset:
            next(iter(dataset))
            ids = ids_of(dataset.take(20))
        assert len(ids) == 20 * 32
        assert_exact_epochs(ids[: 6 * 103], range(103), 6)
    assert ids[:103] != ids[103:206]
    with converter.make_tf_dataset(10, prefetch=0, num_epochs=1, shuffling_queue_capacity=50) as dataset:
        assert dataset.cardinality() == 11
        assert_exact_epochs(ids_of(dataset.repeat(2)), range(103), 2)


@slow
def test_torch_loaders_and_shards(session):
    converter = make_spark_converter(session.range(0, 103, 1, 4))
    ids = []
    for shard in range(2):
        options = {"num_epochs": 1, "shuffling_queue_capacity": 20, "cur_shard": shard, "shard_count": 2}
        with converter.make_torch_dataloader(10, **options) as loader:
            assert (len(loader), len(next(iter(loader))["id"])) == (6, 10)
            ids += ids_of(loader)
    assert sorted(ids) == list(range(103))
    with converter.make_torch_dataloader(103, shuffling_queue_capacity=50) as loader:
        assert_exact_epochs(ids_of(batch for _, batch in zip(range(3), loader, strict=False)), range(103), 3)


@slow
@both
@pytest.mark.parametrize(
    ("dtype", "single", "double"),
    [("float32", "float", "float"), ("float64", "double", "double"), (None, "float", "double")],
)
def test_floats_and_vectors(session, dtype, single, double):
    from pyspark.ml.linalg import Vectors
    from pyspark.mllib.linalg import Vectors as OldVectors

    vectors = [Vectors.dense(1, 2), Vectors.sparse(2, {1: 3}), None]
    rows = [(i, 0.5, [0.25], vector, OldVectors.dense(i, 1)) for i, vector in enumerate(vectors)]
    frame = session.createDataFrame(rows, ["id", "a.b", "list", "new", "old"])
    converter = make_spark_converter(frame.selectExpr("*", "cast(id as float) as single"), dtype=dtype)
    table = pq.read_table(folder_of(converter)).sort_by("id")
    kinds = [str(kind.value_type if pa.types.is_list(kind) else kind) for kind in table.schema.types]
    assert kinds == ["int64", double, double, double, double, single]
    assert table["new"].to_pylist() == [[1, 2], [0, 3], None]
    assert table["old"].to_pylist() == [[0, 1], [1, 1], [2, 1]]


@slow
@both
def test_every_compression_reads(session):
    for name, stored in [
        (None, "UNCOMPRESSED"),
        ("Snappy", "SNAPPY"),
        ("deflate", "GZIP"),
        ("lz4", None),
        ("zstd", "ZSTD"),
    ]:
        converter = make_spark_converter(session.range(0, 5000, 1, 1), 4096, name)
        footer = pq.read_metadata(next(folder_of(converter).glob("*.parquet")))
        assert footer.num_row_groups > 1
        assert stored in (None, footer.row_group(0).column(0).compression)
        assert ids_in(converter) == list(range(5000))


@slow
@both
def test_a_copy_is_reused_only_for_the_same_data(session, tmp_path):
    def url(frame, **options):
        return make_spark_converter(frame, **options).cache_dir_url

    first = url(session.range(3).toDF("a"))
    assert url(session.range(3).toDF("a")) == first
    others = [
        url(session.range(4).toDF("a")),
        url(session.range(3).toDF("b")),
        url(session.range(3).toDF("a"), dtype=None),
    ]
    assert first not in others
    source = write_ids(tmp_path / "source", [2])
    assert len(make_spark_converter(session.read.parquet(source))) == 2
    write_ids(tmp_path / "source", [2, 1], groups_per_file=1)
    assert len(make_spark_converter(session.read.parquet(source))) == 3


@slow
@both
def test_an_input_that_is_rewritten_under_its_name_is_saved_anew(session, tmp_path):
    def convert():
        return make_spark_converter(session.read.parquet(f"{tmp_path}/in*"))

    file = tmp_path / "in [1] 100%" / "k=a%20b" / "{a}.parquet"
    size = write(file, {"id": [1, 2]}).stat().st_size
    first = convert()
    assert (ids_in(first), convert().cache_dir_url) == ([1, 2], first.cache_dir_url)
    assert write(file, {"id": [3, 4]}).stat().st_size == size
    assert ids_in(convert()) == [3, 4]


@slow
@both
def test_inputs_that_are_not_plain_files_are_saved_anew(session, tmp_path):
    database = {"url": f"jdbc:derby:memory:{tmp_path.name};create=true", "table": "t"}
    session._jvm.System.setProperty("derby.stream.error.file", str(tmp_path / "derby.log"))
    session.range(0, 2, 1, 1).write.jdbc(**database)
    table, files = session.read.jdbc(**database), session.read.parquet(write_ids(tmp_path / "files", [9]))
    inner = write(tmp_path / "inner" / "a.parquet", {"id": [2]})
    session.read.parquet(str(inner)).createOrReplaceTempView("bound")
    frames = [table, files.join(table, "id"), files.where("id < (select max(id) from bound)")]
    assert [ids_in(make_spark_converter(frame)) for frame in frames] == [[0, 1]] * 3
    session.range(2, 3, 1, 1).write.jdbc(**database, mode="append")
    write(inner, {"id": [3]})
    assert [ids_in(make_spark_converter(frame)) for frame in frames] == [[0, 1, 2]] * 3
    clock = session.range(0, 1, 1, 1).selectExpr("unix_micros(current_timestamp()) as id")
    assert ids_in(make_spark_converter(clock)) < ids_in(make_spark_converter(clock))
    joined = files.join(files.groupBy("id").count(), "id").where("id > 2").orderBy("id")
    assert make_spark_converter(joined).cache_dir_url == make_spark_converter(joined).cache_dir_url


@slow
def test_a_session_that_refuses_settings_as_databricks_serverless_does(spark, tmp_path, monkeypatch):
    def restricted(method):
        def call(self, key, *value):
            if not key.startswith("spark.sql."):
                raise RuntimeError(f"[CONFIG_NOT_AVAILABLE] {key}")
            return method(self, key, *value)

        return call

    frame, settings = spark.range(3), type(spark.conf)
    for name in ("get", "set", "unset"):
        monkeypatch.setattr(settings, name, restricted(getattr(settings, name)))
    with pytest.raises(ValueError, match="pass parent_cache_dir_url"):
        make_spark_converter(frame)
    assert ids_in(make_spark_converter(frame, parent_cache_dir_url=tmp_path.as_uri())) == [0, 1, 2]
    with pytest.warns(UserWarning, match="row_group_size_mb has no effect"), parquet_settings(spark, 1000):
        pass


@slow
@both
def test_deleting(session):
    converter = make_spark_converter(session.range(3))
    converter.delete()
    converter.delete()
    assert not folder_of(converter).exists()
    with pytest.raises(RuntimeError, match="were deleted"):
        converter.make_tf_dataset()
    again, deleted = make_spark_converter(session.range(3)), []
    assert ids_in(again) == [0, 1, 2]
    register_delete_dir_handler(deleted.append)
    try:
        again.delete()
    finally:
        register_delete_dir_handler(None)
    assert (deleted, folder_of(again).exists()) == ([again.cache_dir_url], True)


@slow
@both
def test_an_empty_frame_a_failed_job_and_a_missing_setting(session, tmp_path):
    with pytest.raises(Exception, match="no good"):
        make_spark_converter(session.range(1).selectExpr("cast(raise_error('no good') as int) as a"))
    assert snapshot(tmp_path / "cache folder") == {}
    assert len(make_spark_converter(session.range(0))) == 0
    for setting in ("", "/no/scheme"):
        session.conf.set(SETTING, setting)
        with pytest.raises(ValueError, match=SETTING):
            make_spark_converter(session.range(1))


@slow
@both
def test_vectors_saved_straight_to_parquet_are_dense(spark, tmp_path):
    from pyspark.ml.linalg import Vectors

    rows = [(0, Vectors.dense(1, 2, 3)), (1, Vectors.sparse(3, {1: 4}))]
    spark.createDataFrame(rows, ["id", "v"]).write.parquet((tmp_path / "data").as_uri())
    with make_reader(tmp_path / "data") as reader:
        assert sorted((row.id, row.v.tolist()) for row in reader) == [(0, [1, 2, 3]), (1, [0, 4, 0])]


@slow
def test_spark_connect_and_clean_up_at_exit(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.support.spark_connect_job", str(tmp_path), str(port)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    assert snapshot(tmp_path / "cache") == {}
    with make_reader(tmp_path / "copy") as reader:
        assert sorted(ids_of(reader)) == list(range(24))


def test_a_converter_of_a_saved_folder_never_deletes_it(tmp_path):
    write_ids(tmp_path / "k=a%20b", [2, 3], groups_per_file=1)
    before = snapshot(tmp_path)
    converter = make_spark_converter(tmp_path.as_uri())
    with converter.make_torch_dataloader(num_epochs=1, data_loader_fn=plain_reader) as reader:
        batches = list(reader)
    assert (len(converter), sorted(ids_of(batches)), batches[0].k[0], reader.stopped) == (
        5,
        list(range(5)),
        "a b",
        True,
    )
    converter.delete()
    SparkDatasetConverter(tmp_path.as_uri(), converter.file_urls, 5).delete()
    assert snapshot(tmp_path) == before


def test_a_folder_on_another_filesystem(tmp_path):
    fsspec.filesystem("memory").put(write_ids(tmp_path, [2]), f"/{tmp_path.name}", recursive=True)
    assert ids_in(make_spark_converter(f"memory://{tmp_path.name}")) == [0, 1]


@pytest.mark.parametrize(
    "url", ["dbfs:/tmp/x", "dbfs://tmp/x", "dbfs:///tmp/x/", "file:///dbfs/tmp/x", "file:/dbfs/tmp/x"]
)
def test_spellings_of_a_databricks_folder(url):
    assert cache_folders.parent_url(url) == "file:///dbfs/tmp/x"


@pytest.mark.parametrize("url", ["dbfs:/Volumes/x", "dbfs://Volumes/x", "dbfs:///Volumes/x/"])
def test_a_databricks_volume_is_not_under_dbfs(url):
    assert cache_folders.parent_url(url) == "dbfs:/Volumes/x"
    assert resolve(url)[1] == "/Volumes/x"


def test_a_forked_child_leaves_the_cache_to_its_parent(tmp_path):
    program = """
import os, sys
from petastorm_repeat._spark.cache_folders import new_folder
folder = new_folder(sys.argv[1], "app")
os.mkdir(folder)
if os.fork():
    os.wait()
    print(os.path.isdir(folder))
"""
    assert subprocess.check_output([sys.executable, "-c", program, str(tmp_path)], text=True) == "True\n"
    assert snapshot(tmp_path) == {}


def test_late_files_are_awaited_and_absent_ones_named(tmp_path, monkeypatch):
    write_ids(tmp_path, [2])
    converter = SparkDatasetConverter(tmp_path.as_uri(), [(tmp_path / "late.parquet").as_uri()], 2)
    context = converter.make_torch_dataloader(num_epochs=1, data_loader_fn=plain_reader)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"late\.parquet"):
        patch.setattr(opening, "WAIT_SECONDS", 0)
        context.__enter__()
    arrival = threading.Timer(0.3, os.rename, (tmp_path / "part-00000.parquet", tmp_path / "late.parquet"))
    arrival.start()
    with context as reader:
        assert ids_of(reader) == [0, 1]
    arrival.join()


def test_a_failing_loader_stops_its_reader(tmp_path):
    context = make_spark_converter(write_ids(tmp_path, [2])).make_torch_dataloader(
        data_loader_fn=lambda **_: 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        context.__enter__()
    assert context.reader.stopped


def test_a_shard_that_disagrees_with_the_launcher_is_logged(tmp_path, monkeypatch, caplog):
    converter = make_spark_converter(write_ids(tmp_path, [2]))
    monkeypatch.setenv("HOROVOD_RANK", "1")
    monkeypatch.setenv("HOROVOD_SIZE", "2")
    with caplog.at_level(logging.WARNING):
        converter.make_tf_dataset(cur_shard=1, shard_count=2)
        assert caplog.text == ""
        converter.make_tf_dataset()
    assert "Pass cur_shard=1 and shard_count=2" in caplog.text


def test_bad_arguments(tmp_path):
    url = write_ids(tmp_path, [2])
    with pytest.raises(RuntimeError, match="compression_codec"):
        make_spark_converter(url, compression_codec="bzip2")
    for call, named in [
        (lambda: make_spark_converter(url, dtype="float16"), "dtype"),
        (lambda: make_spark_converter(url, 0), "parquet_row_group_size_bytes"),
        (lambda: make_spark_converter([1]), "DataFrame"),
        (lambda: make_spark_converter(url).make_tf_dataset(0), "batch_size"),
        (lambda: make_spark_converter(url).make_tf_dataset(dataset_url=url), "dataset_url"),
    ]:
        with pytest.raises(ValueError, match=named):
            call()
