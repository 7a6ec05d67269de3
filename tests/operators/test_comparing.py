"""A predicate, the equal filter and the equal expression keep the same rows, and the validator agrees."""

import datetime as dt
import math
import operator
import os
import pickle
import subprocess
import sys
import uuid
from decimal import Decimal
from urllib.parse import quote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petastorm_repeat import EpochValidator, make_batch_reader, make_reader, write_dataset
from petastorm_repeat._formats.outlines import outline
from petastorm_repeat._operators.predicates import value_set
from petastorm_repeat._sources.parquet import source
from petastorm_repeat.codecs import ScalarCodec
from petastorm_repeat.predicates import (
    in_intersection,
    in_lambda,
    in_negate,
    in_pseudorandom_split,
    in_reduce,
    in_set,
)
from petastorm_repeat.unischema import Unischema, UnischemaField
from tests.support.datasets import ids_of, write_ids
from tests.support.reads import groups_read  # noqa: F401
from tests.support.stores import write

pytestmark = [pytest.mark.both, pytest.mark.filterwarnings("ignore:The reader is empty")]
each_reader = pytest.mark.parametrize("make", [make_reader, make_batch_reader])
F = pc.field

DAYS = [dt.date(1969, 12, 31), dt.date(2020, 1, 2), dt.date(9999, 12, 31)]
TIMES = [dt.datetime(1969, 12, 31, 23), dt.datetime(2020, 1, 1), dt.datetime(2020, 1, 1, 0, 0, 0, 1000)]
# Each type with values that it can hold.
STORED = [
    (pa.int8(), [-128, 0, 127]),
    (pa.int64(), [-(2**63), 2**53, 2**53 + 1]),
    (pa.uint32(), [0, 2**31, 2**32 - 1]),
    (pa.float32(), [0.1, 0.0, -0.0, math.inf, math.nan]),
    (pa.float64(), [0.1, 0.0, -0.0, -math.inf, math.nan]),
    (pa.bool_(), [False, True]),
    (pa.decimal128(5, 2), [Decimal("-1.50"), Decimal("0.10"), Decimal("999.99")]),
    (pa.string(), ["", "a", "a\0", "é"]),
    (pa.dictionary(pa.int32(), pa.string()), ["01", "1", "b"]),
    (pa.binary(), [b"", b"\0", b"a", b"a\0", b"\xff"]),
    (pa.binary(2), [b"\0\0", b"a\0", b"ab"]),
    (pa.date32(), DAYS),
    (pa.timestamp("ms"), TIMES),
    (pa.timestamp("ns", "Asia/Tokyo"), TIMES),
    (pa.time64("us"), [dt.time(0), dt.time(1, 2, 3, 4)]),
    (pa.duration("ms"), [dt.timedelta(0), dt.timedelta(days=-1), dt.timedelta(milliseconds=1)]),
]
# Values, and how a writer spells them in a folder's name.
FOLDERS = [
    ([1, 9, 10], "{:02}".format),
    ([-1, 2020, 2021], str),
    ([0.1, 2.5], str),
    (["a b", "a/b", "007"], str),
    (DAYS, str),
    (TIMES, str),
    ([False, True], lambda value: str(value).lower()),
]


def kept(url, make=make_batch_reader, **choice):
    with make(url, ["id"], reader_pool_type="dummy", **choice) as reader:
        ids = ids_of(reader)
        validator = EpochValidator("id", reader)
    validator.record(0, ids)
    validator.assert_exact()
    return sorted(ids)


def three_ways(column, values):
    return [
        {"predicate": in_set(values, column)},
        {"filters": [(column, "in", values)]},
        {"filters": F(column).isin(values)},
    ]


