"""Memory is limited by what decoding and transforms really make. No limit changes a row or an order."""

import gc
import threading
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader
from petastorm_repeat._sources.parquet import groups, source
from petastorm_repeat._sources.parquet.manifest import Manifest
from petastorm_repeat.predicates import in_lambda
from tests.support.datasets import ids_of, write_ids

MB = 1 << 20
IMAGE = [("image", np.uint8, (None,), False)]


def read_ahead_settled(made):
    """Until nothing more is made. A reader that never stops would fail the test by its count."""
    count = None
    while count != len(made) and len(made) < 2000:
        count = len(made)
        threading.Event().wait(0.15)


@pytest.mark.parametrize("small_rows", [0, 3])
def test_what_a_row_transform_makes_is_charged(tmp_path, small_rows):
    made, cell = [], np.zeros(MB, np.uint8)

    def load(row):
        made.append(row["id"])
        return {**row, "image": cell[:1] if row["id"] < small_rows else cell}

    url, spec = write_ids(tmp_path, [5000]), TransformSpec(load, edit_fields=IMAGE)
    with make_reader(url, transform_spec=spec, workers_count=2) as reader:
        next(reader)
        read_ahead_settled(made)
    assert 1 < len(made) < 120  # 12 MB for each thread, and the chunks in the works


def test_what_a_batch_transform_makes_is_charged(tmp_path):
    made, cell = [], np.zeros(MB, np.uint8)

    def load(frame):
        made.append(len(frame))
        return frame.assign(image=[cell] * len(frame))

    url, spec = write_ids(tmp_path, [40] * 60), TransformSpec(load, edit_fields=IMAGE)
    with make_batch_reader(url, transform_spec=spec, workers_count=10) as reader:
        next(reader)
        read_ahead_settled(made)
    assert 1 < len(made) <= 512 // 40 + 256 // 40 + 3  # Two queues, of a quarter and an eighth of the limit.


def arrow_peak(reader, elements):
    gc.collect()
    before = peak = pa.total_allocated_bytes()
    for _ in islice(reader, elements):
        peak = max(peak, pa.total_allocated_bytes())
    return peak - before


def write_texts(folder, rows, **options):
    """Values of over 4 kB have no statistics, so the footer hides their size."""
    texts, ids = pa.array([f"{number:05d}" * 1000 for number in range(7)]), np.arange(rows)
    column = pa.DictionaryArray.from_arrays((ids % 7).astype(np.int32), texts)
    pq.write_table(pa.table({"id": ids, "text": column}), folder / "a.parquet", **options)
    return str(folder)


@pytest.mark.both
@pytest.mark.parametrize("store_schema", [False, True])
def test_a_dictionary_is_not_expanded_all_at_once(tmp_path, store_schema):
    url = write_texts(tmp_path, 400_000, store_schema=store_schema)
    with make_batch_reader(url, batch_size=32, workers_count=2) as reader:
        assert arrow_peak(reader, 50) < 120 * MB


def test_a_piece_with_all_the_large_rows_is_not_held_whole(tmp_path, monkeypatch):
    for name, size in [("LARGE_GROUP_BYTES", 8), ("PIECE_BYTES", 4)]:
        monkeypatch.setattr(source, name, size * MB)
    blobs = pa.chunked_array([pa.array([bytes(20_000)] * 100)] * 100 + [pa.array([b""] * 490_000)])
    table = pa.table({"id": np.arange(500_000), "blob": blobs})
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False, write_batch_size=10)
    with make_batch_reader(tmp_path, batch_size=32, reader_pool_type="dummy", memory_limit=64 * MB) as reader:
        assert arrow_peak(reader, 50) < 60 * MB  # The piece has 200.


def test_a_slice_does_not_keep_its_row_group(tmp_path, monkeypatch):
    pq.write_table(pa.table({"id": np.arange(500_000)}), tmp_path / "a.parquet")  # 4 MB
    gc.collect()
    held, read = [pa.total_allocated_bytes()], Manifest.read
    monkeypatch.setattr(Manifest, "read", lambda *a: held.append(pa.total_allocated_bytes()) or read(*a))
    options = {"shuffle_row_drop_partitions": 50, "shuffle_buffer_size": 250_000, "reader_pool_type": "dummy"}
    with make_batch_reader(tmp_path, batch_size=1000, **options) as reader:
        next(reader)
    assert len(held) > 25
    assert max(held) - held[0] < 10 * MB


NOT_THIRDS = in_lambda(["id", "text"], lambda number, text: number % 3 > 0)
OPTIONS = [
    {},
    {"shuffle_rows": True},
    {"shuffle_buffer_size": 500, "num_epochs": 2},
    {"shuffle_row_drop_partitions": 3, "row_id_field": "row"},
    {"predicate": NOT_THIRDS},
    {"predicate": NOT_THIRDS, "shuffle_rows": True, "cur_shard": 1, "shard_count": 3},
    {"predicate": NOT_THIRDS, "shard_remainder": "drop", "cur_shard": 0, "shard_count": 7},
    {"filters": [("id", ">", 450)], "shard_remainder": "pad", "cur_shard": 3, "shard_count": 4},
    {"predicate": in_lambda(["text"], lambda text: text == "")},
    {"batch_size": None, "shuffle_buffer_size": 500},
    {"transform_spec": TransformSpec(lambda frame: frame.iloc[1:])},
]


@pytest.mark.filterwarnings("ignore:A row group takes far more")
@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: ", ".join(options))
@pytest.mark.slow
def test_spans_that_turn_out_too_large_give_the_same_rows_and_states(
    tmp_path, monkeypatch, options, in_pieces
):
    url, oversized = write_texts(tmp_path, 1100, row_group_size=400, store_schema=False), []

    def run(**limit):
        arguments = {"seed": 3, "batch_size": 50, **options, **limit}
        with make_batch_reader(url, **arguments) as reader, make_batch_reader(url, **arguments) as other:
            batches = list(islice(reader, 2))
            other.load_state_dict(state := reader.state_dict())
            batches += reader
            assert ids_of(other) == ids_of(batches[2:])
        assert all(text[:5] == f"{i % 7:05d}" for b in batches for i, text in zip(b.id, b.text, strict=True))
        return [[column.tolist() for column in batch if column is not batch.text] for batch in batches], state

    if in_pieces:
        monkeypatch.setattr(source, "LARGE_GROUP_BYTES", 10_000)
        monkeypatch.setattr(source, "PIECE_BYTES", 20_000)
    held_whole = run()
    monkeypatch.setattr(groups, "_FIRST_STEP_ROWS", 30)
    monkeypatch.setattr(groups, "_STEP_BYTES", 200_000)
    make = source.Oversized
    monkeypatch.setattr(source, "Oversized", lambda *parts: oversized.append(parts) or make(*parts))
    assert run(memory_limit=8 * 300_000) == held_whole
    assert oversized or (in_pieces and options.get("shard_count") == 7)  # That shard has few rows.


def test_a_shuffle_that_takes_many_sweeps_says_so(tmp_path):
    with (
        make_reader(write_texts(tmp_path, 400), shuffle_rows=True, memory_limit=4 * MB) as reader,
        pytest.warns(UserWarning, match="fewer rows in each row group"),
    ):
        assert sorted(ids_of(reader)) == list(range(400))
