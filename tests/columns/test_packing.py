"""Blocks reach TensorFlow with their values, shapes and types."""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from petastorm_repeat import _columns as columns
from petastorm_repeat._adapters.tensorflow.encoding.packing import Packer
from petastorm_repeat._schema.unischema import UnischemaField
from tests.support.column_types import CASES, as_tensor_values, tensor_values

pytestmark = pytest.mark.both

TOKENS = [[1, 2, 3], [4], [], [5, 6]]
NESTED = [[[1], [2, 3]], [], [[4, 5, 6]], [[]]]


def stored(**arrays):
    table = pa.table(arrays)
    normal = {f.name: columns.normalize_column(table[f.name], f) for f in table.schema}
    fields = [columns.infer_field(field) for field in table.schema]
    return columns.Block(normal, table.num_rows), fields, {f.name: f.type for f in table.schema}


def dataset_of(block, fields, types, rows=None, **options):
    """The block's elements, between two empty parcels."""
    packer = Packer(fields, types, batched=rows is not None, **options)
    parcels = [packer.empty(), packer.pack(block, rows), packer.pack(block.slice(0, 0), rows)]

    def fetch(index):
        parcel = tf.numpy_function(lambda i: parcels[i], [index], packer.dtypes, stateful=False)
        return packer.open(parcel if isinstance(parcel, list) else [parcel], tuple)

    source = tf.data.Dataset.range(3).map(tf.autograph.experimental.do_not_convert(fetch))
    dataset = packer.elements(source, tuple)
    assert dataset.element_spec == packer.specs
    return dataset


def values_of(values, rows=None, **options):
    array = values if isinstance(values, pa.Array) else pa.array(values)
    return [tensor_values(c) for (c,) in dataset_of(*stored(c=array), rows, **options)]


@pytest.mark.parametrize("transformed", [False, True])
def test_every_type_in_batches(transformed):
    block, fields, types = stored(**{name: case.array for name, case in CASES.items()})
    if transformed:
        cells = {f.name: columns.from_cells(columns.to_cells(block.columns[f.name], f), f) for f in fields}
        block = columns.Block(cells, 3)
    (batch,) = dataset_of(block, fields, types, 3)
    for (name, case), tensor in zip(CASES.items(), batch, strict=True):
        assert tensor_values(tensor) == as_tensor_values(case.values), name


def test_petastorms_type_mapping():
    names = ["uint8", "uint16", "uint32", "uint64", "float16", "bool", "string", "decimal128", "date32"]
    _, fields, types = stored(**{name: CASES[name].array for name in names})
    dtypes = [spec.dtype.name for spec in Packer(fields, types, batched=False).specs]
    assert dtypes == ["uint8", "int32", "int64", "uint64", "float16", "bool", "string", "string", "int64"]


def test_decimal_text_is_normalised_but_never_rounded():
    assert values_of(CASES["decimal128"].array) == [b"1E+2", b"0", b"-1.25"]
    assert values_of(CASES["decimal256"].array)[0] == b"1234567890123456789012345678901234567890.123"


def test_fixed_shapes_cost_no_function_call_for_each_element():
    dataset = dataset_of(*stored(n=[1, 2], s=["a", "b"], v=pa.array([[1], [2]], pa.list_(pa.int8(), 1))))
    graph = tf.compat.v1.GraphDef.FromString(dataset._as_serialized_graph().numpy())
    assert [node.op for node in graph.node if node.op.endswith("Dataset")][-1] == "UnbatchDataset"
    assert [tuple(map(tensor_values, row)) for row in dataset] == [(1, b"a", [1]), (2, b"b", [2])]


@pytest.mark.parametrize("first", [0, 4])
def test_numbers_are_copied_only_to_align_them(first):
    block, fields, types = stored(c=pa.array(map(float, range(8))))
    (packed,) = Packer(fields, types, batched=True).pack(block.slice(first), 4)
    assert np.shares_memory(packed, block.columns["c"].chunk(0).to_numpy()) == (first == 0)
    assert packed.ctypes.data % 64 == 0


def test_rows_keep_their_own_lengths():
    assert values_of(TOKENS) == TOKENS
    assert values_of(NESTED) == NESTED


def test_batches_of_one_parcel_may_differ_in_length():
    assert values_of([[1], [2], [3, 4], [5, 6]], 2) == [[[1], [2]], [[3, 4], [5, 6]]]


@pytest.mark.parametrize("values", [TOKENS, NESTED, [["a", "bc"], [], [""], ["d"]]])
def test_ragged(values):
    expected = as_tensor_values(values)
    assert values_of(values, 2, ragged=["c"]) == [expected[:2], expected[2:]]


