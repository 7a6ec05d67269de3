"""Eight rows, ten epochs, and `.shuffle(8)`: tf.data's shuffle mixes the epochs, and ours keeps them apart.

python examples/eight_rows.py
"""

import os
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import numpy as np

from petastorm_repeat import EpochValidator, make_petastorm_dataset, make_reader, write_dataset
from petastorm_repeat.unischema import Unischema, UnischemaField

ROWS, EPOCHS = 8, 10


def run(url, fuse):
    with make_reader(url, num_epochs=EPOCHS, seed=0) as reader:
        # With fuse=False every call is tf.data's own, as on the dataset that Petastorm returns.
        dataset = make_petastorm_dataset(reader, fuse=fuse).shuffle(ROWS, seed=0)
        validator = EpochValidator(key="id", expected=reader)
        for _ in validator.watch(dataset, epoch_size=ROWS):
            pass
    return validator.report()


def describe(epoch):
    lost = f"lost {' '.join(map(str, epoch.missing))}" if epoch.missing else "exact"
    return f"{' '.join(map(str, epoch.samples))}  {lost}"


def main():
    with tempfile.TemporaryDirectory() as folder:
        url = Path(folder, "rows").as_uri()
        schema = Unischema("Rows", [UnischemaField("id", np.int64, ())])
        write_dataset(url, schema, ({"id": number} for number in range(ROWS)))
        wrong, right = run(url, fuse=False), run(url, fuse=True)

    shuffle = "tf.data's shuffle"
    print(f"epoch  {shuffle:<32}petastorm_repeat's")
    for theirs, ours in zip(wrong.epochs, right.epochs, strict=True):
        print(f"{ours.number:>5}  {describe(theirs):<32}{describe(ours)}")
    print(f"\nLikely cause of the losses: {wrong.to_dict()['causes'][0]}")

    right.assert_exact()
    assert len(right.epochs) == EPOCHS and not wrong.ok


if __name__ == "__main__":
    main()
