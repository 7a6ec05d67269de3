"""Other PyTorch loaders, on local files. Each gets a copy in its own format before the clock starts."""

import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.counting import in_python
from benchmarks.workloads import WORKLOADS, parts

WORKERS = {"num_workers": os.cpu_count(), "multiprocessing_context": "fork"}


def copied(url, suffix, write):
    """`write` takes a new folder and the Parquet files."""
    folder = url.removeprefix("file://")
    copy, unfinished = Path(f"{folder}-{suffix}"), Path(f"{folder}-{suffix}-unfinished")
    if not copy.exists():
        shutil.rmtree(unfinished, ignore_errors=True)
        write(str(unfinished), list(map(str, parts(folder))))
        unfinished.rename(copy)
    return str(copy)


def decoded(cell):
    import cv2

    return cv2.cvtColor(cv2.imdecode(np.frombuffer(cell, np.uint8), cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)


def tensors(table):
    """Images are decoded as the floor decodes them."""
    import torch

    def values(name):
        if name == "image":
            return np.stack([decoded(cell.as_buffer()) for cell in table[name]])
        return np.array(table[name])

    return {name: torch.from_numpy(values(name)) for name in table.schema.names}


def shuffled_batches(dataset, name, **options):
    """The dataset is asked for a whole batch at once, which is the fastest way to use one."""
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    batches = BatchSampler(RandomSampler(dataset), WORKLOADS[name].batch, drop_last=False)
    loader = DataLoader(dataset, None, sampler=batches, collate_fn=tensors, **options)
    return lambda: in_python(batch["id"].numpy() for batch in loader)


def hugging_face_loader(url, name):
    folder = url.removeprefix("file://")
    os.environ["HF_DATASETS_CACHE"] = f"{folder}-datasets-cache"
    import datasets

    dataset = datasets.Dataset.from_parquet(list(map(str, parts(folder))))
    return shuffled_batches(dataset.with_format("arrow"), name, **WORKERS)


def lance_loader(url, name):
    """It has threads of its own and cannot be forked, so it gets no worker processes."""
    import lance

    class Rows:
        def __init__(self, path):
            self.dataset = lance.dataset(path)

        def __len__(self):
            return self.dataset.count_rows()

        def __getitem__(self, rows):
            return self.dataset.take(rows)

    path = copied(url, "lance", lambda path, files: lance.write_dataset(pq.read_table(files), path))
    return shuffled_batches(Rows(path), name)


def mosaic_loader(url, name):
    from streaming import MDSWriter, StreamingDataset
    from torch.utils.data import DataLoader

    def write(path, files):
        table = pq.read_table(files)
        kinds = {"int64": "int64", "float": "float32", "binary": "bytes"}
        with MDSWriter(out=path, columns={f.name: kinds[str(f.type)] for f in table.schema}) as writer:
            for row in table.to_pylist():
                writer.write(row)

    class Images(StreamingDataset):
        def __getitem__(self, index):
            row = super().__getitem__(index)
            return {**row, "image": decoded(row["image"])}

    path, batch = copied(url, "mds", write), WORKLOADS[name].batch
    dataset = (Images if name == "jpeg" else StreamingDataset)(local=path, shuffle=True, batch_size=batch)
    return lambda: in_python(each["id"].numpy() for each in DataLoader(dataset, batch, **WORKERS))
