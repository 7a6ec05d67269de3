"""Where the samples lie, the data that they were made from, and elements as JSON-able values."""

import atexit
import functools
import importlib.util
import json
import shutil
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from petastorm_repeat import make_batch_reader, make_reader, write_dataset
from petastorm_repeat.codecs import NdarrayCodec, ScalarCodec
from petastorm_repeat.etl.rowgroup_indexers import SingleFieldIndexer
from petastorm_repeat.etl.rowgroup_indexing import build_rowgroup_index
from petastorm_repeat.unischema import Unischema, UnischemaField

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests" / "samples" / "v0_1_0"
ENVIRONMENT = "current" if importlib.util.find_spec("petastorm") is None else "legacy"
PLAIN, PARTITIONED, ENCODED = (str(SAMPLES / "data" / name) for name in ("plain", "partitioned", "encoded"))
# What this environment's TensorFlow wrote: checkpoints and backups, and the rows that follow them.
ARCHIVE = SAMPLES / f"tensorflow_{ENVIRONMENT}.tar.xz"
ROWS = 59
# More than two epochs, so that an endless iteration is cut in its third or later.
ENDLESS_ROWS = 130


@functools.cache
def recorded(name, folder=SAMPLES):
    return json.loads((folder / f"{name}.json").read_text())


def add(name, cases, make, folder=SAMPLES):
    """Writes one line for each case, and tells whether any was new."""
    path = folder / f"{name}.json"
    samples = json.loads(path.read_text()) if path.exists() else {}
    missing = [case for case in cases if case not in samples]
    for case in missing:
        print(f"{name}: {case}")
        samples[case] = make(case)
    compact = functools.partial(json.dumps, separators=(",", ":"))
    path.write_text("{\n" + ",\n".join(f"{compact(k)}:{compact(v)}" for k, v in samples.items()) + "\n}\n")
    return bool(missing)


@functools.cache
def unpacked():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    if ARCHIVE.exists():
        shutil.unpack_archive(ARCHIVE, folder)
    return Path(folder)


def rows(url=PLAIN, **options):
    return make_reader(url, **options)


def batches(url=PLAIN, **options):
    return make_batch_reader(url, **{"schema_fields": ["id", "label", "x"], **options})


def ids(element):
    """A row's id, or a batch's or an NGram's list of them. A padding row has -1 - id."""
    columns = element if isinstance(element, dict) else element._asdict()
    if "id" not in columns:
        return [ids(step) for step in columns.values()]
    values = np.asarray(columns["id"])
    return np.where(np.asarray(columns.get("is_padding", False)), -1 - values, values).tolist()


def read(elements, limit=None):
    return [ids(element) for element in islice(elements, limit)]


def flat(values):
    return [each for value in values for each in flat(value)] if isinstance(values, list) else [values]


def write_groups(folder, table, files):
    """`files` maps each path to the sizes of its row groups."""
    start = 0
    for name, sizes in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with pq.ParquetWriter(folder / name, table.schema) as writer:
            for size in sizes:
                writer.write_table(table.slice(start, size))
                start += size


def write_plain(folder):
    numbers = range(ROWS)
    table = pa.table(
        {
            "id": pa.array(numbers, pa.int64()),
            "label": pa.array([i % 3 for i in numbers], pa.int32()),
            "x": pa.array([i / 4 for i in numbers], pa.float32()),
            "flag": [i % 2 == 0 for i in numbers],
            "split": ["test" if i % 4 == 1 else "train" for i in numbers],
            "text": ["é" * (i % 4) + str(i) for i in numbers],
            "tokens": [[i % 7 + k for k in range(1 + i * 7 % 5)] for i in numbers],
            "pair": pa.array([[i, -i] for i in numbers], pa.list_(pa.int16(), 2)),
        }
    )
    files = {"part-0.parquet": [7, 3, 11], "part-1.parquet": [1, 9], "part-2.parquet": [12, 5, 11]}
    write_groups(folder, table, files)


def write_partitioned(folder):
    sizes = {"a": [8, 5], "b": [4, 9, 6], "c": [10, 3], "d": [7, 7]}
    files = {f"shelf={shelf}/part-0.parquet": groups for shelf, groups in sizes.items()}
    write_groups(folder, pa.table({"id": pa.array(range(ROWS), pa.int64())}), files)


def write_encoded(folder):
    schema = Unischema(
        "Encoded",
        [
            UnischemaField("id", np.int64, (), ScalarCodec("bigint"), False),
            UnischemaField("tens", np.int64, (), ScalarCodec("bigint"), False),
            UnischemaField("matrix", np.uint8, (2, 2), NdarrayCodec(), False),
        ],
    )
    values = [{"id": i, "tens": i // 10, "matrix": np.full((2, 2), i, np.uint8)} for i in range(ROWS)]
    write_dataset(str(folder), schema, values, row_group_size_mb=0.0012)
    build_rowgroup_index(str(folder), None, [SingleFieldIndexer("by_tens", "tens")])


DATA = {"plain": write_plain, "partitioned": write_partitioned, "encoded": write_encoded}
