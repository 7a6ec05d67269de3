"""One order on any number of workers."""

import warnings
from itertools import islice, zip_longest

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from petastorm_repeat import (
    EpochValidator,
    TransformSpec,
    _opening,
    make_batch_reader,
    make_petastorm_dataset,
    make_reader,
)
from petastorm_repeat._runtime import loading
from petastorm_repeat._runtime.memory import Allotment
from petastorm_repeat._sources.limits import GroupSize
from petastorm_repeat._sources.parquet.manifest import Manifest
from petastorm_repeat.predicates import in_lambda
from petastorm_repeat.pytorch import DataLoader, ReaderDataset
from petastorm_repeat.validation import EpochReport
from tests.support.datasets import ids_of, write_ids
from tests.support.resuming import assert_resumes_everywhere, through_json

SIZES = [17, 3, 29, 1, 22, 31]
ROWS = list(range(103))
COUNTS = [1, 2, 3, 4, 6, 12]
OPTIONS = {"virtual_shards": 12, "seed": 5, "shuffle_buffer_size": 36, "workers_count": 2}
NOT_THIRDS = in_lambda(["id"], lambda value: value % 3 > 0)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("data"), SIZES, text=str)


@pytest.fixture(scope="module", autouse=True)
def small_windows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_opening, "_MOST_ROUNDS", 2)
        yield


def workers(url, count, make=make_reader, **options):
    return [make(url, cur_shard=index, shard_count=count, **OPTIONS | options) for index in range(count)]


def real_ids(rows):
    return [int(row.id) for row in rows if not getattr(row, "is_padding", False)]


def in_turn(shares):
    return [row for step in zip_longest(*shares) for row in step if row is not None]


options = st.fixed_dictionaries(
    {
        "seed": st.integers(-5, 2**60),
        "shuffle_buffer_size": st.sampled_from([0, 12, 36, 50, 1000]),
        "shuffle_row_groups": st.booleans(),
        "shuffle_row_drop_partitions": st.sampled_from([1, 3]),
        "predicate": st.sampled_from([None, NOT_THIRDS]),
        "reader_pool_type": st.sampled_from(["thread", "dummy"]),
    }
)


@settings(max_examples=20)
@given(options, st.sampled_from(COUNTS))
def test_worker_r_of_w_gets_every_wth_row_of_one_exact_order(url, options, count):
    (whole,) = map(ids_of, workers(url, 1, **options))
    assert sorted(whole) == [row for row in ROWS if row % 3 or not options["predicate"]]
    for index, reader in enumerate(workers(url, count, **options)):
        assert (reader.num_rows, ids_of(reader)) == (len(whole[index::count]), whole[index::count])


