"""The converter's `pad_value`. A converter of a URL needs no Spark."""

import numpy as np
import pytest

from petastorm_repeat.spark import make_spark_converter
from tests.support.stores import write

pytestmark = pytest.mark.slow


@pytest.fixture
def converter(tmp_path):
    write(tmp_path / "f.parquet", {"id": range(6), "seen": [[n] * n for n in range(6)]}, row_group_size=3)
    return make_spark_converter(tmp_path.as_uri())


@pytest.mark.parametrize("method", ["make_tf_dataset", "make_torch_dataloader"])
@pytest.mark.parametrize(("pad_value", "capacity", "epochs"), [(-1, 0, 1), ({"seen": -1}, 4, 2)])
def test_each_batch_is_padded_in_the_same_order(converter, method, pad_value, capacity, epochs):
    def read(**options):
        make = getattr(converter, method)
        with make(4, num_epochs=epochs, shuffling_queue_capacity=capacity, seed=1, **options) as batches:
            dicts = [batch if isinstance(batch, dict) else batch._asdict() for batch in batches]
        return [{name: np.asarray(each).tolist() for name, each in batch.items()} for batch in dicts]

    ids = [batch["id"] for batch in read(schema_fields=["id"])]
    assert sum(map(len, ids)) == 6 * epochs
    expected = [{"id": own, "seen": [[n] * n + [-1] * (max(own) - n) for n in own]} for own in ids]
    assert read(pad_value=pad_value) == expected


def test_a_collate_function_cannot_be_padded(converter):
    from petastorm_repeat.pytorch import DataLoader

    def loader(**options):
        return DataLoader(collate_fn=list, **options)

    with pytest.raises(ValueError, match="pad_value has no effect"):
        converter.make_torch_dataloader(data_loader_fn=loader, pad_value=0).__enter__()
