"""Codecs and stored dtypes, applied to whole columns."""

import io
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from petastorm_repeat import _columns as columns
from petastorm_repeat.codecs import CompressedImageCodec, CompressedNdarrayCodec, NdarrayCodec, ScalarCodec
from petastorm_repeat.errors import DecodeFieldError
from petastorm_repeat.unischema import UnischemaField
from tests.support.column_types import CASES, plain

pytestmark = pytest.mark.both

CODECS = [NdarrayCodec(), CompressedNdarrayCodec(), CompressedImageCodec("png")]


def images(*shapes):
    rng = np.random.default_rng(0)
    return [None if shape is None else rng.integers(0, 256, shape, np.uint8) for shape in shapes]


def encoded(values, field):
    cells = [None if value is None else bytes(field.codec.encode(field, value)) for value in values]
    return pa.array([b"sliced away", *cells], pa.large_binary())[1:]


def saved(*arrays):
    def save(array):
        stream = io.BytesIO()
        np.save(stream, array)
        return stream.getvalue()

    return pa.array(map(save, arrays), pa.large_binary())


def rows(column, field):
    return columns.to_cells(columns.decode_column(column, field), field)


@pytest.mark.parametrize("codec", CODECS, ids=str)
@pytest.mark.parametrize(
    ("shape", "shapes"),
    [
        ((4, 5, 3), [(4, 5, 3)] * 3),
        ((4, 5, 1), [(4, 5, 1)] * 2),
        ((4, 5), [(4, 5), None, (4, 5)]),
        ((None, None), [(2, 3), (3, 2), (1, 9)]),
        ((4, 5), []),
    ],
)
def test_cells_come_back_writable(codec, shape, shapes):
    field, values = UnischemaField("c", np.uint8, shape, codec, True), images(*shapes)
    cells = rows(encoded(values, field), field)
    assert plain(cells) == plain(values)
    assert all(cell.flags.writeable and cell.flags.c_contiguous for cell in cells if cell is not None)


def test_equal_npy_cells_are_one_view_that_users_cannot_write_to():
    field = UnischemaField("c", np.uint8, (28, 28), NdarrayCodec())
    values = images(*[(28, 28)] * 3)
    stored = encoded(values, field)
    decoded = columns.decode_column(stored, field)
    assert np.shares_memory(decoded, np.frombuffer(stored.buffers()[2], np.uint8))
    for output in (columns.to_cells, columns.to_batch, columns.to_numbers):
        output(decoded, field)[0][:] = 0
    columns.to_frame(columns.Block({"c": decoded}, 3), [field])["c"][0][:] = 0
    assert plain(rows(stored, field)) == plain(values)


@pytest.mark.parametrize(
    "arrays",
    [
        [np.asfortranarray(np.arange(6).reshape(2, 3))] * 2,
        [np.arange(6, dtype=">i8").reshape(2, 3)] * 2,
        [np.arange(6).reshape(2, 3), np.arange(6).reshape(3, 2)],
        [np.arange(6).reshape(2, 3), np.arange(6.0).reshape(2, 3)],
        [np.zeros((0, 3), int)] * 2,
    ],
    ids=["fortran", "big-endian", "other shape", "other dtype", "empty"],
)
def test_npy_cells_of_one_size_need_not_be_alike(arrays):
    field = UnischemaField("c", np.int64, (None, None), NdarrayCodec())
    cells = rows(saved(*arrays), field)
    assert [(cell.shape, cell.tolist()) for cell in cells] == [(a.shape, a.tolist()) for a in arrays]


@pytest.mark.parametrize("codec", CODECS, ids=str)
def test_a_cell_of_another_shape_than_declared_reaches_rows_but_not_tensors(codec):
    values = images((4, 5), (5, 4))
    stored = encoded(values, UnischemaField("c", np.uint8, (None, None), codec))
    field = UnischemaField("c", np.uint8, (4, 5), codec)
    assert plain(rows(stored, field)) == plain(values)
    with pytest.raises(columns.CellError, match=r"shape \(5, 4\).*\(4, 5\)") as caught:
        columns.to_numbers(columns.decode_column(stored, field), field)
    assert caught.value.row == 1


