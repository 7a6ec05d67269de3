"""Groups, offsets and stacks as PyTorch's loaders give them."""

import numpy as np
import pytest
import torch

from petastorm_repeat import EpochValidator, Jagged, TransformSpec, make_reader
from petastorm_repeat._adapters.torch.converter import _pinned
from petastorm_repeat._adapters.torch.values import map_nested
from petastorm_repeat.ngram import NGram
from petastorm_repeat.pytorch import (
    BatchedDataLoader,
    DataLoader,
    InMemBatchedDataLoader,
    ReaderDataset,
    make_parquet_loader,
)
from petastorm_repeat.validation import EpochReport
from tests.support.grouped import ROWS, as_lists, groups_in, stored_groups, stored_row, write_groups

OFFSETS = {"ragged_fields": ["tags"], "ragged_format": "offsets"}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_groups(tmp_path_factory.mktemp("groups"))


def by_id(groups):
    return sorted(groups, key=lambda group: group["id"])


@pytest.mark.parametrize("spec", [None, TransformSpec(lambda row: row)])
@pytest.mark.parametrize("form", ["rows", "offsets"])
@pytest.mark.parametrize("key", ["query", "user"])
def test_ranks_make_equal_steps_of_whole_groups(url, tmp_path, key, form, spec):
    options = {"group_by": key, "ragged_fields": ["tags"], "ragged_format": form, "transform_spec": spec}
    found, steps = [], set()
    for rank in range(2):
        with make_parquet_loader(url, 3, cur_shard=rank, shard_count=2, **options) as loader:
            validator = EpochValidator("id", expected=loader.reader)
            batches = list(validator.watch(loader))
            steps |= {len(batches), len(loader)}
        validator.report().save(tmp_path / f"{rank}.parquet")
        found += [group for batch in batches for group in groups_in(batch)]
    assert (by_id(found), len(steps)) == (stored_groups([key]), 1)
    EpochReport.merge(sorted(tmp_path.iterdir())).assert_exact()
    if form == "offsets":
        assert batches[0]["vector"].values.shape[1:] == (2,)
        assert type(batches[0]["tags"].values) is Jagged


def test_pad_value_and_bucket_by_work_on_groups(url):
    options = {"schema_fields": ["id", "query", "vector", "text"], "bucket_by": "id"}
    with make_parquet_loader(url, 4, group_by="query", pad_value=-1, **options) as loader:
        batches = list(loader)
    assert all(batch["vector"].shape == (*batch["id"].shape, 2) for batch in batches)
    found = sorted(ids[ids >= 0].tolist() for batch in batches for ids in batch["id"])
    assert found == [group["id"] for group in stored_groups(["query"])]


@pytest.mark.parametrize("options", [{}, {"group_by": "query"}, {"stack_fields": {"m": ["tags", "user"]}}])
def test_a_change_in_place_does_not_reach_a_later_epoch(url, options):
    with make_parquet_loader(url, 5, row_id_field="row", **OFFSETS, **options) as loader:
        before = []
        for batch in loader:
            before.append(as_lists(batch))
            map_nested(lambda part: torch.is_tensor(part) and part.zero_(), batch)
        loader.set_epoch(0)
        assert list(map(as_lists, loader)) == before


LOADERS = {
    "DataLoader": lambda reader: DataLoader(reader, 4),
    "transform_fn": lambda reader: BatchedDataLoader(reader, 4, transform_fn=lambda each: torch.tensor(each)),
    "workers": lambda reader: torch.utils.data.DataLoader(ReaderDataset(reader, 4), None, num_workers=2),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_every_loader_gives_jagged_tensors(url, kind):
    with make_reader(url, ["id", "tags", "x", "user"], stack_fields={"m": "x|user"}, **OFFSETS) as reader:
        batches = list(LOADERS[kind](reader))
    assert all(type(b["tags"]) is Jagged and all(map(torch.is_tensor, b["tags"])) for b in batches)
    found = [row for b in batches for row in zip(*(as_lists(b[n]) for n in ("id", "tags", "m")), strict=True)]
    assert sorted(found) == [(r["id"], r["tags"], [r["user"], r["x"]]) for r in map(stored_row, range(ROWS))]


def test_the_steps_of_a_series_are_jagged_too(url):
    ngram = NGram({0: ["id"], 1: ["tags"]}, 1, "id", span_row_groups=True)
    with make_parquet_loader(url, 7, schema_fields=ngram, **OFFSETS) as loader:
        for batch in loader:
            assert as_lists(batch[1]["tags"]) == [stored_row(i + 1)["tags"] for i in batch[0]["id"].tolist()]


def test_both_parts_of_a_jagged_are_pinned(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor + 1)
    pinned = map_nested(_pinned, [{"a": Jagged(torch.zeros(1), torch.zeros(2))}])[0]["a"]
    assert (type(pinned), np.concatenate(pinned).tolist()) == (Jagged, [1, 1, 1])


def test_the_in_memory_loader_refuses_offsets(url):
    with make_reader(url, **OFFSETS) as reader, pytest.raises(ValueError, match="Use make_parquet_loader"):
        InMemBatchedDataLoader(reader)
