import pickle
from collections import Counter
from itertools import islice

import cloudpickle
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petastorm_repeat import TransformSpec, _mixing, make_batch_reader, make_reader, mix
from petastorm_repeat.predicates import in_lambda
from tests.support.datasets import ids_of, write_ids
from tests.support.resuming import assert_resumes_everywhere, through_json

GROUPS = {"a": [17, 3, 29, 12], "b": [5, 6], "c": [3]}
SIZES = {name: sum(groups) for name, groups in GROUPS.items()}
WEIGHTS = {"a": 5, "b": 3, "c": 2}
ROWS = sum(SIZES.values())


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {
        name: write_ids(folder / name, groups, key=f"{name}{{}}".format, x=float)
        for name, groups in GROUPS.items()
    }


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(_mixing, "_WINDOW_BYTES", 1)
    monkeypatch.setattr(_mixing, "_LEAST_ROUNDS", 5)


def mixture(urls, weights=WEIGHTS, rows=None, make=make_reader, mix_seed=0, **options):
    options = {"shuffle_buffer_size": 12, "reader_pool_type": "dummy", "require_non_empty": False, **options}
    return mix(
        {name: make(urls[name], **options) for name in weights}, weights, rows_per_epoch=rows, seed=mix_seed
    )


def workers(urls, count, *arguments, **options):
    options = {"seed": 1, "virtual_shards": 4, **options}
    return [
        mixture(urls, *arguments, cur_shard=index, shard_count=count, **options) for index in range(count)
    ]


def keys_of(rows):
    return [str(row.key) for row in rows if not getattr(row, "is_padding", False)]


def epoch_of(readers):
    keys = [key for reader in readers for key in keys_of(reader)]
    for reader in readers:
        reader.reset()
    return keys


def assert_in_turn(keys):
    """No row has come again before all the rows of its source have come."""
    times = Counter(keys)
    for name, size in SIZES.items():
        counts = [times[f"{name}{row}"] for row in range(size)]
        assert max(counts) - min(counts) <= 1, name


@settings(max_examples=40)
@given(st.tuples(*[st.integers(0, 9)] * 3).filter(any), st.integers(1, 150))
def test_counts_are_exact_and_even_and_a_source_goes_on_across_epochs(urls, weights, rows):
    reader, seen = mixture(urls, dict(zip(SIZES, weights, strict=True)), rows), []
    assert reader.num_rows == rows
    for _ in range(3):
        next(iter(reader.epoch(7))), next(reader), reader.reset()
        keys = epoch_of([reader])
        for name, weight in zip(SIZES, weights, strict=True):
            so_far = np.cumsum([key[0] == name for key in keys])
            assert abs(so_far[-1] - rows * weight / sum(weights)) < 1
            assert np.abs(so_far - np.arange(1, rows + 1) * so_far[-1] / rows).max() <= 1.5
        seen += keys
    for stop in range(len(seen)):
        assert_in_turn(seen[: stop + 1])


def test_each_pass_of_a_source_has_a_new_order_and_a_seeded_reader_keeps_its_own(urls):
    keys = keys_of(mixture(urls, {"a": 1, "b": 1}, 44, seed=3))
    own = make_reader(urls["b"], shuffle_buffer_size=12, seed=3, num_epochs=2)
    assert [key for key in keys if key[0] == "b"] == (passes := keys_of(own))
    assert passes[:11] != passes[11:]
    assert keys_of(mixture(urls)) == keys_of(mixture(urls)) != keys_of(mixture(urls, mix_seed=1))


@pytest.mark.parametrize("virtual_shards", [None, 12])
@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("remainder", ["keep", "pad"])
def test_shards_make_exact_epochs_together(urls, count, virtual_shards, remainder):
    readers, seen = (
        workers(urls, count, WEIGHTS, 50, virtual_shards=virtual_shards, shard_remainder=remainder),
        [],
    )
    lengths = [reader.num_rows for reader in readers]
    assert max(lengths) - min(lengths) <= (remainder == "keep")
    for _ in range(4):
        seen += (keys := epoch_of(readers))
        assert Counter(key[0] for key in keys) == {"a": 25, "b": 15, "c": 10}
        assert_in_turn(seen)


def test_virtual_shards_give_one_order_in_which_every_run_has_the_shares(urls):
    (one,) = workers(urls, 1, {"a": 1, "b": 1}, 640, virtual_shards=32)
    order = keys_of(one)
    for index, reader in enumerate(workers(urls, 4, {"a": 1, "b": 1}, 640, virtual_shards=32)):
        assert keys_of(reader) == order[index::4]
    assert all(
        7 <= sum(key[0] == "a" for key in order[first : first + 16]) <= 9 for first in range(0, 640, 16)
    )


