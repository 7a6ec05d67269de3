import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from petastorm_repeat import make_batch_reader, make_reader
from petastorm_repeat._operators.predicates.split_hash import split_hash
from petastorm_repeat.predicates import (
    PredicateBase,
    in_intersection,
    in_lambda,
    in_negate,
    in_pseudorandom_split,
    in_reduce,
    in_set,
)
from tests.support.datasets import ids_of, write_ids

pytestmark = pytest.mark.both
each_reader = pytest.mark.parametrize("make", [make_reader, make_batch_reader])
BIG = 2**53 + 1
COLUMNS = {
    "big": lambda i: None if i == 3 else BIG + i,
    "name": lambda i: None if i == 4 else f"n{i % 3}",
    "raw": lambda i: b"%d" % i,
    "half": lambda i: i / 2,
    "price": lambda i: Decimal(i) / 4,
    "day": lambda i: dt.date(2020, 1, 1 + i),
    "time": lambda i: dt.datetime(2020, 1, 1, i),
    "tags": lambda i: None if i == 5 else [f"t{n}" for n in range(i % 4)],
    "sizes": lambda i: [i / 2, None],
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("data"), [5, 1, 6], **COLUMNS)


def kept(make, url, predicate, **options):
    with make(url, ["id"], predicate=predicate, shuffle_row_groups=False, **options) as reader:
        return ids_of(reader)


class Odd(in_set):
    def do_include(self, values):
        return values["id"] % 2 == 1


class WrapsBuiltIn(PredicateBase):
    def get_fields(self):
        return {"id", "half"}

    def do_include(self, values):
        return in_pseudorandom_split([0.5], 0, "id").do_include(values) & (values["half"] > 1)


LOW, EVEN = in_set(range(4), "id"), in_lambda(["id"], lambda i: i % 2 == 0)


@each_reader
@pytest.mark.parametrize(
    ("predicate", "expected"),
    [
        (in_set([1, 2.0, 3.5, np.int8(7), 2**70], "id"), [1, 2, 7]),
        (in_set([], "id"), []),
        (in_set([BIG, None], "big"), [0, 3]),
        (in_set(["n1"], "name"), [1, 7, 10]),
        (in_set([None], "name"), [4]),
        (in_set([b"2", "3"], "raw"), [2, 3]),
        (in_set([1, 2.5], "half"), [2, 5]),
        (in_set([Decimal("0.5")], "price"), [2]),
        (in_set([dt.date(2020, 1, 2), np.datetime64("2020-01-03")], "day"), [1, 2]),
        (in_set([dt.datetime(2020, 1, 1, 4), np.datetime64("2020-01-01T05", "ns")], "time"), [4, 5]),
        (in_intersection(["t1", "x"], "tags"), [2, 3, 6, 7, 10, 11]),
        (in_negate(in_intersection(["t0"], "tags")), [0, 4, 5, 8]),
        (in_intersection([1], "sizes"), [2]),
        (in_lambda(["half", "id"], lambda half, i, most: half + i < most, 4), [0, 1, 2]),
        (in_lambda(["id"], lambda i: i in {3, 9}), [3, 9]),
        (in_negate(in_lambda(["name"], lambda name: name is not None)), [4]),
        (in_reduce([LOW, EVEN], all), [0, 2]),
        (in_reduce([LOW, in_negate(EVEN)], any), [0, 1, 2, 3, 5, 7, 9, 11]),
        (in_reduce([LOW, EVEN], lambda answers: sum(answers) == 1), [1, 3, 4, 6, 8, 10]),
        (in_reduce([LOW, EVEN], np.all), [0, 2]),
        (in_pseudorandom_split([0.5, 0.2, 0.3], 0, "id"), [0, 1, 3, 5, 6, 10]),
        (in_pseudorandom_split([0.5, 0.2, 0.3], 1, "id"), []),
        (in_pseudorandom_split([0.5, 0.2, 0.3], 2, "id"), [2, 4, 7, 8, 9, 11]),
        (Odd([], "id"), [1, 3, 5, 7, 9, 11]),
        (WrapsBuiltIn(), [3, 5, 6, 10]),
    ],
)
def test_both_readers_keep_the_same_rows(url, make, predicate, expected):
    assert kept(make, url, predicate) == expected


def test_the_hash_is_petastorms_on_any_numpy():
    assert (split_hash("0"), split_hash("guid_1")) == (468973608592617660, 7378689382110041123)
    for value, text in [
        (np.float32(1e7), "10000000.0"),
        (np.float16(1000), "1000.0"),
        (np.float32(1e-4), "1e-04"),
        (np.bytes_(b"a"), "b'a'"),
        (np.datetime64(0, "ns"), "1970-01-01T00:00:00.000000"),
    ]:
        assert split_hash(value) == split_hash(text)


@pytest.mark.parametrize("column", [name for name in COLUMNS if name not in ("tags", "sizes")])
def test_a_split_of_any_column_is_complete_and_the_same_in_both_readers(url, column):
    subsets = [in_pseudorandom_split([0.8, 0.2], index, column) for index in range(2)]
    rows, batches = ([kept(make, url, s) for s in subsets] for make in (make_reader, make_batch_reader))
    assert rows == batches
    assert sorted(rows[0] + rows[1]) == list(range(12))
    with make_reader(url, ["id", column], shuffle_row_groups=False) as reader:
        assert [row.id for row in reader if subsets[0].do_include(row._asdict())] == rows[0]


