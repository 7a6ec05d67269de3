"""Contenders that pack tokens. What they count as rows are tokens, with no padding or eos."""

import itertools
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.workloads import PACK_LENGTH, WORKLOADS, parts

BATCH = WORKLOADS["documents"].batch


def token_floor(url):
    groups = [(part, n) for part in parts(url) for n in range(pq.read_metadata(part).num_row_groups)]

    def decode(group):
        table = pq.ParquetFile(group[0]).read_row_group(group[1], ["input_ids"], use_threads=False)
        return sum(len(chunk.values) for chunk in table["input_ids"].chunks)

    def run():
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return sum(pool.map(decode, groups)), 0, time.time()

    return run


def opener(url, **options):
    """No scan is kept from an earlier run."""
    from petastorm_repeat import Pack
    from petastorm_repeat.pytorch import make_parquet_loader

    def opened():
        with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
            return make_parquet_loader(url, BATCH, pack=Pack("input_ids", PACK_LENGTH, **options))

    return opened


def packs(url, **options):
    opened, found = opener(url, **options), {}

    def run():
        with opened() as loader:
            tokens = sum(int((batch["segment_ids"].numpy() > 0).sum(dtype="u4")) for batch in loader)
            found["padding"] = 1 - tokens / (loader.reader.num_rows * PACK_LENGTH)
            return tokens, 0, time.time()

    run.afterwards = found.copy
    return run


def plan_packs(url, **options):
    opened = opener(url, **options)
    return lambda: (opened().reader.num_rows, 0, time.time())


def hugging_face_packs(url, first_tokens):
    """Streaming, with a `map` that joins a thousand documents and cuts them. It neither shuffles nor labels.

    It works on Arrow's tables, which is far faster than Python's lists.
    """
    os.environ["HF_DATASETS_CACHE"] = f"{url}-datasets-cache"
    import datasets

    def cut(documents):
        tokens = documents["input_ids"].combine_chunks().flatten()
        whole = tokens[: len(tokens) - len(tokens) % PACK_LENGTH]
        return pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(whole, PACK_LENGTH)})

    def run():
        stream = datasets.IterableDataset.from_parquet(list(map(str, parts(url))), columns=["input_ids"])
        batches = stream.with_format("arrow").map(cut, batched=True).iter(BATCH)
        wanted = itertools.islice(batches, first_tokens // BATCH // PACK_LENGTH + 1)
        return (
            sum(batch["input_ids"].combine_chunks().flatten().to_numpy().size for batch in wanted),
            0,
            time.time(),
        )

    return run
