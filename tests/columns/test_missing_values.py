"""What a null does to a tensor."""

import pyarrow as pa
import pytest

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader
from petastorm_repeat._columns.nulls.in_tensors import first_null, with_nan
from tests.support.column_types import plain, tensor_values
from tests.support.stores import write

both_readers = pytest.mark.parametrize("make", [make_reader, make_batch_reader])
frameworks = pytest.mark.parametrize(
    "framework",
    [
        pytest.param("tf", marks=[pytest.mark.slow, pytest.mark.both]),
        pytest.param("torch", marks=pytest.mark.slow),
    ],
)


def tensors(framework, reader):
    """The values of the column `x`, read in batches of one row."""
    if framework == "torch":
        from petastorm_repeat.pytorch import DataLoader

        with DataLoader(reader) as loader:
            return [tensor_values(batch["x"])[0] for batch in loader]
    from petastorm_repeat import make_petastorm_dataset

    with reader:
        dataset = make_petastorm_dataset(reader)
        return [tensor_values(row.x) for row in (dataset.unbatch() if reader.batched_output else dataset)]


@frameworks
@both_readers
@pytest.mark.parametrize("spec", [None, TransformSpec(lambda same: same)], ids=["stored", "transformed"])
@pytest.mark.parametrize(
    ("stored", "expected"),
    [([0.5, None] * 3, [0.5, "nan"] * 3), ([[None, 0.5], [1, 2]], [["nan", 0.5], [1, 2]])],
    ids=["scalars", "lists"],
)
def test_a_null_float_is_nan(tmp_path, framework, make, spec, stored, expected):
    path = write(tmp_path / "f", {"x": stored}, row_group_size=2)
    assert tensors(framework, make(path, shuffle_row_groups=False, transform_spec=spec)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("spec", [None, TransformSpec(lambda same: same)], ids=["stored", "transformed"])
def test_null_floats_in_ragged_tensors(tmp_path, spec):
    from petastorm_repeat.pytorch import DataLoader

    path = write(tmp_path / "f", {"x": [[None, 0.5], [1.0]]})
    reader = make_reader(path, ragged_fields=["x"], transform_spec=spec)
    with DataLoader(reader, 2) as loader:
        assert [tensor_values(row) for row in next(iter(loader))["x"]] == [["nan", 0.5], [1.0]]


@frameworks
def test_nan_is_a_fill_too(tmp_path, framework):
    path = write(tmp_path / "f", {"x": [0.5, None]})
    assert tensors(framework, make_reader(path, fill_nulls={"x": float("nan")})) == [0.5, "nan"]


@frameworks
def test_a_column_that_a_file_lacks(tmp_path, framework):
    write(tmp_path / "has", {"x": [1], "__index_level_0__": [7]})
    write(tmp_path / "without", {"x": [2]})
    with pytest.raises(
        Exception, match=r"'__index_level_0__'.*file lacks this column.*schema_fields.*/without"
    ):
        tensors(framework, make_batch_reader(tmp_path))


@frameworks
def test_a_null_part_of_a_struct(tmp_path, framework):
    kind = pa.struct({"bytes": pa.binary(), "path": pa.int64()})
    path = write(tmp_path / "f", {"x": pa.array([{"bytes": b"a", "path": None}], kind)})
    with pytest.raises(
        Exception, match=r"its part 'path'.*fill_nulls=\{'x': \{'path': value\}\}.*schema_fields.*/f"
    ):
        tensors(framework, make_batch_reader(path))


@pytest.mark.both
def test_nulls_are_found_in_arrows_buffers():
    floats = with_nan(pa.array([{"a": [0.5, None]}, {"a": []}]))
    assert (plain(floats.to_pylist()), first_null(floats)) == ([{"a": [0.5, "nan"]}, {"a": []}], None)
    structs = pa.array([None, {"a": {"b": 1}}, {"a": {"b": None}}, {"a": None}])
    assert [first_null(structs[start:]) for start in (0, 1, 3)] == [(0, ()), (1, ("a", "b")), (0, ("a",))]
    maps = pa.array(
        [[], [("k", {"x": 1})], [("k", {"x": None})]], pa.map_(pa.string(), pa.struct({"x": pa.int8()}))
    )
    assert first_null(maps) == (2, ("x",))
