"""A batch transform on Arrow tables and on NumPy arrays."""

import datetime
import decimal
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from petastorm_repeat import TransformSpec, make_batch_reader, write_dataset
from petastorm_repeat.codecs import NdarrayCodec
from petastorm_repeat.unischema import Unischema, UnischemaField
from tests.support.datasets import ids_of, write_ids

pytestmark = pytest.mark.both
FORMATS = pytest.mark.parametrize("batch_format", ["arrow", "numpy"])
COLUMNS = {
    "count": lambda i: None if i % 4 == 1 else 2**60 + i,
    "x": lambda i: {3: None, 4: float("nan")}.get(i, i / 2),
    "flag": lambda i: i % 2 == 0,
    "word": lambda i: None if i == 9 else f"w{i}" + "\0" * (i == 2),
    "blob": lambda i: bytes([i, 0]),
    "time": lambda i: None if i == 1 else datetime.datetime(2020, 1, 1 + i),
    "day": lambda i: datetime.date(2020, 1, 1 + i),
    "price": lambda i: decimal.Decimal(i) / 4,
    "pair": lambda i: [i, i + 1],
    "tokens": lambda i: [7] * i,
    "point": lambda i: {"a": i, "b": str(i)},
}


@pytest.fixture
def url(tmp_path):
    return write_ids(tmp_path, [5, 7], **COLUMNS)


def read(url, spec, **options):
    """One batch of all rows, as text that shows each value and each null."""
    options = {"batch_size": 99, "seed": 0, "shuffle_buffer_size": 99, "ragged_fields": ["tokens"]} | options
    with make_batch_reader(url, transform_spec=spec, row_id_field="row", **options) as reader:
        (batch,) = reader
    return {name: (str(column.dtype), repr(column.tolist())) for name, column in batch._asdict().items()}


@FORMATS
@pytest.mark.parametrize("pool", ["thread", pytest.param("process", marks=pytest.mark.slow)])
def test_columns_that_are_passed_through_do_not_change(url, batch_format, pool):
    spec = TransformSpec(lambda batch: batch, batch_format=batch_format)
    assert read(url, spec, reader_pool_type=pool) == read(url, None)


def test_all_formats_add_drop_and_draw_alike(url):
    def on_frame(frame, rng):
        return frame.assign(noise=rng.random(len(frame)), x=frame.id * 2)[frame.id % 3 > 0]

    def on_table(table, rng):
        table = table.append_column("noise", pa.array(rng.random(len(table))))
        table = table.set_column(table.schema.get_field_index("x"), "x", pc.multiply(table["id"], 2))
        return table.filter(table["id"].to_numpy() % 3 > 0)

    def on_arrays(arrays, rng):
        arrays |= {"noise": rng.random(len(arrays["id"])), "x": arrays["id"] * 2}
        return {name: values[arrays["id"] % 3 > 0] for name, values in arrays.items()}

    edits = [("noise", np.float32, ()), ("x", np.int16, ())]
    results = [
        read(url, TransformSpec(function, edits, ["blob"], with_rng=True, batch_format=name))
        for name, function in {"pandas": on_frame, "arrow": on_table, "numpy": on_arrays}.items()
    ]
    assert results[0] == results[1] == results[2]
    assert sorted(eval(results[0]["x"][1])) == [2, 4, 8, 10, 14, 16, 20, 22]


@FORMATS
def test_decoded_arrays_keep_their_shapes(tmp_path, batch_format):
    shapes = {"image": (2, 3), "tokens": (None,)}
    fields = [UnischemaField(name, np.uint8, shape, NdarrayCodec()) for name, shape in shapes.items()]
    rows = [{"image": np.full((2, 3), n, np.uint8), "tokens": np.arange(n, dtype=np.uint8)} for n in range(6)]
    write_dataset(tmp_path / "data", Unischema("Arrays", fields), rows)
    spec = TransformSpec(lambda batch: batch, batch_format=batch_format)
    assert read(tmp_path / "data", spec, decode_codecs=True) == read(
        tmp_path / "data", None, decode_codecs=True
    )


