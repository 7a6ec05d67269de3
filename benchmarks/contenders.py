"""One measurement in a process of its own: `python -m benchmarks.contenders JSON`.

A contender does its imports, then returns the function that is timed. That function opens the data, reads it
all, and returns the number of rows, the sum of their ids, and the time of the last.
"""

import gc
import importlib
import itertools
import json
import math
import os
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq

from benchmarks.counting import in_graph, in_python
from benchmarks.packers import hugging_face_packs, packs, plan_packs, token_floor
from benchmarks.torch_loaders import hugging_face_loader, lance_loader, mosaic_loader
from benchmarks.watching import Watch
from benchmarks.workloads import WORKLOADS, parts


def tensorflow():
    import tensorflow as tf

    in_graph(tf.data.Dataset.range(4).map(lambda number: {"id": number}).batch(2))  # Starts its runtime.
    return tf


def opener(package, url, workload, **options):
    module = importlib.import_module(f"{package}.reader")
    if not workload.is_table:
        importlib.import_module("cv2")
    return partial(module.make_batch_reader if workload.is_table else module.make_reader, url, **options)


def pipeline(package, url, name, chain="same code", dataset_options=None, **options):
    tf, workload = tensorflow(), WORKLOADS[name]
    to_dataset = importlib.import_module(f"{package}.tf_utils").make_petastorm_dataset
    open_reader = opener(package, url, workload, shuffle_rows=chain == "tuned", **options)

    def encode(row):
        return {
            "id": row.id,
            "image": tf.cast(row.image, tf.float32) / 255,
            "hot": tf.one_hot(row.id % 10, 10),
        }

    def run():
        with open_reader() as reader:
            dataset = to_dataset(reader, **(dataset_options or {}))
            if chain == "tuned":
                return in_graph(dataset.rebatch(workload.batch))
            dataset = dataset.unbatch() if workload.is_table else dataset
            dataset = dataset.map(encode) if chain == "map" else dataset
            dataset = dataset.shuffle(workload.buffer).batch(workload.batch)
            dataset = dataset.map(encode) if chain == "map last" else dataset
            return in_graph(dataset.take(1) if chain == "first batch" else dataset)

    return run


def rows(package, url, name):
    open_reader = opener(package, url, WORKLOADS[name])

    def run():
        with open_reader() as reader:
            return in_python([[row.id for row in reader]])

    return run


def batches(package, url, name, framework="NumPy", **options):
    """The reader's own shuffle and batches."""
    workload = WORKLOADS[name]
    loaders = importlib.import_module(f"{package}.pytorch") if framework == "torch" else None
    if framework == "TensorFlow":
        tensorflow()
        to_dataset = importlib.import_module(f"{package}.tf_utils").make_petastorm_dataset
    options |= {"shuffle_buffer_size": workload.buffer, "batch_size": workload.batch}
    open_reader = opener(package, url, workload, **options)

    def run():
        with open_reader() as reader:
            if framework == "TensorFlow":
                return in_graph(to_dataset(reader))
            if loaders is None:
                return in_python(batch.id for batch in reader)
            return in_python(batch["id"].numpy() for batch in loaders.DataLoader(reader, workload.batch))

    return run


def mixture(package, url, name):
    """Of the table's files in three parts, weighted so that each row comes once."""
    module, workload = importlib.import_module(package), WORKLOADS[name]
    files, options = parts(url.removeprefix("file://")), {"batch_size": workload.batch}
    mix, open_reader = (
        module.mix,
        partial(module.make_batch_reader, shuffle_buffer_size=workload.buffer, **options),
    )

    def run():
        readers = {str(first): open_reader(files[first::3]) for first in range(3)}
        with mix(readers, {name: each.num_rows for name, each in readers.items()}) as reader:
            return in_python(batch.id for batch in reader)

    return run


