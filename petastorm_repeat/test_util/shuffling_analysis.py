"""A measure of how well a reader's order is shuffled."""

from __future__ import annotations

from typing import Any

import numpy as np

from petastorm_repeat._checks import whole_number
from petastorm_repeat.codecs import ScalarCodec
from petastorm_repeat.reader import make_reader
from petastorm_repeat.unischema import Unischema, UnischemaField

__all__ = ["compute_correlation_distribution", "generate_shuffle_analysis_dataset"]


def generate_shuffle_analysis_dataset(
    spark: Any, output_dataset_url: str, num_rows: int = 1000, row_group_size: int = 100
) -> None:
    """Write the column `id`, from 0 upwards, in row groups of `row_group_size` rows."""
    from pyspark.sql.types import LongType

    from petastorm_repeat.etl.dataset_metadata import materialize_dataset

    schema = Unischema("ShuffleAnalysisSchema", [UnischemaField("id", np.int64, (), ScalarCodec(LongType()))])
    with materialize_dataset(spark, output_dataset_url, schema):
        rows = spark.range(num_rows, numPartitions=1)
        rows.write.option("maxRecordsPerFile", row_group_size).parquet(output_dataset_url)


def compute_correlation_distribution(
    dataset_url: str, id_column: str, shuffle_row_drop_partitions: int, num_corr_samples: int = 100
) -> tuple[float, float]:
    """The mean and standard deviation, over shuffled epochs, of |correlation| with the stored order.

    A mean near 0 is well shuffled. `id_column` must be numeric and unique.
    """
    samples = whole_number("num_corr_samples", num_corr_samples, minimum=1)
    with make_reader(dataset_url, [id_column], shuffle_row_groups=False) as reader:
        stored = [row[0] for row in reader]
    with make_reader(
        dataset_url, [id_column], shuffle_row_drop_partitions=shuffle_row_drop_partitions
    ) as reader:
        orders = ([row[0] for row in reader.epoch(epoch)] for epoch in range(samples))
        correlations = np.abs([np.corrcoef(stored, order)[0, 1] for order in orders])
    return float(correlations.mean()), float(correlations.std())
