import pickle
import threading
from itertools import islice

import numpy as np
import pytest
import torch

from petastorm_repeat._adapters.torch import parquet_loader
from petastorm_repeat._operators import bucket
from petastorm_repeat.predicates import in_lambda
from petastorm_repeat.pytorch import make_parquet_loader
from tests.support.datasets import ids_of, write_ids
from tests.support.resuming import assert_resumes_everywhere, through_json

ROWS = list(range(103))


def tokens_of(number):
    return [number] * (1 + number * 7 % 13)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    columns = {"tokens": tokens_of, "flag": lambda i: i % 2 == 0, "pair": lambda i: {"odd": i % 2 == 1}}
    return write_ids(tmp_path_factory.mktemp("data"), [17, 3, 29, 1, 22, 31], **columns)


def ranks(url, count, global_size=12, **options):
    options = {"pad_value": -1, **options}
    return [
        make_parquet_loader(url, global_size // count, cur_shard=rank, shard_count=count, **options)
        for rank in range(count)
    ]


def real_ids(batches):
    return [i for b in batches for i in b["id"][~b.get("is_padding", b["id"] < 0)].tolist()]


def steps(loaders, count=None):
    return [sorted(real_ids(step)) for step in zip(*(islice(each, count) for each in loaders), strict=True)]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("predicate", [None, in_lambda(["id"], lambda i: i % 3 > 0)])
def test_every_number_of_ranks_makes_the_same_exact_steps(url, drop_last, predicate):
    runs = [ranks(url, count, drop_last=drop_last, predicate=predicate) for count in (1, 2, 4)]
    selected = [row for row in ROWS if row % 3 or not predicate]
    epochs = [[steps(loaders) for loaders in runs] for _ in range(2)]
    for one, *others in epochs:
        assert others == [one, one]
        assert {len(loader) for loaders in runs for loader in loaders} == {len(one)}
        seen = [row for step in one for row in step]
        assert len(set(seen) & set(selected)) == len(seen) == len(selected) - len(selected) % 12 * drop_last
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2), (3, 4), (4, 4)])
@pytest.mark.parametrize("done", [1, 4, None])
@pytest.mark.slow
def test_one_ranks_state_resumes_any_number_and_set_epoch_keeps_it(url, before, after, done, drop_last):
    whole, old, new = (ranks(url, count, drop_last=drop_last) for count in (before, before, after))
    for loader in whole + old:
        loader.set_epoch(5)
    expected, length = steps(whole) + steps(whole), len(whole[0])
    found = steps(old, done or length)
    for epoch in (5, 6):
        for loader in new:
            if epoch == 5:
                loader.load_state_dict(through_json(old[-1].state_dict()))
            loader.sampler.set_epoch(epoch)
            assert len(loader) == length
        found += steps(new)
    assert found == expected


def test_a_number_of_ranks_that_does_not_fit_a_state_is_told_those_that_do(url):
    with pytest.raises(ValueError, match=r"\[1, 2, 4, 8, 16, 32\]"):
        ranks(url, 3)[0].load_state_dict(ranks(url, 1)[0].state_dict())


def test_another_epoch_discards_a_state(url):
    old, new, other = ranks(url, 1) + ranks(url, 1) + ranks(url, 1)
    list(islice(old, 3))
    new.load_state_dict(old.state_dict())
    new.set_epoch(1), other.set_epoch(1)
    assert ids_of(new) == ids_of(other)


def test_a_loader_made_before_the_process_group_takes_its_rank_and_keeps_its_state(url, monkeypatch):
    (old,), expected = ranks(url, 1), ranks(url, 2)[1]
    list(islice(old, 2))
    early = make_parquet_loader(url, 6, pad_value=-1)
    early.load_state_dict(old.state_dict())
    early = pickle.loads(pickle.dumps(early))
    monkeypatch.setattr(parquet_loader, "place_in_process_group", lambda: (1, 2))
    assert ids_of(early) == ids_of(expected)[12:]


