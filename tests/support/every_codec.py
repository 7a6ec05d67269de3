"""A dataset with every codec, made from Petastorm's classes or from ours.

Run as a script, it reads such a dataset with Petastorm itself and checks every value.
"""

import importlib
import sys
from decimal import Decimal

import numpy as np

NUM_ROWS = 24
_SPARK_CLASSES = {
    "bigint": "LongType",
    "smallint": "ShortType",
    "string": "StringType",
    "boolean": "BooleanType",
}


def make_schema(package="petastorm_repeat", with_pyspark=False):
    codecs, unischema = (importlib.import_module(f"{package}.{name}") for name in ("codecs", "unischema"))

    def scalar(name):
        if not with_pyspark:
            return codecs.ScalarCodec(name)
        from pyspark.sql import types

        is_decimal = name.startswith("decimal")
        return codecs.ScalarCodec(
            types.DecimalType(10, 2) if is_decimal else getattr(types, _SPARK_CLASSES[name])()
        )

    fields = [
        ("id", np.int64, (), scalar("bigint")),
        ("part", np.str_, (), scalar("string")),
        ("level", np.int32, (), None),
        ("small", np.uint8, (), scalar("smallint"), True),
        ("odd", np.bool_, (), scalar("boolean")),
        ("price", Decimal, (), scalar("decimal(10,2)")),
        ("ratio", np.float32, (), None),
        ("text", np.str_, (), None),
        ("matrix", np.float32, (2, 3), codecs.NdarrayCodec()),
        ("words", np.str_, (None,), codecs.NdarrayCodec(), True),
        ("packed", np.uint32, (None, 2), codecs.CompressedNdarrayCodec()),
        ("png", np.uint8, (4, 5, 3), codecs.CompressedImageCodec("png")),
        ("deep", np.uint16, (4, 5), codecs.CompressedImageCodec("png")),
        ("jpeg", np.uint8, (8, 8, 3), codecs.CompressedImageCodec("jpeg", 95)),
    ]
    return unischema.Unischema("EveryCodec", [unischema.UnischemaField(*field) for field in fields])


def make_row(i):
    return {
        "id": np.int64(i),
        "part": np.str_(f"p{i % 3}"),
        "level": np.int32(i % 2),
        "small": None if i % 6 == 0 else np.uint8(200 + i),
        "odd": np.bool_(i % 2),
        "price": Decimal(i) / 4,
        "ratio": np.float32(i / 7),
        "text": np.str_(f"café {i}"),
        "matrix": np.arange(6, dtype=np.float32).reshape(2, 3) * i,
        "words": None if i % 3 == 0 else np.array([f"w{i}", "all"]),
        "packed": np.full((1 + i % 4, 2), 2**32 - 1 - i, np.uint32),
        "png": (np.arange(60).reshape(4, 5, 3) + i).astype(np.uint8),
        "deep": (np.arange(20).reshape(4, 5) * 3000 + i).astype(np.uint16),
        "jpeg": np.full((8, 8, 3), (250, 5 * i, 10), np.uint8),
    }


def make_rows():
    return [make_row(i) for i in range(NUM_ROWS)]


def assert_rows(rows, ids=range(NUM_ROWS)):
    rows = sorted(rows, key=lambda row: row.id)
    assert [row.id for row in rows] == list(ids)
    for row in rows:
        expected = make_row(int(row.id))
        assert row._fields == tuple(expected)
        for name, wanted in expected.items():
            value = getattr(row, name)
            assert type(value) is type(wanted), (name, value)
            assert getattr(value, "dtype", None) == getattr(wanted, "dtype", None), name
            assert np.shape(value) == np.shape(wanted), name
            if name == "jpeg":
                assert np.abs(value.astype(int) - wanted).max() <= 3
            else:
                assert np.array_equal(value, wanted), (name, value, wanted)


def make_indexers(package="petastorm_repeat"):
    module = importlib.import_module(f"{package}.etl.rowgroup_indexers")
    singles = [module.SingleFieldIndexer(name, name) for name in ("id", "part", "words", "price")]
    return [*singles, module.FieldNotNullIndexer("has_words", "words")]


def assert_dataset(package, url):
    """For a dataset partitioned by `part` and `level`, with one row group in each partition."""
    make_reader = importlib.import_module(package).make_reader
    selector = importlib.import_module(f"{package}.selectors").SingleIndexSelector
    everything = range(NUM_ROWS)
    cases = [
        (None, everything),
        (selector("id", [7]), everything[1::6]),
        (selector("part", ["p2"]), everything[2::3]),
        (selector("words", ["w4", "absent"]), everything[4::6]),
        (selector("price", [Decimal("1.25")]), everything[5::6]),
        (selector("has_words", [None]), [i for i in everything if i % 3]),
    ]
    for chosen, ids in cases:
        with make_reader(url, rowgroup_selector=chosen, reader_pool_type="dummy") as reader:
            assert reader.schema.id.name == "id"
            assert_rows(reader, ids)


if __name__ == "__main__":
    for dataset_url in sys.argv[1:]:
        assert_dataset("petastorm", dataset_url)