def test_a_worker_reads_only_its_own_part_of_a_source(tmp_path, groups_read):
    urls = {name: write_ids(tmp_path / name, [10] * 8) for name in "ab"}
    reader = workers(urls, 4, {"a": 1, "b": 1})[0]
    assert len(ids_of(reader)) == 40
    assert len(groups_read) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"num_epochs": 2},
        {"virtual_shards": 4, "predicate": in_lambda(["id"], lambda i: i != 1)},
        {"cur_shard": 1, "shard_count": 2, "shard_remainder": "pad", "filters": [("id", "!=", 2)]},
        {"make": make_batch_reader, "batch_size": 4, "drop_final_batch": True},
        {"transform_spec": TransformSpec(lambda row, rng: {**row, "x": rng.random()}, with_rng=True)},
    ],
)
def test_it_resumes_everywhere(urls, options):
    def begin():
        reader = mixture(urls, WEIGHTS, 25, **options)
        reader.set_epoch(2)
        return reader, reader.state_dict

    def resume(state):
        (reader := mixture(urls, WEIGHTS, 25, **options)).load_state_dict(through_json(state))
        return reader

    assert_resumes_everywhere(
        begin, resume, lambda each: (np.ravel(each.key).tolist(), np.ravel(each.x).tolist())
    )


@settings(max_examples=30)
@given(
    st.sampled_from([1, 4]),
    st.lists(
        st.tuples(
            st.integers(0, 15), st.sampled_from([1, 2, 4]), st.tuples(*[st.integers(0, 9)] * 3).filter(any)
        ),
        min_size=2,
        max_size=5,
    ),
)
def test_under_new_weights_and_workers_each_source_goes_on_where_it_stood(urls, virtual, runs):
    seen, state = [], None
    for steps, count, weights in runs:
        count, weights = min(count, virtual), dict(zip(SIZES, weights, strict=True))
        readers = workers(urls, count, weights, 40, virtual_shards=virtual, num_epochs=None)
        for reader in readers if state else ():
            reader.load_state_dict(through_json(state))
        seen += [key for reader in readers for key in keys_of(islice(reader, 4 * steps // count))]
        state = readers[-1].state_dict()
    rest = [key for reader in readers for key in keys_of(islice(reader, -len(seen) % 40 // count))]
    assert_in_turn(seen + rest)
    following = [key for reader in readers for key in keys_of(islice(reader, 40 // count))]
    assert_in_turn(seen + rest + following)
    for name, weight in weights.items():
        share = weight / sum(weights.values())
        assert abs(sum(key[0] == name for key in following) - 40 * share) < 1


def test_new_weights_hold_at_once_and_set_epoch_keeps_the_places(urls):
    old, new = mixture(urls, {"a": 1, "b": 1}, 30), mixture(urls, {"b": 0, "a": 1}, 30)
    seen = keys_of(islice(old, 10))
    new.load_state_dict(old.state_dict())
    seen += keys_of(new)
    new.set_epoch(1)
    seen += keys_of(new)
    assert len({key for key in seen if key[0] == "a"}) == 55 == len(seen) - 5


def test_a_state_of_other_sources_is_refused_by_name(urls):
    state = mixture(urls).state_dict()
    for other, message in [
        (mixture(urls, rows=9), "rows_per_epoch was 75"),
        (mixture(urls, {"a": 1, "b": 1}), r"mixture was \['a', 'b', 'c'\]"),
        (mixture({**urls, "c": urls["b"]}), "data of 'c' was 3 rows|data of 'c' was '3 rows"),
        (make_reader(urls["a"]), "mixture was"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state)


def test_sources_keep_their_own_selection_and_transform(urls):
    negated = TransformSpec(lambda frame: frame.assign(x=-frame.x - 1))
    readers = {
        "even": make_batch_reader(urls["a"], predicate=in_lambda(["id"], lambda i: i % 2 == 0), batch_size=6),
        "negated": make_batch_reader(urls["b"], transform_spec=negated, batch_size=6),
    }
    with mix(readers, {"even": 31, "negated": 11}) as reader:
        values = np.concatenate([batch.x for batch in pickle.loads(cloudpickle.dumps(reader))])
        assert sorted(values) == [*range(-11, 0), *range(0, 61, 2)]
        assert reader.num_rows == 42 and readers["even"].num_rows is None
    assert all(each.stopped for each in readers.values())


def test_a_transform_that_drops_rows_is_an_error(urls):
    reader = mixture(
        urls, make=make_batch_reader, batch_size=4, transform_spec=TransformSpec(lambda f: f[1:])
    )
    with pytest.raises(ValueError, match=r"in a mixture.*must keep the number of rows"):
        list(reader)


@pytest.mark.parametrize(
    ("options", "weights", "message"),
    [
        ({"schema_fields": ["id"]}, (1, 1), "same fields"),
        ({"cur_shard": 0, "shard_count": 2}, (1, 1), "same cur_shard"),
        ({"num_epochs": 2}, (1, 1), "same num_epochs"),
        ({"on_bad_row": "skip"}, (1, 1), "'b' cannot be mixed: it has an unknown length"),
        ({"predicate": in_lambda(["id"], lambda i: False)}, (1, 1), r"\['b'\] have none"),
        ({}, (1, -1), "at least 0"),
        ({}, (0, 0), "not all 0"),
        ({}, (1,), "a dict with the names"),
    ],
)
def test_what_cannot_be_mixed_is_refused(urls, options, weights, message):
    with pytest.raises(ValueError, match=message):
        mix(
            {"a": make_reader(urls["a"]), "b": make_reader(urls["b"], **options)},
            dict(zip("ab", weights, strict=False)),
        )


def test_batch_readers_need_a_batch_size(urls):
    with pytest.raises(ValueError, match="has no batch_size"):
        mixture(urls, make=make_batch_reader)