def test_batches_have_true_types_and_are_padded(url):
    with make_parquet_loader(url, 10, shuffle=False, pad_value={"tokens": -1}) as loader:
        batches = list(loader)
    assert ids_of(batches) == ROWS
    for batch in batches:
        assert (
            {batch[name].dtype for name in ("flag", "is_padding")}
            == {batch["pair"]["odd"].dtype}
            == {torch.bool}
        )
        wanted = [tokens_of(i) for i in batch["id"].tolist()]
        assert batch["tokens"].tolist() == [row + [-1] * (max(map(len, wanted)) - len(row)) for row in wanted]
    assert loader.reader.stopped


def test_collating_and_pinning_run_ahead_of_the_loop(url, monkeypatch):
    threads = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda self: threads.append(threading.get_ident()) or -self
    )

    def collate(rows):
        assert rows[0]["flag"].dtype == np.bool_
        return {"parts": (torch.tensor([row["id"] for row in rows]), "text")}

    batches = list(make_parquet_loader(url, 10, collate_fn=collate, pin_memory=True))
    assert sorted(-i for batch in batches for i in batch["parts"][0].tolist()) == ROWS
    assert len(threads) == 11
    assert threading.get_ident() not in threads


@pytest.mark.parametrize("drop_last", [False, True])
def test_buckets_pad_less_and_resume_from_another_ranks_state(url, monkeypatch, drop_last):
    monkeypatch.setattr(bucket, "BATCHES_PER_SORT", 5)
    options = {"bucket_by": "tokens", "drop_last": drop_last, "global_size": 8}
    bucketed, plain = (list(ranks(url, 1, **options | change)[0]) for change in ({}, {"bucket_by": None}))
    assert sorted(ids_of(bucketed)) == sorted(ids_of(plain))
    assert sum((b["tokens"] < 0).sum() for b in bucketed) < sum((b["tokens"] < 0).sum() for b in plain) / 2

    def begin():
        first, second = ranks(url, 2, **options)
        return (batch for _, batch in zip(first, second, strict=True)), first.state_dict

    def resume(state):
        (second := ranks(url, 2, **options)[1]).load_state_dict(through_json(state))
        return second

    assert_resumes_everywhere(begin, resume, lambda batch: ids_of([batch]))
    old = ranks(url, 2, **options)[0]
    next(iter(old))
    with pytest.raises(ValueError, match="Make the loader as it was then"):
        ranks(url, 1, **options)[0].load_state_dict(old.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_epochs": 2}, "each loop is one epoch"),
        ({"pad_value": 0.5}, "must fit column 'tokens'"),
        ({"pad_value": "x"}, "must fit column 'tokens'"),
        ({"pad_value": {"id": 0}}, r"Choose from \['tokens'\]"),
        ({"pad_value": 0, "collate_fn": list}, "Pass one of them"),
        ({"bucket_by": "id"}, "holds scalars"),
        ({"drop_last": True, "filters": [("id", "<", 5)]}, "needs a full batch"),
        ({"cur_shard": 1}, "shard_count"),
        ({"shuffle": False, "shuffle_buffer_size": 9}, "Drop one"),
    ],
)
def test_what_does_not_fit_is_refused(url, options, message):
    with pytest.raises(ValueError, match=message):
        make_parquet_loader(url, 10, **options)


@pytest.mark.parametrize(
    ("name", "remedy"), [("num_workers", "workers_count"), ("sheed", "those of make_reader")]
)
def test_an_unknown_argument_is_told_what_to_use(url, name, remedy):
    with pytest.raises(TypeError, match=f"make_parquet_loader has no argument '{name}'.*{remedy}"):
        make_parquet_loader(url, 10, **{name: 4})


def test_a_collate_fn_runs_in_several_threads_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("petastorm_repeat._opening.usable_cores", lambda: 2)
    both = threading.Barrier(2, timeout=30)
    with make_parquet_loader(
        write_ids(tmp_path / "many", [4096]), 1024, collate_fn=lambda _: both.wait()
    ) as loader:
        assert sorted(loader) == [0, 0, 1, 1]
