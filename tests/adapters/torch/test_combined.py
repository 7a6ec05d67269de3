"""Series, dicts of locations and transforms of batches, with each other and with the one-call functions."""

import json
import threading
from collections import Counter
from itertools import islice, zip_longest

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

from petastorm_repeat import EpochValidator, TransformSpec, make_parquet_dataset, make_reader, mix
from petastorm_repeat._sources.parquet.manifest import Manifest
from petastorm_repeat.cache import CacheBase
from petastorm_repeat.ngram import NGram
from petastorm_repeat.pytorch import DataLoader, make_parquet_loader
from petastorm_repeat.reader import Reader
from tests.support.datasets import ids_of, write_ids

SIZES = [17, 3, 29, 11]
STEPS = {0: ["id"], 2: ["id", "x"]}
# Each with the first ids of its windows, and how far on their last lies.
SERIES = {
    "default": (NGram(STEPS, 1, "id"), [*range(47), *range(49, 58)], 2),
    "in row groups": (
        NGram(STEPS, 1, "id", span_row_groups=False),
        [*range(15), 17, *range(20, 47), *range(49, 58)],
        2,
    ),
    "by user": (NGram(STEPS, 3, "id", span_row_groups=True, group_by="user"), list(range(54)), 6),
}
each_series = pytest.mark.parametrize(("ngram", "firsts", "reach"), SERIES.values(), ids=list(SERIES))


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(
        tmp_path_factory.mktemp("data"), SIZES, x=float, user=lambda i: i % 3, source=lambda _: 0
    )


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_ids(
        tmp_path_factory.mktemp("other"), [30], x=float, user=lambda i: i % 3, source=lambda _: 1
    )


def pairs_of(batches):
    return [pair for b in batches for pair in zip(b[0]["id"].tolist(), b[2]["x"].tolist(), strict=True)]


