"""Ranks that step together over one global order, through peeks, short loops, restarts and moves.

The model takes each epoch's order from one uninterrupted rank, checks it, and deals it out by itself.
"""

import functools
import pickle
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from petastorm_repeat import Pack, make_reader, mix
from petastorm_repeat.pytorch import DataLoader, make_parquet_loader
from tests.histories import setups
from tests.histories.setups import PADDING, PAIRS
from tests.support.grouped import as_lists
from tests.support.packed import packs_in
from tests.support.resuming import through_json

STORED_ROWS, STEP_ROWS = 47, 12
RARE = 5  # The ids below this are a mixture's second source.
SOURCES = {"rare": range(RARE), "common": range(RARE, STORED_ROWS)}
PACK = Pack("tokens", 5)
STACKED = {"ragged_fields": ["tokens"], "stack_fields": {"dense": ["x", "y"], "sparse": ["ones", "twos"]}}
rank_counts = st.integers(1, 4)


class Data(dict):
    """Locations by source and by what a sample is. Pairs need two more rows, and a group has up to three."""

    __hash__ = object.__hash__

    def __init__(self, folder):
        for name, ids in {**SOURCES, "all": range(STORED_ROWS + 2)}.items():
            members = [(number, member) for number in ids for member in members_of(number)]
            layouts = {
                "rows": [(number, 0) for number in ids],
                "series": [(number, 0) for number in range(ids[0], ids.stop + 2)],
                "groups": members,
                "scattered groups": sorted(members, key=lambda row: row[1]),
            }
            for samples, rows in layouts.items():
                self[name, samples] = str(folder / f"{name}-{samples}.parquet")
                table = pa.Table.from_pylist([stored_row(*row) for row in rows])
                pq.write_table(table, self[name, samples], row_group_size=9)
            self[name, "packs"] = str(folder / f"{name}-packs.parquet")
            documents = [{"id": number, "tokens": each} for number in ids for each in documents_of(number)]
            pq.write_table(pa.Table.from_pylist(documents), self[name, "packs"], row_group_size=8)


def documents_of(number):
    """Together they fill one pack, whose tokens tell its number."""
    tokens = list(range(100 * number, 100 * number + PACK.length))
    return [tokens[: number % PACK.length], [], tokens[number % PACK.length :]]


def members_of(number):
    return range(1 + number % 3)


def stored_row(number, member):
    tokens = list(range(number, number + (number + member) % 4))
    row = {"id": number, "parity": number % 2, "x": number + member / 4, "y": member}
    return row | {"tokens": tokens, "ones": [1] * (number % 2), "twos": [2] * (member + 1)}


