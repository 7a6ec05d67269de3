"""Train TorchRec's DLRM on a Delta table of clicks, which has nulls, ids as text and users' histories.

It needs the `delta` extra and TorchRec. scripts/setup shows how to install that beside a CPU build of torch.
"""

import tempfile

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from deltalake import write_deltalake
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

from petastorm_repeat import EpochValidator, TransformSpec
from petastorm_repeat.pytorch import make_parquet_loader

ROWS, EPOCHS, BUCKETS = 6000, 3, 1000
DENSE, TEXTS, HISTORIES = ["visits", "price"], ["site", "device"], ["viewed", "bought"]
SPARSE = TEXTS + HISTORIES


def write_clicks(url):
    """A click depends on a number, a text and a history, so the model must get each kind right."""
    rng = np.random.default_rng(0)

    def with_nulls(values):
        return pa.array(values, mask=rng.random(ROWS) < 0.05)

    def histories():
        return [rng.integers(12, size=length).tolist() for length in rng.integers(7, size=ROWS)]

    price, site, viewed = rng.standard_normal(ROWS, np.float32), rng.integers(20, size=ROWS), histories()
    appeal = np.where(site % 2, 1, -1) + np.array([1.5 if 7 in each else -0.5 for each in viewed]) - price
    columns = {
        "id": np.arange(ROWS),
        "day": np.arange(ROWS) * 6 // ROWS,
        "clicked": appeal > 0,
        "visits": with_nulls(rng.poisson(2, ROWS).astype(np.int16)),
        "price": with_nulls(price),
        "site": with_nulls([f"site-{each}" for each in site]),
        "device": with_nulls(rng.choice(["phone", "tablet", "desktop"], ROWS)),
        "viewed": with_nulls(viewed),
        "bought": with_nulls(histories()),
    }
    write_deltalake(url, pa.table(columns), partition_by="day")


def hash_texts(batch):
    """Makes each text a list of one id. Python's hash() would give other ids in each process."""
    for name in TEXTS:
        batch[name] = (pd.util.hash_array(batch[name]) % BUCKETS).astype(np.int64)[:, None]
    return batch


def open_clicks(url, filters):
    ids = [(name, np.int64, (None,), False) for name in TEXTS]
    return make_parquet_loader(
        url,
        batch_size=128,
        filters=filters,
        fill_nulls={float: 0, int: 0, list: 0, str: ""},
        ragged_fields=HISTORIES,
        transform_spec=TransformSpec(hash_texts, edit_fields=ids, batch_format="numpy"),
        stack_fields={"dense": DENSE, "sparse": SPARSE},
    )


def predict(model, batch):
    """This is all that lies between a batch and TorchRec."""
    sparse = KeyedJaggedTensor(SPARSE, values=batch["sparse"].values, offsets=batch["sparse"].offsets)
    return model(batch["dense"], sparse)[:, 0]


def main(url):
    write_clicks(url)
    torch.manual_seed(0)
    tables = [EmbeddingBagConfig(BUCKETS, 8, name=name, feature_names=[name]) for name in SPARSE]
    model = DLRM(EmbeddingBagCollection(tables), len(DENSE), [16, 8], over_arch_layer_sizes=[16, 1])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    with open_clicks(url, [("day", "<", 5)]) as loader:
        validator = EpochValidator("id", expected=loader.reader)
        for _ in range(EPOCHS):
            for batch in validator.watch(loader):
                logits, clicked = predict(model, batch), batch["clicked"].float()
                optimizer.zero_grad()
                torch.nn.functional.binary_cross_entropy_with_logits(logits, clicked).backward()
                optimizer.step()
    validator.assert_exact()
    counts = [epoch.count for epoch in validator.report().epochs]
    assert counts == [ROWS * 5 // 6] * EPOCHS

    with open_clicks(url, [("day", "=", 5)]) as loader, torch.no_grad():
        hits = torch.cat([(predict(model, batch) > 0) == batch["clicked"] for batch in loader])
    accuracy = hits.float().mean().item()
    assert accuracy > 0.9, f"the accuracy should be above 0.9, but is {accuracy}"
    print(f"{EPOCHS} exact epochs of {counts[0]} rows; the accuracy on the next day is {accuracy:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
