"""Two processes train one model with DistributedDataParallel on gloo, and each epoch is exact across them.

Run with no arguments, it writes a small dataset, starts the workers locally, and merges their reports.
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

from petastorm_repeat import EpochValidator, make_reader
from petastorm_repeat.pytorch import DataLoader
from petastorm_repeat.validation import EpochReport

WORKERS, EPOCHS, ROWS, BATCH_SIZE = 2, 3, 1009, 24


def train(rank, url, folder):
    dist.init_process_group("gloo", Path(folder, "rendezvous").as_uri(), rank=rank, world_size=WORKERS)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    # Shards of 505 and 504 rows would make 22 and 21 batches, and one worker would wait for ever.
    reader = make_reader(
        url, seed=0, cur_shard=rank, shard_count=WORKERS, shard_remainder="pad", reshard_each_epoch=True
    )
    validator = EpochValidator("id", expected=reader)
    with DataLoader(reader, BATCH_SIZE, shuffling_queue_capacity=200) as loader:
        for epoch in range(EPOCHS):
            reader.set_epoch(epoch)
            for batch in validator.watch(loader):
                errors = model(batch["x"][:, None])[:, 0] - batch["y"]
                loss = (errors**2 * (batch["is_padding"] == 0)).sum() / BATCH_SIZE
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    validator.report().save(Path(folder, f"report-{rank}.parquet"))
    dist.barrier()
    dist.destroy_process_group()
    slope = model.module.weight.item()
    assert abs(slope - 3) < 0.1, f"the slope should be near 3, but is {slope}"


def main():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        x = np.random.default_rng(0).normal(size=ROWS).astype(np.float32)
        url = str(Path(folder, "data.parquet"))
        pq.write_table(pa.table({"id": np.arange(ROWS), "x": x, "y": 3 * x + 1}), url, row_group_size=150)
        torch.multiprocessing.spawn(train, (url, folder), nprocs=WORKERS)
        report = EpochReport.merge(Path(folder, f"report-{rank}.parquet") for rank in range(WORKERS))
        print(report)
        report.assert_exact()
        assert [epoch.count for epoch in report.epochs] == [ROWS] * EPOCHS
        print(f"{EPOCHS} exact epochs of {ROWS} rows on {WORKERS} workers")


if __name__ == "__main__":
    main()