def test_a_batch_lambda_gets_series(url):
    assert kept(make_batch_reader, url, in_lambda(["name"], lambda s: s.str.endswith("1"))) == [1, 7, 10]
    with pytest.raises(ValueError, match="one boolean for each"):
        kept(make_batch_reader, url, in_lambda(["id"], lambda s: s[s > 2]))


@each_reader
@pytest.mark.parametrize("group_rows", [1, 3, 6])
@pytest.mark.parametrize(
    ("column", "function", "expected"),
    [
        ("number", lambda x: x is None or x > 3, [1, 2, 3, 5]),
        ("number", lambda x: x != 5, [0, 1, 3, 4, 5]),
        ("word", lambda x: x is not None and x != "b", [0, 3, 4]),
        ("path", lambda x: x[-4:] == ".jpg", [0, 2, 3, 4]),
        ("path", lambda x: x[:1] != "x", [0, 1, 3, 4, 5]),
    ],
)
def test_a_function_for_one_row_that_also_runs_on_a_series_means_the_same(
    tmp_path, make, group_rows, column, function, expected
):
    columns = {
        "id": range(6),
        "number": [1, None, 5, 7, 2, None],
        "word": ["a", "b", None, "c", "d", None],
        "path": ["a.jpg", "b.png", "x.jpg", "c.jpg", "d.jpg", "e.png"],
    }
    pq.write_table(pa.table(columns), tmp_path / "part.parquet", row_group_size=group_rows)
    assert kept(make, tmp_path, in_lambda([column], function)) == expected


def test_a_function_for_series_alone_decides_about_nulls_too(tmp_path):
    pq.write_table(pa.table({"id": range(3), "word": ["a", None, "b"]}), tmp_path / "part.parquet")
    assert kept(make_batch_reader, tmp_path, in_lambda(["word"], lambda s: s.isna())) == [1]
    assert kept(make_batch_reader, tmp_path, in_lambda(["word"], lambda s: ~(s == "a") & (s > ""))) == [2]


@each_reader
def test_a_uuid_as_text_is_refused_for_a_column_of_its_bytes(tmp_path, make):
    value = uuid.UUID(int=7)
    pq.write_table(
        pa.table({"id": [0], "key": pa.array([value.bytes], pa.binary(16))}), tmp_path / "a.parquet"
    )
    assert kept(make, tmp_path, in_set([value], "key")) == [0]
    for options in ({"predicate": in_set([str(value)], "key")}, {"filters": [("key", "!=", str(value))]}):
        with pytest.raises(ValueError, match=r"uuid\.UUID"):
            make(str(tmp_path), **options)


@each_reader
def test_shuffled_rows_stay_whole_and_integers_exact(url, make):
    with make(url, ["id", "big"], predicate=EVEN, shuffle_rows=True, shuffle_row_drop_partitions=2) as reader:
        pairs = [
            pair
            for e in reader
            for pair in zip(np.ravel(e.id).tolist(), np.ravel(e.big).tolist(), strict=True)
        ]
    assert sorted(pairs) == [(i, BIG + i) for i in range(0, 12, 2)]


@each_reader
@pytest.mark.parametrize(
    ("predicate", "expected"),
    [
        (in_set([10], "year"), [4, 5, 6, 7]),
        (in_lambda(["year", "side"], lambda year, side: year > 2 and side == "b"), [6, 7]),
        (in_reduce([in_negate(in_set([2], "year")), EVEN], all), [4, 6]),
    ],
)
def test_other_partitions_are_never_opened(tmp_path, make, predicate, expected):
    for number, (year, side) in enumerate([(2, "a"), (2, "b"), (10, "a"), (10, "b")]):
        folder = tmp_path / f"year={year}" / f"side={side}"
        folder.mkdir(parents=True)
        pq.write_table(pa.table({"id": [2 * number, 2 * number + 1]}), folder / "part.parquet")
    by_series = in_lambda(["side"], lambda side: ~(side == "a") & side.isin(["a", "b"]))
    assert kept(make_batch_reader, tmp_path, by_series) == [6, 7, 2, 3]
    for file in tmp_path.glob("year=2/*/*"):
        file.write_bytes(b"opening this is an error")
    assert kept(make, tmp_path, predicate) == expected


@each_reader
@pytest.mark.parametrize(
    ("predicate", "kind", "message"),
    [
        (in_set([1], "nope"), ValueError, "nope"),
        (in_set([1], "tags"), TypeError, "in_intersection"),
        (in_intersection([1], "id"), ValueError, "in_set"),
        (in_lambda(["id"], lambda i: {}["own error"]), KeyError, "own error"),
        (in_lambda(["id"], lambda i: next(iter(()))), RuntimeError, "StopIteration"),
        (in_lambda([], lambda: True), ValueError, "at least one"),
        (len, ValueError, "PredicateBase"),
    ],
)
def test_faults_are_raised(url, make, predicate, kind, message):
    with pytest.raises(kind, match=message):
        kept(make, url, predicate)


@pytest.mark.parametrize(
    "build",
    [
        lambda: in_lambda("id", bool),
        lambda: in_negate(bool),
        lambda: in_reduce([LOW], None),
        lambda: in_set([1], ["id"]),
        lambda: in_pseudorandom_split([0.5, 0.5], 2, "id"),
        lambda: in_pseudorandom_split([-0.5, 0.5], 0, "id"),
        lambda: in_pseudorandom_split([80, 20], 0, "id"),
        lambda: in_pseudorandom_split([1, 0.2], -1, "id"),
    ],
)
def test_bad_arguments(build):
    with pytest.raises(ValueError, match="but got"):
        build()
