import copy
import pickle
import subprocess
import sys
import warnings
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pytest

from petastorm_repeat import make_batch_reader
from petastorm_repeat._schema.unischema import row_class, select_fields
from petastorm_repeat.codecs import NdarrayCodec, ScalarCodec
from petastorm_repeat.transform import TransformSpec, edit_field, transform_schema
from petastorm_repeat.unischema import (
    Unischema,
    UnischemaField,
    dict_to_spark_row,
    insert_explicit_nulls,
    match_unischema_fields,
)
from petastorm_repeat.utils import DecodeFieldError, decode_row
from tests.support import every_codec
from tests.support.datasets import write_ids

pytestmark = pytest.mark.both


def schema_of(*names):
    return Unischema("S", [UnischemaField(name, np.int64, ()) for name in names])


def test_fields_are_equal_whatever_their_codecs():
    field = UnischemaField("a", np.int32, (), ScalarCodec("int"))
    assert field == UnischemaField("a", np.int32, ())
    assert hash(field) == hash(UnischemaField("a", np.int32, ()))
    others = [None, "a", field._replace(nullable=True), field._replace(shape=(1,)), field._replace(name="b")]
    assert [field == other for other in others] == [False] * 5
    assert [field != other for other in others] == [True] * 5


def test_other_spellings_of_a_type_and_a_shape():
    field = UnischemaField("a", np.dtype("float32"), [-1, np.int64(5)])
    assert field.numpy_dtype is np.float32
    assert field.shape == (None, 5)
    assert UnischemaField("a", str, ()).numpy_dtype is np.str_


@pytest.mark.parametrize("shape", [(1.5,), (-2,), "ab"])
def test_a_bad_shape_names_the_field(shape):
    with pytest.raises(ValueError, match="shape of field 'a'"):
        UnischemaField("a", np.int32, shape)


def test_a_repeated_name_is_refused_and_a_clashing_one_warns():
    with pytest.raises(ValueError, match="'a' comes twice"):
        schema_of("a", "a")
    with pytest.warns(UserWarning, match="schema.fields"):
        assert list(schema_of("fields").fields) == ["fields"]


def test_a_view_has_field_objects_in_the_callers_order_then_matches_in_the_schemas():
    schema = schema_of("id", "b", "a", "c", "d")
    view = schema.create_schema_view(["a", schema.d, "id|b|c", UnischemaField("c", np.int8, ())])
    assert list(view.fields) == ["d", "c", "id", "b", "a"]
    assert view.c.numpy_dtype is np.int64
    assert view._name == "S_view"


@pytest.mark.parametrize("item", [3, UnischemaField("absent", np.int8, ()), "(unclosed"])
def test_a_view_refuses_what_is_no_field(item):
    with pytest.raises(ValueError, match=r"3|absent|unclosed"):
        schema_of("a").create_schema_view([item])


def test_selecting_for_a_reader():
    schema = schema_of("i", "d", "id", "a.b", "axb", "f(x")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert select_fields(schema, None) is select_fields(schema, []) is schema
        assert list(select_fields(schema, "id").fields) == ["id"]
        assert list(select_fields(schema, ["f(x", "a.b"]).fields) == ["a.b", "f(x"]
    with pytest.warns(UserWarning, match="'typo'"):
        assert list(select_fields(schema, ["id", "typo"]).fields) == ["id"]
    with pytest.raises(RuntimeError, match="axb"):
        select_fields(schema, ["typo"])


def test_patterns_match_whole_names():
    schema = schema_of("id", "id2", "x")
    with pytest.warns(UserWarning, match="id2"):
        assert match_unischema_fields(schema, ["id"]) == [schema.id]
    assert match_unischema_fields(schema, ["x", "id.*"]) == [schema.id, schema.id2, schema.x]
    assert match_unischema_fields(schema, None) == match_unischema_fields(schema, []) == []


def test_rows_take_any_column_name():
    names = (
        "a b",
        "_c0",
        "class",
        "self",
        "count",
        "1",
        "é",
        "_fields",
        "_asdict",
        "__len__",
        "__qualname__",
    )
    with pytest.warns(UserWarning, match="_fields"):
        schema = schema_of(*names)
    values = dict(zip(names, range(len(names)), strict=True))
    row = schema.make_namedtuple(**values)
    assert (row._fields, row._asdict(), tuple(row)) == (names, values, tuple(values.values()))
    assert [getattr(row, name) for name in names[:7]] == list(range(7))
    assert row._replace(self=9)[3] == 9
    for clone in (pickle.loads(pickle.dumps(row)), copy.deepcopy(row), type(row)(*row)):
        assert (type(clone), clone) == (type(row), row)


def test_rows_of_equal_schemas_share_a_class_and_check_their_fields():
    cls = row_class(schema_of("a", "b"))
    assert cls is row_class(schema_of("a", "b"))
    assert repr(cls(1, b=2)) == "S_view(a=1, b=2)"
    for values, named in [((1,), {}), ((1, 2, 3), {}), ((1, 2), {"a": 1}), ((), {"a": 1, "c": 2})]:
        with pytest.raises(TypeError, match="exactly the fields"):
            cls(*values, **named)