@pytest.mark.slow
@settings(max_examples=40)
@given(
    options,
    st.sampled_from(["keep", "drop", "pad"]),
    st.lists(st.tuples(st.sampled_from(COUNTS), st.integers(0, 4)), min_size=1, max_size=3),
    st.sampled_from(COUNTS),
)
def test_one_state_resumes_on_any_count_in_the_same_order(url, options, remainder, runs, last):
    (whole,) = map(ids_of, workers(url, 1, **options))
    options, seen, state = {**options, "shard_remainder": remainder}, [], None
    for count, steps in [*runs, (last, None)]:
        readers = workers(url, count, **options)
        for reader in readers if state else ():
            reader.load_state_dict(state)
        steps = None if steps is None else min(steps, max((len(whole) - len(seen)) // count - 1, 0))
        shares = [list(islice(reader, steps)) for reader in readers]
        assert remainder == "keep" or len(set(map(len, shares))) == 1
        shift = len(seen) % count  # The worker whose position comes next.
        left = len(whole) - len(seen)
        seen += real_ids(in_turn(shares[shift:] + shares[:shift]))
        state, *others = (through_json(reader.state_dict()) for reader in readers)
        assert all(other == state for other in others)
    assert seen == whole[: len(whole) - left % last * (remainder == "drop")]


@pytest.mark.parametrize("remainder", ["keep", "drop", "pad"])
@pytest.mark.slow
def test_a_worker_resumes_at_every_position_of_two_epochs(url, remainder):
    def new():
        return make_reader(
            url, cur_shard=3, shard_count=4, num_epochs=2, shard_remainder=remainder, **OPTIONS
        )

    def resume(state):
        (reader := new()).load_state_dict(through_json(state))
        return reader

    assert_resumes_everywhere(lambda: (reader := new(), reader.state_dict), resume, tuple)


CONSUMERS = {
    "batch reader": lambda reader, size: reader,
    "loader": DataLoader,
    "torch dataset": ReaderDataset,
    "tf dataset": lambda reader, size: make_petastorm_dataset(reader).unbatch().batch(size),
}


@pytest.mark.parametrize("name", CONSUMERS)
def test_a_step_holds_the_same_rows_on_any_count_and_after_a_resume(url, name):
    def run(count, state=None):
        readers = workers(
            url,
            count,
            make_batch_reader,
            batch_size=12 // count,
            drop_final_batch=True,
            shard_remainder="drop",
        )
        for reader in readers if state else ():
            reader.load_state_dict(state)
        consumers = [CONSUMERS[name](reader, 12 // count) for reader in readers]
        steps = [sorted(ids_of(step)) for step in zip(*consumers, strict=True)]
        return steps, readers[-1].state_dict(consumed=3 * 12 // count)

    (whole,) = map(ids_of, workers(url, 1))
    steps, state = run(3)
    assert steps == [sorted(whole[first : first + 12]) for first in range(0, 96, 12)]
    assert (steps, state) == run(1)
    assert run(2, state)[0] == steps[3:]


@pytest.mark.parametrize("count", [1, 2])
def test_behind_a_datasets_shuffle_the_list_of_states_still_changes_hands(url, count):
    def rows(reader):
        return make_petastorm_dataset(reader).shuffle(5)

    old, new = workers(url, count), workers(url, 3)
    seen = [row for reader in old for row in ids_of(islice(rows(reader), 9))]
    states = [reader.state_dict(consumed=9) for reader in old]
    with pytest.raises(ValueError, match="pass the list"):
        new[0].load_state_dict(states[0])
    for reader in new:
        reader.load_state_dict(states)
    assert sorted(seen + [row for reader in new for row in ids_of(rows(reader))]) == ROWS


def test_states_of_different_steps_or_options_are_refused(url):
    first, second = workers(url, 2)
    next(first)
    with pytest.raises(ValueError, match="these differ"):
        first.load_state_dict([first.state_dict(), second.state_dict()])
    for one, other in [(12, 6), (12, None), (None, 12)]:
        (saver,), (loader,) = workers(url, 1, virtual_shards=one), workers(url, 1, virtual_shards=other)
        with pytest.raises(ValueError, match=f"virtual_shards was {one} and is now {other}"):
            loader.load_state_dict(saver.state_dict())


@pytest.mark.parametrize("name", ["loader", "torch dataset", "tf dataset", "torch workers"])
@pytest.mark.slow
def test_only_a_pass_to_its_last_batch_moves_to_the_next_epoch(tmp_path, name):
    (reader,) = workers(write_ids(tmp_path, [100] * 6), 1, make_batch_reader, batch_size=10)
    if name == "torch workers":
        consumer = torch.utils.data.DataLoader(ReaderDataset(reader, 10), batch_size=None, num_workers=1)
    else:
        consumer = CONSUMERS[name](reader, 10)
    epochs = [ids_of(reader.epoch(epoch)) for epoch in range(3)]
    assert epochs[0] != epochs[1]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Epoch")
        for epoch in epochs:
            next(iter(consumer))
            assert ids_of(islice(consumer, len(consumer))) == epoch


def test_a_loop_that_is_abandoned_has_used_up_its_epoch(url):
    (reader,) = workers(url, 1)
    loader = DataLoader(reader, 10)
    assert [ids_of(islice(loader, 6)) for _ in range(2)] == [ids_of(reader.epoch(n))[:60] for n in range(2)]


def test_workers_in_different_epochs_are_still_exact(url):
    assert sorted(row for n, reader in enumerate(workers(url, 4)) for row in ids_of(reader.epoch(n))) == ROWS


def test_every_batch_draws_on_all_of_sorted_storage(tmp_path):
    url = write_ids(tmp_path, [100] * 10)
    with make_batch_reader(url, virtual_shards=10, shuffle_buffer_size=100, batch_size=20) as reader:
        batches = [batch.id for batch in reader]
    assert all(np.bincount(batch // 100).tolist() == [2] * 10 for batch in batches)
    first_group = [row for batch in batches for row in batch if row < 100]
    assert first_group != sorted(first_group)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_worker_reads_each_of_its_own_groups_once_and_none_before_a_state(
    tmp_path, groups_read, monkeypatch, is_streamed
):
    url, streamed, stream = write_ids(tmp_path, [10] * 48), [], Manifest.stream
    options = {"virtual_shards": 4, "shuffle_buffer_size": 12}
    expected = ids_of(workers(url, 2, **options)[1])
    groups_read.clear()
    if is_streamed:
        monkeypatch.setattr(loading, "allotments", lambda *_: [Allotment(100, keeps_all=False)])
        monkeypatch.setattr(Manifest, "size_of", lambda *_: GroupSize(decoded=1000, decoder=10))
        monkeypatch.setattr(Manifest, "stream", lambda *a: streamed.append(a[1]) or stream(*a))
    (_, reader), (_, resumed) = workers(url, 2, **options), workers(url, 2, **options)
    assert ids_of(reader) == expected
    assert sorted(streamed + [group for group, _ in groups_read]) == sorted({row // 10 for row in expected})
    assert bool(streamed) == is_streamed
    resumed.load_state_dict(reader.state_dict(consumed=230))
    groups_read.clear(), streamed.clear()
    assert ids_of(resumed) == expected[230:]
    assert len(groups_read + streamed) == 2


def test_large_rows_make_a_window_of_fewer_rounds(tmp_path, monkeypatch):
    monkeypatch.setattr(_opening, "_MOST_ROUNDS", 4096)

    def rounds(size):
        url = write_ids(tmp_path / str(size), [4], blob=lambda i: bytes([i]) * size)
        return make_reader(url, virtual_shards=32)._runtime.pipeline.order.rounds

    assert (rounds(100), rounds(200_000)) == (4096, 6)


def test_the_order_of_a_seed_is_pinned_whatever_is_read_at_once(url, monkeypatch):
    for rounds in (1, 7, 1024):
        monkeypatch.setattr(_opening, "_MOST_ROUNDS", rounds)
        assert ids_of(*workers(url, 1))[10:50:4] == [63, 20, 56, 64, 18, 55, 65, 22, 59, 66]


@pytest.mark.parametrize("remainder", ["keep", "drop", "pad"])
def test_the_validator_agrees(url, remainder):
    reports = []
    for reader in workers(url, 4, predicate=NOT_THIRDS, filters=[("id", ">", 2)], shard_remainder=remainder):
        validator = EpochValidator("id", reader)
        list(validator.watch(reader))
        reports.append(validator.report())
    assert all(report.ok for report in [*reports, EpochReport.merge(reports)])


def test_there_may_be_fewer_rows_than_virtual_shards(tmp_path):
    assert (
        sorted(row for reader in workers(write_ids(tmp_path, [5]), 2) for row in ids_of(reader)) == ROWS[:5]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cur_shard": 0, "shard_count": 5}, r"\[1, 2, 3, 4, 6, 12\]"),
        ({"cur_shard": 0, "shard_count": 2, "seed": None}, "needs a seed"),
        ({"virtual_shards": 0}, "virtual_shards must be"),
        ({"virtual_shards": 10**9}, "at most"),
        ({"reshard_each_epoch": True}, "reshard_each_epoch"),
        ({"shuffle_rows": True, "shuffle_buffer_size": 0}, "shuffle_buffer_size shuffles"),
    ],
)
def test_what_does_not_fit_is_refused(url, options, message):
    with pytest.raises(ValueError, match=message):
        make_reader(url, **OPTIONS | options)


def test_a_transform_must_keep_the_rows(url):
    (reader,) = workers(url, 1, make_batch_reader, transform_spec=TransformSpec(lambda frame: frame[1:]))
    with pytest.raises(ValueError, match=r"virtual_shards.*must keep the number"):
        list(reader)