def rows_of(batch):
    """Its samples' ids, once their values have been checked."""
    if "segment_ids" in batch:
        ids = [segments[0][0] // 100 for segments in packs_in(batch)]
        assert packs_in(batch) == [list(filter(None, documents_of(number))) for number in ids]
        batch = {"id": ids, "is_padding": batch.get("is_padding", False)}
    if "dense" in batch:
        values = {name: as_lists(batch[name]) for name in ("id", "dense", "tokens")}
        is_grouped = not torch.is_tensor(batch["dense"])
        ids = values["id"]
        samples = [[stored_row(i, n) for n in (members_of(i) if is_grouped else [0])] for i in ids]
        for name, value_of in {"dense": itemgetter("x", "y"), "tokens": itemgetter("tokens")}.items():
            expected = [[list(value_of(row)) for row in rows] for rows in samples]
            assert values[name] == (expected if is_grouped else [rows[0] for rows in expected])
        sparse = as_lists(batch["sparse"].values if is_grouped else batch["sparse"])
        assert sparse == [row[name] for name in ("ones", "twos") for rows in samples for row in rows]
    return setups.rows_of(batch)


@dataclass(frozen=True)
class Job:
    kind: str
    rows: int
    remainder: str
    virtual_shards: int
    seed: int
    samples: str
    ragged_format: str
    pool: str

    def open(self, url, rank=0, count=1, remainder=None):
        remainder, size = remainder or self.remainder, STEP_ROWS // count
        options = {"cur_shard": rank, "shard_count": count, "virtual_shards": self.virtual_shards}
        options |= {
            "seed": self.seed,
            "shuffle_buffer_size": 30,
            "ragged_format": self.ragged_format,
            "group_by": "id" if "groups" in self.samples else None,
        }
        options |= {"series": {"schema_fields": PAIRS}, "packs": {"pack": PACK}}.get(self.samples, STACKED)
        options |= {"reader_pool_type": self.pool, "shard_remainder": remainder}
        sources, weights = {name: url[name, self.samples] for name in SOURCES}, {"common": 2, "rare": 1}
        if self.kind == "mixture":
            readers = {name: make_reader(each, **options) for name, each in sources.items()}
            mixture = mix(readers, weights, rows_per_epoch=self.rows)
            return make_parquet_loader(mixture, size, drop_last=remainder == "drop")
        if self.kind == "dict":
            options |= {"weights": weights, "rows_per_epoch": self.rows}
            return make_parquet_loader(sources, size, drop_last=remainder == "drop", **options)
        url, options["filters"] = (
            url["all", self.samples],
            [("id", "<", self.rows + 2 * (self.samples == "series"))],
        )
        if self.kind == "DataLoader":
            return DataLoader(make_reader(url, **options), size)
        return make_parquet_loader(url, size, drop_last=remainder == "drop", **options)


@functools.cache
def order_of(job, url, epoch):
    with job.open(url, remainder="keep") as loader:
        loader.sampler.set_epoch(epoch)
        order = [row for batch in loader for row in rows_of(batch)]
    if job.kind in ("mixture", "dict"):
        assert len(order) == job.rows and abs(sum(row < RARE for row in order) - job.rows / 3) < 1
        so_far = Counter(order + [row for earlier in range(epoch) for row in order_of(job, url, earlier)])
        for source in SOURCES.values():
            assert max(so_far[row] for row in source) - min(so_far[row] for row in source) <= 1
    else:
        assert sorted(order) == list(range(job.rows))
    return order


def dealt(job, order, first, count):
    """Each rank's batches, from a position on."""
    size, ranks = STEP_ROWS // count, [[] for _ in range(count)]
    for position in range(first, len(order)):
        ranks[position % count].append(order[position])
    fewest, most = min(map(len, ranks)), max(map(len, ranks))
    if job.remainder == "pad":
        ranks = [rows + [PADDING] * (most - len(rows)) for rows in ranks]
    if job.remainder == "drop":
        ranks = [rows[: fewest - (0 if job.kind == "DataLoader" else fewest % size)] for rows in ranks]
    batches = [[rows[start : start + size] for start in range(0, len(rows), size)] for rows in ranks]
    steps = max(map(len, batches))
    return [own if len(own) == steps else [*own[:-1], own[-1][:-1], own[-1][-1:]] for own in batches]


jobs = st.builds(
    Job,
    st.sampled_from(["one call", "mixture", "dict", "DataLoader"]),
    st.sampled_from([12, 13, 14, 25, 27, 38, 47]),
    st.sampled_from(["keep", "pad", "drop"]),
    st.sampled_from([12, 24]),
    st.integers(0, 1),
    st.sampled_from(["rows", "series", "groups", "scattered groups", "packs"]),
    st.sampled_from(["rows", "offsets"]),
    st.sampled_from(["dummy", "dummy", "thread"]),
).filter(lambda job: (job.kind, job.remainder) != ("DataLoader", "keep"))


class RankHistories(RuleBasedStateMachine):
    def __init__(self, url):
        super().__init__()
        self.url, self.loaders, self.checkpoints = url, [], []

    @initialize(job=jobs, count=rank_counts)
    def start(self, job, count):
        self.job = job
        self._open(count)
        self._stand_at(0, None)

    def teardown(self):
        self._open(0)

    @rule(steps=st.integers(2, 5), saver=st.integers(0, 3), peekers=st.sets(st.integers(0, 3)))
    def loop_for_some_steps(self, steps, saver, peekers):
        """Some ranks peek first. The saver saves after each step."""
        expected, (epoch, first) = self._expected(), self._start()
        if not self.has_peeked and len(expected[0]) > 0:
            for rank in peekers & set(range(len(self.loaders))):
                assert rows_of(next(iter(self.loaders[rank]))) == expected[rank][0]
        loops, found = [islice(loader, steps) for loader in self.loaders], []
        for step in zip(*loops, strict=True):
            found.append(list(map(rows_of, step)))
            is_last = len(found) == len(expected[0])
            position = self.job.rows if is_last else first + sum(len(rows) for each in found for rows in each)
            state = self.loaders[saver % len(self.loaders)].state_dict()
            self.checkpoints.append((through_json(state), epoch, position))
        assert found == [list(step) for step in zip(*expected, strict=True)][:steps]
        self._stand_at(epoch + 1, None)

    @precondition(lambda self: self._expected()[0])
    @rule()
    def peek_on_every_rank(self):
        for loader, batches in zip(self.loaders, self._expected(), strict=True):
            assert rows_of(next(iter(loader))) == batches[0]
        if self.has_peeked:
            self._stand_at(self._start()[0] + 1, None)
        self.has_peeked = True

    @rule(epoch=st.integers(0, 3))
    def set_epoch(self, epoch):
        for loader in self.loaders:
            loader.sampler.set_epoch(epoch)
        self._stand_at(epoch, self.loaded if epoch == self.epoch else None)

    @precondition(lambda self: self.checkpoints)
    @rule(age=st.integers(0, 5), count=st.none() | rank_counts)
    def resume(self, age, count):
        state, epoch, position = self.checkpoints[-1 - age % len(self.checkpoints)]
        if count is not None:
            self._open(count)
        if self.job.remainder == "keep" and 0 < self.job.rows - position < len(self.loaders):
            with pytest.raises(ValueError, match="Every rank needs a row"):
                self.loaders[0].load_state_dict(state)
            self._open(1)
        for loader in self.loaders:
            loader.load_state_dict(state)
        self._stand_at(epoch, position)

    @rule()
    def go_on_with_pickled_copies(self):
        copies = pickle.loads(pickle.dumps(self.loaders))
        self._open(0)
        self.loaders = copies

    @invariant()
    def lengths_are_known(self):
        whole = len(dealt(self.job, range(self.job.rows), 0, len(self.loaders))[0])
        for loader, batches in zip(self.loaders, self._expected(), strict=True):
            assert (len(loader), loader.batches_left) == (whole, len(batches))

    def _open(self, count):
        for loader in self.loaders:
            loader.reader.stop()
        self.loaders = [self.job.open(self.url, rank, count) for rank in range(count)]

    def _stand_at(self, epoch, loaded):
        self.epoch, self.loaded, self.has_peeked = epoch, loaded, False

    def _start(self):
        return self.epoch, self.loaded or 0

    def _expected(self):
        return dealt(self.job, order_of(self.job, self.url, self.epoch), self.loaded or 0, len(self.loaders))