def test_inferring_a_schema(tmp_path):
    url = write_ids(tmp_path / "k=1", [2], tags=lambda i: ["a"])
    with make_batch_reader(str(tmp_path)) as reader:
        schema = Unischema.from_arrow_schema(reader.dataset)
    assert [f[:3] for f in schema.fields.values()] == [
        ("k", np.int64, ()),
        ("id", np.int64, ()),
        ("tags", np.str_, (None,)),
    ]
    assert list(Unischema.from_arrow_schema(pyarrow.dataset.dataset(url)).fields) == ["id", "tags"]
    assert Unischema.from_arrow_schema(pa.schema({"u": pa.uint64()})).u.numpy_dtype is np.uint64


def test_a_spark_row_is_in_schema_order_and_leaves_its_input():
    schema = Unischema(
        "S", [UnischemaField("z", np.int32, ()), UnischemaField("a", np.bytes_, (), None, True)]
    )
    given = {"z": np.int32(3)}
    row = dict_to_spark_row(schema, given)
    assert (list(row.asDict().items()), type(row.z), list(given)) == ([("z", 3), ("a", None)], int, ["z"])
    assert dict_to_spark_row(schema, {"a": "é".encode(), "z": 1}).a == "é"
    insert_explicit_nulls(schema, given)
    assert given == {"z": 3, "a": None}
    for bad, named in [
        ({}, "'z'"),
        ({"z": None}, "'z'"),
        ({"z": 1, "y": 2}, "'y'"),
        ({"z": 1, "a": b"\xff"}, "'a'"),
    ]:
        with pytest.raises(ValueError, match=named):
            dict_to_spark_row(schema, bad)


@pytest.mark.parametrize("field", [("a", np.int8, (2,)), ("a", Decimal, ())])
def test_a_field_with_no_spark_type_asks_for_a_codec(field):
    with pytest.raises(ValueError, match=r"'a'.*codec"):
        Unischema("S", [UnischemaField(*field)]).as_spark_schema()


def test_decode_row():
    fields = [
        ("n", np.dtype("int16"), ()),
        ("v", np.float32, (None,)),
        ("m", np.int8, (1,), NdarrayCodec(), True),
    ]
    schema = Unischema("S", [UnischemaField(*field) for field in fields])
    row = decode_row({"n": 3, "v": [1, 2], "m": None, "unknown": 1}, schema)
    assert (list(row), type(row["n"]), row["v"].dtype, row["m"]) == (
        ["n", "v", "m"],
        np.int16,
        np.float32,
        None,
    )
    with pytest.raises(DecodeFieldError, match="'m'"):
        decode_row({"m": b"junk"}, schema)


def test_a_transform_moves_edited_fields_last():
    schema = schema_of("a", "b", "c")
    spec = TransformSpec(
        edit_fields=[edit_field("a", np.float32, (2,)), ("new", np.int8, (), True)], removed_fields=["b"]
    )
    result = transform_schema(schema, spec)
    assert list(result.fields.values()) == [
        schema.c,
        UnischemaField("a", np.float32, (2,)),
        UnischemaField("new", np.int8, (), None, True),
    ]
    assert result._name == "S_transformed"
    with pytest.warns(UserWarning, match="typo"):
        assert list(transform_schema(schema, TransformSpec(selected_fields=["c", "typo", "a"])).fields) == [
            "c",
            "a",
        ]
    with pytest.raises(ValueError, match="not both"):
        TransformSpec(removed_fields=["a"], selected_fields=["b"])
    with pytest.raises(ValueError, match="edit_fields"):
        transform_schema(schema, TransformSpec(edit_fields=["a"]))


def test_writing_and_reading_need_no_pyspark(tmp_path):
    program = """
import sys
sys.modules["pyspark"] = None
from petastorm_repeat import make_reader, write_dataset
from tests.support.every_codec import assert_rows, make_rows, make_schema
write_dataset(sys.argv[1], make_schema(), make_rows())
with make_reader(sys.argv[1]) as reader:
    assert_rows(reader)
"""
    done = subprocess.run([sys.executable, "-c", program, str(tmp_path)], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.legacy
def test_schemas_and_spark_rows_are_petastorms():
    import petastorm.unischema as theirs

    ours, original = every_codec.make_schema(), every_codec.make_schema("petastorm", with_pyspark=True)
    assert ours.as_spark_schema() == original.as_spark_schema()
    assert str(ours) == str(original)
    assert list(ours.create_schema_view([original.png, original.id]).fields) == ["png", "id"]
    for row in every_codec.make_rows()[:4]:
        cells, wanted = (
            dict_to_spark_row(ours, row).asDict(),
            theirs.dict_to_spark_row(original, row).asDict(),
        )
        del cells["packed"], wanted["packed"]  # A zip archive records more than its contents.
        assert [(k, type(v), v) for k, v in cells.items()] == [(k, type(v), v) for k, v in wanted.items()]
