"""However a row group is kept open, the rows are the same. What is kept stays within the memory limit."""

import gc
import os
import tempfile
from collections import Counter
from itertools import islice

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petastorm_repeat import _opening, make_batch_reader, make_reader, mix
from petastorm_repeat._runtime import loading, open_groups, spill
from petastorm_repeat._runtime.memory import Allotment
from petastorm_repeat._sources.limits import GroupSize
from petastorm_repeat._sources.parquet import groups
from petastorm_repeat._sources.parquet.manifest import Manifest
from petastorm_repeat.ngram import NGram
from petastorm_repeat.predicates import in_lambda
from tests.support.datasets import ids_of, write_ids

pytestmark = pytest.mark.both
MB = 1 << 20
NOT_THIRDS = in_lambda(["id"], lambda value: value % 3 > 0)
# For each way: a stream's room in rows, whether all groups fit, and a decoder's size in rows.
WAYS = {
    "all kept": (1000, True, 5),
    "whole": (1000, False, 5),
    "decoder": (10, False, 5),
    "loaded": (190, False, 1000),
    "decoded again": (45, False, 1000),
    "spilled": (1, False, 1000),
}
SAMPLES = {
    "rows": None,
    "windows": NGram({0: ["id", "text"], 2: ["id"]}, 3, "id", span_row_groups=True),
    "scattered windows": NGram(
        {0: ["id", "text"], 1: ["id"]}, 99, "id", span_row_groups=True, group_by="user"
    ),
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("data"), [70, 5, 130], text=str, user=lambda i: i % 7)


def keep_open(patch, way):
    room, keeps_all, decoder = WAYS[way]
    patch.setattr(_opening, "_MOST_ROUNDS", 3)
    patch.setattr(spill, "_SLOT_BYTES", 100)
    patch.setattr(loading, "allotments", lambda sources, *_: [Allotment(room, keeps_all)] * len(sources))
    patch.setattr(Manifest, "size_of", lambda self, group, _: GroupSize(int(self.group_rows[group]), decoder))


@settings(max_examples=90)
@given(
    st.sampled_from(list(WAYS)),
    st.sampled_from(list(SAMPLES)),
    st.sampled_from([None, NOT_THIRDS]),
    st.sampled_from([(0, 1), (1, 2)]),
    st.sampled_from([0, 20]),
    st.sampled_from(["dummy", "thread"]),
    st.booleans(),
    st.integers(0, 50),
)
def test_every_way_gives_the_same_rows(url, way, samples, predicate, shard, buffer, pool, is_mixed, done):
    def opened():
        options = {
            "cur_shard": shard[0],
            "shard_count": shard[1],
            "virtual_shards": 4,
            "seed": 1,
            "num_epochs": 2,
        }
        options |= {"predicate": predicate, "shuffle_buffer_size": buffer, "reader_pool_type": pool}
        readers = {name: make_reader(url, SAMPLES[samples], **options) for name in "ab"[: 1 + is_mixed]}
        return mix(readers, {"a": 2, "b": 1}) if is_mixed else readers["a"]

    expected = list(opened())
    with pytest.MonkeyPatch.context() as patch:
        keep_open(patch, way)
        with opened() as reader, opened() as resumed:
            assert list(reader) == expected
            resumed.load_state_dict(reader.state_dict(consumed=done))
            assert list(resumed) == expected[done:]


@pytest.mark.parametrize("way", WAYS)
def test_only_the_last_resort_writes_a_file_and_stats_names_it(url, monkeypatch, way):
    keep_open(monkeypatch, way)
    with make_reader(url, virtual_shards=4) as reader:
        assert sorted(ids_of(reader)) == list(range(205))
        stats = reader.stats()
    assert (
        ("spill" in stats.steps)
        == ("temporary file" in stats.advice or stats.limit == "spill")
        == (way == "spilled")
    )
    assert ("reread" in stats.steps) == (way in ("loaded", "decoded again", "spilled"))


