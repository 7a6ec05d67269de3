import pyarrow.parquet as pq
import pytest

from petastorm_repeat.validation import EpochReport
from tests.support.reports import cases, everything, saved, worker

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name",
    [
        "integers",
        "labels",
        pytest.param("pairs", marks=pytest.mark.both),
        "nothing expected",
        "no complete epoch",
    ],
)
def test_spark_gives_the_same_answer(name, tmp_path, spark):
    paths = saved(tmp_path, cases()[name])
    in_spark, here = EpochReport.merge(paths, spark=spark), EpochReport.merge(paths)
    assert not here.ok
    assert everything(in_spark) == everything(here)
    in_spark.to_html(tmp_path / "spark.html")
    here.to_html(tmp_path / "here.html")
    assert (tmp_path / "spark.html").read_text() == (tmp_path / "here.html").read_text()


def test_with_spark_the_driver_reads_no_keys(tmp_path, spark, monkeypatch):
    paths = saved(tmp_path, [worker(range(6), [0, 1, 2]), worker(range(6), [5, 4, 3])])
    monkeypatch.delattr(pq, "ParquetFile")
    report = EpochReport.merge(paths, spark=spark)
    report.to_html(tmp_path / "page.html")
    assert (report.ok, report.epochs[0].count) == (True, 6)