@pytest.mark.slow
@settings(max_examples=100)
@given(data=st.data(), make=st.sampled_from([make_reader, make_batch_reader]))
def test_a_predicate_a_filter_and_an_expression_keep_the_same_rows(tmp_path_factory, data, make):
    root, draw = tmp_path_factory.mktemp("table"), data.draw
    stored = {name: draw(st.sampled_from(STORED)) for name in "ab"}
    keys, spell = draw(st.sampled_from(FOLDERS))
    choices = {name: st.sampled_from([None, *values]) for name, (_, values) in stored.items()}
    choices["key"], rows = st.sampled_from([*keys, None]), []
    for key in [keys[0], *draw(st.lists(choices["key"], max_size=3))]:
        part = draw(st.lists(st.fixed_dictionaries(choices), min_size=1, max_size=6))
        part = [row | {"id": len(rows) + number, "key": key} for number, row in enumerate(part)]
        columns = {name: pa.array([row[name] for row in part], kind) for name, (kind, _) in stored.items()}
        folder = "__HIVE_DEFAULT_PARTITION__" if key is None else quote(spell(key), safe="")
        path = root / f"key={folder}" / f"{len(rows)}.parquet"
        write(path, {"id": [row["id"] for row in part], **columns}, row_group_size=2)
        rows += part
    one_test = st.one_of(
        st.tuples(st.just(name), st.sampled_from(["in", "not in"]), st.lists(values, max_size=3))
        for name, values in choices.items()
    )
    spec = draw(st.lists(st.lists(one_test, min_size=1, max_size=2), min_size=1, max_size=2))

    def holds(row, name, op, values):
        cell = row[name]
        return any(cell == each or (cell != cell and each != each) for each in values) == (op == "in")

    expected = [row["id"] for row in rows if any(all(holds(row, *t) for t in each) for each in spec)]
    predicates, expression = [], pc.scalar(False)
    for each in spec:
        parts, joined = [], pc.scalar(True)
        for name, op, values in each:
            parts.append(in_set(values, name) if op == "in" else in_negate(in_set(values, name)))
            joined &= F(name).isin(values) if op == "in" else ~F(name).isin(values)
        predicates.append(in_reduce(parts, all))
        expression |= joined
    for choice in ({"predicate": in_reduce(predicates, any)}, {"filters": spec}, {"filters": expression}):
        assert kept(root, make, **choice) == expected

    name = draw(st.sampled_from(list(choices)))
    value = draw(choices[name].filter(lambda value: value is not None))
    op, compare = draw(st.sampled_from([("=", operator.eq), ("<", operator.lt), (">=", operator.ge)]))
    answers = {row["id"]: compare(row[name], value) for row in rows if row[name] is not None}
    for spelled in ([(name, op, value)], compare(F(name), value)):
        assert kept(root, make, filters=spelled) == [i for i, answer in answers.items() if answer]
    assert kept(root, make, filters=~compare(F(name), value)) == [i for i, a in answers.items() if not a]


@each_reader
def test_held_out_months_stay_out(tmp_path, make):
    for month in range(1, 12):
        write(tmp_path / f"month={month:02}" / "f", {"id": [month]})
    for file in tmp_path.glob("month=09/*"):
        file.write_bytes(b"opening this is an error")
    for choice in (
        {"predicate": in_negate(in_set({9, 10}, "month"))},
        {"filters": ~F("month").isin([9, 10])},
    ):
        with make(tmp_path, **choice) as reader:
            assert sorted(ids_of(reader)) == [1, 2, 3, 4, 5, 6, 7, 8, 11]


def test_folders_of_two_kinds(tmp_path):
    for number, name in enumerate(["09", "10", "unknown"]):
        write(tmp_path / f"k={name}" / "f", {"id": [number]})
    for choice in three_ways("k", [9]):
        with pytest.raises(ValueError, match=r"cannot compare the column 'k'.*unknown"):
            kept(tmp_path, **choice)
    assert kept(tmp_path, predicate=in_set([9, "unknown"], "k")) == [0, 2]
    assert kept(tmp_path, filters=[("k", "in", [9, "unknown"])]) == [0, 2]


KEY = uuid.UUID("12345678-1234-5678-1234-567812345600")
NANOSECOND = pd.Timestamp("2020-01-01 00:00:00.000000001")


