"""Every Arrow type keeps its values through every conversion, with and without nulls."""

import numpy as np
import pyarrow as pa
import pytest

from petastorm_repeat import _columns as columns
from tests.support.column_types import CASES, plain

pytestmark = pytest.mark.both


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(params=["whole", "null", "sliced", "chunked", "empty"])
def sample(request, case):
    """A column as the engine holds it, its field, and its values."""
    first, _, last = case.values
    array, values = {
        "whole": (case.array, case.values),
        "null": (case.with_null(), [first, None, last]),
        "sliced": (case.with_null()[2:], [last]),
        "chunked": (pa.chunked_array([case.array[1:], case.with_null()[1:]]), [*case.values[1:], None, last]),
        "empty": (case.array[3:], []),
    }[request.param]
    stored = pa.field("c", array.type)
    field = columns.infer_field(stored)
    column = columns.normalize_column(array, stored)
    assert column.type == columns.normalized_type(array.type)
    return columns.decode_column(column, field), field, values


def test_rows_and_batches_keep_the_values(sample):
    column, field, values = sample
    assert plain(columns.to_cells(column, field)) == values
    assert plain(columns.to_batch(column, field)) == values
    assert plain(columns.to_batch(column, field, ragged=True)) == values


def test_columns_can_be_mixed(sample):
    column, field, values = sample
    block = columns.Block({"c": column}, len(values))
    mixed = columns.Block.concat([block, block]).take(np.arange(2 * len(values))[::-1].copy())
    assert plain(columns.to_cells(mixed.columns["c"], field)) == (values * 2)[::-1]


@pytest.mark.parametrize("through", ["cells", "frame"])
def test_a_transform_that_does_nothing_changes_nothing(sample, through):
    column, field, values = sample
    if through == "cells":
        after = columns.from_cells(columns.to_cells(column, field), field)
    else:
        frame = columns.to_frame(columns.Block({"c": column}, len(values)), [field])
        after = columns.from_frame(frame, [field]).columns["c"]
    assert isinstance(after, np.ndarray)
    assert plain(columns.to_cells(after, field)) == values
    batch, untouched = columns.to_batch(after, field), columns.to_batch(column, field)
    assert plain(batch) == values
    if values:
        assert (type(batch), batch.dtype.kind, batch.shape) == (
            type(untouched),
            untouched.dtype.kind,
            untouched.shape,
        )


def test_a_fill_replaces_just_the_nulls(case):
    stored = pa.field("c", case.array.type)
    column = columns.normalize_column(case.with_null(), stored)
    columns.check_fill(case.fill, stored.type, "c")
    filled = columns.fill_column(column, case.fill, "c")
    filled.validate(full=True)
    expected = [case.values[0], case.filled, case.values[2]]
    assert plain(columns.to_cells(filled, columns.infer_field(stored))) == expected
    # Row groups with and without nulls are joined later.
    assert columns.fill_column(column[:1], case.fill, "c").type == filled.type
