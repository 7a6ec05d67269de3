"""Opens loaders on two ranks of a real process group. Usage: URL OTHER_URL FOLDER.

It saves, for each case and rank, the ids that came or the error. The ranks take turns, so that it is known
which comes first, and a rank that waited for the other would hang.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import lightning
import pyarrow as pa
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from petastorm_repeat import make_reader
from petastorm_repeat.pytorch import DataLoader, ReaderDataset, make_parquet_loader
from tests.support.datasets import ids_of

url, other_url, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])


def shard(rank, **options):
    return make_reader(url, cur_shard=rank, shard_count=2, **options)


def alone_and_then_together(rank):
    if rank == 0:
        list(make_parquet_loader(url, 3, seed=5))
    return make_parquet_loader(url, 10)


def two_on_the_same_data(rank):
    loaders = [make_parquet_loader(url, 10, seed=seed, filters=[("id", ">=", seed)]) for seed in (0, 7)]
    for loader in loaders[:: 1 if rank else -1]:
        next(iter(loader))
    return loaders[0]


def loading_on(ranks, rank):
    loader = make_parquet_loader(url, 5)
    state = loader.state_dict()
    if rank == 0:
        list(loader)
    if rank in ranks:
        loader.load_state_dict(state)
    return loader


def training(batches):
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.0)
    for batch in batches:
        optimizer.step()
        yield batch


def append(name):
    import deltalake

    table = folder / name
    first = deltalake.DeltaTable(table).to_pyarrow_dataset().count_rows() if table.exists() else 0
    deltalake.write_deltalake(table, pa.table({"id": range(first, first + 20)}), mode="append")
    return str(table)


def early(rank):
    return EARLY


def same_seed_and_files(rank):
    return make_parquet_loader(url, 10, seed=LIFE)


CASES = {
    "seed": lambda rank: make_parquet_loader(url, 10, seed=42 + rank),
    "batch size": lambda rank: make_parquet_loader(url, 10 + rank),
    "files": lambda rank: make_parquet_loader([url, other_url][rank], 10),
    "same shard": lambda rank: make_parquet_loader(url, 10, cur_shard=0, shard_count=2),
    "filters of plain shards": lambda rank: DataLoader(shard(rank, filters=[("id", ">", rank)]), 10),
    "seeds of new shards": lambda rank: ReaderDataset(shard(rank, seed=rank, reshard_each_epoch=True), 10),
    "a state on one": lambda rank: loading_on([0], rank),
    "a state on all": lambda rank: loading_on([0, 1], rank),
    "unsharded": lambda rank: training(DataLoader(make_reader(url), 10)),
    "unsharded dataset": lambda rank: training(ReaderDataset(make_reader(url), 10)),
    "unsharded in workers": lambda rank: torch.utils.data.DataLoader(
        ReaderDataset(make_reader(url), 10), None, num_workers=1
    ),
    "seeds of plain shards": lambda rank: DataLoader(shard(rank, seed=rank), 10),
    "alone and then together": alone_and_then_together,
    "two on the same data": two_on_the_same_data,
    "all on each, as asked": lambda rank: training(
        DataLoader(make_reader(url, cur_shard=0, shard_count=1), 10)
    ),
    "evaluating": lambda rank: DataLoader(make_reader(url), 10),
    "files of their own": lambda rank: training(DataLoader(make_reader([url, other_url][rank]), 10)),
    "table": lambda rank: make_parquet_loader(append("table"), 10),
    "table again": lambda rank: make_parquet_loader(append("table"), 10),
    "table of a reader": lambda rank: make_reader(append("read"), cur_shard=rank, shard_count=2),
    "table before the group": early,
    "restart": same_seed_and_files,
}


def outcome(case, rank):
    try:
        return ids_of(case(rank))
    except (ValueError, RuntimeError) as error:  # The latter if the other rank has left.
        return str(error)


def under_lightning():
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            raise ValueError("It has begun to train.")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    strategy = DDPStrategy(cluster_environment=LightningEnvironment())
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, enable_checkpointing=False, **quiet
    )
    trainer.fit(Model(), DataLoader(make_reader(url), 10))


def work(rank, port, life, turns):
    global EARLY, LIFE
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    found, LIFE = {}, life
    for turn in range(2):
        if turn == rank and not life:
            EARLY = make_parquet_loader(append("early"), 10)
        turns.wait(60)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    for name, case in {"restart": CASES["restart"]}.items() if life else CASES.items():
        for turn in range(2):
            if turn == rank:
                found[name] = outcome(case, rank)
            turns.wait(60)
    if life:
        found["lightning"] = outcome(lambda _: under_lightning(), rank)
    (folder / f"{life}-{rank}.json").write_text(json.dumps(found))
    os._exit(0)


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # It outlives the restart.
    for life in range(2):
        turns = context.Barrier(2)
        ranks = [context.Process(target=work, args=(rank, server.port, life, turns)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
            process.kill()
        assert [process.exitcode for process in ranks] == [0, 0]
        for key in server.list_keys():  # gloo would meet the addresses of the last life.
            if "petastorm_repeat" not in key:
                server.delete_key(key)
