"""A mixture under any consumer, through peeks, restarts, new weights and other numbers of workers."""

from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petastorm_repeat import TransformSpec, make_reader, mix
from tests.histories.model import load
from tests.histories.setups import consumers, read_rows
from tests.support.datasets import write_ids

pytestmark = pytest.mark.slow
SOURCES = {"common": range(31), "rare": range(100, 105)}
ROWS = 24
runs = st.tuples(st.sampled_from([1, 2, 4]), st.sampled_from([1, 1, 3]), st.integers(0, 6), st.booleans())


def as_rare(row):
    return {"id": row["id"] + 100}


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return [write_ids(tmp_path_factory.mktemp("data"), sizes) for sizes in ([7, 1, 11, 12], [2, 3])]


@settings(max_examples=25)
@given(consumers.filter(lambda each: not each.buffer), st.lists(runs, min_size=2, max_size=5))
def test_no_row_comes_again_before_all_of_its_source_have_come(urls, consumer, history):
    seen, state = Counter(), None
    for count, rare_weight, steps, peeks in [*history, (1, 1, None, False)]:
        for index in range(count):
            options = {"cur_shard": index, "shard_count": count, "virtual_shards": 4, "seed": 0}
            options |= {"shuffle_buffer_size": 8, "num_epochs": 9, "reader_pool_type": "dummy"}
            common = make_reader(urls[0], **options)
            rare = make_reader(urls[1], transform_spec=TransformSpec(as_rare), **options)
            with mix(
                {"common": common, "rare": rare}, {"common": 3, "rare": rare_weight}, rows_per_epoch=ROWS
            ) as reader:
                if state:
                    load(reader, state)
                source, wanted = consumer.on(reader), None if steps is None else 4 * steps // count
                if peeks and index == 0 and consumer.kind in ("loader", "tf dataset"):
                    next(iter(source))
                rows = read_rows(islice(source, wanted))[:wanted]
                seen.update(rows)
                saved = reader.state_dict(consumed=len(rows))
        state = saved
    assert seen.total() == 9 * ROWS
    for ids in SOURCES.values():
        assert max(seen[i] for i in ids) - min(seen[i] for i in ids) <= 1