@pytest.mark.parametrize(
    ("values", "pad_value", "at_start", "expected"),
    [
        (TOKENS, 0, False, [[[1, 2, 3], [4, 0, 0]], [[0, 0], [5, 6]]]),
        (TOKENS, -1, True, [[[1, 2, 3], [-1, -1, 4]], [[-1, -1], [5, 6]]]),
        ([[], [], [1], []], {"c": 9}, False, [[[], []], [[1], [9]]]),
        ([["a", "b"], ["c"]], "<pad>", True, [[[b"a", b"b"], [b"<pad>", b"c"]]]),
        (NESTED, 0, False, [[[[1, 0], [2, 3]], [[0, 0], [0, 0]]], [[[4, 5, 6]], [[0, 0, 0]]]]),
    ],
)
def test_each_batch_is_padded_to_its_own_longest(values, pad_value, at_start, expected):
    assert values_of(values, 2, pad_value=pad_value, pad_at_start=at_start) == expected


@settings(max_examples=150)
@given(st.lists(st.lists(st.lists(st.integers(1, 9), max_size=3), max_size=3), min_size=6, max_size=6))
def test_padding_agrees_with_tensorflows(values):
    block, fields, types = stored(c=pa.array(values, pa.list_(pa.list_(pa.int64()))))
    padded, starts, sizes, shapes = Packer(fields, types, batched=True, pad_value=-1).pack(block, 2)
    for batch, ((start,), (size,), shape) in enumerate(zip(starts, sizes, shapes, strict=True)):
        ragged = tf.ragged.constant(values[2 * batch : 2 * batch + 2], tf.int64, ragged_rank=2)
        assert padded[start : start + size].reshape(shape).tolist() == ragged.to_tensor(-1).numpy().tolist()


def test_a_varying_number_of_boxes():
    field = UnischemaField("boxes", np.float32, (-1, 5))
    cells = [np.ones((2, 5)), np.ones((0, 5))]
    source = columns.Block({"boxes": columns.from_cells(cells, field)}, 2), [field], {}
    assert [row.shape for (row,) in dataset_of(*source)] == [(2, 5), (0, 5)]
    ((ragged,),) = dataset_of(*source, 2, ragged=["boxes"])
    assert (ragged.shape.as_list(), ragged.to_list()) == ([2, None, 5], [[[1] * 5] * 2, []])
    ((padded,),) = dataset_of(*source, 2, pad_value=0)
    assert tensor_values(padded) == [[[1] * 5] * 2, [[0] * 5] * 2]


@pytest.mark.parametrize("dtype", ["S", "U"])
def test_decoded_string_arrays(dtype):
    field = UnischemaField("c", np.dtype(dtype).type, (2,))
    block = columns.Block({"c": np.array([["a", "b\0c"], ["", "de"]], dtype)}, 2)
    assert [tensor_values(c) for (c,) in dataset_of(block, [field], {})] == [[b"a", b"b\0c"], [b"", b"de"]]


@pytest.mark.parametrize(
    ("values", "rows", "row", "words"),
    [
        ([1, None], 2, 1, "fill_nulls"),
        (["a", "b", None], None, 2, "fill_nulls"),
        ([[1, 2], [3], [4, None]], None, 2, "fill_nulls"),
        ([{"x": 1}, {"x": None}], None, 1, "'x' has a null"),
        ([[1], [2], [3], [4, 5]], 2, 3, "ragged_fields.*pad_value"),
        (np.array([0, 2**62], "M8[us]"), None, 1, "outside the range"),
    ],
)
def test_what_a_tensor_cannot_hold_names_column_and_row(values, rows, row, words):
    with pytest.raises(columns.CellError, match=words) as caught:
        values_of(values, rows)
    assert (caught.value.column, caught.value.row) == ("c", row)


@pytest.mark.parametrize(
    ("values", "pad_value", "words"),
    [
        (TOKENS, 0.5, "'c'.*int64.*0.5"),
        ([["a"]], 0, "'c'.*string.*dict"),
        (pa.array([[1]], pa.list_(pa.uint8())), -1, "uint8.*-1"),
        (TOKENS, {"d": 0}, "'d' is not among"),
    ],
)
def test_a_pad_value_must_fit(values, pad_value, words):
    with pytest.raises(ValueError, match=words):
        values_of(values, 1, pad_value=pad_value)


def test_graph_mode():
    with tf.Graph().as_default():
        dataset = dataset_of(*stored(s=list("abcd"), t=TOKENS, p=TOKENS), 2, ragged=["t"], pad_value=0)
        element = tf.compat.v1.data.make_one_shot_iterator(dataset).get_next()
        with tf.compat.v1.Session() as session:
            first = [tensor_values(value) for value in session.run(element)]
    assert first == [[b"a", b"b"], TOKENS[:2], [[1, 2, 3], [4, 0, 0]]]


@pytest.mark.parametrize("arrays", [{"s": list("abcd")}, {"s": list("abcd"), "t": TOKENS, "n": NESTED}])
def test_a_checkpoint_restores_inside_a_parcel(arrays, tmp_path):
    dataset = dataset_of(*stored(**arrays))
    first, second = iter(dataset), iter(dataset)
    next(first)
    path = tf.train.Checkpoint(iterator=first).write(str(tmp_path / "state"))
    tf.train.Checkpoint(iterator=second).read(path)
    rest = [list(map(tensor_values, row)) for row in second]
    assert rest == as_tensor_values([list(row) for row in zip(*arrays.values(), strict=True)][1:])
