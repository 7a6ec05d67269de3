"""Train a PyTorch model on scikit-learn's digits from Parquet, stopping and resuming in mid-epoch."""

import tempfile
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sklearn.datasets import load_digits

from petastorm_repeat import make_batch_reader
from petastorm_repeat.predicates import in_pseudorandom_split
from petastorm_repeat.pytorch import DataLoader


def write_digits(folder):
    digits = load_digits()
    pixels = list((digits.data / 16).astype("float32"))
    table = pa.table({"id": range(len(pixels)), "pixels": pixels, "label": digits.target})
    pq.write_table(table, Path(folder) / "digits.parquet", row_group_size=200)
    return len(table)


def open_loader(folder, subset):
    reader = make_batch_reader(folder, seed=0, predicate=in_pseudorandom_split([0.8, 0.2], subset, "id"))
    return DataLoader(reader, batch_size=32, shuffling_queue_capacity=1000)


def train(model, optimizer, batches):
    """Returns the ids that were trained on."""
    ids = []
    for batch in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch["pixels"]), batch["label"]).backward()
        optimizer.step()
        ids += batch["id"].tolist()
    return ids


def main(folder):
    rows = write_digits(folder)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    with open_loader(folder, subset=0) as loader:
        before_the_stop = train(model, optimizer, islice(loader, 10))
        state = loader.state_dict()  # Save it beside the model's.

    with open_loader(folder, subset=0) as loader:
        loader.load_state_dict(state)
        epochs = [before_the_stop + train(model, optimizer, loader)]
        epochs += [train(model, optimizer, loader) for _ in range(4)]

    with open_loader(folder, subset=1) as loader, torch.no_grad():
        batches = list(loader)
        hits = torch.cat([model(batch["pixels"]).argmax(1) == batch["label"] for batch in batches])

    held_out = [i for batch in batches for i in batch["id"].tolist()]
    for number, ids in enumerate(epochs):
        assert sorted(ids + held_out) == list(range(rows))
        print(f"epoch {number}: {len(ids)} rows, each once, starting {ids[:4]}")
    accuracy = hits.float().mean().item()
    print(f"accuracy on {len(hits)} held-out rows: {accuracy:.3f}")
    assert accuracy > 0.9


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
