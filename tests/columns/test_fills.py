"""The keys of `fill_nulls`, NaN for integers, null text, and the error that names all nulls."""

import ast
import re

import numpy as np
import pyarrow as pa
import pytest

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader, mix, write_dataset
from petastorm_repeat.codecs import ScalarCodec
from petastorm_repeat.predicates import in_lambda
from petastorm_repeat.unischema import Unischema, UnischemaField
from tests.support.column_types import plain
from tests.support.stores import write

NAN = float("nan")
NULLS = {
    "id": [1, 2],
    "a1": [None, 1],
    "a2": [None, 2],
    "b": pa.array([None, 3], pa.uint8()),
    "x": [None, 0.5],
    "text": [None, "t"],
    "seen": [None, [4]],
    "flag": [None, True],
}


def rows(path, *fields, **options):
    with make_reader(path, *fields, shuffle_row_groups=False, **options) as reader:
        return [{name: plain(np.asarray(v).tolist()) for name, v in row._asdict().items()} for row in reader]


def test_a_name_beats_a_pattern_which_beats_a_type(tmp_path):
    path = write(tmp_path / "f", NULLS)
    fills = {int: 7, float: 1.5, str: "?", list: [], r"a\d": 8, "a.*": 6, "a2": 9}
    expected = {"id": 1, "a1": 8, "a2": 9, "b": 7, "x": 1.5, "text": "?", "seen": [], "flag": None}
    assert rows(path, fill_nulls=fills)[0] == expected


def test_only_columns_that_are_read_must_fit_a_type(tmp_path):
    path = write(tmp_path / "f", NULLS)
    assert rows(path, ["a1"], fill_nulls={int: -1, str: 5}) == [{"a1": -1}, {"a1": 1}]
    for fills, words in [
        ({int: -1}, r"\['b'\].*uint8"),
        ({bool: True}, "float, int"),
        ({"z.*": 0}, "Choose"),
    ]:
        with pytest.raises(ValueError, match=words):
            make_reader(path, fill_nulls=fills)


@pytest.mark.parametrize(("stored", "delivered"), [("int16", "f4"), ("uint32", "f8"), ("int64", "f8")])
def test_nan_makes_floats_in_every_batch(tmp_path, stored, delivered):
    path = write(tmp_path / "f", {"n": pa.array([1, 2, None, 4], stored)}, row_group_size=2)
    with make_batch_reader(path, fill_nulls={int: NAN}, shuffle_row_groups=False) as reader:
        assert reader.schema.n.numpy_dtype == np.dtype(delivered)
        found = [(batch.n.dtype, plain(batch.n.tolist())) for batch in reader]
    assert found == [(delivered, [1, 2]), (delivered, ["nan", 4])]


def test_nan_in_lists_structs_and_stored_schemas(tmp_path):
    path = write(tmp_path / "f", {"l": [[1, None]], "s": pa.array([None], pa.struct({"n": pa.int8()}))})
    with make_reader(path, fill_nulls={"l": NAN, "s": {"n": NAN}}) as reader:
        row = next(reader)
    assert (plain(row.l.tolist()), row.s["n"].dtype, np.isnan(row.s["n"])) == ([1, "nan"], "f4", True)
    schema = Unischema("S", [UnischemaField("n", np.int32, (), ScalarCodec("int"), True)])
    write_dataset(str(tmp_path / "d"), schema, [{"n": 1}, {"n": None}])
    assert rows(tmp_path / "d", fill_nulls={int: NAN}) == [{"n": 1}, {"n": "nan"}]


@pytest.mark.both
@pytest.mark.parametrize("large", [2**53 + 1, 2**63 - 1])
def test_nan_never_rounds(tmp_path, large):
    path = write(tmp_path / "f", {"n": [2**60, large]})
    with pytest.raises(ValueError, match=rf"'n'.*would round {large}.*row 1 of"):
        rows(path, fill_nulls={int: NAN})


def test_a_predicate_still_sees_integers(tmp_path):
    path = write(tmp_path / "f", {"n": [1, None, 2**53 + 1]})
    small = in_lambda(["n"], lambda n: n is None or (isinstance(n, np.int64) and n < 5))
    assert rows(path, fill_nulls={int: NAN}, predicate=small) == [{"n": 1}, {"n": "nan"}]


