"""A cursor over any pipeline: its length, its rest from any place, and its checks of what is delivered."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petastorm_repeat._operators.batch import Batch
from petastorm_repeat._operators.drop_short_batch import DropShortBatch
from petastorm_repeat._operators.shuffle import SlidingShuffle
from petastorm_repeat._order.maps.shards import Part
from petastorm_repeat._order.options import Shard, Shuffle
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.cursor import Cursor
from petastorm_repeat._runtime.pipeline import ENDLESS
from petastorm_repeat._runtime.pool import Pool
from petastorm_repeat._runtime.runtime import Runtime
from tests.support.pipelines import DropThirds, Numbers, converter_of, pipeline_of

SIZES = [7, 0, 1, 11, 4]


def cursor_of(pipeline, start=None, pool=None):
    return Cursor(Runtime(pipeline, pool or Pool("dummy", 1), 0), pipeline, converter_of(pipeline), start)


def flat(elements):
    return [row for element in elements for row in element]


shuffles = st.builds(SlidingShuffle, st.integers(1, 30), st.none(), st.booleans(), st.just(0))
pipelines = st.builds(
    pipeline_of,
    st.builds(Numbers, st.just(SIZES)),
    passes=st.integers(1, 3),
    shuffle=st.builds(Shuffle, st.booleans(), st.booleans(), st.integers(1, 2), st.sampled_from([0, 8])),
    shard=st.sampled_from([Shard(), Shard(1, 3), Shard(0, 2, each_epoch=True)]),
    before_shuffle=st.sampled_from([(), (DropThirds(),)]),
    operators=st.lists(shuffles | st.builds(DropShortBatch, st.integers(2, 5)), max_size=3).map(tuple),
    batch=st.sampled_from([None, Batch(), Batch(7), Batch(6, spans_passes=True)]),
)


@given(pipelines)
def test_a_length_is_right_and_is_known_unless_rows_are_chosen_as_they_are_read(pipeline):
    # The source's own batches are not kept through an operator, and vary in number with the shard.
    pipeline = replace(pipeline, batch=None) if pipeline.keeps_source_batches else pipeline
    cursor = cursor_of(pipeline)
    length, elements = pipeline.length(cursor.state), list(cursor)
    assert length == (None if pipeline.before_shuffle else len(elements))


@settings(max_examples=60)
@given(pipelines)
def test_the_rest_after_any_number_of_rows_is_what_followed_them(pipeline):
    cursor = cursor_of(pipeline)
    whole = flat(cursor)
    for rows in range(len(whole) + 1):
        assert flat(cursor_of(pipeline, cursor.rest(rows))) == whole[rows:], f"after {rows}"


@settings(max_examples=60)
@given(pipelines, st.integers(1, 9))
def test_a_run_that_is_resumed_again_and_again_is_the_uninterrupted_one(pipeline, step):
    whole, rows, state = flat(cursor_of(pipeline)), [], None
    while found := flat(cursor := cursor_of(pipeline, state))[:step]:
        rows, state = rows + found, cursor.rest(len(found))
    assert rows == whole


@given(pipelines, st.integers(2, 4))
def test_the_slices_of_workers_make_up_the_pass(pipeline, count):
    pipeline = replace(pipeline, passes=1)
    slices = [flat(cursor_of(replace(pipeline, worker_slice=Part(i, count, 2)))) for i in range(count)]
    assert flat(slices) == flat(cursor_of(pipeline))


def test_the_state_is_of_what_was_handed_over_not_of_what_was_read_ahead(pool):
    pipeline = pipeline_of(Numbers(SIZES), passes=2, batch=Batch(2))
    cursor = cursor_of(pipeline, pool=pool)
    next(cursor)
    rest = cursor.rest()
    assert flat(cursor_of(pipeline, rest)) == flat(cursor) != []


def test_a_closed_cursor_goes_on_where_it_stood(pool):
    pipeline = pipeline_of(Numbers(SIZES), passes=2)
    cursor, rows = cursor_of(pipeline, pool=pool), []
    for element in cursor:
        rows += element
        cursor.close()
    assert rows == flat(cursor_of(pipeline))


def test_a_late_start_reads_only_its_own_windows():
    source = Numbers([10] * 100)
    cursor = cursor_of(pipeline_of(source), State(0, 0, 0, 1, row=975))
    assert (len(flat(cursor)), len(source.spans_read)) == (25, 4)


def test_an_endless_pipeline_with_no_rows_ends(pool):
    empty, filtered = (
        pipeline_of(Numbers([0]), None),
        pipeline_of(Numbers([1]), None, before_shuffle=(DropThirds(),)),
    )
    assert [each.length(State(0, 0, 0, None)) for each in (empty, filtered)] == [0, ENDLESS]
    assert list(cursor_of(empty, pool=pool)) == list(cursor_of(filtered, pool=pool)) == []


def test_a_window_that_lacks_a_row_is_an_error_each_time(pool):
    class Lossy(Numbers):
        def read(self, span):
            return super().read(span).slice(1)

    cursor = cursor_of(pipeline_of(Lossy([5, 5])), pool=pool)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="A window was planned to hold 10 rows, but held 8"):
            next(cursor)


def test_a_pass_that_lacks_a_row_is_an_error(pool):
    class Boastful(DropShortBatch):
        def length(self, rows):
            return rows

    with pytest.raises(RuntimeError, match="A pass was planned to hold 10 rows, but held 9"):
        list(cursor_of(pipeline_of(Numbers([5, 5]), operators=(Boastful(3),)), pool=pool))