@each_series
def test_windows_have_one_order_on_any_ranks_and_resume_on_others(url, ngram, firsts, reach):
    def loaders(count):
        return [
            make_parquet_loader(url, 8 // count, schema_fields=ngram, cur_shard=n, shard_count=count)
            for n in range(count)
        ]

    def in_turn(ranks):
        return [pair for step in zip_longest(*map(pairs_of, ranks)) for pair in step if pair]

    (one,), two, four = loaders(1), loaders(2), loaders(4)
    order = pairs_of(one)
    assert sorted(order) == [(first, first + reach) for first in firsts] != order
    assert (in_turn(two), len(two[0])) == (order, -(-len(firsts) // 8))
    for rank in four:
        rank.load_state_dict(json.loads(json.dumps(two[1].state_dict(consumed=8))))
    assert in_turn(four) == order[16:]


def fail_on_some(row):
    if row["id"] in (0, 18, 40):
        raise ValueError("unreadable")
    return row


@pytest.mark.filterwarnings("ignore:Row .* is replaced")
@pytest.mark.parametrize("keep", ["samples", "digest"])
@each_series
def test_a_window_with_a_bad_row_is_padding_and_the_validator_knows(url, ngram, firsts, reach, keep):
    options = {"schema_fields": ngram, "transform_spec": TransformSpec(fail_on_some), "on_bad_row": "pad"}
    with make_parquet_loader(url, 8, **options) as loader:
        validator = EpochValidator("id", loader.reader, keep=keep)
        batches = list(validator.watch(loader))
        assert sorted(bad.row_id for bad in loader.reader.bad_rows) == [0, 18, 40]
        validator.report().assert_exact()
    flags = {step: torch.cat([batch[step]["is_padding"] for batch in batches]).tolist() for step in range(3)}
    assert flags[0] == flags[1] == flags[2] and len(flags[0]) == len(firsts)
    real = [pair for pair, is_padding in zip(pairs_of(batches), flags[0], strict=True) if not is_padding]
    good = [first for first in firsts if not {first, first + reach // 2, first + reach} & {0, 18, 40}]
    assert sorted(real) == [(first, first + reach) for first in good]


@each_series
def test_windows_are_mixed_by_their_number(url, other, ngram, firsts, reach):
    readers = {"a": make_reader(url, ngram), "b": make_reader(other, ngram)}
    with mix(readers, {"a": 1, "b": 1}, rows_per_epoch=2 * len(firsts)) as mixture:
        windows = [(window[0].id, window[2].x) for window in mixture]
    of_other = list(range(30 - reach))
    expected = firsts + (of_other * 3)[: len(firsts)]
    assert sorted(windows) == sorted((first, first + reach) for first in expected)


def test_a_lone_window_on_several_ranks_is_padded(url):
    ngram = SERIES["by user"][0]
    ranks = [
        list(make_parquet_loader(url, 1, schema_fields=ngram, cur_shard=n, shard_count=4)) for n in range(4)
    ]
    real = [int(batch[0]["id"]) for batches in ranks for batch in batches if not batch[2]["is_padding"]]
    assert (list(map(len, ranks)), sorted(real)) == ([14] * 4, list(range(54)))


def rows_of(batches):
    return [(int(s), int(i)) for batch in batches for s, i in zip(batch["source"], batch["id"], strict=True)]


@pytest.mark.parametrize("make", [make_parquet_loader, make_parquet_dataset])
def test_a_dict_of_locations_is_mixed_shuffled_and_sharded(url, other, make):
    def opened(**options):
        seed = {} if make is make_parquet_loader else {"shuffle_seed": 0}
        return make({"a": url, "b": other}, 4, weights={"a": 3, "b": 1}, rows_per_epoch=80, **seed, **options)

    whole = opened()
    first, second, third = (rows_of(whole) for _ in range(3))
    assert sorted(row for row in first if not row[0]) == [(0, i) for i in range(60)]
    assert Counter(row for row in first + second + third if row[0]) == {(1, i): 2 for i in range(30)}
    assert [i for source, i in first if not source] not in (list(range(60)), [i for s, i in second if not s])
    ranks = [rows_of(opened(cur_shard=number, shard_count=2)) for number in range(2)]
    assert ranks == [first[::2], first[1::2]]
    assert [i for source, i in rows_of(opened(shuffle=False)) if not source] == list(range(60))


def test_a_dicts_state_loads_under_other_weights_and_another_limit(url, other):
    first = make_parquet_loader({"a": url, "b": other}, 10, weights={"a": 2, "b": 1})
    head = rows_of(islice(first, 3))
    resumed = make_parquet_loader({"b": other, "a": url}, 10, weights={"a": 2, "b": 1}, memory_limit=1 << 20)
    resumed.load_state_dict(first.state_dict())
    assert len(set(head + rows_of(resumed))) == 90
    changed = make_parquet_loader({"a": url, "b": other}, 10, weights={"a": 1, "b": 0})
    changed.load_state_dict(first.state_dict())
    assert {source for source, _ in rows_of(changed) + rows_of(changed)[-10:]} == {0, 1}
    assert {source for source, _ in rows_of(changed)} == {0}


@pytest.mark.parametrize("make", [make_parquet_loader, make_parquet_dataset])
def test_what_is_no_weighted_dict_is_refused(url, make):
    for location, options, message in [
        ({"a": url}, {}, r"weights must be a dict with the names \['a'\]"),
        ({"a": url}, {"weights": {"b": 1}}, "weights must be a dict"),
        ({}, {"weights": {}}, "needs 1 to 1000 names"),
        (url, {"weights": {"a": 1}}, "need a dict of locations"),
        (url, {"rows_per_epoch": 5}, "need a dict of locations"),
        ({"a": make_reader(url)}, {"weights": {"a": 1}}, "are readers"),
        ({"a": url}, {"weights": {"a": 1}, "table_version": 3}, "table_version must be a dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            make(location, 4, **options)


def doubled(batch, rng):
    noise = rng.random(len(batch["id"]))
    if hasattr(batch, "append_column"):
        return batch.append_column("y", pc.add(pc.multiply(batch["x"], 2), noise))
    batch["y"] = batch["x"] * 2 + noise
    return batch


@pytest.mark.parametrize("batch_format", ["pandas", "arrow", "numpy"])
@pytest.mark.parametrize("is_dict", [False, True])
def test_a_transform_of_batches_gives_the_same_values_on_any_ranks(url, batch_format, is_dict):
    def values(count):
        spec = TransformSpec(
            doubled, [("y", np.float64, (), False)], with_rng=True, batch_format=batch_format
        )
        location, options = ({"a": url}, {"weights": {"a": 1}}) if is_dict else (url, {})
        ranks = [
            make_parquet_loader(location, 5, transform_spec=spec, cur_shard=n, shard_count=count, **options)
            for n in range(count)
        ]
        assert len(ranks[0]) == 12 // count
        return sorted(
            (int(i), float(y)) for rank in ranks for b in rank for i, y in zip(b["id"], b["y"], strict=True)
        )

    assert [(i, int(y)) for i, y in values(1)] == [(i, 2 * i) for i in range(60)]
    assert values(2) == values(1)


def test_a_transform_of_batches_may_drop_rows_only_where_no_length_is_promised(url):
    spec = TransformSpec(lambda frame: frame[frame["id"] % 2 == 0], batch_format="pandas")
    assert sorted(ids_of(make_reader(url, transform_spec=spec))) == list(range(0, 60, 2))
    with pytest.raises(ValueError, match=r"make_parquet_loader.*must keep the number of rows"):
        list(make_parquet_loader(url, 5, transform_spec=spec))


def test_the_next_epoch_is_read_before_it_is_asked_for(url, monkeypatch):
    reads, read = threading.Semaphore(0), Manifest.read
    dummy = make_parquet_loader(url, 7, virtual_shards=1, reader_pool_type="dummy")
    epochs = [ids_of(dummy) for _ in range(6)]
    monkeypatch.setattr(Manifest, "read", lambda *given: (read(*given), reads.release())[0])
    with make_parquet_loader(url, 7, virtual_shards=1) as loader:
        assert ids_of(loader) == epochs[0]
        assert all(reads.acquire(timeout=60) for _ in range(2 * len(SIZES)))
        monkeypatch.setattr(Manifest, "read", lambda *_: 1 / 0)
        assert ids_of(loader) == epochs[1]
        monkeypatch.setattr(Manifest, "read", read)
        loader.set_epoch(5)  # What has been read for epoch 2 is dropped, and so is its error.
        assert ids_of(loader) == epochs[5]


class InMemory(CacheBase, dict):
    def get(self, key, fill_cache_func):
        return self[key] if key in self else self.setdefault(key, fill_cache_func())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle_rows": True},
        {"virtual_shards": 1},
        {"virtual_shards": 4, "cur_shard": 1, "shard_count": 4, "seed": 0},
    ],
)
def test_a_change_to_a_batch_reaches_no_cache_and_no_later_epoch(url, options):
    with DataLoader(Reader(None, url, cache=InMemory(), num_epochs=3, **options), 3) as loader:
        for batch in loader:
            assert batch["x"].tolist() == batch["id"].tolist()
            batch["x"].fill_(-1)


def test_a_state_with_too_few_virtual_shards_says_so(url):
    with make_parquet_loader(url, 4, shuffle=False) as loader:
        state = loader.state_dict()
    loader = make_parquet_loader(url, 2, shuffle=False, cur_shard=0, shard_count=2)
    with loader, pytest.raises(ValueError, match=r"run has 1 virtual shards.*there are 2"):
        loader.load_state_dict(state)


@pytest.mark.slow
def test_a_dict_of_locations_on_several_workers_needs_no_seed(url, other):
    options = {"weights": {"a": 2, "b": 1}, "shard_count": 2}
    shards = [make_parquet_dataset({"a": url, "b": other}, 8, cur_shard=n, **options) for n in (0, 1)]
    batches = [batch for shard in shards for batch in shard.as_numpy_iterator()]
    rows = [row for batch in batches for row in zip(batch["source"], batch["id"], strict=True)]
    assert sorted(rows) == [*((0, i) for i in range(60)), *((1, i) for i in range(30))]


@pytest.mark.slow
def test_the_validator_finds_the_key_and_the_padding_among_flat_steps(url):
    ngram = NGram({-1: ["x"], 0: ["id"], 1: ["id"]}, 1, "id", span_row_groups=True)
    shard = {"cur_shard": 2, "shard_count": 3, "shard_remainder": "pad"}
    dataset = make_parquet_dataset(url, 7, schema_fields=ngram, label="-1/x", **shard)
    with make_reader(url, ngram, **shard) as reader:
        validator = EpochValidator("id", expected=reader)
        assert (
            sum(int(batch["0/is_padding"].sum()) for batch, _ in validator.watch(dataset).as_numpy_iterator())
            == 1
        )
        validator.assert_exact()


@pytest.mark.parametrize("spans", [True, None])
def test_a_transform_that_reorders_the_rows_of_a_series_is_refused(url, spans):
    spec = TransformSpec(lambda table: table.sort_by([("id", "descending")]), batch_format="arrow")
    loader = make_parquet_loader(
        url, 4, schema_fields=NGram(STEPS, 1, "id", span_row_groups=spans), transform_spec=spec
    )
    with loader, pytest.raises(ValueError, match="must keep the rows' order"):
        list(loader)