@each_reader
@pytest.mark.parametrize(
    ("column", "value"),
    [
        (pa.array([KEY.bytes[:15] + b"x", KEY.bytes], pa.binary(16)), KEY.bytes),
        (pa.array([KEY.bytes[:15], KEY.bytes]), np.bytes_(KEY.bytes)),
        (pa.array([KEY.bytes[:15], KEY.bytes]), KEY),
        (pa.array([b"a", b"b"]), bytearray(b"b")),
        (pa.array([b"a", "é".encode()]), "é"),
        (pa.array(["a", "é"]), "é".encode()),
        (pa.array(["a", "a\0"]), np.str_("a\0")),
        (pa.array([False, True]), 1),
        (pa.array([0, 1]), True),
        (pa.array([0, 1]), pa.scalar(1)),
        (pa.array([0, 2**64 - 1], pa.uint64()), 2**64 - 1),
        (pa.array([0, 0.1], pa.float32()), 0.1),
        (pa.array([Decimal("0.2"), Decimal("0.1")]), 0.1),
        (pa.array([0.2, 0.1]), Decimal("0.1")),
        (pa.array(DAYS[:2]), "2020-01-02"),
        (pa.array(TIMES[:2]), "2020-01-01T09:00:00+09:00"),
        (pa.array([NANOSECOND.value - 1, NANOSECOND.value], pa.timestamp("ns")), NANOSECOND),
        (pa.array([dt.time(1), dt.time(2)]), dt.time(2)),
        (pa.array([dt.time(1), dt.time(2)]), np.timedelta64(2, "h")),
    ],
)
def test_a_value_is_converted_to_its_columns_kind(tmp_path, make, column, value):
    lists = pa.ListArray.from_arrays([0, 1, 2], column)
    write(tmp_path / "f", {"id": [0, 1], "v": column, "list": lists})
    assert kept(tmp_path, make, predicate=in_set([value], "v")) == [1]
    assert kept(tmp_path, make, predicate=in_intersection([value], "list")) == [1]
    assert kept(tmp_path, make, filters=[("v", "=", value)]) == [1]


@pytest.mark.parametrize(
    ("column", "value"),
    [([1], "1"), (["1"], 1), ([b"1"], 1), (DAYS, 1), (DAYS, "soon"), ([1], DAYS[0]), ([True], "true")],
)
def test_a_value_of_the_wrong_kind_is_refused_when_the_reader_is_made(tmp_path, column, value):
    write(tmp_path / "f", {"v": column, "list": [[each] for each in column]})
    for choice in [*three_ways("v", [value]), {"predicate": in_intersection([value], "list")}]:
        with pytest.raises(ValueError, match="cannot compare the column"):
            make_reader(tmp_path, **choice)


def test_one_string_for_a_set_is_refused():
    with pytest.raises(TypeError, match="put it in a list"):
        in_set("train", "split")


@pytest.mark.parametrize("spell", [str, lambda value: str(value).lower()])
def test_a_folders_text_is_not_taken_for_a_boolean(tmp_path, spell):
    for value in (False, True):
        write(tmp_path / f"is_test={spell(value)}" / "f", {"id": [int(value)]})
    for mistaken in (lambda x: x, lambda x: not x, lambda x: x == 0):
        predicate = in_reduce([in_lambda(["is_test"], mistaken), in_set([0, 1], "id")], all)
        with pytest.raises(ValueError, match="takes 'is_test' for a boolean"):
            make_reader(tmp_path, predicate=predicate)
    assert kept(tmp_path, predicate=in_lambda(["is_test"], lambda x: x == spell(False))) == [0]
    assert kept(tmp_path, predicate=in_set([False, True], "is_test")) == [0, 1]


def test_a_split_of_text_with_nuls_is_the_same_by_row(tmp_path):
    write_ids(tmp_path, [20], text=lambda i: f"{i}\0")
    assert 0 < len(kept(tmp_path, predicate=in_pseudorandom_split([0.5, 0.5], 0, "text"))) < 20


