import re
from decimal import Decimal

import numpy as np
import pytest

from petastorm_repeat import make_reader, write_dataset
from petastorm_repeat.benchmark.cli import _main
from petastorm_repeat.benchmark.throughput import ReadMethod, reader_throughput
from petastorm_repeat.codecs import CompressedImageCodec, NdarrayCodec
from petastorm_repeat.generator import generate_datapoint
from petastorm_repeat.test_util.reader_mock import ReaderMock, schema_data_generator_example
from petastorm_repeat.test_util.shuffling_analysis import (
    compute_correlation_distribution,
    generate_shuffle_analysis_dataset,
)
from petastorm_repeat.unischema import Unischema, UnischemaField
from petastorm_repeat.weighted_sampling_reader import WeightedSamplingReader
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids

SCHEMA = Unischema(
    "Sample",
    [
        UnischemaField("id", np.int32, ()),
        UnischemaField("name", np.str_, ()),
        UnischemaField("boxes", np.float32, (None, 5), NdarrayCodec()),
        UnischemaField("image", np.uint8, (4, 4, 3), CompressedImageCodec()),
    ],
)


def test_random_rows_can_be_written_and_read(tmp_path):
    row = generate_datapoint(SCHEMA)
    write_dataset(tmp_path / "data", SCHEMA, [row])
    with make_reader(tmp_path / "data") as reader:
        np.testing.assert_equal(next(reader)._asdict(), row)
    assert row["boxes"].shape == (13, 5)
    prices = Unischema("Prices", [UnischemaField("price", Decimal, ())])
    assert isinstance(generate_datapoint(prices)["price"], Decimal)
    assert schema_data_generator_example(prices) == {"price": Decimal("0.0")}


def test_a_mock_and_a_mixture_feed_tensorflow(tmp_path):
    from petastorm_repeat import make_petastorm_dataset

    with ReaderMock(SCHEMA, schema_data_generator_example) as mock:
        assert next(iter(make_petastorm_dataset(mock).batch(2))).boxes.shape == (2, 10, 5)
    halves = [make_reader(write_ids(tmp_path / str(i), [9]), cur_shard=i, shard_count=2) for i in range(2)]
    with WeightedSamplingReader(halves, [1, 1], until_all_exhausted=True) as mixture:
        dataset = make_petastorm_dataset(mixture)
        next(iter(dataset))
        assert_exact_epochs(ids_of(dataset.shuffle(4).repeat(3)), range(9), 3)


@pytest.mark.parametrize("options", [{}, {"spawn_new_process": False, "read_method": ReadMethod.TF}])
def test_throughput(tmp_path, options):
    result = reader_throughput(write_ids(tmp_path, [50]), ["id"], 5, 60, **options)
    assert result.time_mean * result.samples_per_second == pytest.approx(1)
    assert result.memory_info.rss > 2**20


def test_the_throughput_command(tmp_path, capsys):
    _main([write_ids(tmp_path, [50]), "-p", "dummy", "-m", "1", "-n", "60", "--field-regex", "id"])
    assert re.fullmatch(r"[\d.]+ samples/s; RSS [\d.]+ MB; CPU [\d.]+%\n", capsys.readouterr().out)
    for arguments in (
        [str(tmp_path / "nope")],
        [str(tmp_path), "--profile-threads"],
        [str(tmp_path), "-n", "0"],
    ):
        with pytest.raises(SystemExit, match="2"):
            _main(arguments)
        assert "error: " in capsys.readouterr().err


def test_correlation_falls_as_row_groups_are_cut(tmp_path):
    url = write_ids(tmp_path, [100])
    assert compute_correlation_distribution(url, "id", 1, 3) == pytest.approx((1, 0))
    assert compute_correlation_distribution(url, "id", 25, 20)[0] < 0.5


@pytest.mark.slow
def test_the_dataset_for_shuffle_analysis(spark, tmp_path):
    generate_shuffle_analysis_dataset(spark, (tmp_path / "data").as_uri(), 25, 10)
    with make_reader(tmp_path / "data", shuffle_row_groups=False) as reader:
        assert (ids_of(reader), len(reader.dataset.pieces)) == (list(range(25)), 3)
