"""Compares readers of a table with the rows that it should have."""

from itertools import islice

import pyarrow as pa

from petastorm_repeat import make_reader
from tests.support.resuming import through_json


def in_any_order(rows):
    rows = rows.to_pylist() if isinstance(rows, pa.Table) else rows
    return sorted(repr(sorted(row.items())) for row in rows)


def stored(location, **options):
    """All that the engine reads, as Arrow."""
    with make_reader(location, **options) as reader:
        table = reader.dataset.read()
        assert reader.num_rows == len(table) == len(list(reader))
    return table


def ids_in(location, **options):
    with make_reader(location, **options) as reader:
        return sorted(int(row.id) for row in reader)


def through_shards_and_a_resume(location, shards, stop, **options):
    """The rows of an epoch that `shards` workers begin, and that one more than those finish."""
    options |= {"seed": 1, "shuffle_buffer_size": 8, "require_non_empty": False, "reader_pool_type": "dummy"}
    rows, states, lengths = [], [], []
    for shard in range(shards):
        with make_reader(location, cur_shard=shard, shard_count=shards, **options) as reader:
            lengths.append(reader.num_rows)
            rows += islice(reader, stop)
            states.append(through_json(reader.state_dict()))
    for shard in range(shards + 1):
        with make_reader(location, cur_shard=shard, shard_count=shards + 1, **options) as reader:
            reader.load_state_dict(states)
            rows += reader
    assert sum(lengths) == len(rows) and max(lengths) - min(lengths) <= 1
    return [row._asdict() for row in rows]
