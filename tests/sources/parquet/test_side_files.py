"""Files in a dataset's folder that are not its data: side files, and those that were never committed."""

import json
import shutil
from urllib.parse import quote

import numpy as np
import pytest

from petastorm_repeat import make_batch_reader, write_dataset
from petastorm_repeat._sources.layouts.listing import list_dataset
from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat.errors import DataReadError
from petastorm_repeat.unischema import Unischema, UnischemaField
from tests.support.datasets import ids_of
from tests.support.stores import ids_in, write

pytestmark = [pytest.mark.both, pytest.mark.filterwarnings("error::UserWarning")]


def test_side_files_are_skipped_and_no_data_file_is_opened(tmp_path, monkeypatch):
    write(tmp_path / "a.parquet", {"id": [0]})
    write(tmp_path / "k=1" / "000000_0", {"id": [1]})
    names = ["LICENSE", "README.md", "dataset_info.json", "labels.csv", "k=1/plot.PNG"]
    for name in names:
        (tmp_path / name).write_text("{}" if "json" in name else "some words")
    with make_batch_reader(tmp_path) as reader:
        assert sorted(ids_of(reader)) == [0, 1]
    assert ids_in(f"{tmp_path}/*.parquet") == [0]

    opened, read = set(), Store.read
    monkeypatch.setattr(Store, "read", lambda self, path, *span: opened.add(path) or read(self, path, *span))
    list_dataset(tmp_path)
    assert opened == {str(tmp_path / name) for name in names}


@pytest.mark.parametrize("name", ["b.json", "README.md", "b.parquet", "b"])
@pytest.mark.parametrize("kept", [slice(-9), slice(3), slice(-9, None)])
def test_parquet_is_data_whatever_its_name_even_if_damaged(tmp_path, name, kept):
    write(tmp_path / "A.parquet", {"id": [0]})
    file = write(tmp_path / name, {"id": [1]})
    assert ids_in(tmp_path) == [0, 1]
    file.write_bytes(file.read_bytes()[kept])
    with pytest.raises(DataReadError, match=name):
        ids_in(tmp_path)


def test_a_file_that_is_named_or_stands_alone_is_no_side_file(tmp_path):
    (table := tmp_path / "rows.csv").write_text("id\n1\n2\n3\n4\n5\n")
    with pytest.raises(DataReadError, match=r"rows\.csv.*not a Parquet file"):
        ids_in(tmp_path)
    with pytest.raises(DataReadError, match=r"rows\.csv.*not a Parquet file"):
        ids_in([write(tmp_path / "a", {"id": [0]}), table])


@pytest.mark.parametrize("name", ["part-00001.json", "k=2/rows.CSV", "b-00001-of-00002.jsonl"])
def test_rows_in_another_format_are_not_passed_over(tmp_path, name):
    write(tmp_path / "a.parquet", {"id": [0]})
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("id\n1\n")
    with pytest.raises(DataReadError, match=f"{name} looks like a part of the dataset.*glob"):
        make_batch_reader(tmp_path)
    assert ids_of(make_batch_reader(f"{tmp_path}/*.parquet")) == [0]


def log_batch(folder, batch, *names, action="add"):
    records = [json.dumps({"path": f"s3a://elsewhere/{quote(name)}", "action": action}) for name in names]
    (folder / "_spark_metadata").mkdir(exist_ok=True)
    (folder / "_spark_metadata" / batch).write_text("\n".join(["v1", *records]))


def test_only_what_a_streaming_sink_has_logged_is_read(tmp_path):
    sink, names = tmp_path / "sink", ["k=a%20b/0", "k=a%20b/1", "k=c/0", "k=c/1", "k=c/2"]
    files = [write(sink / name, {"id": [number]}) for number, name in enumerate(names)]
    log_batch(sink, "8", "k=c/0")  # expired, and so left out of the summary
    log_batch(sink, "9.compact", "k=a%20b/0", "k=c/2")
    log_batch(sink, "10", "k=c/1")
    log_batch(sink, "11", "k=c/2", action="delete")
    log_batch(sink, ".12.tmp", "k=a%20b/1")
    for url, ids in [(sink, [0, 3]), (tmp_path, [0, 3]), (sink / "k=c", [3]), (f"{sink}/k=*", [0, 3])]:
        assert ids_in(url) == ids
    assert ids_in(files) == [0, 1, 2, 3, 4]
    with pytest.raises(FileExistsError, match="Spark stream"):
        write_dataset(sink, Unischema("S", [UnischemaField("id", np.int64, ())]), [], overwrite=True)
    for damage in ("", "v2", "v1\n{", "v1\n[]"):
        (sink / "_spark_metadata" / "10").write_text(damage)
        with pytest.raises(DataReadError, match="_spark_metadata/10 is damaged"):
            ids_in(sink)


@pytest.mark.slow
def test_a_real_streaming_sink(spark, tmp_path):
    sink = tmp_path / "the sink"
    for number in range(3):
        write(tmp_path / "in" / f"{number}.parquet", {"id": [number], "k": ["a b:c"]})
    rows = (
        spark.readStream.schema("id long, k string").option("maxFilesPerTrigger", 1).parquet(f"{tmp_path}/in")
    )
    spark.conf.set(interval := "spark.sql.streaming.fileSink.log.compactInterval", "2")
    try:
        stream = rows.writeStream.partitionBy("k").option("checkpointLocation", f"{tmp_path}/checkpoint")
        stream.trigger(availableNow=True).start(str(sink), format="parquet").awaitTermination()
    finally:
        spark.conf.unset(interval)
    assert (sink / "_spark_metadata" / "1.compact").exists()
    assert sorted(ids_in(sink)) == [0, 1, 2]
    for part in list(sink.rglob("part-*")):
        shutil.copy(part, part.with_name(f"again-{part.name}"))
    assert sorted(ids_in(sink)) == [0, 1, 2]


def test_only_what_databricks_has_committed_is_read(tmp_path):
    folder = tmp_path / "k=1"
    names = [f"part-0000{n}-tid-{tid}-5e1f-c000.snappy.parquet" for n, tid in enumerate([8, 9, 10, 10, 11])]
    for number, name in enumerate(names):
        write(folder / name, {"id": [number]})
    assert ids_in(tmp_path) == [0, 1, 2, 3, 4]
    for tid in (9, 10, 11):
        (folder / f"_started_{tid}").touch()
    (folder / "_committed_9").write_text(json.dumps({"added": [names[1]], "removed": []}))
    (folder / "_committed_10").write_text(json.dumps({"added": [names[2]], "removed": [names[1]]}))
    for url in (tmp_path, folder, f"{folder}/*.parquet"):
        assert ids_in(url) == [0, 2]
    (folder / "_committed_10").write_text('{"added": [')
    with pytest.raises(DataReadError, match="_committed_10 is damaged"):
        ids_in(tmp_path)
