"""Trains on scikit-learn's digits with accelerate, stops inside an epoch, and resumes from the checkpoint."""

import tempfile
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits

from petastorm_repeat.accelerate import prepare_loader
from petastorm_repeat.pytorch import make_parquet_loader

EPOCHS = 3
trained = Counter()


def train(url, checkpoint, *, resume=False, stop_after=None):
    accelerator, model = Accelerator(), torch.nn.Linear(64, 10)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01))
    loader = prepare_loader(accelerator, make_parquet_loader(url, batch_size=64))
    if resume:
        accelerator.load_state(checkpoint)
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for step, batch in enumerate(loader):
            accelerator.backward(torch.nn.functional.cross_entropy(model(batch["pixels"]), batch["label"]))
            optimizer.step()
            optimizer.zero_grad()
            trained.update(batch["id"].tolist())
            if (epoch, step) == stop_after:
                accelerator.save_state(checkpoint)
                return


with tempfile.TemporaryDirectory() as folder:
    pixels, labels = load_digits(return_X_y=True)
    table = pa.table({"id": range(len(labels)), "pixels": list((pixels / 16).astype("f")), "label": labels})
    pq.write_table(table, url := f"{folder}/digits.parquet", row_group_size=200)

    train(url, f"{folder}/checkpoint", stop_after=(1, 10))
    train(url, f"{folder}/checkpoint", resume=True)

assert trained == dict.fromkeys(range(len(labels)), EPOCHS)
print(f"Each of {len(labels)} rows was trained on {EPOCHS} times.")
