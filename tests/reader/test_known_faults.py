"""Faults that users of Petastorm and its peers have met, where no other test holds the right result."""

import io
import sys
import threading
import time
import zlib
from unittest.mock import Mock

import fsspec
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader, write_dataset
from petastorm_repeat._sources.parquet.manifest import Manifest
from petastorm_repeat.codecs import NdarrayCodec
from petastorm_repeat.errors import PetastormMetadataError
from petastorm_repeat.etl.dataset_metadata import get_schema_from_dataset_url
from petastorm_repeat.etl.petastorm_generate_metadata import generate_petastorm_metadata
from petastorm_repeat.etl.rowgroup_indexers import FieldNotNullIndexer, SingleFieldIndexer
from petastorm_repeat.etl.rowgroup_indexing import build_rowgroup_index
from petastorm_repeat.local_disk_cache import LocalDiskCache
from petastorm_repeat.ngram import NGram
from petastorm_repeat.predicates import in_lambda, in_set
from petastorm_repeat.reader import Reader
from petastorm_repeat.selectors import SingleIndexSelector
from petastorm_repeat.spark import SparkDatasetConverter
from petastorm_repeat.spark_utils import dataset_as_rdd
from petastorm_repeat.unischema import Unischema, UnischemaField
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids
from tests.support.processes import run_python
from tests.support.stores import write

both_readers = pytest.mark.parametrize("make", [make_reader, make_batch_reader])
ID = UnischemaField("id", np.int64, ())
ROWS = 30


@pytest.fixture
def url(tmp_path):
    return write_ids(tmp_path / "data", [5] * 6, b=float, a=str)


def read(make, url, **options):
    with make(url, **options) as reader:
        return ids_of(reader)


@both_readers
@pytest.mark.parametrize("driver", ["libhdfs", "libhdfs3"])
def test_an_hdfs_driver_may_come_with_a_local_url(make, url, driver):
    with make(f"file://{url}", hdfs_driver=driver) as reader:
        assert (reader.dataset.paths, sorted(ids_of(reader))) == (url, list(range(ROWS)))


@both_readers
def test_a_reader_of_unknown_length_is_true(make, url):
    with make(url, predicate=in_lambda(["id"], lambda value: value < 3)) as reader:
        assert (reader.num_rows, bool(reader), sorted(ids_of(reader))) == (None, True, [0, 1, 2])


@both_readers
def test_fields_chosen_by_name_come_in_the_schemas_order(make, url):
    with make(url, ["a", "id", "b"]) as reader:
        assert next(reader)._fields == ("id", "b", "a")


@both_readers
def test_filters_apply_to_a_list_of_files(make, url):
    files = [f"file://{url}/part-0000{number}.parquet" for number in (0, 3)]
    assert sorted(read(make, files, filters=[("id", "in", [2, 20])])) == [2, 20]


def test_a_batchs_partition_columns_are_plain_arrays_of_the_declared_type(tmp_path):
    schema = Unischema("S", [ID, UnischemaField("code", np.str_, ()), UnischemaField("flag", np.bool_, ())])
    write_dataset(tmp_path, schema, [{"id": 0, "code": "007", "flag": False}], partition_by=["code", "flag"])
    with make_batch_reader(tmp_path) as reader:
        (batch,) = reader
    assert (type(batch.code), batch.code.tolist()) == (np.ndarray, ["007"])
    assert (type(batch.flag), batch.flag.dtype, batch.flag.tolist()) == (np.ndarray, np.bool_, [False])


def test_a_dtype_instance_decodes_as_its_type(tmp_path):
    fields = [
        UnischemaField("id", np.dtype("int16"), ()),
        UnischemaField("v", np.dtype("float32"), (2,), NdarrayCodec()),
    ]
    write_dataset(tmp_path, Unischema("S", fields), [{"id": 7, "v": np.array([1, 2], np.float32)}])
    with make_reader(tmp_path) as reader:
        (row,) = reader
    assert (type(row.id), row.id, row.v.dtype, row.v.tolist()) == (np.int16, 7, np.float32, [1, 2])


def test_a_shard_seed_of_zero_is_a_seed(url):
    with pytest.warns(UserWarning, match="old name for seed"):
        order = read(make_reader, url, shard_seed=0, shuffle_rows=True)
    assert order == read(make_reader, url, seed=0, shuffle_rows=True)


@both_readers
def test_shards_divide_what_a_selector_or_a_partition_test_leaves(make, tmp_path):
    for part in range(4):
        write(tmp_path / f"k={part}" / "a.parquet", {"id": range(6 * part, 6 * part + 6)})
    build_rowgroup_index(tmp_path, None, [SingleFieldIndexer("id", "id")])
    for choice in ({"rowgroup_selector": SingleIndexSelector("id", [7])}, {"predicate": in_set([1], "k")}):
        shards = [read(make, tmp_path, cur_shard=i, shard_count=3, **choice) for i in np.arange(3)]
        assert list(map(sorted, shards)) == [[6, 7], [8, 9], [10, 11]]


