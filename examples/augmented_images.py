"""An image classifier on Hugging Face's layout, with random crops and a corrupt file.

It is interrupted and resumed, and gets the very same batches as a run that is not.
"""

import json
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sklearn.datasets import load_digits

from petastorm_repeat import TransformSpec
from petastorm_repeat.pytorch import make_parquet_loader

EPOCHS, SIDE, MARGIN = 4, 16, 1


def write_digits(folder):
    """As `datasets` stores images: files of any size, in a struct."""
    digits = load_digits()
    sizes = [(24 + number % 17,) * 2 for number in range(len(digits.images))]
    pictures = map(cv2.resize, (digits.images * 15).astype(np.uint8), sizes)
    files = [{"bytes": cv2.imencode(".png", each)[1].tobytes(), "path": None} for each in pictures]
    files[77]["bytes"] = b"<html>404</html>"
    table = pa.table({"image": files, "label": digits.target})
    (folder / "data").mkdir()
    pq.write_table(table[:1500], folder / "data" / "train-00000-of-00001.parquet", 100)
    pq.write_table(table[1500:], folder / "data" / "test-00000-of-00001.parquet", 100)


def random_crop(row, rng):
    top, left = rng.integers(MARGIN + 1, size=2)
    return {**row, "image": row["image"][top : top + SIDE, left : left + SIDE]}


def batches(folder, state=None):
    """Each batch of the training run, with the state after it."""
    crop = TransformSpec(random_crop, [("image", np.uint8, (SIDE, SIDE, 3), False)], with_rng=True)
    options = {"decode_images": {"image": (SIDE + MARGIN,) * 2}, "transform_spec": crop, "on_bad_row": "pad"}
    with make_parquet_loader(folder, 32, split="train", **options) as loader:
        if state:
            loader.load_state_dict(json.loads(state))
        for epoch in range(loader.epoch, EPOCHS):
            loader.set_epoch(epoch)
            for batch in loader:
                yield batch, json.dumps(loader.state_dict())
        assert [bad.row for bad in loader.reader.bad_rows] == [77]


def main(folder):
    write_digits(folder)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(SIDE * SIDE * 3, 10))
    optimizer, run = torch.optim.Adam(model.parameters(), 0.005), list(batches(folder))
    for batch, _ in run:
        losses = torch.nn.functional.cross_entropy(
            model(batch["image"] / 255), batch["label"], reduction="none"
        )
        (losses * ~batch["is_padding"]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for (resumed, _), (batch, _) in zip(batches(folder, run[59][1]), run[60:], strict=True):
        assert all(torch.equal(resumed[name], batch[name]) for name in batch)
    print(f"The {len(run) - 60} batches after a restart are the same, bit for bit.")

    with make_parquet_loader(folder, 1000, split="test", decode_images={"image": (SIDE, SIDE)}) as loader:
        (test,) = loader
    accuracy = (model(test["image"] / 255).argmax(1) == test["label"]).float().mean()
    assert accuracy > 0.8
    print(f"Accuracy on the test split: {accuracy:.0%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
