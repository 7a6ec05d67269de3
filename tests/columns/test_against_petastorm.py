"""Petastorm and this package give the same values, types and shapes, wherever Petastorm is right."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import petastorm_repeat
from petastorm_repeat import codecs
from petastorm_repeat.unischema import Unischema, UnischemaField
from tests.support.column_types import CASES, plain, tensor_values

pytestmark = [pytest.mark.legacy, pytest.mark.filterwarnings("ignore")]

NUMBERS = ["bool", "int8", "int16", "int32", "int64", "uint8", "float32", "float64"]
TIMES = ["date32", "timestamp[ms]", "timestamp[us]", "timestamp[us, tz]"]
COMMON = [*NUMBERS, "string", "binary", "list<int64>"]


def write(folder, names):
    arrays = {f"c{number}": CASES[name].array for number, name in enumerate(names)}
    pq.write_table(pa.table(arrays), folder / "part.parquet")
    return folder.as_uri()


def form(value):
    return type(value), getattr(value, "dtype", None), getattr(value, "shape", None), plain(value)


def observe(package, make, url, tensors):
    with getattr(package, make)(url, shuffle_row_groups=False, reader_pool_type="dummy") as reader:
        fields = [(f.name, f.numpy_dtype, f.shape, f.nullable) for f in reader.schema.fields.values()]
        if not tensors:
            return fields, [list(map(form, element)) for element in reader]
        dataset = package.tf_utils.make_petastorm_dataset(reader)
        return list(dataset.element_spec), [list(map(tensor_values, element)) for element in dataset]


def assert_same(make, url, tensors=False):
    import petastorm
    import petastorm.tf_utils

    import petastorm_repeat.tf_utils

    theirs = observe(petastorm, make, url, tensors)
    assert theirs[1]
    assert observe(petastorm_repeat, make, url, tensors) == theirs


def test_rows(tmp_path):
    assert_same("make_reader", write(tmp_path, [*COMMON, *TIMES, "decimal128", "fixed_size_binary"]))


def test_batches(tmp_path):
    names = [*COMMON, *TIMES, "timestamp[ns]", "decimal128", "fixed_size_binary", "list<string>"]
    assert_same("make_batch_reader", write(tmp_path, names))


def test_tensors_of_rows(tmp_path):
    assert_same("make_reader", write(tmp_path, [*COMMON, "decimal128"]), tensors=True)


def test_tensors_of_batches(tmp_path):
    assert_same("make_batch_reader", write(tmp_path, [*COMMON, *TIMES, "timestamp[ns]"]), tensors=True)


@pytest.mark.parametrize("tensors", [False, True])
def test_a_stored_schema(tensors, tmp_path):
    rng = np.random.default_rng(0)
    makers = {
        ("small", np.uint8, (), codecs.ScalarCodec("smallint")): lambda n: np.uint8(250 + n),
        ("single", np.float32, (), codecs.ScalarCodec("double")): lambda n: np.float32(n / 3),
        ("text", np.str_, (), codecs.ScalarCodec("string")): lambda n: "é" * n,
        ("wide", np.uint16, (2, 3), codecs.NdarrayCodec()): lambda n: np.full((2, 3), 65_000 + n, np.uint16),
        ("wider", np.uint32, (None,), codecs.CompressedNdarrayCodec()): lambda n: np.arange(
            n, dtype=np.uint32
        ),
        ("names", np.bytes_, (None,), codecs.NdarrayCodec()): lambda n: np.array([b"a" * n, b"b"]),
        ("photo", np.uint8, (8, 8, 3), codecs.CompressedImageCodec("jpeg")): (
            lambda n: rng.integers(0, 256, (8, 8, 3), np.uint8)
        ),
        ("depth", np.uint16, (None, 4), codecs.CompressedImageCodec("png")): (
            lambda n: rng.integers(0, 2**16, (n + 1, 4), np.uint16)
        ),
    }
    schema = Unischema("Mixed", [UnischemaField(*field) for field in makers])
    rows = [{field[0]: make(n) for field, make in makers.items()} for n in range(3)]
    petastorm_repeat.write_dataset(str(tmp_path), schema, rows)
    assert_same("make_reader", tmp_path.as_uri(), tensors)


def test_unequal_lengths_raise_the_same_type(tmp_path):
    import petastorm

    pq.write_table(pa.table({"c": [[1], [2, 3]]}), tmp_path / "part.parquet")
    for package in (petastorm, petastorm_repeat):
        with pytest.raises(RuntimeError):
            observe(package, "make_batch_reader", tmp_path.as_uri(), tensors=False)