def test_a_reader_refuses_an_index_of_other_files(url, tmp_path):
    build_rowgroup_index(url, None, [SingleFieldIndexer("id", "id")])
    write(tmp_path / "data" / "added.parquet", pq.read_table(url)[:1])
    with pytest.raises(PetastormMetadataError, match=r"added\.parquet is new"):
        read(make_reader, url, rowgroup_selector=SingleIndexSelector("id", [7]))


@pytest.mark.parametrize("kind", [pa.float64(), pa.int64()], ids=str)
def test_an_index_does_not_take_null_numbers_for_values(tmp_path, kind):
    write(
        tmp_path / "a.parquet", {"id": range(4), "x": pa.array([None, None, None, 1], kind)}, row_group_size=2
    )
    build_rowgroup_index(tmp_path, None, [FieldNotNullIndexer("x", "x")])
    assert sorted(read(make_reader, tmp_path, rowgroup_selector=SingleIndexSelector("x", [None]))) == [2, 3]


def test_taking_from_an_unshuffled_dataset_twice_gives_the_same_rows(url):
    from petastorm_repeat import make_petastorm_dataset

    with make_reader(url, shuffle_row_groups=False) as reader:
        dataset = make_petastorm_dataset(reader)
        assert ids_of(dataset.take(3)) == ids_of(dataset.take(3)) == [0, 1, 2]
        assert ids_of(dataset) == list(range(ROWS))


@both_readers
def test_a_cached_epoch_reads_no_file_and_leaving_removes_only_the_cache(
    make, url, tmp_path, groups_read, capfd
):
    folder = tmp_path / "cache"
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    with make(url, cache_type="local-disk", cache_location=folder) as reader:
        first = ids_of(reader)
        reader.reset()
        assert_exact_epochs(first + ids_of(reader), range(ROWS), 2)
        assert len(list(folder.glob("*/*.entry"))) == 6
    assert sorted(group for group, _ in groups_read) == list(range(6))
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
    assert capfd.readouterr() == ("", "")


def test_leaving_a_loader_removes_its_readers_cache(url, tmp_path):
    from petastorm_repeat.pytorch import DataLoader

    with DataLoader(
        make_reader(url, cache_type="local-disk", cache_location=tmp_path / "cache"), 4
    ) as loader:
        assert sorted(ids_of(loader)) == list(range(ROWS))
        assert len(list(tmp_path.glob("cache/*/*.entry"))) == 6
    assert list((tmp_path / "cache").iterdir()) == []


@pytest.mark.both
def test_a_cache_entry_with_a_fatal_npy_header_is_filled_again(tmp_path):
    value, saved = np.array([1], "M8[100s]"), io.BytesIO()
    np.save(saved, value)
    cache = LocalDiskCache(tmp_path, cleanup=False)
    cache.get("key", lambda: value)
    cache.cleanup()
    (entry,) = tmp_path.glob("*/*.entry")
    stored, sound = entry.read_bytes(), saved.getvalue()

    def with_checksum(body):
        return stored[:4] + zlib.crc32(body).to_bytes(4, "little") + body

    assert with_checksum(sound) == stored
    entry.write_bytes(with_checksum(sound.replace(b"'<M8[100s]'", b"'M8[s/0]'  ")))
    # NumPy divides by that zero, which would end the whole test run.
    result = run_python(f"""
        from petastorm_repeat.local_disk_cache import LocalDiskCache
        print(LocalDiskCache({str(tmp_path)!r}).get("key", lambda: "filled again"))
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "filled again\n", "")


def test_a_process_pool_takes_early_conversion_and_listens_on_no_port(url):
    def ports(processes):
        found = (link for process in processes for link in process.net_connections("inet"))
        return [link.laddr for link in found if link.status == psutil.CONN_LISTEN]

    this = psutil.Process()
    others, before = this.children(), ports([this])
    options = {"reader_pool_type": "process", "workers_count": 1, "convert_early_to_numpy": True}
    with make_batch_reader(url, transform_spec=TransformSpec(lambda frame: frame), **options) as reader:
        assert sorted(ids_of(reader)) == list(range(ROWS))
        workers = [child for child in this.children() if child not in others]
        assert workers
        assert [port for port in ports([this, *workers]) if port not in before] == []


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["thread", "process"])
def test_a_failing_worker_prints_no_traceback(url, pool):
    result = run_python(f"""
        from petastorm_repeat import TransformSpec, make_reader
        spec = TransformSpec(lambda row: row["nope"])
        with make_reader({url!r}, reader_pool_type={pool!r}, workers_count=1, transform_spec=spec) as reader:
            try:
                next(reader)
            except KeyError as error:
                print(error)
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "'nope'\n", "")


