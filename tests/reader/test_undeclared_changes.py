"""A transform may change a field without edit_fields, as the MNIST program of Petastorm's users does."""

import numpy as np
import pytest

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader, write_dataset
from petastorm_repeat.codecs import CompressedImageCodec
from petastorm_repeat.unischema import Unischema, UnischemaField
from tests.support.datasets import write_ids


@pytest.fixture
def images(tmp_path):
    fields = [
        UnischemaField("id", np.int64, ()),
        UnischemaField("image", np.uint8, (4, 4), CompressedImageCodec()),
    ]
    rows = ({"id": i, "image": np.full((4, 4), 255 * i, np.uint8)} for i in range(2))
    write_dataset(tmp_path / "images", Unischema("Images", fields), rows)
    return tmp_path / "images"


def normalize(row):
    return {"id": f"digit {row['id']}", "image": (row["image"][None] / 255).astype(np.float32) - 0.5}


def test_rows_are_delivered_as_returned(images):
    rows = list(make_reader(images, transform_spec=TransformSpec(normalize)))
    assert [(row.id, row.image.shape, row.image.dtype, row.image.max()) for row in rows] == [
        ("digit 0", (1, 4, 4), np.float32, -0.5),
        ("digit 1", (1, 4, 4), np.float32, 0.5),
    ]


@pytest.mark.parametrize("kind", ["DataLoader", "BatchedDataLoader"])
def test_so_are_tensors_of_pytorch(images, kind):
    import torch

    from petastorm_repeat import pytorch

    spec = TransformSpec(
        lambda row: {"image": torch.from_numpy(normalize(row)["image"])}, removed_fields=["id"]
    )
    (batch,) = getattr(pytorch, kind)(make_reader(images, transform_spec=spec), batch_size=2)
    assert (batch["image"].shape, batch["image"].dtype) == ((2, 1, 4, 4), torch.float32)
    assert batch["image"][:, 0, 0, 0].tolist() == [-0.5, 0.5]


def test_tensorflow_refuses_what_does_not_fit_its_spec(images):
    import tensorflow as tf

    from petastorm_repeat import make_petastorm_dataset

    for change in (lambda image: image[None], lambda image: image[:2], lambda image: image + 0.5):
        spec = TransformSpec(lambda row, change=change: {**row, "image": change(row["image"])})
        with pytest.raises(tf.errors.OpError, match=r"(?s)'image'.*TransformSpec"):
            list(make_petastorm_dataset(make_reader(images, transform_spec=spec)))


def test_a_batchs_dtype_does_not_depend_on_its_values(tmp_path):
    halved = TransformSpec(lambda frame: frame.assign(id=frame.id / 2))
    reader = make_batch_reader(write_ids(tmp_path, [1, 1]), transform_spec=halved, shuffle_row_groups=False)
    assert [(batch.id.dtype, batch.id.tolist()) for batch in reader] == [
        (np.float64, [0]),
        (np.float64, [0.5]),
    ]