@pytest.mark.parametrize("codec", CODECS, ids=str)
@pytest.mark.parametrize("row", [0, 2])
def test_a_damaged_cell_is_named(codec, row):
    field = UnischemaField("c", np.uint8, (4, 5), codec)
    cells = encoded(images(*[(4, 5)] * 3), field).to_pylist()
    cells[row] = bytes(len(cells[row]))
    with pytest.raises(columns.CellError) as caught:
        columns.decode_column(pa.array(cells), field)
    assert (caught.value.column, caught.value.row, caught.value.kind) == ("c", row, DecodeFieldError)


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.array([[0.5]]), "0.5 does not fit int64"),
        (np.array([["1"]]), "holds <U1"),
        (np.array([[None]]), "never loaded"),
        (np.empty((2**40, 0), np.int8), "empty array"),
    ],
)
def test_an_array_that_cannot_be_the_fields_is_refused(array, words):
    with pytest.raises(columns.CellError, match=words):
        rows(saved(array, array), UnischemaField("c", np.int64, (None, None), NdarrayCodec()))


@pytest.mark.parametrize("array", [np.array(1), np.array([1]), np.array([[[1]]])])
def test_an_array_of_another_rank_never_reaches_a_tensor(array):
    field = UnischemaField("c", np.int64, (None, None), NdarrayCodec())
    with pytest.raises(columns.CellError, match="shape") as caught:
        columns.to_numbers(columns.decode_column(saved(np.array([[1]]), array), field), field)
    assert caught.value.row == 1


def test_an_overriding_codec_is_run():
    class Doubling(NdarrayCodec):
        def decode(self, unischema_field, value):
            return 2 * super().decode(unischema_field, value)

    field = UnischemaField("c", np.int64, (2,), Doubling())
    assert plain(rows(saved(np.array([1, 2]), np.array([3, 4])), field)) == [[2, 4], [6, 8]]


@pytest.mark.parametrize(
    ("stored", "scalar", "expected"),
    [
        (pa.array([255, None], pa.int16()), np.uint8, [255, None]),
        (pa.array([0.5], pa.float64()), np.float32, [0.5]),
        (pa.array(["é", None]), np.bytes_, ["é".encode(), None]),
        (pa.array(["é".encode(), None]), np.str_, ["é", None]),
        (pa.array(["1.50", None]), Decimal, [Decimal("1.50"), None]),
        (pa.array(["12"]), np.int32, [12]),
    ],
)
def test_the_stored_schemas_dtype_is_applied(stored, scalar, expected):
    cells = rows(stored, UnischemaField("c", scalar, (), ScalarCodec("string"), True))
    assert (plain(cells), type(cells[0])) == (expected, scalar)


def test_a_stored_value_never_wraps_into_the_declared_dtype():
    with pytest.raises(columns.CellError, match="256 does not fit uint8") as caught:
        columns.decode_column(pa.array([[1], [2, 256]]), UnischemaField("c", np.uint8, (None,)))
    assert caught.value.row == 1


def test_flat_lists_take_their_declared_shape():
    field = UnischemaField("c", np.int8, (2, 2), None, True)
    assert plain(rows(pa.array([[1, 2, 3, 4], None]), field)) == [[[1, 2], [3, 4]], None]
    with pytest.raises(columns.CellError, match=r"3 values.*\(2, 2\)"):
        rows(pa.array([[1, 2, 3]]), field)


@pytest.mark.parametrize("output", [columns.to_cells, columns.to_batch])
def test_a_string_that_is_not_utf8_is_named(output):
    with pytest.raises(columns.CellError) as caught:
        output(pa.array([b"ok", b"\xff"]).view(pa.string()), UnischemaField("c", np.str_, ()))
    assert (caught.value.row, caught.value.kind) == (1, DecodeFieldError)


def test_decoded_sizes():
    def estimate(shape, codec):
        return columns.decoded_row_bytes(UnischemaField("c", np.uint16, shape, codec), 100.0)

    assert estimate((20, 30, 3), CompressedImageCodec()) == 3600
    assert estimate((None, None, 3), CompressedImageCodec()) > 100
    assert estimate((None,), NdarrayCodec()) == 100


def spark_vectors(*vectors):
    array = pa.array(vectors, CASES["spark_vector"].array.type)
    return columns.normalize_column(pa.chunked_array([array[:1], array[1:]]), pa.field("v", array.type))


@pytest.mark.parametrize(
    ("vector", "words"),
    [
        ((0, 3, [3], [1.0]), "outside its size"),
        ((0, 3, [-1], [1.0]), "outside its size"),
        ((0, 3, [0, 1], [1.0]), "as many indices"),
        ((0, None, [], []), "no size"),
        ((2, 3, [], []), "neither dense nor sparse"),
        ((0, 2**31 - 1, [], []), "limit"),
    ],
)
def test_a_damaged_spark_vector_is_named(vector, words):
    with pytest.raises(columns.CellError, match=words) as caught:
        spark_vectors((1, None, None, [1.0]), None, vector)
    assert (caught.value.column, caught.value.row) == ("v", 2)
