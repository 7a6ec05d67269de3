"""Every type keeps its values in PyTorch's loaders."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from petastorm_repeat import make_batch_reader, make_reader
from tests.support.column_types import CASES, plain, write_cases

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*make_batch_reader"),
    pytest.mark.parametrize("make", [make_reader, make_batch_reader]),
    pytest.mark.parametrize("loader", ["DataLoader", "BatchedDataLoader", "InMemBatchedDataLoader"]),
]


def only_batch(loader, reader):
    from petastorm_repeat import pytorch

    with reader:
        (batch,) = getattr(pytorch, loader)(reader, batch_size=3)
    return {name: rows_of(column) for name, column in batch.items()}


def rows_of(column):
    if isinstance(column, dict):
        return [
            dict(zip(column, row, strict=True)) for row in zip(*map(rows_of, column.values()), strict=True)
        ]
    return plain([cell.tolist() if hasattr(cell, "tolist") else cell for cell in column])


def in_nanoseconds(value):
    if isinstance(value, list):
        return list(map(in_nanoseconds, value))
    return value[1] if isinstance(value, tuple) and value[0] in ("M", "m") else value


def test_values_and_fills(make, loader, tmp_path):
    reader = make(
        write_cases(tmp_path, with_null=True), fill_nulls={name: c.fill for name, c in CASES.items()}
    )
    expected = {name: in_nanoseconds([c.values[0], c.filled, c.values[2]]) for name, c in CASES.items()}
    assert only_batch(loader, reader) == expected


@pytest.mark.parametrize("values", [[1, None], [["a"], None], [{"x": 1}, {"x": None}]])
def test_a_null_asks_for_a_fill(make, loader, values, tmp_path):
    pq.write_table(pa.table({"c": values}), tmp_path / "part.parquet")
    with pytest.raises(TypeError, match=r"'c'.*fill_nulls"):
        only_batch(loader, make(str(tmp_path)))
