"""The counts are exact, and the step that is made slow is the one that is named."""

import json
import pickle
import time

import numpy as np
import pytest

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader, mix
from petastorm_repeat._sources.parquet.manifest import Manifest
from petastorm_repeat.cli import main
from petastorm_repeat.ngram import NGram
from tests.support.datasets import ids_of, write_ids
from tests.support.images import file_of, picture

ROWS, GROUPS, PAUSE = 200, 10, 0.05


@pytest.fixture
def url(tmp_path):
    return write_ids(tmp_path / "data", [ROWS // GROUPS] * GROUPS, x=float)


def slowly(values):
    time.sleep(PAUSE)
    return values


def rows_of(stats):
    return {name: work.rows for name, work in stats.steps.items()}


@pytest.mark.parametrize("pool", ["dummy", "thread"])
def test_every_step_counts_its_rows_and_bytes(url, pool):
    options = {"shuffle_buffer_size": 50, "batch_size": 7, "num_epochs": 2, "reader_pool_type": pool}
    with make_batch_reader(url, **options) as reader:
        assert (reader.stats().steps, reader.stats().limit) == ({}, None)
        assert len(ids_of(reader)) == 2 * ROWS
    stats = reader.stats()
    assert rows_of(stats) == dict.fromkeys(["read", "shuffle", "decode", "convert"], 2 * ROWS)
    assert (stats.rows, stats.steps["convert"].bytes) == (2 * ROWS, 2 * ROWS * 16)
    assert 0 < stats.waited_seconds <= stats.seconds
    assert json.loads(json.dumps(stats.to_dict()))["steps"]["read"]["rows"] == 2 * ROWS
    assert stats.advice in str(stats)


def test_a_reset_and_a_copy_start_from_nothing(url):
    with make_reader(url) as reader:
        list(reader)
        assert pickle.loads(pickle.dumps(reader)).stats().rows == 0
        assert reader.stats(reset=True).rows == ROWS
        assert (reader.stats().rows, reader.stats().steps) == (0, {})


@pytest.mark.parametrize(
    ("pool", "remedy"),
    [("thread", "'process'"), ("process", "more cores"), ("dummy", "'thread'")],
)
def test_a_slow_transform_is_named(url, pool, remedy):
    options = {"transform_spec": TransformSpec(slowly), "reader_pool_type": pool, "workers_count": 1}
    with make_batch_reader(url, **options) as reader:
        list(reader)
    stats = reader.stats()
    assert (stats.limit, remedy in stats.advice) == ("transform", True)
    assert stats.steps["transform"].seconds >= GROUPS * PAUSE


def test_a_slow_store_is_told_from_slow_decoding(url, monkeypatch):
    read = Manifest.read
    monkeypatch.setattr(Manifest, "read", lambda *arguments: slowly(read(*arguments)))
    with make_batch_reader(url, shuffle_buffer_size=50) as reader:
        list(reader)
    assert (reader.stats().limit, "workers_count" in reader.stats().advice) == ("read", True)


def test_a_slow_consumer_is_named(url):
    with make_batch_reader(url) as reader:
        next(reader)
        time.sleep(10 * PAUSE)
        reader.stats(reset=True)
        list(map(slowly, reader))
    assert reader.stats().limit == "consumer"


def test_a_mixture_shows_the_steps_of_its_sources(url):
    readers = {name: make_reader(url, transform_spec=TransformSpec(dict)) for name in "ab"}
    with mix(readers, {"a": 1, "b": 1}) as mixture:
        list(mixture)
    rows = rows_of(mixture.stats())
    assert (rows["read"], rows["transform"], rows["mix"]) == (2 * ROWS,) * 3


def test_windows_are_counted(url):
    with make_reader(url, NGram({0: ["id"], 1: ["id"]}, 1, "id", span_row_groups=True)) as reader:
        list(reader)
    assert reader.stats().rows == ROWS - 1


@pytest.mark.both
def test_behind_tensorflow(url):
    from petastorm_repeat import make_petastorm_dataset

    with make_batch_reader(url, transform_spec=TransformSpec(slowly), workers_count=1) as reader:
        dataset = make_petastorm_dataset(reader).unbatch().shuffle(10).batch(8).prefetch(2)
        assert len(ids_of(dataset)) == ROWS
        assert (reader.stats().rows, reader.stats().limit) == (ROWS, "transform")
        assert dataset.explain().endswith(str(reader.stats()))


@pytest.mark.parametrize("start", [None, "fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_behind_pytorchs_workers(url, start):
    from torch.utils.data import DataLoader

    from petastorm_repeat.pytorch import ReaderDataset

    workers = {"num_workers": 2, "multiprocessing_context": start} if start else {}
    with make_batch_reader(url) as reader:
        loader = DataLoader(ReaderDataset(reader, batch_size=10), None, **workers)
        assert len(ids_of(loader)) == ROWS
        assert (reader.stats().rows, rows_of(reader.stats())["convert"]) == (ROWS, ROWS)


def test_a_slow_collate_fn_is_named(url):
    from petastorm_repeat.pytorch import make_parquet_loader

    with make_parquet_loader(url, 10, collate_fn=slowly) as loader:
        assert sum(map(len, loader)) == ROWS
        assert (loader.reader.stats().rows, loader.reader.stats().limit) == (ROWS, "convert")


def test_profile(url, capsys):
    assert main(["profile", url, "--columns", "x", "--batch-size", "10", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["rows"], found["steps"]["convert"]["bytes"]) == (ROWS, ROWS * np.float64().nbytes)
    assert main(["profile", url, "--rows"]) == 0
    assert f"took {ROWS} rows" in capsys.readouterr().out
    assert main(["profile", url, "--columns", "y"]) == 2


@pytest.mark.filterwarnings("ignore:The reader is empty")
def test_profile_names_no_limit_without_rows(url, capsys):
    assert main(["profile", url, "--filters", '[["id", "<", 0]]', "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["limit"] is None


def test_profile_takes_uneven_lists_and_image_files(tmp_path, capsys):
    url = write_ids(tmp_path, [5], tokens=lambda i: [1] * i, photo=lambda _: file_of(picture(9, 9)))
    options = ["--ragged-fields", "tokens", "--decode-images", '{"photo": [100, 100]}', "--json"]
    assert main(["profile", url, *options]) == 0
    assert json.loads(capsys.readouterr().out)["steps"]["decode"]["bytes"] > 5 * 100 * 100 * 3
