"""However a column is held in a shuffle, its cells stay with their rows."""

import numpy as np
import pyarrow as pa
import pytest

from petastorm_repeat._columns import Block, contiguous
from petastorm_repeat._operators import shuffle
from petastorm_repeat._order.ranges import PassContext

FLOATS = pa.large_list(pa.float32())
COLUMNS = {
    "even bytes": (lambda i: bytes([i]) * 100, pa.large_binary()),
    "bytes that become uneven": (lambda i: bytes([i]) * (100 + i // 90), pa.large_binary()),
    "bytes with a late null": (lambda i: None if i == 95 else bytes([i]) * 100, pa.large_binary()),
    "huge bytes": (lambda i: None if i == 95 else bytes([i]) * (9000 + i), pa.large_binary()),
    "even lists": (lambda i: [float(i)] * 20, FLOATS),
    "lists with a late null inside": (lambda i: [None if i == 95 else float(i)] * 20, FLOATS),
    "text": (str, pa.large_string()),
    "matrices": (lambda i: [i] * 20, None),
    "matrices that grow": (lambda i: [i] * (20 + i // 90), None),
}


@pytest.mark.both
@pytest.mark.parametrize("size", [1, 7, 40, 500])
def test_cells_stay_with_their_rows(size, monkeypatch):
    def block(ids):
        cells = {name: ([cell(i) for i in ids], kind) for name, (cell, kind) in COLUMNS.items()}
        columns = {
            name: np.array(c) if kind is None else pa.array(c, kind) for name, (c, kind) in cells.items()
        }
        return Block({"id": np.array(ids), **columns}, len(ids))

    def shuffled():
        blocks = (block(range(first, first + 30)) for first in range(0, 150, 30))
        return Block.concat(
            list(shuffle.SlidingShuffle(size, 0, True, 0).apply(blocks, PassContext(0, 0), 0))
        )

    in_one_step = shuffled()
    monkeypatch.setattr(shuffle, "_SMALL_STEP_BYTES", 1)
    result = shuffled()
    ids = result.columns["id"].tolist()
    assert ids == in_one_step.columns["id"].tolist()
    assert sorted(ids) == list(range(150))
    for name, (cell, kind) in COLUMNS.items():
        column = contiguous(result.columns[name])
        assert ([row.tolist() for row in column] if kind is None else column.to_pylist()) == list(
            map(cell, ids)
        )
