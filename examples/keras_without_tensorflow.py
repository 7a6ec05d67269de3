"""Train a Keras 3 model on the PyTorch backend from NumPy batches. TensorFlow is never imported."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.datasets import load_digits

from petastorm_repeat import make_batch_reader

BATCH_SIZE, EPOCHS = 64, 4


def write_digits(folder):
    digits = load_digits()
    pixels = list((digits.data / 16).astype("float32"))
    table = pa.table({"id": range(len(pixels)), "pixels": pixels, "label": digits.target})
    pq.write_table(table, Path(folder) / "digits.parquet", row_group_size=200)


def main(folder):
    os.environ["KERAS_BACKEND"] = "torch"
    sys.modules["tensorflow"] = None  # Only to prove the point: any import of it now fails.
    import keras

    write_digits(folder)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([64]), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), loss)

    with make_batch_reader(folder, seed=0, batch_size=BATCH_SIZE, shuffle_buffer_size=1000) as reader:
        for epoch in range(EPOCHS):
            ids = []
            for batch in reader.epoch(epoch):
                model.train_on_batch(batch.pixels, batch.label)
                ids += batch.id.tolist()
            assert sorted(ids) == list(range(reader.num_rows))
            print(f"epoch {epoch}: {len(ids)} rows, each once, starting {ids[:4]}")
        hits = [model.predict_on_batch(batch.pixels).argmax(1) == batch.label for batch in reader]

    accuracy = np.concatenate(hits).mean()
    print(f"training accuracy on the {keras.backend.backend()} backend: {accuracy:.3f}")
    assert accuracy > 0.9


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
