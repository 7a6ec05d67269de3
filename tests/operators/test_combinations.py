"""Options drawn at random, against a plain pyarrow reading."""

import hashlib
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader
from petastorm_repeat.predicates import in_lambda, in_negate, in_pseudorandom_split, in_reduce, in_set


def in_first_half(value):
    return int(hashlib.md5(str(value).encode()).hexdigest(), 16) % (2**63 - 1) < 2**62


# Each is a predicate with its meaning for a plain dict.
simple = st.sampled_from(
    [
        (in_set([0, 2], "part"), lambda row: row["part"] != 1),
        (in_set(["n1", "n3"], "name"), lambda row: row["name"] in ("n1", "n3")),
        (in_lambda(["id", "part"], lambda i, part: i % 4 > part), lambda row: row["id"] % 4 > row["part"]),
        (in_pseudorandom_split([0.5, 0.5], 0, "id"), lambda row: in_first_half(row["id"])),
    ]
)


def compound(parts):
    def joined(pairs, how):
        return in_reduce([pair[0] for pair in pairs], how), lambda row: how(pair[1](row) for pair in pairs)

    negated = parts.map(lambda pair: (in_negate(pair[0]), lambda row: not pair[1](row)))
    return negated | st.builds(joined, st.lists(parts, min_size=2, max_size=3), st.sampled_from([all, any]))


cases = st.fixed_dictionaries(
    {
        "make": st.sampled_from([make_reader, make_batch_reader]),
        "predicate": st.just((None, lambda row: True)) | st.recursive(simple, compound, max_leaves=4),
        "transforms": st.booleans(),
        "caches": st.booleans(),
        "shards": st.integers(1, 3),
        "group_rows": st.integers(2, 25),
        "options": st.fixed_dictionaries(
            {
                "filters": st.sampled_from(
                    [
                        None,
                        [("id", ">=", 17)],
                        [("part", "!=", 1), ("name", "<", "n4")],
                        [[("part", "=", 0)], [("id", "in", [4, 50])]],
                    ]
                ),
                "seed": st.integers(0, 9),
                "shuffle_rows": st.booleans(),
                "shuffle_row_groups": st.booleans(),
                "shuffle_row_drop_partitions": st.integers(1, 3),
                "shuffle_buffer_size": st.sampled_from([0, 7, 100]),
                "workers_count": st.integers(1, 4),
            }
        ),
    }
)


def check(case, pool):
    def add_y(values):
        values["y"] = values["id"] * 3
        return values

    def rows(shard, **options):
        with case["make"](folder / "data", cur_shard=shard, shard_count=case["shards"], **options) as reader:
            names = ["id", "name", "part", "y" if case["transforms"] else "x"]
            columns = ([np.ravel(getattr(element, name)).tolist() for name in names] for element in reader)
            return [row for batch in columns for row in zip(*batch, strict=True)]

    predicate, meaning = case["predicate"]
    spec = TransformSpec(add_y, [("y", np.int32, (), False)], ["x"]) if case["transforms"] else None
    options = {
        **case["options"],
        "predicate": predicate,
        "transform_spec": spec,
        "num_epochs": 2,
        "require_non_empty": False,
    }
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for part in range(3):
            ids = range(part, 61, 3)
            table = pa.table({"id": ids, "name": [f"n{i % 5}" for i in ids], "x": [i / 2 for i in ids]})
            (folder / f"data/part={part}").mkdir(parents=True)
            pq.write_table(table, folder / f"data/part={part}/0.parquet", row_group_size=case["group_rows"])
        stored = filter(meaning, pq.read_table(folder / "data", filters=options["filters"]).to_pylist())
        expected = sorted((r["id"], r["name"], r["part"], r["id"] * 3 if spec else r["x"]) for r in stored)
        cache = {"cache_type": "local-disk", "cache_location": folder} if case["caches"] else {}
        shards = [rows(shard, reader_pool_type=pool, **cache, **options) for shard in range(case["shards"])]
        assert shards[0] == rows(0, reader_pool_type="dummy", **options)
    assert sorted(row for shard in shards for row in shard[: len(shard) // 2]) == expected
    assert sorted(row for shard in shards for row in shard[len(shard) // 2 :]) == expected


@pytest.mark.slow
@settings(max_examples=40)
@given(cases, st.sampled_from(["thread", "dummy"]))
def test_any_mix_of_options_gives_the_rows_that_pyarrow_does(case, pool):
    check(case, pool)


@pytest.mark.slow
@settings(max_examples=3)
@given(cases)
def test_so_does_the_process_pool(case):
    check({**case, "shards": 1, "transforms": True}, "process")