def test_arrays_may_be_changed_in_place_and_used_again(url, tmp_path_factory):
    scratch = np.zeros((7, 2), np.int64)

    def double(arrays):
        arrays["id"] *= 2
        scratch[: len(arrays["id"])] = arrays["id"][:, None]
        return arrays | {"both": scratch[: len(arrays["id"])]}

    spec = TransformSpec(double, [("both", np.int64, (2,))], batch_format="numpy")
    cache = {"cache_type": "local-disk", "cache_location": tmp_path_factory.mktemp("cache")}
    options = {
        "cache_size_limit": 1 << 24,
        "cache_row_size_estimate": 8,
        "reader_pool_type": "dummy",
        **cache,
    }
    with make_batch_reader(url, ["id"], transform_spec=spec, num_epochs=2, **options) as reader:
        batches = list(reader)
    assert sorted(ids_of(batches)) == sorted([*range(0, 24, 2)] * 2)
    assert all((batch.both == batch.id[:, None]).all() for batch in batches)


@pytest.mark.parametrize(
    ("batch_format", "function", "error", "message"),
    [
        ("arrow", lambda table: table.to_pandas(), TypeError, "must return a pyarrow Table"),
        ("numpy", lambda arrays: arrays["id"], TypeError, "must return a dict of arrays"),
        ("numpy", lambda arrays: arrays | {"id": arrays["id"][1:]}, ValueError, "one value for each row"),
        ("numpy", lambda arrays: arrays | {"id": 3}, ValueError, "one value for each row"),
        ("numpy", lambda arrays: arrays | {"id": arrays["id"] / 2}, ValueError, "does not fit int64"),
        ("numpy", lambda arrays: arrays | {"new": arrays["id"]}, ValueError, r"added \['new'\]"),
        ("arrow", lambda table: table.select(["x"]), ValueError, r"left out \['id'\]"),
        ("arrow", lambda table: table.append_column("id", table["id"]), ValueError, "one column named 'id'"),
        ("arrow", lambda table: table.set_column(0, "id", table["x"]), ValueError, "from int64 to double"),
    ],
)
def test_a_wrong_result_is_explained(url, batch_format, function, error, message):
    spec = TransformSpec(function, batch_format=batch_format)
    with (
        make_batch_reader(url, ["id", "x"], transform_spec=spec) as reader,
        pytest.raises(error, match=message),
    ):
        next(reader)


@FORMATS
def test_a_bad_row_is_skipped(url, batch_format):
    def refuse_seven(batch):
        assert 7 not in np.asarray(batch["id"])
        return batch

    spec = TransformSpec(refuse_seven, batch_format=batch_format)
    reader = make_batch_reader(url, ["id"], transform_spec=spec, on_bad_row="skip")
    with reader, pytest.warns(UserWarning, match="Row 7"):
        assert sorted(ids_of(reader)) == [n for n in range(12) if n != 7]


def test_the_format_is_checked_and_old_pickles_have_one(url):
    with pytest.raises(ValueError, match=r"batch_format must be one of .* but got 'polars'"):
        TransformSpec(dict, batch_format="polars")
    old = TransformSpec(dict)
    del old.batch_format
    assert pickle.loads(pickle.dumps(old)).batch_format is None


def test_arrays_may_consume_a_ragged_column(tmp_path):
    def count(arrays):
        return {"id": arrays["id"], "length": [len(tokens) for tokens in arrays["tokens"]]}

    url = write_ids(tmp_path / "uneven", [4], tokens=lambda i: [7] * i)
    spec = TransformSpec(count, [("length", np.int64, (), False)], ["tokens"], batch_format="numpy")
    with make_batch_reader(url, transform_spec=spec, ragged_fields=["tokens"]) as reader:
        assert next(reader).length.tolist() == [0, 1, 2, 3]
        assert reader.ragged_fields == ()
