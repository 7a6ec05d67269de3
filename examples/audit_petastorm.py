"""Run the validator over Petastorm's own reader and dataset, and see which pipelines repeat and lose rows.

It needs Petastorm 0.13.1 and TensorFlow 2.15: `pip install ".[petastorm]" "tensorflow==2.15.*"`.

python examples/audit_petastorm.py [--html epochs.html]
"""

import argparse
import os
import tempfile
import warnings
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import petastorm
import petastorm.tf_utils
import pyarrow as pa
import pyarrow.parquet as pq

import petastorm_repeat

ROWS, EPOCHS = 1009, 3


def open_reader(url, num_epochs=1):
    return petastorm.make_batch_reader(url, num_epochs=num_epochs, reader_pool_type="dummy", seed=1)


def shuffle_over_epochs(url, make_dataset):
    validator = petastorm_repeat.EpochValidator(key="id", expected=url)
    dataset = make_dataset(open_reader(url, EPOCHS)).unbatch().shuffle(500, seed=0).batch(32)
    for _ in validator.watch(dataset, epoch_size=ROWS):
        pass
    return validator.report()


def peek_then_train(url, make_dataset):
    validator = petastorm_repeat.EpochValidator(key="id", expected=url)
    dataset = validator.watch(make_dataset(open_reader(url)).unbatch().shuffle(200, seed=0).batch(32))
    list(dataset.take(1))
    for _ in dataset:
        pass
    return validator.report()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--html", type=Path, help="also write the first report, with a plot of each epoch")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)  # Petastorm uses parts of pyarrow that are deprecated.

    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({"id": range(ROWS)}), Path(folder, "rows.parquet"), row_group_size=100)
        url = Path(folder).as_uri()
        mixed = shuffle_over_epochs(url, petastorm.tf_utils.make_petastorm_dataset)
        peeked = peek_then_train(url, petastorm.tf_utils.make_petastorm_dataset)
        mended = peek_then_train(url, petastorm_repeat.make_petastorm_dataset)

    print(f"Petastorm, num_epochs={EPOCHS}, then .shuffle(500)\n\n{mixed}\n")
    print(f"Petastorm, one epoch after a peek\n\n{peeked}\n")
    print(f"Petastorm's reader in petastorm_repeat.make_petastorm_dataset, after a peek\n\n{mended}")
    if arguments.html:
        mixed.to_html(arguments.html)

    assert mixed.epochs[0].duplicates and mixed.epochs[0].missing
    assert peeked.epochs[-1].missing
    mended.assert_exact()


if __name__ == "__main__":
    main()
