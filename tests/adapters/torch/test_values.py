import gc
import sys
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader, write_dataset
from petastorm_repeat._adapters.torch.converter import TorchConverter
from petastorm_repeat._adapters.torch.garbage import fewer_collections
from petastorm_repeat._columns import Block
from petastorm_repeat._opening import runtime_of
from petastorm_repeat.codecs import CompressedImageCodec, NdarrayCodec
from petastorm_repeat.ngram import NGram
from petastorm_repeat.pytorch import (
    BatchedDataLoader,
    DataLoader,
    InMemBatchedDataLoader,
    decimal_friendly_collate,
)
from petastorm_repeat.unischema import Unischema, UnischemaField
from petastorm_repeat.weighted_sampling_reader import WeightedSamplingReader
from tests.support.column_types import CASES, plain

pytestmark = pytest.mark.filterwarnings("error")


def write(folder, array):
    pq.write_table(pa.table({"a b": array}), folder / "part.parquet")
    return folder


def by_row(value):
    if isinstance(value, dict):
        return [dict(zip(value, row, strict=True)) for row in zip(*map(by_row, value.values()), strict=True)]
    return comparable(value)


def comparable(value):
    """Tensors as lists, and times as bare nanoseconds."""
    if isinstance(value, dict):
        return {key: comparable(part) for key, part in value.items()}
    if isinstance(value, tuple) and value[0] in ("M", "m"):
        return value[1]
    if isinstance(value, list | tuple):
        return type(value)(map(comparable, value))
    return plain(value.numpy() if isinstance(value, torch.Tensor) else value)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_type_survives(tmp_path, name):
    url, expected = write(tmp_path, CASES[name].array), comparable(CASES[name].values)
    for loader_of, make in ((DataLoader, make_reader), (InMemBatchedDataLoader, make_batch_reader)):
        with loader_of(make(url), 3) as loader:
            assert [by_row(batch["a b"]) for batch in loader] == [expected]
    for make in (make_reader, make_batch_reader):
        with DataLoader(WeightedSamplingReader([make(url), make(url)], [0, 1]), 3) as loader:
            assert [by_row(batch["a b"]) for batch in loader] == [expected]
    if name not in ("map", "list<struct>"):  # Collating transposes lists.
        with DataLoader(make_reader(url), 3, lambda rows: decimal_friendly_collate(rows)) as loader:
            assert [by_row(batch["a b"]) for batch in loader] == [expected]


@pytest.mark.parametrize("name", ["int64", "decimal128", "date32", "list<int64>", "struct"])
def test_a_null_asks_for_fill_nulls(tmp_path, name):
    case = CASES[name]
    url = write(tmp_path, case.with_null())
    for collate in (decimal_friendly_collate, lambda rows: decimal_friendly_collate(rows)):
        with (
            DataLoader(make_reader(url), 3, collate) as loader,
            pytest.raises(TypeError, match=r"'a b'.*fill_nulls"),
        ):
            list(loader)
    with DataLoader(make_reader(url), 3, list) as loader:
        assert next(iter(loader))[1] == {"a b": None}
    with DataLoader(make_reader(url, fill_nulls={"a b": case.fill}), 3) as loader:
        assert by_row(next(iter(loader))["a b"])[1] == comparable(case.filled)


@pytest.mark.parametrize(
    ("stored", "delivered"),
    [("bool", "uint8"), ("int8", "int8"), ("uint16", "int32"), ("uint32", "int64"), ("float32", "float32")],
)
def test_types_are_petastorms(tmp_path, stored, delivered):
    with make_reader(write(tmp_path, CASES[stored].array)) as reader:
        loaders = (
            DataLoader(reader, 3),
            DataLoader(reader, 3, lambda rows: torch.utils.data.default_collate(rows)),
        )
        assert [next(iter(loader))["a b"].dtype for loader in loaders] == [getattr(torch, delivered)] * 2
        assert next(iter(BatchedDataLoader(reader, 3, lambda column: column.dtype))) == {"a b": delivered}


