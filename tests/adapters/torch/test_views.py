"""Batches share one converted column, yet each is its own."""

import io

import pytest
import torch

from petastorm_repeat import make_batch_reader
from petastorm_repeat.pytorch import BatchedDataLoader, DataLoader, make_parquet_loader
from tests.support.datasets import assert_exact_epochs, write_ids

LOADERS = {
    "NumPy": lambda url: make_batch_reader(url, batch_size=10, num_epochs=2),
    "DataLoader": lambda url: DataLoader(make_batch_reader(url, num_epochs=2), 10),
    "BatchedDataLoader": lambda url: BatchedDataLoader(make_batch_reader(url, num_epochs=2), 10),
    "make_parquet_loader": lambda url: make_parquet_loader(url, 10),
}


@pytest.fixture
def url(tmp_path):
    return write_ids(tmp_path, [5000] * 2, pair=lambda i: [i, -i])


@pytest.mark.parametrize("name", LOADERS)
def test_writing_into_a_batch_changes_no_other(url, name):
    ids = []
    with LOADERS[name](url) as batches:
        for batch in [*batches, *batches] if name == "make_parquet_loader" else batches:
            own, pair = (batch["id"], batch["pair"]) if isinstance(batch, dict) else batch
            assert pair.tolist() == [[i, -i] for i in own.tolist()]
            ids += own.tolist()
            pair[:] = -1
            if name != "NumPy":  # There, a column of single numbers is read-only.
                own[:] = -1
    assert_exact_epochs(ids, range(10_000), 2)


@pytest.mark.parametrize("name", list(LOADERS)[1:])
def test_a_saved_batch_holds_only_its_own_rows(url, name):
    with LOADERS[name](url) as batches:
        torch.save(next(iter(batches)), saved := io.BytesIO())
    assert saved.tell() < 4000
