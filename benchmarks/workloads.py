"""The benchmark's data. Every dataset has an `id` column, by which deliveries are checked."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

FLOATS = [f"x{number}" for number in range(40)]
# The greatest length of each list, and how many different values it holds.
LISTS = {"tokens": (128, 50_000), "history": (64, 1_000_000), "tags": (16, 1_000), "clicks": (8, 2)}
QUERY_ROWS = 16
PACK_LENGTH = 8192


@dataclass(frozen=True)
class Workload:
    rows: int
    group_rows: int
    buffer: int
    batch: int
    write: Callable
    is_table: bool = False


def table_columns(ids, random):
    return {"id": ids, **{name: random.standard_normal(len(ids), np.float32) for name in FLOATS}}


def mixed_columns(ids, random):
    words = pa.array([f"word-{number}" for number in range(50_000)])
    embedding = pa.array(random.standard_normal(len(ids) * 16, np.float32))
    return {
        "id": ids,
        **{name: random.standard_normal(len(ids), np.float32) for name in FLOATS[:8]},
        "category": words.take(random.integers(100, size=len(ids))),
        "query": words.take(random.integers(len(words), size=len(ids))),
        "embedding": pa.ListArray.from_arrays(np.arange(len(ids) + 1, dtype=np.int32) * 16, embedding),
    }


def list_columns(ids, random):
    def lists(longest, distinct):
        offsets = np.append(0, random.integers(1, longest + 1, len(ids)).cumsum())
        return pa.ListArray.from_arrays(offsets, random.integers(distinct, size=offsets[-1], dtype=np.int32))

    words = pa.array([f"word-{number}" for number in range(50_000)])
    text = lists(12, len(words))
    return {
        "id": ids,
        **{name: lists(*sizes) for name, sizes in LISTS.items()},
        "text": pc.binary_join(pa.ListArray.from_arrays(text.offsets, words.take(text.values)), " "),
    }


def click_columns(ids, random):
    lists = {name: each for name, each in list_columns(ids, random).items() if name in LISTS}
    floats = {name: random.standard_normal(len(ids), np.float32) for name in FLOATS[:13]}
    return {"id": ids, "query": ids // QUERY_ROWS, **floats, **lists}


def write_groups(folder, rows, group_rows, columns):
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    for number, first in enumerate(range(0, rows, group_rows)):
        table = pa.table(columns(np.arange(first, min(first + group_rows, rows)), random))
        pq.write_table(table, folder / f"part-{number:05d}.parquet", group_rows)


def write_images(folder, rows, group_rows, shape, codec, draw):
    from petastorm_repeat import write_dataset
    from petastorm_repeat._schema.stored import ROW_GROUPS_PER_FILE_KEY
    from petastorm_repeat.unischema import Unischema, UnischemaField

    field = UnischemaField("image", np.uint8, shape, codec)
    schema = Unischema("Images", [UnischemaField("id", np.int64, ()), field])

    def columns(ids, random):
        return {
            "id": ids,
            "image": pa.array([bytes(codec.encode(field, draw(random))) for _ in ids], pa.binary()),
        }

    # write_dataset sizes row groups in bytes, so it only lends its metadata to groups of a given length.
    template = folder.with_name(folder.name + "-template")
    write_dataset(template, schema, [{"id": 0, "image": np.zeros(shape, np.uint8)}])
    write_groups(folder, rows, group_rows, columns)
    sidecar = pq.read_schema(template / "_common_metadata")
    counts = "{" + ", ".join(f'"{path.name}": 1' for path in parts(folder)) + "}"
    metadata = {**sidecar.metadata, ROW_GROUPS_PER_FILE_KEY: counts}
    pq.write_metadata(sidecar.with_metadata(metadata), folder / "_common_metadata")
    shutil.rmtree(template)


def write_arrays(folder, rows, group_rows):
    from petastorm_repeat.codecs import NdarrayCodec

    def draw(random):
        return random.integers(256, size=(28, 28), dtype=np.uint8)

    write_images(folder, rows, group_rows, (28, 28), NdarrayCodec(), draw)


def write_digits(folder, rows, group_rows):
    from petastorm_repeat.codecs import NdarrayCodec

    def draw(random):
        """Four fifths are zeros, as in scanned digits, so Parquet compresses them."""
        image = np.zeros((28, 28), np.uint8)
        image[4:24, 4:24] = random.integers(256, size=(20, 20)) * (random.random((20, 5)) < 0.4).repeat(4, 1)
        return image

    write_images(folder, rows, group_rows, (28, 28), NdarrayCodec(), draw)


def write_jpegs(folder, rows, group_rows):
    import cv2

    from petastorm_repeat.codecs import CompressedImageCodec

    def draw(random):
        """Smooth, so that it compresses as a photograph does."""
        coarse = random.integers(256, size=(28, 28, 3), dtype=np.uint8)
        return cv2.resize(coarse, (224, 224), interpolation=cv2.INTER_CUBIC)

    write_images(folder, rows, group_rows, (224, 224, 3), CompressedImageCodec("jpeg"), draw)


def write_photographs(folder, rows, group_rows):
    """As Hugging Face stores them, with sides of 300 to 1,200 pixels and a camera's noise."""
    import cv2

    def draw(random):
        height = int(random.integers(300, 901))
        size = [height * 4 // 3, height][:: random.choice([1, -1])]
        image = cv2.resize(
            random.integers(256, size=(28, 28, 3), dtype=np.uint8), size, None, 0, 0, cv2.INTER_CUBIC
        )
        noisy = cv2.add(image, random.integers(16, size=image.shape, dtype=np.uint8))
        return {
            "bytes": cv2.imencode(".jpg", noisy, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes(),
            "path": "a.jpg",
        }

    write_groups(
        folder, rows, group_rows, lambda ids, random: {"id": ids, "image": [draw(random) for _ in ids]}
    )


def write_table(folder, rows, group_rows):
    write_groups(folder, rows, group_rows, table_columns)


def write_mixed(folder, rows, group_rows):
    write_groups(folder, rows, group_rows, mixed_columns)


def write_ids(folder, rows, group_rows):
    write_groups(folder, rows, group_rows, lambda ids, _: {"id": ids})


def write_repeated_text(folder, rows, group_rows):
    """One row group. Values of over 4 kB have no statistics, so the footer does not show their size."""
    texts, ids = pa.array([f"{number:05d}" * 1000 for number in range(100)]), np.arange(rows)
    folder.mkdir(parents=True)
    table = pa.table({"id": ids, "text": pa.DictionaryArray.from_arrays((ids % 100).astype(np.int32), texts)})
    pq.write_table(table, folder / "part-00000.parquet", rows, store_schema=False)


def write_skewed(folder, rows, group_rows):
    """In each row group, the first 4% of the rows hold all the bytes."""
    folder.mkdir(parents=True)
    large = pa.array([bytes(100_000)] * 100)
    for number, first in enumerate(range(0, rows, group_rows)):
        ids = np.arange(first, min(first + group_rows, rows))
        hundreds = len(ids) // 2500
        blobs = pa.chunked_array([large] * hundreds + [pa.array([b""] * (len(ids) - 100 * hundreds))])
        options = {"use_dictionary": False, "compression": "zstd", "write_batch_size": 10}
        pq.write_table(pa.table({"id": ids, "blob": blobs}), folder / f"part-{number:05d}.parquet", **options)


def write_tokens(folder, rows, group_rows):
    def columns(ids, random):
        offsets = np.concatenate([[0], np.cumsum(random.integers(1, 1001, len(ids)))]).astype(np.int32)
        tokens = random.integers(1, 30_000, offsets[-1], np.int32)
        return {"id": ids, "tokens": pa.ListArray.from_arrays(offsets, tokens)}

    write_groups(folder, rows, group_rows, columns)


def write_wide(folder, rows, group_rows):
    def columns(ids, random):
        return {"id": ids, **{f"x{n}": random.standard_normal(len(ids), np.float32) for n in range(999)}}

    write_groups(folder, rows, group_rows, columns)


def write_one_file(folder, rows, group_rows):
    folder.mkdir(parents=True)
    ids = np.arange(rows)
    pq.write_table(pa.table({"id": ids, "x": ids / 2}), folder / "part-00000.parquet", group_rows)


@contextmanager
def spark_session():
    """Every option of its Parquet writer is left at its default, so row groups have 128 MB."""
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    from pyspark.sql import SparkSession

    options = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.memory": "3g",
        "spark.driver.extraJavaOptions": "-XX:+UseParallelGC",  # It takes less CPU time than the default.
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    with SparkSession.builder.master("local[2]").config(map=options).getOrCreate() as spark:
        yield spark


def write_spark_table(folder, rows, _):
    with spark_session() as spark:
        columns = [f"float(randn({1000 * number})) AS {name}" for number, name in enumerate(FLOATS)]
        spark.range(rows, numPartitions=8).selectExpr("id", *columns).write.parquet(str(folder))


def write_spark_lists(folder, rows, _, columns=list_columns):
    """NumPy draws the values, since Spark is slow to make lists."""
    with tempfile.TemporaryDirectory() as scratch, spark_session() as spark:
        write_groups(Path(scratch) / "drawn", rows, 100_000, columns)
        spark.read.parquet(f"{scratch}/drawn").coalesce(2).write.parquet(str(folder))


def write_documents(folder, rows, group_rows):
    """Long-tailed lengths of about 500 tokens, each of which is drawn by Zipf's law from 50,000."""

    def columns(ids, random):
        lengths = np.clip(random.lognormal(5.6, 1.1, len(ids)), 1, PACK_LENGTH - 1).astype(np.int32)
        tokens = np.exp(random.random(lengths.sum(), np.float32) * np.log(np.float32(50_000))).astype(
            np.int32
        )
        return {
            "input_ids": pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), tokens),
            "length": lengths,
        }

    write_groups(folder, rows, group_rows, columns)


