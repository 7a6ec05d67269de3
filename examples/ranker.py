"""Train a ranker with a listwise loss on whole queries. It is killed on two ranks, and finishes on one."""

import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist

from petastorm_repeat.pytorch import make_parquet_loader

QUERIES, QUERIES_A_STEP, EPOCHS = 203, 16, 3
TRUE_WEIGHTS = np.array([2, -1, 0.5], np.float32)


def write_searches(path):
    """A row for each document that a query found. Returns each query's documents."""
    rng = np.random.default_rng(0)
    query = np.repeat(np.arange(QUERIES), rng.integers(2, 12, QUERIES))
    features = rng.standard_normal((3, len(query)), np.float32)
    columns = {"query": query, "document": np.arange(len(query)), "relevance": TRUE_WEIGHTS @ features}
    columns |= {f"feature_{number}": values for number, values in enumerate(features)}
    pq.write_table(pa.table(columns), path, row_group_size=100)  # Row groups cut through queries.
    return [np.flatnonzero(query == each).tolist() for each in range(QUERIES)]


def listwise_loss(scores, relevance, is_real):
    """ListNet's: the cross entropy of two softmaxes over each query's documents, summed over the queries."""
    scores, relevance = scores.masked_fill(~is_real, -1e9), relevance.masked_fill(~is_real, -1e9)
    return torch.nn.functional.cross_entropy(scores, relevance.softmax(1), reduction="sum")


def train(url, checkpoint, ranks=1, killed_at=None):
    """Goes on from the checkpoint if there is one. Returns the weights, and all that they were trained on."""
    torch.manual_seed(0)
    model, seen = torch.nn.Linear(3, 1, bias=False), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    loader = make_parquet_loader(
        url, QUERIES_A_STEP // ranks, group_by="query", stack_fields={"features": "feature_.*"}, pad_value=-1
    )
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        states, seen = torch.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(states[name])
        print(f"going on in epoch {loader.epoch}, with {loader.batches_left} of {len(loader)} steps left")
    scorer = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model

    with loader:
        for epoch in range(loader.epoch, EPOCHS):
            for step, batch in enumerate(loader, 1):
                scores = scorer(batch["features"])[..., 0]  # From (queries, documents, features).
                loss = listwise_loss(scores, batch["relevance"], is_real=batch["document"] >= 0)
                optimizer.zero_grad()
                (loss * ranks / QUERIES_A_STEP).backward()  # The ranks' gradients are averaged.
                optimizer.step()

                groups = zip(batch["query"].tolist(), batch["document"], strict=True)
                seen += from_all_ranks([(epoch, query, ids[ids >= 0].tolist()) for query, ids in groups])
                if step % 4 == 0 and (ranks == 1 or dist.get_rank() == 0):
                    states = {name: part.state_dict() for name, part in parts.items()}
                    torch.save((states, seen), checkpoint.with_suffix(".new"))
                    checkpoint.with_suffix(".new").replace(checkpoint)
                if (epoch, step) == killed_at:
                    os.kill(os.getpid(), signal.SIGKILL)
    return model.weight.detach()[0], seen


def from_all_ranks(items):
    if not dist.is_initialized():
        return items
    lists = [None] * dist.get_world_size()
    dist.all_gather_object(lists, items)
    return [item for each in lists for item in each]


def doomed_rank(rank, url, checkpoint):
    # Under torchrun, this is just init_process_group().
    dist.init_process_group("gloo", checkpoint.with_name("rendezvous").as_uri(), rank=rank, world_size=2)
    train(url, checkpoint, ranks=2, killed_at=(1, 6))


def main(folder):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    url, checkpoint = folder / "searches.parquet", folder / "checkpoint.pt"
    documents = write_searches(url)

    # Forking spares each rank the import of torch. It is safe only before this process reads or trains.
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=doomed_rank, args=(rank, url, checkpoint)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert -signal.SIGKILL in [rank.exitcode for rank in ranks] and checkpoint.exists()

    weights, seen = train(url, checkpoint)
    assert sorted(seen) == [(epoch, *group) for epoch in range(EPOCHS) for group in enumerate(documents)]
    print(f"each of {QUERIES} queries was trained on whole, and once in each of {EPOCHS} epochs")

    uninterrupted, _ = train(url, folder / "uninterrupted.pt")
    torch.testing.assert_close(weights, uninterrupted)
    np.testing.assert_allclose(weights, TRUE_WEIGHTS, atol=0.1)
    print(f"the weights are those of an uninterrupted run: {weights.numpy()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
