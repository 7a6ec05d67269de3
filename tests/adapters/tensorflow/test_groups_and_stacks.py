"""Groups and stacks as tensors and ragged tensors."""

import pytest
import tensorflow as tf

from petastorm_repeat import EpochValidator, make_parquet_dataset, make_petastorm_dataset, make_reader
from tests.support.grouped import ROWS, as_lists, groups_in, stored_groups, stored_row, write_groups

pytestmark = [pytest.mark.slow, pytest.mark.both]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_groups(tmp_path_factory.mktemp("groups"))


@pytest.mark.parametrize("keep", ["samples", "digest"])
@pytest.mark.parametrize("is_batched", [False, True])
def test_groups_are_ragged_and_whole(url, is_batched, keep):
    with make_reader(url, group_by="user", ragged_format="offsets") as reader:
        dataset = (
            make_parquet_dataset(url, 3, group_by="user") if is_batched else make_petastorm_dataset(reader)
        )
        validator = EpochValidator(["text", "id"], expected=reader, keep=keep)
        found = [group for element in validator.watch(dataset) for group in groups_in(element)]
        assert len(dataset) == (3 if is_batched else 7)
    assert sorted(found, key=lambda group: group["id"]) == stored_groups(["user"])
    validator.assert_exact()


@pytest.mark.parametrize("parser", [None, dict])
def test_groups_can_be_padded(url, parser):
    options = {"schema_fields": ["id", "query", "x", "user"], "stack_fields": {"m": ["x", "user"]}}
    batches = list(make_parquet_dataset(url, 4, group_by="query", pad_value=-1, parser_fn=parser, **options))
    assert all(batch["m"].shape == (*batch["id"].shape, 2) for batch in batches)
    found = sorted(ids[ids >= 0].tolist() for batch in batches for ids in batch["id"].numpy())
    assert found == [group["id"] for group in stored_groups(["query"])]


def test_stacks_keep_the_batch_axis_first(url):
    stacks = {"dense": ["x", "keep"], "sparse": ["tags", "user"]}
    dataset = make_parquet_dataset(
        url, 8, schema_fields=["id", "x", "keep", "tags", "user"], stack_fields=stacks
    )
    assert dataset.element_spec["dense"] == tf.TensorSpec((None, 2), tf.float64)
    found = [row for batch in dataset for row in zip(*as_lists(batch).values(), strict=True)]
    rows = map(stored_row, range(ROWS))
    assert sorted(found) == [(r["id"], [r["x"], r["keep"]], [r["tags"], [r["user"]]]) for r in rows]