def test_unequal_lengths(tmp_path):
    url = write(tmp_path, pa.array([[1, 2], [], [3]]))
    with (
        DataLoader(make_reader(url), 3) as loader,
        pytest.raises(RuntimeError, match=r"'a b'.*ragged_fields"),
    ):
        list(loader)
    with DataLoader(make_reader(url, ragged_fields=["a b"]), 3) as loader:
        assert [cell.tolist() for cell in next(iter(loader))["a b"]] == [[1, 2], [], [3]]

    def pad(rows):
        return torch.nn.utils.rnn.pad_sequence(
            [torch.from_numpy(row["a b"]) for row in rows], batch_first=True
        )

    with DataLoader(make_batch_reader(url), 3, pad) as loader:
        assert next(iter(loader)).tolist() == [[1, 2], [0, 0], [3, 0]]


def test_decoded_images_and_arrays_can_be_changed_in_place(tmp_path):
    fields = [
        UnischemaField("image", np.uint8, (4, 5, 3), CompressedImageCodec("png")),
        UnischemaField("array", np.uint16, (None, 2), NdarrayCodec()),
    ]
    images = np.arange(120, dtype=np.uint8).reshape(2, 4, 5, 3)
    rows = [{"image": image, "array": np.full((3, 2), 60_000, np.uint16)} for image in images]
    write_dataset(tmp_path / "data", Unischema("S", fields), rows)
    with DataLoader(make_reader(tmp_path / "data"), 2) as loader:
        for _ in range(2):
            (batch,) = loader
            assert np.array_equal(batch["image"].numpy(), images)
            assert batch["array"].tolist() == [[[60_000] * 2] * 3] * 2
            batch["image"].zero_(), batch["array"].zero_()


def test_collate_follows_the_structure():
    batch = decimal_friendly_collate([{"d": Decimal(n), "pair": (n, f"s{n}"), "b": b"x"} for n in range(2)])
    assert (batch["d"], batch["b"]) == ([Decimal(0), Decimal(1)], [b"x", b"x"])
    assert (batch["pair"][0].tolist(), list(batch["pair"][1])) == ([0, 1], ["s0", "s1"])
    with pytest.raises(RuntimeError, match="unequal"):
        decimal_friendly_collate([[1], [1, 2]])


