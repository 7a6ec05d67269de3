"""ragged_format="offsets" and stack_fields, in NumPy's batches and in rows."""

import datetime
import pickle
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petastorm_repeat import Jagged, TransformSpec, make_batch_reader, make_reader, mix
from petastorm_repeat.ngram import NGram
from petastorm_repeat.weighted_sampling_reader import WeightedSamplingReader
from tests.support.grouped import as_lists

pytestmark = pytest.mark.both


def written(folder, **columns):
    table = pa.table(columns)
    pq.write_table(table.append_column("id", pa.array(range(len(table)))), folder / "a.parquet", 3)
    return str(folder)


def batches_of(url, size=100, **options):
    with make_batch_reader(url, batch_size=size, shuffle_row_groups=False, **options) as reader:
        return list(reader)


@pytest.mark.parametrize(
    "lists",
    [
        [[1, 2], [], [3], [4, 5, 6], []],
        [[0.5], [], [], [1.5, 2.5], [3.5]],
        [[True], [], [False, True], [], []],
        [["a", None], [], ["bc"], [""], []],
        [[Decimal("1.5")], [], [], [], [Decimal("2.5")]],
        [[datetime.datetime(2020, 1, 2, 3)], [], [], [], []],
        [[[1], []], [], [[2, 3]], [[]], [[4], [5]]],
    ],
)
@pytest.mark.parametrize("size", [1, 2, 100])
def test_offsets_hold_the_stored_lists(tmp_path, lists, size):
    batches = batches_of(written(tmp_path, x=lists), size, ragged_fields=["x"], ragged_format="offsets")
    assert [row for batch in batches for row in as_lists(batch.x)] == lists
    assert all(type(batch.x) is Jagged and batch.x.offsets.dtype == np.int64 for batch in batches)


def test_fixed_inner_axes_stay_a_matrix_and_structs_become_dicts(tmp_path):
    boxes = pa.array([[[1, 2], [3, 4]], [], [[5, 6]]], pa.list_(pa.list_(pa.int32(), 2)))
    url = written(tmp_path, boxes=boxes, clicks=[[{"a": 1, "b": "x"}], [], [{"a": 2, "b": "y"}]])
    (batch,) = batches_of(url, ragged_fields=["boxes|clicks|id"], ragged_format="offsets")
    assert (batch.boxes.values.shape, batch.boxes.values.dtype) == ((3, 2), np.int32)
    assert as_lists(batch.clicks) == {"a": [[1], [], [2]], "b": [["x"], [], ["y"]]}


def test_a_null_list_is_an_error_until_it_is_filled(tmp_path):
    url, options = written(tmp_path, x=[[1], None, [2]]), {"ragged_fields": ["x"], "ragged_format": "offsets"}
    with pytest.raises(TypeError, match=r"(?s)fill_nulls.*row 1 "):
        batches_of(url, **options)
    assert as_lists(batches_of(url, fill_nulls={"x": 0}, **options)[0].x) == [[1], [], [2]]


def test_a_jagged_is_made_again_as_any_tuple_is():
    jagged = Jagged([1, 2], [0, 2])
    assert type(jagged)(part for part in jagged) == pickle.loads(pickle.dumps(jagged)) == jagged
    assert type(jagged._replace(values=[3, 4])) is Jagged


def test_numbers_become_a_matrix_of_their_common_type(tmp_path):
    small, single = pa.array([1, None, 3], pa.int16()), pa.array([0.5, 1.5, None], pa.float32())
    url = written(tmp_path, b=single, a=small, flag=[True, False, True], c1=[7, 8, 9], c2=[2**62, 0, -1])
    (batch,) = batches_of(url, stack_fields={"dense": ["a", "b", "flag"], "ids": r"c\d"})
    assert batch._fields == ("id", "dense", "ids")
    assert (batch.dense.dtype, batch.ids.tolist()) == (np.float32, [[7, 2**62], [8, 0], [9, -1]])
    np.testing.assert_array_equal(batch.dense, [[1, 0.5, 1], [np.nan, 1.5, 0], [3, np.nan, 1]])
    with make_reader(url, ["c1", "c2"], stack_fields={"c1": "c.*"}, shuffle_row_groups=False) as reader:
        assert (next(reader).c1.tolist(), reader.schema.c1.shape) == ([7, 2**62], (2,))