def test_the_temporary_file_is_used_again_and_capped(url, monkeypatch):
    def largest_file(epochs):
        files = []
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda: files.append(make()) or files[-1])
        with make_reader(
            url, virtual_shards=4, num_epochs=epochs, reader_pool_type="dummy", seed=0
        ) as reader:
            sizes = [sum(os.fstat(file.fileno()).st_size for file in files) for _ in reader]
        assert len(sizes) == 205 * epochs
        return max(sizes)

    make = tempfile.TemporaryFile
    keep_open(monkeypatch, "spilled")
    assert 0 < largest_file(10) < 2 * largest_file(1)
    monkeypatch.setattr(open_groups, "_DISK_PER_MEMORY", 0)
    assert largest_file(1) == 0


def test_a_full_disk_is_explained(url, monkeypatch):
    keep_open(monkeypatch, "spilled")
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "wb", 0))  # noqa: SIM115
    with pytest.raises(OSError, match="Set TMPDIR"), make_reader(url, virtual_shards=4) as reader:
        list(reader)


def test_open_files_are_bounded_and_closed_with_an_abandoned_loop(url, monkeypatch):
    def open_files():
        return sum(each.path.startswith(url) for each in psutil.Process().open_files())

    keep_open(monkeypatch, "decoder")
    monkeypatch.setattr(open_groups, "_MOST_OPEN_FILES", 5)
    reader = make_batch_reader(url, virtual_shards=16, batch_size=16, reader_pool_type="dummy")
    assert max(open_files() for _ in reader.epoch(0)) == 5
    gc.disable()
    try:
        assert [open_files() for _ in islice(reader.epoch(0), 1)] == [5]
        assert open_files() == 0
    finally:
        gc.enable()


def write_floats(folder, rows, columns, groups_count=1, **options):
    folder.mkdir(exist_ok=True)
    values = np.random.default_rng(0).standard_normal((columns, rows), np.float32)
    table = pa.table({"id": np.arange(rows), **{f"x{number}": each for number, each in enumerate(values)}})
    pq.write_table(table, folder / "a.parquet", rows // groups_count, **options)
    return str(folder)


@pytest.mark.parametrize("shuffle", [True, False])
def test_shards_that_lie_in_one_group_share_it(tmp_path, monkeypatch, shuffle):
    url, opened, open_group = write_floats(tmp_path, 300_000, 1, 3), Counter(), Manifest._open
    monkeypatch.setattr(Manifest, "_open", lambda *given: opened.update([given[1]]) or open_group(*given))
    options = {"shuffle_buffer_size": 9000 * shuffle, "shuffle_row_groups": shuffle}
    with make_batch_reader(url, virtual_shards=32, batch_size=1000, **options) as reader:
        assert sorted(ids_of(reader)) == list(range(300_000))
    assert opened == {0: 1, 1: 1, 2: 1}


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_columns_of_a_large_group_are_decoded_side_by_side(tmp_path, monkeypatch, is_streamed):
    url, splits, split = (
        write_ids(tmp_path, [9000], x=float, text=str, tokens=lambda i: [i] * (i % 3)),
        [],
        groups.GroupReader._split,
    )
    options = {
        "ragged_fields": ["tokens"],
        "memory_limit": MB if is_streamed else 1 << 30,
        "workers_count": 4,
    }
    monkeypatch.setattr(_opening, "usable_cores", lambda: 4)
    monkeypatch.setattr(groups, "_THREAD_BYTES", 1000)
    monkeypatch.setattr(
        groups.GroupReader, "_split", lambda *given: splits.append(split(*given)) or splits[-1]
    )
    with make_reader(url, **options) as reader:
        rows = [(row.id, row.x, row.text, row.tokens.tolist()) for row in reader]
    assert rows == [(i, i, str(i), [i] * (i % 3)) for i in range(9000)]
    assert {len(each) for each in splits} == {4}


def test_a_limit_that_is_no_number_of_bytes_is_refused(url):
    for limit in (2, 2e9, "2GB", None):
        with pytest.raises(
            ValueError, match=r"memory_limit must be an integer of at least .* It counts bytes"
        ):
            make_reader(url, memory_limit=limit)
