"""Files from the Parquet project, Spark, pandas, Polars and DuckDB read with their own values."""

import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from petastorm_repeat import make_batch_reader, make_reader
from tests.support.column_types import columns_of, plain

pytestmark = pytest.mark.filterwarnings("ignore:.*make_batch_reader")

CORRUPT, FAR_DATES = "datapage_v1-corrupt-checksum.parquet", "int96_from_spark.parquet"
MOMENT = dt.datetime(2020, 1, 2, 3, 4, 5, 6)


def read(path):
    """The values of every column, on which both readers must agree."""
    options = {"shuffle_row_groups": False, "require_non_empty": False}
    with make_reader(str(path), **options) as reader:
        fields, rows = reader.schema.fields, list(reader)
    values = columns_of(rows) if rows else {name: [] for name in fields}
    lists = [name for name, field in fields.items() if field.shape]
    with make_batch_reader(str(path), **options, ragged_fields=lists) as reader:
        batches = [batch._asdict() for batch in reader]
    assert {name: [value for batch in batches for value in plain(batch[name])] for name in fields} == values
    return values


@pytest.mark.filterwarnings("ignore:.*[Nn]o row")
def test_the_parquet_projects_files_read_as_pyarrow_reads_them(shared_data):
    paths = sorted((shared_data / "parquet-testing").glob("*.parquet"))
    assert len(paths) >= 25
    for path in paths:
        if path.name not in (CORRUPT, FAR_DATES):
            assert read(path) == plain(pq.read_table(path).to_pydict()), path.name


@pytest.mark.parametrize("make", [make_reader, make_batch_reader])
@pytest.mark.parametrize(("name", "words"), [(CORRUPT, "checksum"), (FAR_DATES, "2262")])
def test_bad_checksums_and_far_int96_dates_raise(shared_data, make, name, words):
    with pytest.raises(OSError) as caught, make(str(shared_data / "parquet-testing" / name)) as reader:
        list(reader)
    assert name in str(caught.value) and words in str(caught.value).replace(name, "")


def test_pandas(tmp_path):
    import pandas as pd

    frame = pd.DataFrame(
        {
            "text": ["a", None],
            "count": pd.array([2**53 + 1, None], "Int64"),
            "kind": pd.Categorical(["x", None]),
            "when": pd.to_datetime([1, None], utc=True).tz_convert("Europe/Paris"),
            "took": pd.to_timedelta([5, None], "ms"),
            "span": pd.arrays.IntervalArray.from_breaks([0, 1, 2]),
            "nothing": [None, None],
        },
        index=pd.Index([7, 3], name="key"),
    )
    frame.to_parquet(tmp_path / "part.parquet")
    assert read(tmp_path) == {
        "text": ["a", None],
        "count": [2**53 + 1, None],
        "kind": ["x", None],
        "when": [("M", 1), None],
        "took": [("m", 5 * 10**6), None],
        "span": [{"left": 0, "right": 1}, {"left": 1, "right": 2}],
        "nothing": [None, None],
        "key": [7, 3],
    }


def test_polars(tmp_path):
    import polars as pl

    typed = {
        "text": (pl.String, "é"),
        "kind": (pl.Categorical, "x"),
        "level": (pl.Enum(["low", "high"]), "high"),
        "big": (pl.UInt64, 2**64 - 1),
        "price": (pl.Decimal(10, 2), Decimal("1.25")),
        "when": (pl.Datetime("us"), MOMENT),
        "day": (pl.Date, MOMENT.date()),
        "pair": (pl.Array(pl.Int16, 2), [1, 2]),
        "words": (pl.List(pl.Categorical), ["a", None]),
        "point": (pl.Struct({"x": pl.Int8, "tags": pl.List(pl.String)}), {"x": 1, "tags": ["t"]}),
    }
    series = [pl.Series(name, [value, None], kind) for name, (kind, value) in typed.items()]
    pl.DataFrame(series).write_parquet(tmp_path / "part.parquet")
    assert read(tmp_path) == {name: [plain(value), None] for name, (_, value) in typed.items()}


def test_duckdb(tmp_path):
    import duckdb

    identifier = uuid.UUID(int=7)
    expressions = {
        "big": ("18446744073709551615::UBIGINT", 2**64 - 1),
        "price": ("1.25::DECIMAL(30, 2)", Decimal("1.25")),
        "moment": (f"TIMESTAMPTZ '{MOMENT}+00'", MOMENT),
        "nanos": ("TIMESTAMP_NS '1970-01-01 00:00:00.000000001'", np.datetime64(1, "ns")),
        "clock": ("TIME '00:00:01'", np.timedelta64(1, "s")),
        "id": (f"UUID '{identifier}'", identifier.bytes),
        "level": ("'b'::ENUM('a', 'b')", "b"),
        "nested": ("[[1], [], NULL, [2, NULL]]", [[1], [], None, [2, None]]),
        "point": ("{'x': 1, 'y': 'a'}", {"x": 1, "y": "a"}),
        "lookup": ("MAP {'k': [1.5::DOUBLE]}", [("k", [1.5])]),
    }
    selected = ", ".join(
        f"CASE WHEN i = 0 THEN {sql} END AS {name}" for name, (sql, _) in expressions.items()
    )
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.sql(f"SELECT {selected} FROM range(2) t(i) ORDER BY i").write_parquet(
            str(tmp_path / "p.parquet")
        )
    assert read(tmp_path) == {name: [plain(value), None] for name, (_, value) in expressions.items()}


@pytest.mark.slow
def test_spark(spark, tmp_path):
    from pyspark.ml.linalg import Vectors

    moment = MOMENT.replace(tzinfo=dt.timezone.utc)
    rows = [
        (
            Vectors.dense([1, 2, 3]),
            [Vectors.sparse(2, {1: 9})],
            moment,
            Decimal("1.25"),
            {"k": 1},
            ["a", None],
        ),
        (Vectors.sparse(3, {0: 4, 2: 5}), [], None, None, None, None),
    ]
    frame = spark.createDataFrame(rows, ["features", "vectors", "moment", "price", "lookup", "words"])
    frame.coalesce(1).write.parquet(str(tmp_path / "table"))
    (path,) = (tmp_path / "table").glob("*.parquet")
    assert "INT96" in [column.physical_type for column in pq.ParquetFile(path).schema]
    assert pa.types.is_struct(pq.read_schema(path).field("features").type)
    assert read(tmp_path / "table") == {
        "features": [[1, 2, 3], [4, 0, 5]],
        "vectors": [[[0, 9]], []],
        "moment": [plain(MOMENT), None],
        "price": [Decimal("1.25"), None],
        "lookup": [[("k", 1)], None],
        "words": [["a", None], None],
    }
    with make_batch_reader(str(tmp_path / "table"), schema_fields=["features"]) as reader:
        features = next(reader).features
    assert (features.dtype, features.shape) == (np.float64, (2, 3))
