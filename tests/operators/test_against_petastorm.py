"""The same program under both names gives the same values, dtypes and exception types."""

import datetime as dt
import importlib
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

pytestmark = [pytest.mark.legacy, pytest.mark.filterwarnings("ignore")]
IDS = range(40)
KEYS = {
    "id": pa.array(IDS),
    "small": pa.array(IDS, pa.int8()),
    "f32": pa.array([1.1 * 10.0 ** (i - 20) for i in IDS], pa.float32()),
    "f64": pa.array([1.1 * 10.0 ** (i - 20) for i in IDS]),
    "flag": pa.array([i % 3 == 0 for i in IDS]),
    "text": pa.array([f"é{i}" if i else None for i in IDS]),
    "raw": pa.array([b"%d" % i for i in IDS]),
    "price": pa.array([Decimal(i) / 4 for i in IDS]),
    "day": pa.array([dt.date(2020, 1, 1) + dt.timedelta(i) for i in IDS]),
    "time": pa.array([i * 1001 for i in IDS], pa.timestamp("ms")),
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    more = {"t": [i + i // 7 * 5 - i % 2 for i in IDS], "back": IDS[::-1], "pair": [[i, i % 5] for i in IDS]}
    pq.write_table(pa.table({**KEYS, **more}), folder / "0.parquet", row_group_size=15)
    return folder.as_uri()


def described(value):
    if isinstance(value, dict):
        return {key: described(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return described(value._asdict())
    return type(value), np.asarray(value).dtype, np.asarray(value).tolist()


def outcomes(url, options, factory="make_reader"):
    """Petastorm's, then ours."""
    for package in ("petastorm", "petastorm_repeat"):
        modules = [
            importlib.import_module(f"{package}.{name}")
            for name in ("reader", "predicates", "ngram", "transform", "selectors")
        ]
        p = SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})
        try:
            arguments = {"schema_fields": ["id", "f32", "pair"], **options(p)}
            with getattr(p, factory)(
                url, reader_pool_type="dummy", shuffle_row_groups=False, **arguments
            ) as reader:
                yield [described(element) for element in reader]
        except Exception as error:
            yield type(error)


@pytest.mark.parametrize("column", KEYS)
def test_a_split_holds_the_same_rows(url, column):
    for index in range(3):

        def options(p, index=index):
            predicate = p.in_pseudorandom_split([0.3, 0.3, 0.4], index, column)
            return {"schema_fields": list({"id", column}), "predicate": predicate}

        theirs, ours = ([row["id"] for row in rows] for rows in outcomes(url, options))
        assert ours == theirs


def doubled(values):
    values["twice"] = values["id"] * 2
    return values


def spec(p):
    return {"transform_spec": p.TransformSpec(doubled, [("twice", np.int64, (), False)], ["f32"])}


def ngram(p, timestamp="t", overlap=True):
    like_theirs = {"span_row_groups": False} if p.NGram.__module__.startswith("petastorm_repeat") else {}
    return {
        "schema_fields": p.NGram({-1: ["id", timestamp], 1: ["f32"]}, 2, timestamp, overlap, **like_theirs)
    }


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        ("make_reader", lambda p: {"predicate": p.in_set([3, 17.0, 4.5], "id")}),
        ("make_reader", lambda p: {"predicate": p.in_intersection([4, 21], "pair")}),
        ("make_reader", lambda p: {"predicate": p.in_negate(p.in_lambda(["id"], lambda i, n: i % n, 7))}),
        (
            "make_reader",
            lambda p: {"predicate": p.in_reduce([p.in_set([1], "id"), p.in_intersection([2], "pair")], any)},
        ),
        ("make_reader", spec),
        ("make_batch_reader", spec),
        ("make_reader", ngram),
        ("make_reader", lambda p: ngram(p, overlap=False)),
    ],
)
def test_values_and_dtypes(url, factory, options):
    theirs, ours = outcomes(url, options, factory)
    assert isinstance(theirs, list) and theirs
    assert ours == theirs


def test_a_cached_second_epoch(url, tmp_path):
    cache = {"cache_type": "local-disk", "cache_size_limit": 10**8, "cache_row_size_estimate": 100}
    theirs, ours = outcomes(url, lambda p: {**cache, "cache_location": str(tmp_path / "c"), "num_epochs": 2})
    assert len(theirs) == 80
    assert ours == theirs


@pytest.mark.parametrize(
    "options",
    [
        lambda p: {"predicate": bool},
        lambda p: {"predicate": p.in_set([1], "nope")},
        lambda p: {"predicate": p.in_lambda("id", bool)},
        lambda p: {"predicate": p.in_lambda(["id"], lambda i: 1 // 0)},
        lambda p: {"predicate": p.in_intersection([1], "id")},
        lambda p: {"predicate": p.in_pseudorandom_split([1.0], 1, "id")},
        lambda p: {"rowgroup_selector": "id"},
        lambda p: {"transform_spec": p.TransformSpec(doubled)},
        lambda p: {"transform_spec": p.TransformSpec(removed_fields=["id"], selected_fields=["f32"])},
        lambda p: {"cache_type": "memory"},
        lambda p: ngram(p, "back"),
        lambda p: ngram(p, "f.*"),
    ],
)
def test_exception_types(url, options):
    theirs, ours = outcomes(url, options)
    assert isinstance(theirs, type)
    assert ours is theirs
