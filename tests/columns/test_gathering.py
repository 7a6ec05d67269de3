"""However rows are gathered, the values are those that plain indexing gives."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from petastorm_repeat import make_batch_reader
from petastorm_repeat._columns import Block
from petastorm_repeat._columns.blocks import block, bundles, pending
from petastorm_repeat._columns.blocks.pending import reordered
from petastorm_repeat._columns.blocks.table_block import TableBlock
from petastorm_repeat._operators import shuffle
from petastorm_repeat._order.ranges import PassContext
from tests.support.datasets import write_ids

pytestmark = pytest.mark.both
COLUMNS = {
    "small": (lambda i: i % 100, pa.int8()),
    "text": (str, pa.large_string()),
    "with nulls": (lambda i: None if i % 3 else i / 2, pa.float32()),
    "flag": (lambda i: i % 2 == 0, pa.bool_()),
    "wide": (lambda i: [float(i)] * 20, pa.large_list(pa.float32())),
    "large": (lambda i: 2**63 + i, pa.uint64()),
}
WIDTHS = {"small": 1, "with nulls": 4, "large": 8}


def block_of(ids, in_a_table=False):
    columns = {name: pa.array(map(cell, ids), kind) for name, (cell, kind) in COLUMNS.items()}
    others = {"id": np.array(ids, np.int64)} | {n: c for n, c in columns.items() if n not in WIDTHS}
    block = (
        TableBlock.of(pa.table(columns), WIDTHS, others) if in_a_table else Block(others | columns, len(ids))
    )
    return block.select(["id", *COLUMNS])


def assert_holds(found, ids):
    assert (found.num_rows, list(found.columns)) == (len(ids), ["id", *COLUMNS])
    assert found.columns["id"].tolist() == ids
    for name, (cell, kind) in COLUMNS.items():
        assert (found.columns[name].type, found.columns[name].to_pylist()) == (kind, list(map(cell, ids)))


@st.composite
def parts(draw, most=6):
    """Blocks, some of them reordered, and the ids that they hold in order."""
    blocks, ids = [], []
    for number in range(draw(st.integers(1, 4))):
        stored = list(range(100 * number, 100 * number + draw(st.integers(1, most))))
        rows = draw(st.none() | st.permutations(range(len(stored))))
        rows = rows and rows[draw(st.integers(0, len(rows) - 1)) :]
        plain = block_of(stored, draw(st.booleans()))
        blocks.append(plain if rows is None else reordered(plain, np.array(rows)))
        ids += stored if rows is None else [stored[row] for row in rows]
    return blocks, ids


@given(parts(), st.data(), st.sampled_from([1, 30, 1 << 20]), st.sampled_from([0, 20, 1 << 20]))
def test_a_block_gives_the_same_rows_whether_or_not_they_have_moved(drawn, data, bundle_bytes, large):
    blocks, ids = drawn
    rows = st.lists(st.integers(0, len(ids) - 1), max_size=8)
    selections, start = data.draw(st.lists(rows, min_size=1, max_size=2)), data.draw(st.integers(0, len(ids)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bundles, "BUNDLE_BYTES", bundle_bytes)
        patch.setattr(pending, "_LARGE_COLUMN_BYTES", large)
        whole = Block.concat(blocks)
        for _ in range(2):  # The slice moves it.
            assert_holds(whole, ids)
            for taken, each in zip(
                whole.take_each([np.array(s, int) for s in selections]), selections, strict=True
            ):
                assert_holds(taken, [ids[row] for row in each])
            assert_holds(whole.slice(start), ids[start:])
            assert_holds(reordered(whole.slice(start), np.arange(len(ids) - start)[::-1]), ids[start:][::-1])
        assert_holds(whole.moved().joined(), ids)


@given(parts(most=40), st.integers(1, 12))
def test_a_sliding_shuffle_has_one_order_whether_or_not_its_input_has_moved(drawn, size):
    def shuffled(blocks):
        return Block.concat(
            list(shuffle.SlidingShuffle(size, 0, True, 0).apply(blocks, PassContext(0, 0), 0))
        )

    blocks, ids = drawn
    expected = shuffled([block_of(ids)]).columns["id"].tolist()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shuffle, "_SMALL_STEP_BYTES", 1)
        found = shuffled(blocks)
    assert_holds(found.select(["id", *COLUMNS]), expected)


def test_a_block_in_a_table_behaves_as_a_plain_one():
    def outcomes(whole):
        new = np.arange(5)
        edits = [whole.with_columns({name: new}) for name in ("small", "text", "new")]
        choices = [
            whole.select(names) for names in (["large", "text"], ["large", "id", "small", "with nulls"])
        ]
        cuts = [whole.slice(*bounds) for bounds in [(1, 3), (2,), (7, 9), (0, 9)]]
        return [
            (each.num_rows and each.nbytes, list(pa.table(dict(each.columns)).to_pydict().items()))
            for each in (*edits, *choices, *cuts)
        ]

    assert outcomes(block_of(range(5), in_a_table=True)) == outcomes(block_of(range(5)))


def test_two_shuffles_move_fewer_values_than_one_after_the_other(tmp_path, monkeypatch):
    from petastorm_repeat import make_petastorm_dataset

    moved, take = [], block.take_bundle
    monkeypatch.setattr(
        block, "take_bundle", lambda b, rows: moved.append(sum(map(len, rows))) or take(b, rows)
    )
    with make_batch_reader(write_ids(tmp_path, [5000] * 20, x=float), shuffle_rows=True) as reader:
        dataset = make_petastorm_dataset(reader).unbatch().shuffle(100).batch(1000)
        assert sorted(np.concatenate([batch.id for batch in dataset])) == list(range(100_000))
    assert 100_000 <= sum(moved) < 120_000


@pytest.mark.parametrize("pool", ["thread", "dummy"])
def test_workers_gather_the_same_rows(tmp_path, monkeypatch, pool):
    def read():
        with make_batch_reader(
            url, shuffle_buffer_size=60, batch_size=7, seed=1, reader_pool_type=pool
        ) as reader:
            return [[column.tolist() for column in batch] for batch in reader]

    url = write_ids(tmp_path, [25] * 8, a=float, b=str, c=lambda i: -i, d=lambda i: i * 3)
    alone = read()
    monkeypatch.setattr(bundles, "BUNDLE_BYTES", 700)
    monkeypatch.setattr(block, "BUNDLE_BYTES", 700)
    assert read() == alone
