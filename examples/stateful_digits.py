"""Trains on scikit-learn's digits through a StatefulDataLoader, stops inside an epoch, and resumes."""

import tempfile
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sklearn.datasets import load_digits
from torchdata.stateful_dataloader import StatefulDataLoader

from petastorm_repeat import make_reader
from petastorm_repeat.pytorch import ReaderDataset

EPOCHS = 3
trained = Counter()


def train(url, checkpoint, *, resume=False, stop_after=None):
    model, first_epoch = torch.nn.Linear(64, 10), 0
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with make_reader(url, shuffle_buffer_size=500) as reader:
        loader = StatefulDataLoader(ReaderDataset(reader, batch_size=64), batch_size=None, num_workers=2)
        parts = [model, optimizer, loader]
        if resume:
            first_epoch, states = torch.load(checkpoint)
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
        for epoch in range(first_epoch, EPOCHS):
            for step, batch in enumerate(loader):
                torch.nn.functional.cross_entropy(model(batch["pixels"]), batch["label"]).backward()
                optimizer.step()
                optimizer.zero_grad()
                trained.update(batch["id"].tolist())
                if (epoch, step) == stop_after:
                    torch.save((epoch, [part.state_dict() for part in parts]), checkpoint)
                    return


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        pixels, labels = load_digits(return_X_y=True)
        pixels = list((pixels / 16).astype("f"))
        table = pa.table({"id": range(len(labels)), "pixels": pixels, "label": labels})
        pq.write_table(table, url := f"{folder}/digits.parquet", row_group_size=200)

        train(url, f"{folder}/checkpoint", stop_after=(1, 10))
        train(url, f"{folder}/checkpoint", resume=True)

    assert trained == dict.fromkeys(range(len(labels)), EPOCHS)
    print(f"Each of {len(labels)} rows was trained on {EPOCHS} times.")