def test_a_predicate_sees_what_a_stored_schema_decodes(tmp_path):
    fields = [("id", np.int64, "bigint"), ("small", np.uint8, "smallint"), ("raw", np.bytes_, "string")]
    schema = Unischema("s", [UnischemaField(name, kind, (), ScalarCodec(to)) for name, kind, to in fields])
    write_dataset(str(tmp_path), schema, [{"id": i, "small": i, "raw": f"n{i}"} for i in range(4)])
    assert kept(tmp_path, predicate=in_reduce([in_set([1], "small"), in_set([b"n2"], "raw")], any)) == [1, 2]


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("remainder", ["keep", "drop"])
def test_statistics_spare_reads_and_keep_the_order(tmp_path, groups_read, monkeypatch, remainder, is_large):  # noqa: F811
    url = write_ids(tmp_path, [5] * 8, tens=lambda i: i // 10)
    built_in = in_reduce([in_set([3, 17, 22, 38], "id"), in_negate(in_set([2], "tens"))], all)
    own = in_lambda(["id"], lambda i: i in (3, 17, 38))
    if is_large:
        monkeypatch.setattr(source, "LARGE_GROUP_BYTES", 1)
        monkeypatch.setattr(source, "PIECE_BYTES", 40)
        stream = source.ParquetSource._pieces
        monkeypatch.setattr(
            source.ParquetSource, "_pieces", lambda *args: groups_read.append(args[1:]) or stream(*args)
        )

    def run(predicate):
        options = {"shuffle_buffer_size": 12, "shard_remainder": remainder, "num_epochs": 4, "seed": 1}
        with make_reader(url, predicate=predicate, **options) as reader:
            return ids_of(reader), reader.num_rows

    pruned = run(built_in)
    assert {group for group, *_ in groups_read} == {0, 3, 7}
    assert pruned == run(own)


@pytest.mark.parametrize(
    "spell", [str, lambda i: b"%d\0" % i, int, Decimal], ids=["text", "bytes", "int", "decimal"]
)
def test_a_large_set_is_prepared_once(tmp_path, monkeypatch, spell):
    url, values = write_ids(tmp_path, [5] * 12, v=spell), [spell(i) for i in range(0, 3000, 3)]
    converted, convert = [], value_set.as_key
    monkeypatch.setattr(value_set, "as_key", lambda *args: converted.append(args) or convert(*args))
    monkeypatch.setattr(pc, "is_in", lambda *_, **__: pytest.fail("this hashes the set in each call"))
    for choice in three_ways("v", values):
        converted.clear()
        with make_batch_reader(url, **choice) as reader:
            assert sorted(ids_of(reader)) == list(range(0, 60, 3))
        assert len(converted) == len(values)


@pytest.fixture(scope="module")
def table_url(tmp_path_factory):
    root, ids = tmp_path_factory.mktemp("expressions"), range(12)
    columns = {
        "id": ids,
        "x": [None if i % 4 == 0 else math.nan if i == 5 else i / 2 for i in ids],
        "flag": [None if i == 3 else i % 2 == 0 for i in ids],
        "it's\na " + "long " * 40: [f"n{i % 3}" for i in ids],
        "point": [None if i == 2 else {"y": i % 5} for i in ids],
        "tags": [None if i == 1 else ["t"] * (i % 3) for i in ids],
    }
    table = pa.table(columns)
    for half in range(2):
        (root / f"half={half}").mkdir()
        pq.write_table(table.slice(6 * half, 6), root / f"half={half}" / "f", row_group_size=2)
    return table.append_column("half", [[i // 6 for i in ids]]), root


@each_reader
@pytest.mark.parametrize(
    "expression",
    [
        (F("id") >= 3) & (F("half") == 0),
        pc.scalar(4) < F("id"),
        ~((F("x") < 3) | F("flag")),
        ~((F("x") != 1) & (F("id") > 2)),
        F("x").is_null(),
        F("x").is_null(nan_is_null=True),
        ~F("x").is_valid() | F("x").is_nan(),
        F("tags").is_null(),
        F("x") * 2 == F("id"),
        F("half") + 1 > 1,
        F("id").cast(pa.string()) == "7",
        F("point", "y") > 2,
        pc.list_value_length(F("tags")) == 2,
        ~pc.ends_with(F("it's\na " + "long " * 40), "1"),
        pc.is_in(F("x"), pa.array([None, 1.0]), skip_nulls=True),
        F("id") == pa.scalar(None, pa.int64()),
        pc.scalar(True),
        pc.scalar(False),
    ],
    ids=lambda expression: str(expression)[:30],
)
def test_an_expression_keeps_the_rows_that_arrow_keeps(table_url, make, expression):
    table, url = table_url
    expected = table.filter(expression)["id"].to_pylist()
    assert kept(url, make, filters=pickle.loads(pickle.dumps(expression))) == expected


def test_an_expression_prunes(table_url, groups_read):  # noqa: F811
    with make_reader(table_url[1], filters=(F("half") * 2 == 2) & ~(F("id") < 10)) as reader:
        assert (reader.num_rows, sorted(ids_of(reader))) == (2, [10, 11])
    assert len(groups_read) == 1


def test_files_of_different_types_are_compared_in_the_datasets(tmp_path):
    write(tmp_path / "a", {"id": [0], "n": pa.array([100], pa.int8()), "x": pa.array([0.1], pa.float32())})
    write(tmp_path / "b", {"id": [1], "n": [2], "x": [0.1], "name": ["b"]})
    assert kept(tmp_path, filters=F("n") * F("n") > 1000) == [0]
    assert kept(tmp_path, filters=pc.utf8_upper(F("name")) == "B") == [1]
    assert kept(tmp_path, filters=F("x") == 0.1) == [1]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (F("di") > 1, "Choose from"),
        (F(0) > 1, "must name its columns"),
        (F("id") + 1, "must give booleans"),
        (F("id") + 1 == "2", "cannot compute"),
        (F("point", "z") > 1, "cannot compute"),
        (F("tags").isin([["t"]]), "cannot comp"),
        (pc.Expression._call("random", []) < 0.5, "same rows each time"),
    ],
    ids=str,
)
def test_bad_expressions(table_url, expression, message):
    with pytest.raises(ValueError, match=message):
        make_reader(table_url[1], filters=expression)


def test_an_expression_of_another_library_is_refused_by_name(table_url):
    class LikePolars:
        def __bool__(self):
            raise TypeError("the truth value of an Expr is ambiguous")

    with pytest.raises(ValueError, match=r"or a pyarrow\.compute\.Expression, but got"):
        make_reader(table_url[1], filters=LikePolars())


def test_a_state_belongs_to_its_expression(table_url):
    def opened(*listed):
        # They differ only in the middle of a long set, which str() leaves out.
        values = [*range(-50, 0), *listed, *range(20, 70)]
        return make_reader(table_url[1], filters=F("point", "y").isin(values), seed=0)

    with opened(1, 2, 3) as reader:
        next(reader)
        state, rest = reader.state_dict(), ids_of(reader)
    with opened(3, 2, 1) as reader:
        reader.load_state_dict(state)
        assert ids_of(reader) == rest
    with opened(1, 2, 4) as reader, pytest.raises(ValueError, match="filters"):
        reader.load_state_dict(state)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [uuid.UUID(int=n)],
        lambda n: [np.bytes_(bytes(n))],
        lambda n: [pa.scalar(n)],
        lambda n: pa.array([n]),
    ],
)
def test_other_values_in_filters_give_another_description(make):
    assert outline([("v", "in", make(1))], 2) != outline([("v", "in", make(2))], 2)


@pytest.mark.slow
def test_an_expressions_description_is_the_same_in_every_process():
    code = "pc.field('a').isin(set('abcdefgh')) & pc.ends_with(pc.field('b'), 'x') | (pc.field('c') > 0.5)"
    imports = "import pyarrow.compute as pc; from petastorm_repeat._formats.outlines import outline"
    there = subprocess.check_output(
        [sys.executable, "-c", f"{imports}; print(outline({code}, 2))"],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        text=True,
    )
    assert there.strip() == outline(eval(code), 2)
    assert outline(eval(code), 2) != outline(eval(code.replace("'x'", "'y'")), 2)