def write_short_documents(folder, rows, group_rows):
    """Only their number matters, so all files are links to one."""
    lengths = np.random.default_rng(0).integers(1, 20, group_rows, np.int32)
    tokens = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), np.ones(lengths.sum(), np.int32))
    folder.mkdir(parents=True)
    pq.write_table(
        pa.table({"input_ids": tokens, "length": lengths}), first := folder / "0.parquet", group_rows
    )
    for number in range(1, rows // group_rows):
        os.link(first, folder / f"{number}.parquet")


WORKLOADS = {
    "table": Workload(2_000_000, 100_000, 100_000, 1024, write_table, is_table=True),
    "arrays": Workload(240_000, 2_500, 10_000, 256, write_arrays),
    "sparse arrays": Workload(240_000, 2_500, 10_000, 256, write_digits),
    "jpeg": Workload(8_000, 250, 1_000, 64, write_jpegs),
    "strings and lists": Workload(1_000_000, 100_000, 100_000, 1024, write_mixed, is_table=True),
    "photographs": Workload(3_000, 100, 1_000, 64, write_photographs),
    "ids": Workload(2_000, 1_000, 0, 32, write_ids),
    "repeated text": Workload(400_000, 400_000, 0, 32, write_repeated_text, is_table=True),
    "skewed": Workload(200_000, 200_000, 0, 32, write_skewed, is_table=True),
    "tokens": Workload(100_000, 10_000, 100_000, 64, write_tokens, is_table=True),
    "wide": Workload(90_000, 30_000, 0, 1024, write_wide, is_table=True),
    "documents": Workload(1_040_000, 130_000, 0, 8, write_documents),
    "short documents": Workload(100_000_000, 1_000_000, 0, 8, write_short_documents),
    "tiny groups": Workload(20_000, 1, 0, 1024, write_one_file, is_table=True),
    "spark table": Workload(30_000_000, 0, 0, 1024, write_spark_table, is_table=True),
    "spark lists": Workload(3_000_000, 0, 0, 1024, write_spark_lists, is_table=True),
    "spark clicks": Workload(2_000_000, 0, 0, 1024, partial(write_spark_lists, columns=click_columns), True),
}


def parts(folder):
    return sorted(Path(folder).glob("*.parquet"))


def made(root, name, rows, group_rows=None):
    """The workload's folder with that many rows, written unless an earlier run has left it."""
    workload = WORKLOADS[name]
    group_rows = min(group_rows or workload.group_rows, rows)
    folder = Path(root) / f"{name.replace(' ', '-')}-{rows}-{group_rows}"
    if not folder.exists():
        unfinished = folder.with_name(folder.name + "-unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        workload.write(unfinished, rows, group_rows)
        unfinished.rename(folder)
    return folder
