"""group_by: every group comes whole and once, wherever its rows are stored."""

import pickle
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petastorm_repeat import EpochValidator, TransformSpec, make_batch_reader, make_reader, mix
from petastorm_repeat._samples import groups
from petastorm_repeat.errors import PetastormWarning
from petastorm_repeat.predicates import in_lambda
from tests.support.datasets import write_ids
from tests.support.grouped import KEYS, ROWS, groups_in, stored_groups, write_groups
from tests.support.resuming import through_json

pytestmark = pytest.mark.both


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_groups(tmp_path_factory.mktemp("groups"))


def ids_in(elements):
    return [group["id"] for element in elements for group in groups_in(element)]


@settings(max_examples=120)
@given(
    st.sampled_from(list(KEYS)),
    st.sampled_from(["rows", "offsets", None]),
    st.sampled_from([None, "filters", "predicate"]),
    st.sampled_from([0, 5]),
    st.sampled_from([None, 6]),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(0, 3),
    st.sampled_from([1 << 20, 2 << 30]),
)
def test_groups_come_whole_and_once_through_a_move(
    url, key, form, chosen, buffer, virtual, before, after, steps, limit
):
    options = {"group_by": KEYS[key], "seed": 1, "shuffle_buffer_size": buffer, "virtual_shards": virtual}
    options |= {"ragged_fields": ["tags"], "memory_limit": limit, "require_non_empty": False}
    if chosen == "filters":
        options["filters"] = [("keep", "=", 1)]
    elif chosen == "predicate":
        options["predicate"] = in_lambda(["keep"], lambda keep: keep == 1)
    if form:
        options |= {"batch_size": 2, "ragged_format": form}

    def readers(count):
        make = make_batch_reader if form else make_reader
        return [make(url, cur_shard=n, shard_count=count, **options) for n in range(count)]

    old, new = readers(before), readers(after)
    if virtual:  # Their states must be of one step, which all have made.
        steps = min(steps, min(reader.num_rows for reader in old) // 3)
    found = [group for reader in old for each in islice(reader, steps) for group in groups_in(each)]
    states = [through_json(reader.state_dict()) for reader in old]
    for reader in new:
        reader.load_state_dict(states)
        found += [group for each in reader for group in groups_in(each)]
    expected = stored_groups(KEYS[key], only_kept=bool(chosen))
    assert sorted(found, key=lambda group: group["id"]) == expected
    assert sum(reader.num_rows for reader in readers(after)) == len(expected)


def test_without_a_shuffle_groups_come_in_the_order_of_their_first_rows(url):
    with make_reader(url, ["id"], group_by="user", shuffle_row_groups=False) as reader:
        assert ids_in(reader) == [group["id"] for group in stored_groups(["user"])]


@pytest.mark.parametrize(("key", "is_scattered"), [("query", False), ("user", True)])
def test_stats_say_to_sort_scattered_groups(url, key, is_scattered):
    with make_reader(url, group_by=key) as reader:
        assert (f"sort the data by ['{key}']" in reader.stats().advice) == is_scattered
        list(reader)
        assert ("sort the data" in str(reader.stats())) == is_scattered


def test_scattered_groups_stay_within_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "PIECE_BYTES", 1 << 20)
    ids = np.arange(200_000)
    table = pa.table({"id": ids, "user": ids % 2000, **{f"x{n}": ids * 0.5 + n for n in range(18)}})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=10_000)
    before, peak, found = pa.total_allocated_bytes(), 0, []
    options = {"memory_limit": 16 << 20, "ragged_format": "offsets", "batch_size": 20}
    with make_batch_reader(tmp_path, group_by="user", **options) as reader:
        for batch in reader:
            peak, found = max(peak, pa.total_allocated_bytes() - before), [*found, *batch.user]
            assert (
                batch.id.values.reshape(-1, 100) == batch.user[:, None] + np.arange(0, 200_000, 2000)
            ).all()
    assert sorted(found) == list(range(2000))
    assert peak < 16 << 20 < table.nbytes


