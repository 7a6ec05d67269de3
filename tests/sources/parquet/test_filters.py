"""Filters give the rows that a test of each value gives, whatever they prune."""

import datetime
import math
import operator
import pickle
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petastorm_repeat._sources.layouts.listing import list_dataset
from petastorm_repeat._sources.parquet.filters import Filters
from petastorm_repeat._sources.parquet.manifest import load_manifest
from tests.support.stores import manifest_of, write

pytestmark = pytest.mark.both

COMPARISONS = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
DAYS = [datetime.date(1969, 12, 31), datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)]
TIMES = [datetime.datetime(2020, 1, 1, 0, 0, 0, 1000 * n) for n in (0, 1, 2)]
CENTS = [Decimal("-1.50"), Decimal("0.00"), Decimal("2.25")]
# The type, the values that are stored, and further values to compare with.
COLUMNS = {
    "small": (pa.int8(), [-128, 0, 1, 127], [300, -300, 0.5, -0.5, 1.0, math.inf, math.nan]),
    "big": (pa.int64(), [-(2**63), 2**53, 2**53 + 1], [2**70, float(2**53)]),
    "unsigned": (pa.uint64(), [0, 5, 2**63, 2**64 - 1], [-1, 6]),
    "real": (pa.float64(), [-math.inf, -0.0, 0.0, 1.5, math.nan], [0, 1, 2]),
    "single": (pa.float32(), [-1.0, 0.25, math.nan], [0.5]),
    "text": (pa.string(), ["", "a", "z", "é"], ["b"]),
    "word": (pa.dictionary(pa.int32(), pa.string()), ["a", "c"], ["b"]),
    "blob": (pa.binary(), [b"", b"\x00", b"\xff"], [b"a"]),
    "flag": (pa.bool_(), [False, True], []),
    "day": (pa.date32(), DAYS, [datetime.date(2000, 1, 1)]),
    "time": (pa.timestamp("ms"), TIMES, [TIMES[0].replace(microsecond=500)]),
    "cents": (pa.decimal128(5, 2), CENTS, [Decimal("2.251"), 0, 10**6]),
}


def selected(url, spec):
    """The ids that pass, found as a reader finds them."""
    filters, listing = pickle.loads(pickle.dumps(Filters(spec))), list_dataset(url)
    manifest = load_manifest(listing, [file for file in listing.files if filters.keeps_file(listing, file)])
    filters.check(manifest.arrow_schema)
    ids = []
    for group in range(len(manifest.group_rows)):
        table = manifest.read(group, list(dict.fromkeys(["id", *filters.columns])))
        mask, verdict = filters.mask(table), filters.verdict(manifest, group)
        assert verdict is None or mask.tolist() == [verdict] * table.num_rows
        ids += np.asarray(table["id"])[mask].tolist()
    return ids


def holds(stored, op, value):
    if op in COMPARISONS:
        return stored is not None and COMPARISONS[op](stored, value)
    is_listed = any(stored == each or (stored != stored and each != each) for each in value)
    return is_listed == (op == "in")