def test_tensors_are_made_over_the_blocks_memory_with_a_storage_for_each_batch(tmp_path):
    lists = pa.array([[1, 2], [3, 4], [5], [6], [7, 8, 9]])
    table = pa.table({"n": pa.array(range(5)), "same": lists, "ragged": lists.take(np.arange(5))})
    pq.write_table(table, tmp_path / "part.parquet")
    with make_batch_reader(tmp_path, ragged_fields=["ragged"]) as reader:
        batches = TorchConverter(runtime_of(reader).pipeline.output, "tensors", 2)(Block.from_table(table))
    assert [comparable(batch["ragged"]) for batch in batches] == [[[1, 2], [3, 4]], [[5], [6]], [[7, 8, 9]]]
    tensors = [(batch["n"], batch["same"], batch["ragged"][-1]) for batch in batches]
    sizes = [[tensor.untyped_storage().nbytes() // 8 for tensor in each] for each in tensors]
    assert sizes == [[2, 4, 4], [2, 2, 2], [1, 3, 3]]
    for tensor in tensors[-1]:
        tensor.zero_()
    assert table.to_pylist()[-1] == {"n": 0, "same": [0, 0, 0], "ragged": [0, 0, 0]}


def test_a_column_that_a_transform_keeps_is_not_changed_through_a_tensor(tmp_path):
    kept = pa.array([7, 8])
    spec = TransformSpec(lambda table: pa.table({"a b": kept[: len(table)]}), batch_format="arrow")
    with DataLoader(make_batch_reader(write(tmp_path, pa.array([1, 2])), transform_spec=spec), 2) as loader:
        assert next(iter(loader))["a b"].neg_().tolist() == [-7, -8]
    assert kept.to_pylist() == [7, 8]


def test_a_change_to_one_ragged_row_leaves_the_gradient_of_another(tmp_path):
    with DataLoader(
        make_reader(write(tmp_path, pa.array([[2.0], [3.0]])), ragged_fields=["a b"]), 2
    ) as loader:
        first, second = next(iter(loader))["a b"]
    weight = torch.ones(1, requires_grad=True)
    loss = (weight * first).sum()
    second.zero_()
    loss.backward()
    assert weight.grad.tolist() == [2.0]


@pytest.mark.parametrize("values", [["a"], [[1, 2]], [["a"]], [{"x": 1, "y": [0.5, None]}]])
def test_python_calls_do_not_grow_with_the_rows(tmp_path, values):
    ragged = ["a b"] if isinstance(values[0], list) else []
    with make_batch_reader(write(tmp_path, pa.array(values)), ragged_fields=ragged) as reader:
        convert = TorchConverter(runtime_of(reader).pipeline.output, "tensors", 1000)
    block, calls = Block({"a b": pa.array(values * 1000)}, 1000), []
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        (batch,) = convert(block)
    finally:
        sys.setprofile(None)
    assert len(by_row(batch["a b"])) == 1000
    assert len(calls) < 1000


def test_a_change_inside_a_nested_row_does_not_reach_the_next_epoch(tmp_path):
    with InMemBatchedDataLoader(make_reader(write(tmp_path, pa.array([[{"x": [1]}]]))), 1) as loader:
        for _ in range(2):
            (batch,) = loader
            assert comparable(batch) == {"a b": [[{"x": [1]}]]}
            batch["a b"][0][0].pop("x").zero_()


def test_the_collectors_threshold_is_left_as_the_program_set_it():
    usual = gc.get_threshold()
    try:
        with fewer_collections():
            with fewer_collections():
                pass
            assert gc.get_threshold()[0] > 100_000
        assert gc.get_threshold() == usual
        for chosen in (0, 123):
            with fewer_collections():
                gc.set_threshold(chosen)
            with fewer_collections():
                pass
            assert gc.get_threshold() == (chosen, *usual[1:])
    finally:
        gc.set_threshold(*usual)


def windows_converter(tmp_path, kind, *, reader_pads, **options):
    """A converter of an NGram's windows with the steps 0 to 2, and a block of three windows."""
    table = pa.table({"t": [0], "ok": [True], "ids": [[1]], "tags": [[1]]})
    pq.write_table(table, tmp_path / "part.parquet")
    ngram = NGram({0: ["ok", "ids"], 2: ["tags"]}, 1, "t")
    with make_reader(tmp_path, ngram, ragged_fields=["tags"]) as reader:
        output = runtime_of(reader).pipeline.output
    lists = pa.array([[1], [2, 3], []])
    columns = {"0/ok": pa.array([True, False, True]), "0/ids": lists, "2/tags": lists}
    if reader_pads:
        flags = {f"{step}/is_padding": np.array([False, False, True]) for step in range(3)}
        fields = (*output.fields, *(UnischemaField(name, np.bool_, ()) for name in flags))
        output, columns = replace(output, fields=fields, padding_field="is_padding"), columns | flags
    return TorchConverter(output, kind, 2, **options), Block(columns, 3)


@pytest.mark.parametrize("reader_pads", [False, True])
@pytest.mark.parametrize("keeps_bools", [False, True])
def test_windows_are_padded_and_flagged_in_each_step(tmp_path, reader_pads, keeps_bools):
    options = {"keeps_bools": keeps_bools, "pad_value": {"ids": -1}, "adds_flag": True}
    convert, block = windows_converter(tmp_path, "tensors", reader_pads=reader_pads, **options)
    first, last = convert(block)
    flag = {"is_padding": [False, False]}
    assert comparable(first) == {
        0: {"ok": [True, False], "ids": [[1, -1], [2, 3]], **flag},
        1: flag,
        2: {"tags": [[1], [2, 3]], **flag},
    }
    assert first[0]["ok"].dtype == (torch.bool if keeps_bools else torch.uint8)
    flags = [step["is_padding"] for step in last.values()]
    assert [(each.dtype, each.tolist()) for each in flags] == [(torch.bool, [reader_pads])] * 3


def test_windows_are_collated_and_pinned(tmp_path):
    class Rows(list):
        def pin_memory(self):
            return "pinned", [row[2]["tags"].tolist() for row in self], self[0][1]

    options = {"collate_fn": Rows, "pins": True, "adds_flag": True}
    convert, block = windows_converter(tmp_path, "rows", reader_pads=False, **options)
    flag = {"is_padding": False}
    assert convert(block) == [("pinned", [[1], [2, 3]], flag), ("pinned", [[]], flag)]