def test_a_group_past_the_limit_is_named(tmp_path):
    ids = np.arange(300_000)
    pq.write_table(pa.table({"id": ids, "user": np.where(ids < 9, "ann", "robot")}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"the group \{'user': 'robot'\} has 299,991 rows"):
        make_reader(tmp_path, group_by="user", memory_limit=1 << 20)


def test_nulls_and_nan_are_keys_too(tmp_path):
    pq.write_table(pa.table({"id": range(6), "k": [None, np.nan, 1.0] * 2}), tmp_path / "a.parquet", 2)
    with make_reader(tmp_path, group_by="k") as reader:
        validator = EpochValidator("id", expected=reader)
        assert sorted(row.id.tolist() for row in validator.watch(reader)) == [[0, 3], [1, 4], [2, 5]]
        validator.assert_exact()


def double(values):
    return {**values, "x": values["x"] * 2}


@pytest.mark.parametrize("pool", ["thread", pytest.param("process", marks=pytest.mark.slow)])
@pytest.mark.parametrize("batch_format", [None, "numpy"])
def test_a_transform_works_on_the_rows(url, batch_format, pool):
    spec = TransformSpec(double, batch_format=batch_format)
    options = {"transform_spec": spec, "reader_pool_type": pool, "workers_count": 1}
    with make_reader(url, ["id", "x", "user"], group_by="user", **options) as reader:
        found = sorted((row.id.tolist(), row.x.tolist()) for row in pickle.loads(pickle.dumps(reader)))
    assert found == [(group["id"], [2 * x for x in group["x"]]) for group in stored_groups(["user"])]


@pytest.mark.parametrize(
    ("function", "problem"),
    [(lambda table: table.sort_by("id"), "must keep the order"), (lambda table: table[1:], "number of rows")],
)
def test_a_transform_that_would_break_groups_is_refused(url, function, problem):
    spec = TransformSpec(function, batch_format="arrow")
    with (
        make_reader(url, group_by="user", transform_spec=spec) as reader,
        pytest.raises(ValueError, match=problem),
    ):
        list(reader)


def test_a_bad_row_makes_its_group_padding(url):
    spec = TransformSpec(lambda row: row if row["id"] != 30 else 1 / 0)
    with make_reader(url, ["id", "query"], group_by="query", transform_spec=spec, on_bad_row="pad") as reader:
        validator = EpochValidator("id", expected=reader)
        with pytest.warns(PetastormWarning, match="padding row"):
            rows = list(validator.watch(reader))
        validator.assert_exact()
    assert sum(row.is_padding for row in rows) == 1
    good = [group["id"] for group in stored_groups(["query"]) if 30 not in group["id"]]
    assert sorted(row.id.tolist() for row in rows if not row.is_padding) == good


@pytest.mark.parametrize("has_transform", [False, True])
def test_a_mixture_counts_groups(url, has_transform):
    options = {"group_by": "query", "batch_size": 4, "ragged_format": "offsets", "ragged_fields": ["tags"]}
    if has_transform:
        options["transform_spec"] = TransformSpec(lambda table: table, batch_format="arrow")
    readers = {str(keep): make_batch_reader(url, filters=[("keep", "=", keep)], **options) for keep in (0, 1)}
    with mix(readers, {"0": 1, "1": 3}, rows_per_epoch=12) as reader:
        validator = EpochValidator("id", expected=reader)
        found = [group for batch in validator.watch(reader) for group in groups_in(batch)]
        validator.assert_exact()
    kept = [group for group in found if group["keep"][0]]
    assert (len(found), len(kept)) == (12, 9)
    assert all(group in stored_groups(["query"], only_kept=True) for group in kept)


@pytest.mark.parametrize("keep", ["samples", "digest"])
@pytest.mark.parametrize("key", ["id", "text", ["query", "id"]])
def test_the_validator_finds_a_group_that_is_not_whole(url, key, keep):
    with make_reader(url, group_by="query") as reader:
        rows = [row._asdict() for row in reader]
        large = next(n for n, row in enumerate(rows) if len(row["id"]) > 1)
        cut = {**rows[large], "id": rows[large]["id"][:-1], "text": rows[large]["text"][:-1]}
        for delivered, faults in [(rows, 0), ([*rows[:large], cut, *rows[large + 1 :]], 1)]:
            validator = EpochValidator(key, expected=reader, keep=keep)
            list(validator.watch(delivered))
            report = validator.report()
            assert (report.ok, len(report.epochs[0].missing)) == (not faults, faults)


def test_a_state_of_other_groups_is_refused(tmp_path):
    url = write_ids(tmp_path, [6], a=lambda i: i % 2, b=lambda i: i // 3)
    with pytest.raises(ValueError, match="group_by"):
        make_reader(url, group_by="b").load_state_dict(make_reader(url, group_by="a").state_dict())
    with pytest.raises(ValueError, match="group_by"):
        make_reader(url).load_state_dict(make_reader(url, group_by="id").state_dict())


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"group_by": "nobody"}, "group_by must name fields"),
        (
            {
                "group_by": "user",
                "schema_fields": ["id"],
                "transform_spec": TransformSpec(dict, batch_format="numpy"),
            },
            "must return the keys",
        ),
        ({"group_by": 3}, "a column's name or a list"),
        ({"group_by": "tags"}, "single values"),
        ({"group_by": "user", "on_bad_row": "skip"}, "incomplete"),
        ({"group_by": "user", "stack_fields": {"both": ["user", "id"]}}, "cannot take group_by's keys"),
    ],
)
def test_bad_arguments_are_refused(url, options, problem):
    with pytest.raises(ValueError, match=problem):
        make_reader(url, **options)


def test_no_rows_make_no_groups(url):
    with make_reader(url, group_by="user", filters=[("id", ">", ROWS)], require_non_empty=False) as reader:
        assert (reader.num_rows, list(reader)) == (0, [])
