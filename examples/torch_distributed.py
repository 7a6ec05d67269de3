"""Two processes train one model with DistributedDataParallel on gloo, and each epoch is exact across them.

Run with no arguments, it writes a small dataset and starts the ranks locally. They stop inside an epoch,
start again from their checkpoint, and save reports that are then merged.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist

from petastorm_repeat import EpochValidator
from petastorm_repeat.pytorch import make_parquet_loader
from petastorm_repeat.validation import EpochReport

WORKERS, EPOCHS, ROWS, BATCH_SIZE = 2, 3, 1009, 24


def train(rank, url, folder, stop_at=None):
    # Under torchrun, this is just init_process_group().
    rendezvous = Path(folder, f"rendezvous-{stop_at is None}").as_uri()
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=WORKERS)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with make_parquet_loader(url, BATCH_SIZE) as loader:
        run(rank, model, optimizer, loader, folder, stop_at)
    dist.barrier()
    dist.destroy_process_group()


def run(rank, model, optimizer, loader, folder, stop_at):
    # One rank's states of these serve all ranks. Each has a validator of its own.
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint, checked = Path(folder, "checkpoint.pt"), Path(folder, f"validator-{rank}.pt")
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    validator = EpochValidator("id", expected=loader.reader)
    if checked.exists():
        validator.load_state_dict(torch.load(checked))

    for epoch in range(loader.epoch, EPOCHS):
        for step, batch in enumerate(validator.watch(loader)):
            loss = torch.nn.functional.mse_loss(model(batch["x"][:, None])[:, 0], batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if (epoch, step) == stop_at:
                if rank == 0:
                    torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
                torch.save(validator.state_dict(), checked)
                return
    validator.report().save(Path(folder, f"report-{rank}.parquet"))
    slope = model.module.weight.item()
    assert abs(slope - 3) < 0.1, f"the slope should be near 3, but is {slope}"


def main():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        x = np.random.default_rng(0).normal(size=ROWS).astype(np.float32)
        url = str(Path(folder, "data.parquet"))
        pq.write_table(pa.table({"id": np.arange(ROWS), "x": x, "y": 3 * x + 1}), url, row_group_size=150)
        torch.multiprocessing.spawn(train, (url, folder, (1, 7)), nprocs=WORKERS)
        torch.multiprocessing.spawn(train, (url, folder), nprocs=WORKERS)
        report = EpochReport.merge(Path(folder, f"report-{rank}.parquet") for rank in range(WORKERS))
        print(report)
        report.assert_exact()
        assert [epoch.count for epoch in report.epochs] == [ROWS] * EPOCHS
        print(f"{EPOCHS} exact epochs of {ROWS} rows on {WORKERS} workers")


if __name__ == "__main__":
    main()
