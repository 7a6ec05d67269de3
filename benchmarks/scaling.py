"""How time and memory follow the rows, the epochs, the files, the workers and the store."""

import time
import tracemalloc
from itertools import islice

import numpy as np

from benchmarks.measuring import OURS, medians, megabytes, ratio, run_once, show
from benchmarks.release import exported
from benchmarks.workloads import WORKLOADS, made


def ours(folder, name="table", **arguments):
    return {"contender": "pipeline", "package": OURS, "url": folder.as_uri(), "name": name, **arguments}


def memory(settings):
    rows, huge = settings.rows(WORKLOADS["table"].rows), settings.rows(6_400_000)
    table = made(settings.data, "table", rows)
    cases = {
        "the table": (ours(table), rows),
        "workers_count=2": (ours(table, workers_count=2), rows),
        "10 times the rows": (ours(made(settings.data, "table", 10 * rows)), 10 * rows),
        "50 epochs": (ours(table, num_epochs=50), rows, 50),
        "one row group of 1 GB": (ours(made(settings.data, "table", huge, huge)), huge),
    }
    results = medians(settings, cases)
    lines = [
        (
            label,
            f"{r['rows']:,.0f}",
            f"{r['speed']:,.0f}",
            megabytes(r),
            f"{r['peak'] / results['the table']['peak']:.2f}x",
        )
        for label, r in results.items()
    ]
    show("memory", ("case", "rows", "rows/s", "peak MB", "peak / the table's"), lines)
    return results


def hidden_memory(settings):
    """Rows that take far more memory than the footers show, read with no framework."""
    slices = {"shuffle_row_drop_partitions": 50, "shuffle_buffer_size": 100_000}
    cases = {
        "a transform that makes images": ("ids", WORKLOADS["ids"].rows, {"makes_images": True}),
        "one group of repeated 5 kB texts": ("repeated text", WORKLOADS["repeated text"].rows, {}),
        "800 MB in 4% of a group's rows": ("skewed", WORKLOADS["skewed"].rows, {}),
        "the table, groups cut into 50": ("table", 400_000, slices),
    }
    results, lines = {}, []
    for label, (name, rows, options) in cases.items():
        sizes = settings.rows(rows), 10 * settings.rows(rows)
        runs = [ours(made(settings.data, name, size), name, contender="paused", **options) for size in sizes]
        few, many = results[label] = [run_once(*each) for each in zip(runs, sizes, strict=True)]
        growth = f"{many['peak'] / few['peak']:.2f}x"
        lines.append((label, f"{sizes[0]:,}", megabytes(few), megabytes(many), growth))
    show("memory that footers do not show", ("case", "rows", "peak MB", "10 times the rows", "ratio"), lines)
    return results


def first_batch(settings):
    rows = settings.rows(400_000)
    folders = {
        f"{files:,} files": made(settings.data, "table", rows, max(rows // files, 100)) for files in (4, 4000)
    }
    versions, results, lines = {"now": {}, "then": {"source": str(exported(settings))}}, {}, []
    for label, folder in folders.items():
        cases = {name: (ours(folder, chain="first batch", **source),) for name, source in versions.items()}
        results[label] = medians(settings, cases)
        now, then = results[label].values()
        lines.append((label, f"{now['seconds']:.2f}", f"{then['seconds']:.2f}", ratio(now, then)))
    show("time to the first batch", ("case", "seconds", f"at {settings.against}", "speed"), lines)
    return results


def bucketing(settings):
    rows = settings.rows(WORKLOADS["tokens"].rows)
    folder = made(settings.data, "tokens", rows)
    arguments = {"contender": "padded", "url": folder.as_uri(), "name": "tokens"}
    methods = ("bucket_by", "bucket_by_sequence_length")
    results = medians(settings, {method: (arguments | {"method": method}, rows) for method in methods})
    lines = [(label, f"{r['speed']:,.0f}", f"{r['padding']:.1%}") for label, r in results.items()]
    show("lengths from 1 to 1,000, batches of 64", ("method", "rows/s", "padding"), lines)
    return results


def planning(settings):
    from petastorm_repeat._order.addresses import Units
    from petastorm_repeat._order.options import Shard, Shuffle
    from petastorm_repeat._order.order import Order
    from petastorm_repeat._order.state import State

    rows = np.random.default_rng(0).integers(5_000, 15_001, settings.rows(1_000_000))
    results = {}
    for label, shard in {
        "fixed shards": Shard(500, 1024),
        "dealt anew": Shard(500, 1024, each_epoch=True),
    }.items():
        tracemalloc.start()
        start = time.perf_counter()
        order = Order(Units(rows, rows), Shuffle(buffer_size=100_000), shard)
        (whole,) = order.ranges(State(0, 0, 0, 1), 0)
        planned = sum(len(window.order(window.stop - window.start)) for window in order.windows(whole))
        assert planned == rows.sum() // 1024 + (rows.sum() % 1024 > 500)
        results[label] = {"seconds": time.perf_counter() - start, "peak": tracemalloc.get_traced_memory()[1]}
        tracemalloc.stop()
    lines = [(label, f"{r['seconds']:.2f}", megabytes(r)) for label, r in results.items()]
    show(f"one of 1,024 workers plans {rows.sum():,} rows", ("case", "seconds", "peak MB"), lines)
    return results


def resuming(settings):
    from petastorm_repeat import make_batch_reader

    rows = settings.rows(10 * WORKLOADS["table"].rows)
    url, options = (
        made(settings.data, "table", rows),
        {"shuffle_buffer_size": 200_000, "batch_size": 1024, "seed": 0},
    )

    def seconds(consumed):
        with make_batch_reader(url, **options) as reader:
            state = reader.state_dict(consumed=consumed)
        start = time.perf_counter()
        with make_batch_reader(url, **options) as reader:
            reader.load_state_dict(state)
            assert len(list(islice(reader, 1))) == 1
            return time.perf_counter() - start

    runs = [[seconds(rows * percent // 100) for percent in (1, 99)] for _ in range(settings.repeats + 2)]
    results = dict(zip(("at 1%", "at 99%"), np.median(runs, 0).tolist(), strict=True))
    show(
        f"open, resume and read one batch of {rows:,} rows",
        ("case", "seconds"),
        [(k, f"{v:.3f}") for k, v in results.items()],
    )
    return results
