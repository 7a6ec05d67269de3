"""A click model on data with 2% clicks, rebalanced to a quarter by `mix`."""

import tempfile
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.linear_model import SGDClassifier

from petastorm_repeat import make_batch_reader, mix

ROWS, EPOCHS = 20_000, 3


def write_clicks(url):
    random = np.random.default_rng(0)
    clicked = random.random(ROWS) < 0.02
    features = random.standard_normal((ROWS, 4)) + clicked[:, None]
    pq.write_table(pa.table({"id": range(ROWS), "features": list(features), "clicked": clicked}), url, 2_000)
    return features, clicked


def rows_where(url, clicked):
    return make_batch_reader(
        url, filters=[("clicked", "=", clicked)], batch_size=100, shuffle_buffer_size=4_000
    )


with tempfile.TemporaryDirectory() as folder:
    features, clicked = write_clicks(url := f"{folder}/clicks.parquet")
    model, times = SGDClassifier("log_loss", average=True, random_state=0), Counter()
    readers = {"clicks": rows_where(url, True), "others": rows_where(url, False)}

    with mix(readers, {"clicks": 1, "others": 3}, rows_per_epoch=8_000) as reader:
        for epoch in range(EPOCHS):
            reader.set_epoch(epoch)
            for batch in reader:
                assert batch.clicked.sum() == 25
                model.partial_fit(batch.features, batch.clicked, classes=[False, True])
                times.update(batch.id.tolist())

for name, ids in {"click": np.flatnonzero(clicked), "other row": np.flatnonzero(~clicked)}.items():
    counts = [times[i] for i in ids]
    assert max(counts) - min(counts) <= 1
    print(f"Each {name} was trained on {min(counts)} or {max(counts)} times.")
recall = model.predict(features[clicked]).mean()
assert recall > 0.6
print(f"The model finds {recall:.0%} of the clicks.")