def loader(package, url, name, first_rows=None, watch=False, **options):
    importlib.import_module("cv2")
    make = importlib.import_module(f"{package}.pytorch").make_parquet_loader
    size, taken = options.pop("batch_size", WORKLOADS[name].batch), {}

    def run():
        watching = watch and Watch()
        with make(url, size, **options) as batches:
            loop = iter(batches)
            wanted = itertools.islice(loop, first_rows and math.ceil(first_rows / size))
            ids = (batch["id"] for batch in wanted)
            counts = in_python((each.values if isinstance(each, tuple) else each).numpy() for each in ids)
            taken.update(watching.stop() if watching else {})
        return counts

    run.afterwards = taken.copy
    return run


def by_hand(url, name, floats, lists):
    """What one writes with pyarrow for an embedding model. It shuffles only inside a row group."""
    import torch

    size, random = WORKLOADS[name].batch, np.random.default_rng(0)

    def batches_of(part, number):
        table = pq.ParquetFile(part).read_row_group(number, ["id", *floats, *lists], use_threads=False)
        table = table.take(random.permutation(len(table))).combine_chunks()
        ids, dense = table["id"].to_numpy(), np.stack([table[each].to_numpy() for each in floats], axis=1)
        jagged = [
            (each.values.to_numpy(), each.offsets.to_numpy()) for each in (table[n].chunk(0) for n in lists)
        ]
        for first in range(0, len(table), size):
            batch = {
                "id": torch.tensor(ids[first : first + size]),
                "dense": torch.from_numpy(dense[first : first + size]),
            }
            for column, (values, offsets) in zip(lists, jagged, strict=True):
                own = offsets[first : first + size + 1]
                batch[column] = torch.from_numpy(values[own[0] : own[-1]]), torch.from_numpy(own - own[0])
            yield batch

    def run():
        files = parts(url.removeprefix("file://"))
        groups = [(part, number) for part in files for number in range(pq.read_metadata(part).num_row_groups)]
        return in_python(batch["id"].numpy() for group in groups for batch in batches_of(*group))

    return run