def test_with_stacks_groups_and_mixtures(tmp_path):
    path = write(tmp_path / "f", {"q": [1, None, 1], "a": [1, None, 3], "b": [0.5, 1.5, None]})
    options = {"fill_nulls": {int: NAN, float: 0}, "stack_fields": {"dense": "a|b"}}
    assert rows(path, group_by="q", **options) == [
        {"q": 1, "dense": [[1, 0.5], [3, 0]]},
        {"q": "nan", "dense": [["nan", 1.5]]},
    ]
    other = write(tmp_path / "g", {"q": [2.0], "a": [7.0], "b": [8.0]})
    readers = {"f": make_reader(path, **options), "g": make_reader(other, **options)}
    with mix(readers, {"f": 3, "g": 1}, seed=0) as mixture:
        found = {row.dense[1]: plain(row.dense.tolist())[0] for row in mixture}
    assert found == {0.5: 1, 1.5: "nan", 0: 3, 8: 7}


def test_the_validator_is_told_names(tmp_path):
    with make_reader(write(tmp_path / "f", NULLS), ["a1", "text"], fill_nulls={"a.": 1, str: ""}) as reader:
        assert reader._options.fill_nulls == {"a1": 1, "text": ""}


def first_batch(framework, path, **options):
    if framework == "torch":
        from petastorm_repeat.pytorch import make_parquet_loader

        with make_parquet_loader(path, 4, shuffle=False, **options) as loader:
            return next(iter(loader))
    from petastorm_repeat import make_parquet_dataset

    return next(iter(make_parquet_dataset(path, 4, shuffle=False, **options)))


def suggestion(error):
    return ast.literal_eval(re.search(r"all, pass fill_nulls=(\{.*\}), or", str(error.value))[1])


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "tf"])
def test_one_error_names_all_nulls(tmp_path, framework):
    write(tmp_path / "f", NULLS | {"s": [None, {"n": 1, "x": 0.5}], "late": [1, 2]})
    write(tmp_path / "g", {name: values[1:] for name, values in NULLS.items()})
    options = {"ragged_fields": ["seen"]}
    with pytest.raises(Exception, match=r"'a1'.*footers show nulls in \['b', ") as error:
        first_batch(framework, tmp_path, fill_nulls={"a2": 0}, **options)
    expected = {"a1": 0, "b": 0, "seen": 0, "flag": False, "s": {"n": 0}, "late": 0}
    assert suggestion(error) == expected | ({"text": ""} if framework == "tf" else {})
    batch = first_batch(framework, tmp_path, fill_nulls={"a2": 0} | suggestion(error), **options)
    assert np.asarray(batch["late"]).tolist() == [1, 2, 0]
    kept = first_batch(framework, tmp_path / "f", filters=[("id", "=", 2)], **options)
    assert np.asarray(kept["a1"]).tolist() == [1]


@pytest.mark.slow
def test_a_mixture_names_the_nulls_of_all_sources(tmp_path):
    paths = {
        "f": write(tmp_path / "f", {"a": [None, 1], "b": [1, 2]}),
        "g": write(tmp_path / "g", {"a": [1, 2], "b": [None, 2]}),
    }
    with pytest.raises(TypeError) as error:
        first_batch("torch", paths, weights={"f": 1, "g": 1})
    assert suggestion(error) == {"a": 0, "b": 0}


def test_no_fill_is_suggested_where_a_stack_has_nan(tmp_path):
    stacks = {"floats": ["a2", "x"], "whole": ["a1", "id"]}
    with pytest.raises(TypeError) as error:
        rows(write(tmp_path / "f", NULLS), ["id", "a.", "b", "x"], stack_fields=stacks)
    assert suggestion(error) == {"a1": 0, "b": 0}


@pytest.mark.slow
@pytest.mark.parametrize("spec", [None, TransformSpec(lambda same: same)], ids=["stored", "transformed"])
def test_null_text_stays_none_in_torch(tmp_path, spec):
    columns = {"t": [None, "a"], "raw": [b"b", None], "tags": [["a", None], [None, None]]}
    path = write(tmp_path / "f", columns, row_group_size=1)
    batch = first_batch("torch", path, transform_spec=spec)
    assert {name: batch[name] for name in columns} == columns
    with pytest.raises(TypeError, match=r"'tags'.*fill_nulls"):
        first_batch("torch", write(tmp_path / "g", {"tags": [["a"], None]}), transform_spec=spec)
