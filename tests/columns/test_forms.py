"""The form of nulls and lists of unequal length in rows and batches, and `fill_nulls`."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petastorm_repeat import _columns as columns
from petastorm_repeat._columns.blocks.buffers import in_place, native_values
from petastorm_repeat._columns.conversion.numbers import to_numbers
from tests.support.column_types import plain

pytestmark = pytest.mark.both


def column_of(values, kind=None):
    array = values if isinstance(values, pa.Array) else pa.array(values, kind)
    return array, columns.infer_field(pa.field("c", array.type))


def nullable_lists(elements):
    return st.none() | st.lists(elements, max_size=3)


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(nullable_lists(nullable_lists(st.none() | st.integers(2**60, 2**60 + 9))), max_size=5))
def test_any_nesting_of_lists_and_nulls_survives(values):
    array, field = column_of([[[1]], *values], pa.list_(pa.list_(pa.int64())))
    array = array[1:]
    cells = columns.to_cells(array, field)
    assert plain(cells) == values
    for column in (array, columns.from_cells(cells, field), columns.from_cells(values, field)):
        assert plain(columns.to_batch(column, field, ragged=True)) == values
        assert columns.cell_lengths(column).tolist() == [len(value or ()) for value in values]
        inner = {len(part) for value in values for part in value or () if part is not None}
        if len(inner) > 1 or len({len(value) for value in values if value is not None}) > 1:
            with pytest.raises(columns.CellError, match=r"ragged_fields=\['c'\].*pad_value"):
                columns.to_batch(column, field)
        else:
            assert plain(columns.to_batch(column, field)) == values
    filled = [[[-1 if x is None else x for x in part or ()] for part in value or ()] for value in values]
    assert columns.fill_column(array, -1, "c").to_pylist() == filled


def test_a_rows_form_does_not_depend_on_other_rows():
    cells = columns.to_cells(*column_of([[[1, 2], [3, 4]], [[1], [2, 3]], [[None]], []]))
    forms = [(cell.dtype, cell.shape) for cell in cells]
    assert forms == [(np.int64, (2, 2)), (object, (2,)), (object, (1, 1)), (np.int64, (0, 0))]


def test_null_numbers_are_masked_over_a_harmless_value():
    integers = columns.to_batch(*column_of([2**53 + 1, None]))
    assert (integers.dtype, integers.data.tolist(), integers.mask.tolist()) == (
        np.int64,
        [2**53 + 1, 0],
        [False, True],
    )
    floats = columns.to_batch(*column_of([np.nan, None]))
    assert np.isnan(floats.data).all() and floats.mask.tolist() == [False, True]


@pytest.mark.parametrize("values", [["a", None], ["a", "b\0"], ["a"] * 2_000 + ["b" * 10_000]])
def test_strings_that_a_unicode_array_would_spoil_are_objects(values):
    array, field = column_of(values)
    for column in (array, columns.from_cells(values, field)):
        batch = columns.to_batch(column, field)
        assert (batch.dtype, batch.tolist()) == (object, values)


def test_far_times_never_wrap():
    dates = columns.to_batch(*column_of(pa.array([0, 3_000_000], pa.int32()).view(pa.date32())))
    assert dates.tolist() == [dt.date(1970, 1, 1), np.datetime64(3_000_000, "D")]
    far = column_of(np.array([2**62], "M8[ms]"))
    assert plain(columns.to_cells(*far)) == [("M", 2**62 * 10**6)]
    with pytest.raises(columns.CellError, match="outside the range"):
        to_numbers(*far)


def test_arrays_of_numbers():
    assert to_numbers(*column_of([[1, 2], [3, 4]])).tolist() == [[1, 2], [3, 4]]
    assert to_numbers(*column_of([dt.date(2020, 1, 2)])).tolist() == [1_577_923_200 * 10**9]
    assert to_numbers(*column_of([1.5])).flags.writeable
    for values, words in [([1, None], "fill_nulls"), ([[1], []], "ragged_fields")]:
        with pytest.raises(columns.CellError, match=words):
            to_numbers(*column_of(values))


def test_only_a_mutable_buffer_is_written_in_place():
    for memory in (bytearray(16), bytes(16)):
        array = pa.Array.from_buffers(pa.int64(), 2, [None, pa.py_buffer(memory)])
        in_place(native_values(array).reshape(1, 2))[:] = 1
        assert array.to_pylist() == [isinstance(memory, bytearray)] * 2


def test_lengths_of_strings_are_in_bytes_and_numbers_have_none():
    assert columns.cell_lengths(pa.array(["é", None, "abc"])).tolist() == [2, 0, 3]
    for numbers in (pa.array([1]), np.array([1])):
        with pytest.raises(ValueError, match="no length"):
            columns.cell_lengths(numbers)


@pytest.mark.parametrize(
    ("values", "fill", "expected"),
    [
        ([["a", None], None], "?", [["a", "?"], []]),
        (
            [{"a": 1, "b": None}, {"a": None, "b": 2}, None],
            0,
            [{"a": 1, "b": 0}, {"a": 0, "b": 2}, {"a": 0, "b": 0}],
        ),
        ([{"a": 1, "b": "x"}, None], {"a": 0}, [{"a": 1, "b": "x"}, {"a": 0, "b": None}]),
        (pa.array([[("k", None)]], pa.map_(pa.string(), pa.int8())), 5, [[("k", 5)]]),
        ([np.nan, None], 0, ["nan", 0]),
        ([None, None], "?", ["?", "?"]),
        (pa.array([None], pa.date32()), "2020-01-02", plain([dt.date(2020, 1, 2)])),
        (pa.array([None], pa.time64("us")), dt.time(0, 0, 1), [("m", 10**9)]),
    ],
)
def test_fills(values, fill, expected):
    array, field = column_of(values)
    assert plain(columns.to_cells(columns.fill_column(array, fill, "c"), field)) == expected


@pytest.mark.parametrize(
    ("kind", "fill"),
    [
        (pa.int64(), 1.5),
        (pa.int64(), "1"),
        (pa.int64(), None),
        (pa.int64(), float("inf")),
        (pa.int64(), 2**63),
        (pa.int64(), [1]),
        (pa.uint8(), -1),
        (pa.bool_(), 2),
        (pa.float16(), 1e9),
        (pa.string(), 0),
        (pa.binary(2), b"abc"),
        (pa.decimal128(4, 2), 0.125),
        (pa.date32(), dt.datetime(2020, 1, 2, 3)),
        (pa.list_(pa.int8(), 2), [1, 2, 3]),
        (pa.list_(pa.int8()), "a"),
        (pa.struct({"a": pa.int8(), "b": pa.string()}), 0),
        (pa.struct({"a": pa.int8()}), {"z": 0}),
        (pa.null(), None),
    ],
)
def test_a_fill_that_does_not_fit_is_refused(kind, fill):
    with pytest.raises(ValueError, match=r"fill_nulls\['c'\] must fit"):
        columns.check_fill(fill, kind, "c")
