"""Dates and times that Spark wrote in its legacy calendar."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pytest

from petastorm_repeat import make_reader
from petastorm_repeat.errors import DataReadError
from tests.support.reading import assert_validator_agrees
from tests.support.stores import write

pytestmark = pytest.mark.both
UTC = dt.timezone.utc
LEGACY = {"org.apache.spark.version": "3.5.1", "org.apache.spark.legacyDateTime": ""}
LEGACY |= {"org.apache.spark.legacyINT96": "", "org.apache.spark.timeZone": "UTC"}
STORED, MEANT = dt.date(1000, 1, 6), dt.date(1000, 1, 1)


def rows_in(folder, **options):
    with make_reader(folder, **options) as reader:
        return reader.dataset.read()


@pytest.mark.parametrize(
    ("notes", "day"),
    [
        (LEGACY, MEANT),
        ({"org.apache.spark.version": "2.4.8"}, MEANT),
        ({"org.apache.spark.version": "3.0"}, STORED),
    ],
)
def test_dates_at_any_depth_and_in_filters(tmp_path, notes, day):
    def table(date):
        pairs = pa.array([[("k", date)], None], pa.map_(pa.string(), pa.date32()))
        return pa.table({"day": [date, None], "deep": [[{"n": 1, "at": date}, None], None], "pairs": pairs})

    write(tmp_path / "a", table(STORED).replace_schema_metadata(notes), row_group_size=1)
    assert rows_in(tmp_path).to_pylist() == table(day).to_pylist()
    assert len(list(make_reader(tmp_path, ["day"], filters=[("day", "=", day)]))) == 1
    assert_validator_agrees(tmp_path, "row", row_id_field="row", filters=[("day", "=", day)])


@pytest.mark.parametrize(
    ("zone", "message"), [("Asia/Tokyo", "the zone 'Asia/Tokyo'"), (None, "did not note")]
)
def test_an_early_time_needs_utc(tmp_path, zone, message):
    notes = {"org.apache.spark.version": "2.4.8"} | ({"org.apache.spark.timeZone": zone} if zone else {})
    times = {"early": [dt.datetime(1899, 12, 31, tzinfo=UTC)], "late": [dt.datetime(1900, 1, 1, tzinfo=UTC)]}
    write(tmp_path / "a", pa.table(times).replace_schema_metadata(notes))
    assert next(make_reader(tmp_path, ["late"])).late == np.datetime64("1900-01-01")
    with pytest.raises(DataReadError, match=rf"row group 0 of \S+/a: column 'early'.*{message}.*CORRECTED"):
        next(make_reader(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("time_type", ["INT96", "TIMESTAMP_MICROS"])
def test_every_early_day_is_the_one_that_spark_reads(tmp_path, spark, time_type):
    session = spark.newSession()
    session.conf.set("spark.sql.session.timeZone", "UTC")
    session.conf.set("spark.sql.parquet.outputTimestampType", time_type)
    for kind in ("datetime", "int96"):
        session.conf.set(f"spark.sql.parquet.{kind}RebaseModeInWrite", "LEGACY")
    time = "timestamp_micros(id * 86400000000 + pmod(id * 7919, 2) * 86399999999)"
    columns = ["date_from_unix_date(int(id)) day", f"{time} time", f"cast({time} as timestamp_ntz) local"]
    session.range(-770_000, -140_000, 1, 1).selectExpr(*columns).write.parquet(str(tmp_path / "data"))
    numbers = ["unix_date(day) day", "unix_micros(time) time", "unix_micros(timestamp(local)) local"]
    session.read.parquet(str(tmp_path / "data")).selectExpr(*numbers).coalesce(1).write.parquet(
        str(tmp_path / "read")
    )
    ours, theirs = rows_in(tmp_path / "data", int96_unit="us"), rows_in(tmp_path / "read")
    assert len(ours) == 630_000
    for name in ours.column_names:
        assert ours[name].cast(theirs[name].type) == theirs[name]
