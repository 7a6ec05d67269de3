"""What a transform returns is brought to its declared dtype and shape, or refused."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from petastorm_repeat import _columns as columns
from petastorm_repeat.unischema import UnischemaField
from tests.support.column_types import plain

pytestmark = pytest.mark.both


@pytest.mark.parametrize(
    ("scalar", "shape", "cells", "expected"),
    [
        (np.float32, (), [1, 2], [1, 2]),
        (np.int64, (), [2**53 + 1, 2.0, True, Decimal(4), np.array(5)], [2**53 + 1, 2, 1, 4, 5]),
        (np.uint64, (), [2**64 - 1, 1], [2**64 - 1, 1]),
        (np.int64, (), [2**53 + 1, None, pd.NA, np.nan], [2**53 + 1, None, None, None]),
        (np.int64, (), [1.0, np.nan], [1, None]),
        (np.int16, (None, 2), [[], [[1, 2]]], [[], [[1, 2]]]),
        (np.int16, (2,), [np.ma.array([1, 2], mask=[0, 1])], [[1, None]]),
        (np.bytes_, (), ["é", bytearray(b"a")], ["é".encode(), b"a"]),
        (np.datetime64, (), [pd.Timestamp("1970-01-01 09:00:00.000000001+09:00"), pd.NaT], [("M", 1), None]),
        (np.timedelta64, (), [dt.timedelta(seconds=1)], [("m", 10**9)]),
    ],
)
def test_values_take_the_declared_dtype(scalar, shape, cells, expected):
    field = UnischemaField("c", scalar, shape)
    rows = columns.to_cells(columns.from_cells(cells, field), field)
    assert plain(rows) == expected
    assert rows[0].dtype.type is scalar or None in expected[0]


@pytest.mark.parametrize(
    ("scalar", "shape", "good", "bad", "words"),
    [
        (np.int32, (), 1.0, 1.9, "1.9 does not fit int32"),
        (np.int64, (), 1.0, 2.0**63, "does not fit int64"),
        (np.int64, (), 1, 2**70, "does not fit int64"),
        (np.uint64, (), 1, -1, "-1 does not fit uint64"),
        (np.uint8, (1,), [1], [256], "256 does not fit uint8"),
        (np.float32, (), 1.0, 1e300, "does not fit float32"),
        (np.float32, (), 1.0, "1", "does not fit float32"),
        (np.str_, (), "a", 1, "1 does not fit str"),
        (np.datetime64, (), dt.date.min, 5, "5 does not fit datetime64"),
        (np.int32, (), 1, [1, 2], "scalar"),
        (np.int32, (2,), [1, 2], 1, r"shape \(\)"),
        (np.int32, (None, 5), np.ones((1, 5)), np.ones((1, 4)), r"\(1, 4\).*\(None, 5\)"),
    ],
)
def test_a_value_that_would_change_is_refused(scalar, shape, good, bad, words):
    with pytest.raises(columns.CellError, match=f"{words}.*edit_fields") as caught:
        columns.from_cells([good, bad], UnischemaField("c", scalar, shape))
    assert (caught.value.column, caught.value.row) == ("c", 1)


def frame_of(**arrays):
    table = pa.table(arrays)
    fields = [columns.infer_field(field) for field in table.schema]
    return columns.to_frame(columns.Block.from_table(table), fields), fields, table


def test_a_frame_has_exact_types_and_may_be_changed():
    zoned = pa.array([0, None], pa.timestamp("us", "Asia/Tokyo"))
    frame, _, table = frame_of(a=[1, 2], b=[2**53 + 1, None], c=["x", None], d=zoned)
    assert list(map(str, frame.dtypes)) == ["int64", "Int64", "object", "datetime64[us, Asia/Tokyo]"]
    frame.loc[0, "a"] = 9
    assert table["a"].to_pylist() == [1, 2]


def test_pandas_own_types_come_back():
    _, fields, _ = frame_of(a=["x"], b=["x"], c=[1])
    frame = pd.DataFrame(
        {"a": pd.Categorical(["p", None]), "b": pd.array(["q", None], "string"), "c": [3.0, np.nan]},
        index=[7, 2],
    )
    block = columns.from_frame(frame, fields)
    assert [plain(column) for column in block.columns.values()] == [["p", None], ["q", None], [3, None]]


def test_a_missing_column_is_named():
    frame, fields, _ = frame_of(a=[1], b=[2])
    with pytest.raises(ValueError, match=r"'b'.*removed_fields"):
        columns.from_frame(frame[["a"]], fields)