def test_neither_workers_nor_a_waiting_consumer_poll(url):
    calls, release, rests = [], threading.Event(), []

    def comes_to_rest():
        for _ in range(100):
            calls.clear()
            time.sleep(0.05)
            if not calls:
                return True
        return False

    def consume(reader):
        rests.append(sorted(ids_of(reader)))

    spec = TransformSpec(lambda row: release.wait() and row)
    threading.setprofile(lambda frame, event, arg: calls.append(event))
    try:
        with make_reader(url, transform_spec=spec, shuffle_rows=True) as reader:
            consumer = threading.Thread(target=consume, args=(reader,))
            consumer.start()
            assert calls
            rests.append(comes_to_rest())
            release.set()
            consumer.join()
            rests.append(comes_to_rest())
    finally:
        release.set()
        threading.setprofile(None)
    assert rests == [True, list(range(ROWS)), True]


def test_an_unshuffled_batch_is_the_memory_that_was_read(tmp_path, monkeypatch):
    tables, read_group = [], Manifest.read

    def keeping(*arguments):
        tables.append(read_group(*arguments))
        return tables[-1]

    monkeypatch.setattr(Manifest, "read", keeping)
    with make_batch_reader(write_ids(tmp_path, [1000])) as reader:
        (batch,) = reader
    assert np.shares_memory(batch.id, tables[0]["id"].chunk(0).to_numpy())


def test_rows_are_read_with_no_pandas(url):
    result = run_python(f"""
        import sys

        class NoPandas:
            def find_spec(self, name, path, target=None):
                if name == "pandas":
                    raise ModuleNotFoundError(name)

        sys.meta_path.insert(0, NoPandas())
        from petastorm_repeat import make_reader
        print(sorted(int(row.a) for row in make_reader({url!r})))
    """)
    assert result.stdout == f"{list(range(ROWS))}\n", result.stderr


def test_an_ngram_builds_no_schema_for_each_window(tmp_path, monkeypatch):
    built, build = [], Unischema.__init__
    monkeypatch.setattr(Unischema, "__init__", lambda *args, **named: built.append(build(*args, **named)))

    def schemas_for(rows):
        built.clear()
        with make_reader(
            write_ids(tmp_path / str(rows), [rows]), NGram({0: ["id"], 1: ["id"]}, 1, "id")
        ) as r:
            assert len(list(r)) == rows - 1
        return len(built)

    assert schemas_for(3) >= schemas_for(300) > 0


def test_generating_metadata_leaves_the_callers_session_running(tmp_path):
    write_dataset(tmp_path, Unischema("S", [ID]), [{"id": 0}])
    session = Mock()
    generate_petastorm_metadata(session, tmp_path)
    assert (session.mock_calls, get_schema_from_dataset_url(tmp_path).id) == ([], ID)


class LockedStore(MemoryFileSystem):
    protocol = "locked"

    def __init__(self, key):
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("locked://"))


@pytest.fixture
def in_memory(tmp_path):
    """The path of a dataset that is in fsspec's memory and not on the disk."""
    path, memory = f"/{tmp_path.name}", fsspec.filesystem("memory")
    write_dataset(tmp_path, Unischema("S", [ID]), [{"id": 0}, {"id": 1}])
    memory.put(str(tmp_path), path, recursive=True)
    yield path
    memory.rm(path, recursive=True)


def test_a_converter_waits_for_its_files_with_the_storage_options(in_memory, monkeypatch):
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "locked", LockedStore)
    files = [f"locked:/{path}" for path in fsspec.filesystem("memory").glob(f"{in_memory}/*.parquet")]
    with SparkDatasetConverter(f"locked:/{in_memory}", files, 2).make_torch_dataloader(
        num_epochs=1, storage_options={"key": "k"}, data_loader_fn=lambda reader, **_: reader
    ) as reader:
        assert ids_of(reader) == [0, 1]


def test_an_rdd_keeps_the_scheme_of_its_url(in_memory):
    class Local(list):
        """Spark's executors could not see this process's memory."""

        def mapPartitions(self, function):
            return Local(function(iter(self)))

    session = Mock()
    session.sparkContext.parallelize = lambda items, *_: Local(items)
    session.sparkContext.broadcast = lambda value: Mock(value=value)
    assert ids_of(dataset_as_rdd(f"memory:/{in_memory}", session)) == [0, 1]


def test_an_empty_cache_with_a_length_is_used(url):
    class Remembering(dict):
        def get(self, key, fill_cache_func):
            return self.setdefault(key, fill_cache_func())

    cache = Remembering()
    with Reader(None, url, cache=cache) as reader:
        assert sorted(ids_of(reader)) == list(range(ROWS))
    assert len(cache) == 6


@both_readers
def test_a_function_in_place_of_a_transform_spec_is_named(make, url):
    with pytest.raises(ValueError, match=r"TransformSpec\("):
        make(url, transform_spec=lambda row: row)
