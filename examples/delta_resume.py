"""Train on a Delta table, get killed, and finish the epoch exactly although the table has changed since."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from deltalake import DeltaTable, write_deltalake

from petastorm_repeat.pytorch import make_parquet_loader

ROWS = 1000


def append(table, ids):
    x = np.random.default_rng(0).standard_normal(len(ids), np.float32)
    write_deltalake(table, pa.table({"id": ids, "x": x, "y": 3 * x + 1}), mode="append")


def train(folder, killed_at=None):
    """Trains to the end of the epoch, from the checkpoint if there is one. Returns the ids that were seen."""
    model, seen, path = torch.nn.Linear(1, 1), [], folder / "checkpoint.pt"
    loader = make_parquet_loader(folder / "table", batch_size=50)
    if path.exists():
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])  # It reopens the version that the state is of.
        seen = saved["seen"]
    print(f"training on version {loader.reader.table_version}, after {len(seen)} rows", flush=True)

    for step, batch in enumerate(loader, 1):
        model.zero_grad()
        torch.nn.functional.mse_loss(model(batch["x"][:, None]), batch["y"][:, None]).backward()
        for weight in model.parameters():
            weight.data -= 0.2 * weight.grad
        seen += batch["id"].tolist()
        if step % 4 == 0:
            torch.save({"model": model.state_dict(), "loader": loader.state_dict(), "seen": seen}, path)
        if step == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
    print(f"y = {model.weight.item():.2f} x + {model.bias.item():.2f}")
    return seen


def main(folder):
    table = folder / "table"
    append(table, range(ROWS // 2))
    append(table, range(ROWS // 2, ROWS))
    assert subprocess.run([sys.executable, __file__, folder]).returncode == -signal.SIGKILL

    DeltaTable(table).delete("id % 3 = 0")
    append(table, range(ROWS, 2 * ROWS))
    DeltaTable(table).optimize.compact()
    print(f"killed; the table has moved on to version {DeltaTable(table).version()}")

    assert sorted(train(folder)) == list(range(ROWS))
    print(f"the epoch had each of its {ROWS} rows once")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(Path(sys.argv[1]), killed_at=10)
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(temporary))
