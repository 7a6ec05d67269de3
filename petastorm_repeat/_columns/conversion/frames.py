"""Blocks as pandas frames and back, around a batch reader's user code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns.blocks.block import Block, Column, contiguous, object_column
from petastorm_repeat._columns.blocks.buffers import is_text
from petastorm_repeat._columns.conversion.batches import to_batch
from petastorm_repeat._columns.conversion.cells import naming_bad_text, python_values
from petastorm_repeat._columns.conversion.conform import from_cells
from petastorm_repeat._columns.types.fields import NUMBER_KINDS, TIME_KINDS, declared_dtype
from petastorm_repeat._schema.unischema import UnischemaField

if TYPE_CHECKING:
    import pandas as pd


def to_frame(block: Block, fields: Sequence[UnischemaField]) -> pd.DataFrame:
    """A frame that the caller may change. Numbers with nulls use pandas' nullable dtypes, so stay exact."""
    import pandas as pd

    columns = {field.name: _frame_column(block.columns[field.name], field) for field in fields}
    return pd.DataFrame(columns, index=pd.RangeIndex(block.num_rows), copy=True)


def from_frame(frame: pd.DataFrame, fields: Sequence[UnischemaField]) -> Block:
    """The fields' columns, with their declared dtypes and shapes. The frame's index is ignored."""
    names = list(frame.columns)
    for field in fields:
        if names.count(field.name) != 1:
            raise ValueError(
                f"The transform must return one column named {field.name!r}, but returned {names}. "
                "Return it, or list it in the TransformSpec's removed_fields."
            )
    return Block({field.name: _block_column(frame[field.name], field) for field in fields}, len(frame))


def _frame_column(column: Column, field: UnischemaField) -> Any:
    import pandas as pd

    kind = getattr(column, "type", None)
    if kind is not None and is_text(kind):
        with naming_bad_text(array := contiguous(column), field.name):
            return pd.Series(python_values(array), dtype=object)
    values = to_batch(column, field, ragged=True)
    if values.ndim > 1:
        values = object_column(values)
    if values.dtype.kind in "OUS":
        return pd.Series(values.astype(object, copy=False), dtype=object)
    data = np.ma.getdata(values)
    if kind is not None and pa.types.is_timestamp(kind) and kind.tz is not None:
        return pd.Series(data).dt.tz_localize("UTC").dt.tz_convert(kind.tz)
    if not isinstance(values, np.ma.MaskedArray) or data.dtype.kind in TIME_KINDS:
        return data
    nulls = np.ma.getmaskarray(values)
    if data.dtype.kind == "f":
        # pandas has no nullable float16.
        return pd.arrays.FloatingArray(data.astype(np.promote_types(data.dtype, np.float32)), nulls)
    return (pd.arrays.BooleanArray if data.dtype.kind == "b" else pd.arrays.IntegerArray)(data, nulls)


def _block_column(series: pd.Series, field: UnischemaField) -> Column:
    import pandas as pd

    if isinstance(series.dtype, pd.DatetimeTZDtype):
        series = series.dt.tz_convert(None)
    if isinstance(series.dtype, np.dtype):
        values = series.to_numpy()
        # NaN is a value of a float field, and a null of any other.
        has_nulls = values.dtype.kind == "f" and declared_dtype(field).kind not in "fc" and series.hasnans
        return from_cells(object_column(values) if has_nulls else values, field)
    native = getattr(series.dtype, "numpy_dtype", None)
    if native is not None and native.kind in NUMBER_KINDS:
        values = series.to_numpy(native, na_value=native.type(0))
        if series.hasnans:
            values = object_column(values)
            values[series.isna().to_numpy()] = None
        return from_cells(values, field)
    return from_cells(series.to_numpy(object, na_value=None), field)
