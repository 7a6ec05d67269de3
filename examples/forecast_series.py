"""Forecasts the next day of several shops from their last week. The data has one file for each day."""

import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from petastorm_repeat import make_reader
from petastorm_repeat.ngram import NGram

SHOPS, DAYS, WEEK = 12, 40, 7

with tempfile.TemporaryDirectory() as folder:
    random = np.random.default_rng(0)
    usual = random.uniform(10, 100, (WEEK, SHOPS))
    for day in range(DAYS):
        sales = usual[day % WEEK] + random.standard_normal(SHOPS)
        table = pa.table({"shop": range(SHOPS), "day": [day] * SHOPS, "sales": sales})
        pq.write_table(table, f"{folder}/{day}.parquet")

    steps = {step: ["shop", "day", "sales"] for step in range(-WEEK, 1)}
    ngram = NGram(steps, delta_threshold=1, timestamp_field="day", span_row_groups=True, group_by="shop")
    with make_reader(folder, ngram, shuffle_buffer_size=100) as reader:
        assert reader.num_rows == SHOPS * (DAYS - WEEK)
        windows = list(reader)

assert all(len({row.shop for row in window.values()}) == 1 for window in windows)
found = sorted((window[0].shop, window[0].day) for window in windows)
assert found == [(shop, day) for shop in range(SHOPS) for day in range(WEEK, DAYS)]

sales = np.array([[row.sales for row in window.values()] for window in windows])
weights = np.linalg.lstsq(sales[:, :-1], sales[:, -1], rcond=None)[0]
error = np.abs(sales[:, :-1] @ weights - sales[:, -1]).mean()
assert error < 2
print(f"All {len(windows)} windows came once. The forecast is off by {error:.1f} on average.")