def hugging_face_photographs(url, name):
    """Its Arrow copy is made before the clock starts, and it has a worker process for each core."""
    folder = url.removeprefix("file://")
    os.environ["HF_DATASETS_CACHE"] = f"{folder}-datasets-cache"
    import datasets
    import torch
    from PIL import Image

    def resize(rows):
        images = [
            np.array(image.convert("RGB").resize((224, 224), Image.BILINEAR)) for image in rows["image"]
        ]
        return {"id": rows["id"], "image": images}

    dataset = datasets.Dataset.from_parquet(list(map(str, parts(folder)))).cast_column(
        "image", datasets.Image()
    )
    options = {"shuffle": True, "num_workers": os.cpu_count(), "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(dataset.with_transform(resize), WORKLOADS[name].batch, **options)
    return lambda: in_python(batch["id"].numpy() for batch in loader)


def paused(package, url, name, makes_images=False, **options):
    """It waits after the first element, so that all that can be read ahead is."""
    workload = WORKLOADS[name]
    if makes_images:
        options["transform_spec"] = importlib.import_module(package).TransformSpec(
            lambda row: {**row, "image": np.ones((224, 224, 3), np.float32)},
            edit_fields=[("image", np.float32, (224, 224, 3), False)],
        )
    sizes = {"batch_size": workload.batch} if workload.is_table else {}
    open_reader = opener(package, url, workload, seed=0, **sizes, **options)

    def run():
        with open_reader() as reader:
            first = next(reader)
            time.sleep(2)
            return in_python(np.ravel(element.id) for element in itertools.chain([first], reader))

    return run


def floor(url, name, num_epochs=1, columns=None, threads=None):
    import cv2

    files = parts(url.removeprefix("file://"))
    groups = [(part, number) for part in files for number in range(pq.read_metadata(part).num_row_groups)]

    def decode(group):
        table = pq.ParquetFile(group[0]).read_row_group(group[1], columns, use_threads=False)
        if name == "jpeg":
            for cell in table["image"]:
                cv2.imdecode(np.frombuffer(cell.as_buffer(), np.uint8), cv2.IMREAD_UNCHANGED)
        return table["id"].to_numpy()

    def run():
        with ThreadPoolExecutor(threads or os.cpu_count()) as pool:
            return in_python(pool.map(decode, groups * num_epochs))

    return run


def tfrecord(url, name):
    from benchmarks.tfrecords import read_records, write_records

    tensorflow()
    folder, workload = url.removeprefix("file://"), WORKLOADS[name]
    write_records(folder, name)
    return lambda: in_graph(read_records(folder, name, workload.buffer, workload.batch))


def hugging_face(url, name):
    folder, workload = url.removeprefix("file://"), WORKLOADS[name]
    os.environ["HF_DATASETS_CACHE"] = f"{folder}-datasets-cache"
    import datasets

    def run():
        stream = datasets.IterableDataset.from_parquet(list(map(str, parts(folder)))).with_format("arrow")
        batches = stream.shuffle(seed=0, buffer_size=workload.buffer).iter(workload.batch)
        return in_python(batch["id"].to_numpy() for batch in batches)

    return run


def grain(url, name):
    import grain

    workload, extra = WORKLOADS[name], grain.experimental

    def run():
        files = grain.MapDataset.source(list(map(str, parts(url.removeprefix("file://"))))).shuffle(0)
        stream = extra.InterleaveIterDataset(files.map(extra.ParquetIterDataset), cycle_length=2)
        batches = extra.WindowShuffleIterDataset(stream, window_size=workload.buffer, seed=0).batch(
            workload.batch
        )
        return in_python(batch["id"] for batch in batches)

    return run


def padded(url, name, method):
    """Batches of like length from a token column. The tokens are positive, so a zero is padding."""
    tf = tensorflow()
    from petastorm_repeat import make_parquet_dataset, make_petastorm_dataset, make_reader

    def bucketed():
        if method == "bucket_by":
            return make_parquet_dataset(url, 64, pad_value=0, bucket_by="tokens")
        rows = make_petastorm_dataset(make_reader(url)).shuffle(100_000).map(lambda row: row._asdict())
        bounds = list(range(50, 1000, 50))
        return rows.bucket_by_sequence_length(
            lambda row: tf.size(row["tokens"]), bounds, [64] * (len(bounds) + 1)
        )

    def padding():
        counts = np.sum(
            [(b["tokens"].size, np.count_nonzero(b["tokens"])) for b in bucketed().as_numpy_iterator()], 0
        )
        return {"padding": 1 - counts[1] / counts[0]}

    def run():
        return in_graph(bucketed())

    run.afterwards = padding
    return run


def peak_bytes():
    """Of this program alone: on Linux, getrusage would count the process that started it."""
    status = Path("/proc/self/status")
    if not status.exists():
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024


CONTENDERS = {
    f.__name__: f
    for f in (
        pipeline,
        rows,
        batches,
        paused,
        floor,
        tfrecord,
        hugging_face,
        grain,
        padded,
        mixture,
        loader,
        by_hand,
        packs,
        plan_packs,
        token_floor,
        hugging_face_packs,
        hugging_face_loader,
        lance_loader,
        mosaic_loader,
        hugging_face_photographs,
    )
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    importlib.import_module("pandas")  # pyarrow would import it on first use, inside the timed part.
    arguments = json.loads(sys.argv[1])
    if "source" in arguments:  # Another version of the package.
        sys.path.insert(0, arguments.pop("source"))
    for module in arguments.pop("imports", ()):  # Those that the package would import on first use.
        importlib.import_module(module)
    timed = CONTENDERS[arguments.pop("contender")](**arguments)
    # A full collection of the imports' objects takes up to half a second, and would strike at random.
    gc.collect()
    gc.freeze()
    resident, start = psutil.Process().memory_info().rss, time.time()
    count, id_sum, end = timed()
    result = {"seconds": end - start, "rows": count, "id_sum": id_sum, "peak": peak_bytes()}
    result["added"] = result["peak"] - resident
    print("\n" + json.dumps(result | getattr(timed, "afterwards", dict)()))