@settings(max_examples=40)
@given(
    st.lists(
        st.lists(st.lists(st.integers(-9, 9), max_size=3), min_size=2, max_size=2), min_size=1, max_size=12
    ),
    st.integers(1, 5),
    st.booleans(),
)
def test_lists_are_laid_out_column_after_column(tmp_path_factory, rows, size, is_mixed):
    kinds = {"a": pa.list_(pa.int8()), "b": pa.list_(pa.int64())}
    columns = {name: pa.array([row[n] for row in rows], kinds[name]) for n, name in enumerate(kinds)}
    url = written(tmp_path_factory.mktemp("lists"), **columns, single=list(range(100, 100 + len(rows))))
    options = {"stack_fields": {"sparse": ["b", "single", "a"]}, "shuffle_buffer_size": 9}
    reader, seen = make_batch_reader(url, batch_size=size, **options), []
    with mix({"only": reader}, {"only": 1}) if is_mixed else reader as reader:
        for batch in reader:
            ids = batch.id.tolist()
            expected = [rows[i][1] for i in ids] + [[100 + i] for i in ids] + [rows[i][0] for i in ids]
            assert (as_lists(batch.sparse), batch.sparse.values.dtype) == (expected, np.int64)
            seen += ids
    assert sorted(seen) == list(range(len(rows)))


def test_groups_hold_the_batch_of_their_rows(tmp_path):
    url = written(tmp_path, q=[0, 1, 0], a=[[1], [2, 3], []], b=[[4], [], [5]], x=[1, 2, 3], y=[4, 5, 6])
    stacks = {"sparse": ["a", "b"], "dense": ["x", "y"]}
    (batch,) = batches_of(url, group_by="q", stack_fields=stacks, ragged_format="offsets")
    assert batch.dense.values.tolist() == [[1, 4], [3, 6], [2, 5]]
    assert batch.dense.offsets.tolist() == batch.sparse.offsets.tolist() == [0, 2, 3]
    assert as_lists(batch.sparse.values) == [[1], [], [2, 3], [4], [5], []]


@pytest.mark.parametrize("large", [[1, 2**53 + 1], [[], [0, 2**53 + 1]]])
def test_stacking_never_rounds_an_integer(tmp_path, large):
    with pytest.raises(ValueError, match=r"(?s)'big'.*9007199254740993 would become.*row 1 "):
        batches_of(written(tmp_path, big=large, x=[0.5, 1.5]), stack_fields={"both": ["x", "big"]})


def test_a_type_that_a_transform_changed_is_not_cut_to_fit(tmp_path):
    spec = TransformSpec(lambda row: {**row, "a": row["a"] / 2})
    with (
        make_reader(written(tmp_path, a=[1]), transform_spec=spec, stack_fields={"m": ["a", "id"]}) as reader,
        pytest.raises(ValueError, match=r"0\.5 would become 0"),
    ):
        next(reader)


def test_a_null_among_stacked_integers_asks_for_a_fill(tmp_path):
    with pytest.raises(TypeError, match=r"fill_nulls=\{'a'"):
        batches_of(written(tmp_path, a=[1, None]), stack_fields={"m": ["a", "id"]})


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"ragged_format": "jagged"}, "ragged_format"),
        ({"ragged_fields": ["i."]}, "ragged_fields must name"),
        ({"stack_fields": ["id"]}, "must map new names"),
        ({"stack_fields": {"m": []}}, "must map new names"),
        ({"stack_fields": {"m": ["id", "no("]}}, r"got \['no\('\]"),
        ({"stack_fields": {"m": ["id", "text"]}}, r"has \['text'\]"),
        ({"stack_fields": {"m": ["id", "huge"]}}, "must not round"),
        ({"stack_fields": {"text": ["id"]}}, "needs new names"),
        ({"stack_fields": {"m": ["id"]}, "schema_fields": NGram({0: ["id"]}, 1, "id")}, "NGram"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, options, problem):
    with pytest.raises(ValueError, match=problem):
        make_reader(written(tmp_path, text=["a"], huge=pa.array([1], pa.uint64())), **options)


def test_readers_that_stack_other_columns_are_not_mixed(tmp_path):
    url = written(tmp_path, a=[[1]], b=[[2]])
    readers = {each: make_reader(url, stack_fields={"m": list(each)}) for each in ("ab", "ba")}
    with pytest.raises(ValueError, match="same stacked columns"):
        mix(readers, {"ab": 1, "ba": 1})
    with pytest.raises(ValueError, match="Use mix"):
        WeightedSamplingReader([readers["ab"]] * 2, [1, 1])
