"""make_parquet_loader chooses its virtual shards by memory_limit, and stays within it."""

import gc
from collections import Counter

import pyarrow as pa
import pytest

from petastorm_repeat._sources.parquet.manifest import Manifest
from petastorm_repeat.pytorch import make_parquet_loader
from tests.runtime.test_open_groups import MB, write_floats
from tests.support.datasets import ids_of


def test_groups_that_all_fit_are_read_once_for_all_epochs(tmp_path, monkeypatch):
    url, opened, open_group = write_floats(tmp_path, 300_000, 1, 3), Counter(), Manifest._open
    monkeypatch.setattr(Manifest, "_open", lambda *given: opened.update([given[1]]) or open_group(*given))
    with make_parquet_loader(url, 1000) as loader:
        assert [sorted(ids_of(loader)) for _ in range(3)] == [list(range(300_000))] * 3
    assert opened == {0: 1, 1: 1, 2: 1}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Twelve groups of 2.5 MB, whose decoders would be no smaller."""
    return write_floats(tmp_path_factory.mktemp("wide"), 240_000, 30, 12)


def shards_of(loader):
    return loader.state_dict()["order"]["virtual_shards"]


def test_the_loader_takes_the_shards_that_fit_and_a_state_keeps_its_own(wide):
    limits = {2 << 30: 32, 96 * MB: 32, 60 * MB: 8, 15 * MB: 2, MB: 1}
    assert {limit: shards_of(make_parquet_loader(wide, 10, memory_limit=limit)) for limit in limits} == limits
    by_ranks = [
        make_parquet_loader(wide, 10, memory_limit=60 * MB, cur_shard=0, shard_count=n) for n in (2, 3, 5, 16)
    ]
    assert list(map(shards_of, by_ranks)) == [8, 6, 10, 16]
    assert shards_of(make_parquet_loader(wide, 10, memory_limit=10 * MB, schema_fields=["id"])) == 32

    with (
        make_parquet_loader(wide, 5000) as large,
        make_parquet_loader(wide, 5000, memory_limit=60 * MB) as small,
    ):
        expected = ids_of(large)
        small.load_state_dict(large.state_dict(consumed=100_000))
        assert (ids_of(small), shards_of(small)) == (expected[100_000:], 32)


@pytest.mark.parametrize("sources", [1, 6])
def test_the_limit_holds_for_all_sources_together(wide, sources):
    url, weights = dict.fromkeys("abcdef"[:sources], wide), dict.fromkeys("abcdef"[:sources], 1)
    gc.collect()
    before = pa.total_allocated_bytes()
    with make_parquet_loader(
        url, 500, weights=weights, memory_limit=32 * MB, rows_per_epoch=240_000
    ) as loader:
        peak = max(pa.total_allocated_bytes() for _ in loader)
        assert "spill" not in loader.reader.stats().steps
    assert 4 * MB < peak - before < 32 * MB
