"""Score a dataset on two ranks, get killed, start again, and have each prediction written exactly once.

Each file of predictions holds the loader's state in its footer, and gets its name only when it is complete.
So one rename commits both the predictions and the place to go on from, and no kill can fall between them.
"""

import json
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from petastorm_repeat.pytorch import make_parquet_loader

ROWS, RANKS, BATCH_SIZE = 2003, 2, 100


def model(x):
    return torch.sigmoid(3 * x + 1)


def score(url, output, rank, killed_at):
    """The ranks never wait for each other, so each keeps its own place."""
    done = sorted(output.glob(f"rank-{rank}-*.parquet"))
    unfinished = output / f".rank-{rank}"  # Readers of Parquet pass over names that start with a dot.
    with make_parquet_loader(url, BATCH_SIZE, shuffle=False, cur_shard=rank, shard_count=RANKS) as loader:
        if done:
            loader.load_state_dict(json.loads(pq.read_schema(done[-1]).metadata[b"loader"]))
        print(f"rank {rank} has {loader.batches_left} of {len(loader)} batches left", flush=True)
        for number, batch in enumerate(loader, len(done)):
            columns = {"id": batch["id"].numpy(), "prediction": model(batch["x"]).numpy()}
            state = json.dumps(loader.state_dict())
            pq.write_table(pa.table(columns, metadata={"loader": state}), unfinished)
            if number == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)
            unfinished.replace(output / f"rank-{rank}-{number:09}.parquet")


def run_job(url, output, killed_at=(None, None)):
    # Forking spares each rank the import of torch. It is safe only before this process reads or scores.
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=score, args=(url, output, rank, killed_at[rank])) for rank in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return [rank.exitcode for rank in ranks]


def main(folder):
    url, output = folder / "data.parquet", folder / "predictions"
    x = np.random.default_rng(0).standard_normal(ROWS, np.float32)
    pq.write_table(pa.table({"id": np.arange(ROWS), "x": x}), url, row_group_size=300)
    output.mkdir()

    assert run_job(url, output, killed_at=(3, 7)) == [-signal.SIGKILL] * RANKS
    assert run_job(url, output) == [0] * RANKS
    assert run_job(url, output) == [0] * RANKS  # A job that has finished adds nothing.

    written = pq.read_table(output).sort_by("id")
    assert written["id"].to_pylist() == list(range(ROWS))
    np.testing.assert_allclose(written["prediction"], model(torch.from_numpy(x)), rtol=1e-5)
    print(f"each of {ROWS} predictions was written once")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