def conditions(name):
    values = st.sampled_from(COLUMNS[name][1] + COLUMNS[name][2])
    return st.tuples(st.just(name), st.sampled_from(list(COMPARISONS)), values) | st.tuples(
        st.just(name), st.sampled_from(["in", "not in"]), st.lists(st.none() | values, max_size=3)
    )


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Groups of two rows, with every pair of values and nulls."""
    columns = {"id": list(range(72))}
    for name, (_, stored, _) in COLUMNS.items():
        pairs = [value for one in [None, *stored] for other in [None, *stored] for value in (one, other)]
        columns[name] = (pairs * 4)[:72]
    arrays = {name: pa.array(values, COLUMNS.get(name, [None])[0]) for name, values in columns.items()}
    return write(tmp_path_factory.mktemp("mixed") / "f", arrays, row_group_size=2), columns


ANY_CONDITION = st.one_of(*map(conditions, COLUMNS))


@pytest.mark.slow
@settings(max_examples=120)
@given(spec=st.lists(st.lists(ANY_CONDITION, min_size=1, max_size=2), min_size=1, max_size=2))
def test_any_filters_match_a_test_of_each_row(mixed, spec):
    path, columns = mixed
    passing = [
        i for i in columns["id"] if any(all(holds(columns[c][i], *t) for c, *t in each) for each in spec)
    ]
    assert selected(path, spec) == passing


@pytest.mark.parametrize(
    ("spec", "verdicts"),
    [
        ([("id", "<", 4)], [True, None, False]),
        ([("id", "=", 4)], [False, None, False]),
        ([("id", "in", range(6, 1000))], [False, False, None]),
        ([("id", "not in", {1})], [None, True, True]),
        ([[("id", "<", 3)], [("text", ">=", "6")]], [True, False, True]),
        ([("id", ">", 2), ("text", "<", "6")], [False, True, False]),
        ([("real", "<", 3)], [None, False, False]),  # a NaN may hide in the first
        ([("real", "!=", 0.0)], [None, True, True]),
        ([("sparse", ">=", 0)], [False, None, True]),
        ([("sparse", "in", [None])], [True, None, False]),
        ([("time", ">=", datetime.datetime(2020, 1, 7))], [False, False, True]),
        ([("cents", "<", 3)], [True, False, False]),
        ([], [True, True, True]),
    ],
)
def test_statistics_prune(tmp_path, spec, verdicts):
    ids = range(9)
    columns = {
        "id": ids,
        "text": [str(i) for i in ids],
        "real": [float(i) for i in ids],
        "sparse": [i if i > 3 else None for i in ids],
        "time": pa.array([datetime.datetime(2020, 1, i + 1) for i in ids], pa.timestamp("ns", "UTC")),
        "cents": [Decimal(i) for i in ids],
    }
    manifest = manifest_of(write(tmp_path / "f", columns, row_group_size=3))
    assert [Filters(spec).verdict(manifest, group) for group in range(3)] == verdicts


def test_files_without_statistics_or_without_the_column(tmp_path):
    write(tmp_path / "a", {"id": [0, 1], "x": [1, 2]}, write_statistics=False)
    write(tmp_path / "b", {"id": [2]})
    write(tmp_path / "c", {"id": [3], "x": pa.array([2], pa.int8())})
    assert selected(tmp_path, [("x", "=", 2)]) == [1, 3]
    assert selected(tmp_path, [("x", "not in", [2])]) == [0, 2]


@pytest.mark.parametrize(
    ("spec", "ids"),
    [
        ([("year", "=", 2020)], [0, 1]),
        ([("year", "=", "2020")], [0, 1]),
        ([("year", "in", ["2021"])], [2]),
        ([("year", "in", [None])], [3]),
        ([("month", "=", "01")], [0, 2]),
        ([("month", "<", 2)], [0, 2]),
        ([("month", "not in", np.array([1, 12]))], [3]),
        ([("day", ">", datetime.date(2020, 6, 1))], [1, 2]),
        ([("ok", "=", False)], [1]),
        ([[("year", "=", 2021)], [("month", "=", 12), ("id", ">", 0)]], [1, 2]),
        ([("year", "=", 1999), ("id", ">", 0)], []),
    ],
)
def test_folder_names_are_read_as_the_values_type(tmp_path, spec, ids):
    folders = [
        "year=2020/month=01/day=2020-01-05/ok=true",
        "year=2020/month=12/day=2020-12-05/ok=false",
        "year=2021/month=01/day=2021-01-05/ok=true",
        "year=__HIVE_DEFAULT_PARTITION__/month=03",
    ]
    for number, folder in enumerate(folders):
        write(tmp_path / folder / "f", {"id": [number]})
    assert selected(tmp_path, spec) == ids


@pytest.mark.parametrize(
    "value",
    [
        datetime.datetime(2020, 1, 2),
        datetime.datetime(2020, 1, 2, 1, tzinfo=datetime.timezone(datetime.timedelta(hours=1))),
        datetime.date(2020, 1, 2),
        np.datetime64("2020-01-02"),
        np.datetime64("2020-01-02", "ns"),
        "2020-01-02",
    ],
)
@pytest.mark.parametrize("kind", [pa.timestamp("ns"), pa.timestamp("us", "Asia/Tokyo"), pa.date32()], ids=str)
def test_ways_to_write_a_moment(tmp_path, kind, value):
    moments = pa.array([datetime.datetime(2020, 1, day) for day in (1, 2, 3)]).cast(kind)
    write(tmp_path / "f", {"id": [0, 1, 2], "t": moments}, row_group_size=2)
    assert selected(tmp_path, [("t", ">=", value)]) == [1, 2]
    assert selected(tmp_path, [("t", "in", [value])]) == [1]


def with_footer(path, created_by, right, wrong):
    """Turn a file into what an older writer made: its name in the footer, and its wrong statistics."""
    data, writer = path.read_bytes(), pq.read_metadata(path).created_by
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    assert right in data[start:]
    footer = data[start:-8].replace(right, wrong)
    footer = footer.replace(bytes([len(writer)]) + writer.encode(), bytes([len(created_by)]) + created_by)
    path.write_bytes(data[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")


@pytest.mark.parametrize(
    "writer", [b"parquet-cpp version 1.5.1-SNAPSHOT", b"parquet-cpp-arrow version 5.0.0"]
)
def test_old_arrows_null_count_of_a_categorical_is_distrusted(tmp_path, writer):
    words = pa.array(["a", None, "a"]).dictionary_encode()
    write(tmp_path / "f", {"id": [0, 1, 2], "word": words}, data_page_version="1.0")
    with_footer(tmp_path / "f", writer, b"\x36\x02\x28\x01a", b"\x36\x00\x28\x01a")
    assert pq.read_metadata(tmp_path / "f").row_group(0).column(1).statistics.null_count == 0
    assert selected(tmp_path, [("word", "=", "a")]) == [0, 2]
    assert selected(tmp_path, [("word", "in", [None])]) == [1]
    assert Filters([("word", "=", "b")]).verdict(manifest_of(tmp_path), 0) is False


@pytest.mark.parametrize(
    ("writer", "verdict"),
    [(b"parquet-cpp version 1.5.1-SNAPSHOT", None), (b"parquet-cpp-arrow version 4.0.0", False)],
)
def test_old_arrows_bounds_of_decimals_are_distrusted(tmp_path, writer, verdict):
    # It took every byte as signed, so that 0x00c8 (2.00) came before 0x0064 (1.00).
    prices = pa.array([Decimal("1.00"), Decimal("2.00")], pa.decimal128(4, 2))
    write(tmp_path / "f", {"id": [0, 1], "price": prices})
    with_footer(tmp_path / "f", writer, b"\x02\x00\xc8", b"\x02\x00\x64")
    assert Filters([("price", ">", 1)]).verdict(manifest_of(tmp_path), 0) is verdict


def test_half_precision():
    table = pa.table({"h": pa.array(np.array([0.5, 1, 2], np.float16), mask=np.array([False, True, False]))})
    assert Filters([("h", "<", 1.5)]).mask(table).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("id < 3", "list of"),
        (("id", "<", 3), "list of"),
        ([("id", "<")], "list of"),
        ([[]], "list of"),
        ([("id", "<", 3), [("id", ">", 1)]], "list of"),
        ([("id", "like", 3)], "operator must be"),
        ([("text", "in", "abc")], "needs a list"),
        ([("id", "=", None)], "may hold None"),
        ([("id", "=", [1])], "one value"),
        ([("di", "<", 3)], r"'di'.*Choose from"),
        ([("id", "=", "1")], "cannot compare the column 'id'"),
        ([("text", "=", 1)], "cannot compare the column 'text'"),
        ([("text", "in", ["a", 1])], "cannot compare"),
        ([("list", "=", 1)], "use a predicate"),
        ([("id", "=", object())], "cannot compare"),
        ([("k", "=", 1)], "cannot compare the column 'k'"),
        ([("n", "=", "one")], "cannot compare the column 'n'"),
        ([("n", "=", datetime.date(2020, 1, 1))], "cannot compare the column 'n'"),
    ],
)
def test_bad_filters(tmp_path, spec, message):
    write(tmp_path / "k=a" / "n=1" / "f", {"id": [1], "text": ["1"], "list": [[1]]})
    with pytest.raises(ValueError, match=message):
        selected(tmp_path, spec)
