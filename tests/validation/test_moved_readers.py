"""A pass ends wherever a watched reader or loader is moved, however it is read."""

import contextlib
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from petastorm_repeat import EpochValidator, make_reader
from tests.support.datasets import write_ids

WHOLE = (True, 12)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("data"), [5, 7])


@pytest.fixture
def reader(url):
    with make_reader(url, seed=0) as opened:
        yield opened


@pytest.fixture
def validator(url):
    return EpochValidator("id", url)


def take(watched, count):
    return [next(watched) for _ in range(count)]


def drain(watched):
    with contextlib.suppress(StopIteration):
        while True:
            next(watched)


def passes(validator):
    report = validator.report()
    assert all(epoch.ok for epoch in report.epochs), report
    return [(epoch.complete, epoch.count) for epoch in report.epochs]


each_way_to_read = pytest.mark.parametrize(
    "read", [drain, list, lambda watched: take(watched, 12)], ids=["next to the end", "loop", "counted next"]
)
each_move = pytest.mark.parametrize(
    "move",
    [
        lambda reader, watched: watched.set_epoch(1),
        lambda reader, watched: watched.set_epoch(epoch=0),
        lambda reader, watched: watched.reset(),
        lambda reader, watched: reader.set_epoch(1),
        lambda reader, watched: reader.reset(),
    ],
    ids=["set_epoch", "the same epoch", "reset", "the reader's set_epoch", "the reader's reset"],
)


@each_move
@each_way_to_read
def test_a_move_after_an_epoch_starts_another(reader, validator, read, move):
    watched = validator.watch(reader)
    read(watched)
    move(reader, watched)
    read(watched)
    assert passes(validator) == [WHOLE, WHOLE]


@each_move
@each_way_to_read
def test_a_move_inside_an_epoch_abandons_it(reader, validator, read, move):
    watched = validator.watch(reader)
    take(watched, 3)
    move(reader, watched)
    read(watched)
    assert passes(validator) == [(False, 3), WHOLE]


@each_move
def test_a_move_inside_a_loop_ends_the_pass(reader, validator, move):
    watched = validator.watch(reader)
    for count, _ in enumerate(watched, 1):
        if count == 3:
            move(reader, watched)
    assert passes(validator) == [(False, 3), WHOLE]


def test_the_same_epoch_after_the_end_is_another(reader, validator):
    watched = validator.watch(reader)
    for _ in range(2):
        reader.set_epoch(0)
        drain(watched)
        drain(watched)
    assert passes(validator) == [WHOLE, WHOLE]


def test_next_and_a_loop_share_a_readers_pass(reader, validator):
    watched = validator.watch(reader)
    take(watched, 3)
    list(watched)
    reader.reset()
    for _ in watched:
        watched.next()
    reader.reset()
    list(itertools.islice(watched, 5))
    drain(watched)
    assert passes(validator) == [WHOLE] * 3


def test_a_second_loop_is_a_pass_of_its_own(reader, validator):
    watched = validator.watch(reader)
    next(iter(watched))
    list(watched)
    with pytest.raises(AssertionError, match="continued mid-pass"):
        validator.assert_exact()


def test_an_iterator_that_each_loop_rewinds():
    class Rewinding:
        rows = iter([{"id": 0}])

        def __iter__(self):
            self.rows = iter([{"id": 0}, {"id": 1}])
            return self

        def __next__(self):
            return next(self.rows)

    validator = EpochValidator("id", range(2))
    watched = validator.watch(Rewinding())
    next(watched)
    assert [len([*watched]) for _ in range(2)] == [2, 2]
    assert passes(validator) == [(False, 1), (True, 2), (True, 2)]


def test_an_empty_shard_has_its_epochs(url):
    with make_reader(url, cur_shard=12, shard_count=13, require_non_empty=False) as reader:
        validator = EpochValidator("id", reader)
        watched = validator.watch(reader)
        for epoch in range(2):
            watched.set_epoch(epoch)
            drain(watched)
    assert passes(validator) == [(True, 0)] * 2


def test_an_epoch_by_number_is_watched(reader, validator):
    watched = validator.watch(reader)
    take(watched, 3)
    fixed = watched.epoch(4)
    assert list(fixed) == list(fixed) == list(reader.epoch(4))
    drain(watched)
    assert passes(validator) == [WHOLE] * 3


@pytest.mark.parametrize("read", [drain, list])
@pytest.mark.parametrize(
    ("saved_at", "loaded_at", "right"),
    [
        (0, 12, [WHOLE, WHOLE]),
        (0, 4, [(False, 4), WHOLE]),
        (4, 7, [(False, 7), (False, 8)]),
        (4, 12, [WHOLE, (False, 8)]),
        (4, 4, [WHOLE]),
    ],
)
def test_a_loaded_state_starts_a_pass_unless_nothing_moves(
    reader, validator, read, saved_at, loaded_at, right
):
    watched = validator.watch(reader)
    list(itertools.islice(watched, saved_at))
    state = watched.state_dict()
    take(watched, loaded_at - saved_at)
    watched.load_state_dict(state)
    read(watched)
    watched.reset()
    read(watched)
    assert passes(validator) == [*right, WHOLE]


@pytest.mark.parametrize(("saved_at", "right"), [(4, [(False, 8), WHOLE, WHOLE]), (12, [WHOLE, WHOLE])])
def test_a_resumed_stream_is_cut_where_its_epochs_end(url, validator, saved_at, right):
    with make_reader(url, num_epochs=3, seed=0) as first, make_reader(url, num_epochs=3, seed=0) as second:
        take(first, saved_at)
        watched = validator.watch(second, epoch_size=12)
        watched.load_state_dict(first.state_dict())
        drain(watched)
    assert passes(validator) == right


def test_a_refused_move_leaves_the_pass(reader, validator):
    watched = validator.watch(reader)
    take(watched, 3)
    with pytest.raises(ValueError):
        watched.set_epoch(-1)
    with pytest.raises(ValueError):
        watched.load_state_dict({})
    drain(watched)
    assert passes(validator) == [WHOLE]


def test_threads_that_meet_the_end_add_no_pass(reader, validator):
    watched = validator.watch(reader)
    with ThreadPoolExecutor(4) as pool:
        for epoch in range(20):
            reader.set_epoch(epoch)
            list(pool.map(drain, [watched] * 4))
    assert passes(validator) == [WHOLE] * 20


def test_a_watched_reader_can_be_pickled(reader, validator):
    watched = validator.watch(reader)
    take(watched, 3)
    validator, watched = pickle.loads(pickle.dumps((validator, watched)))
    drain(watched)
    watched.stop()
    assert passes(validator) == [WHOLE]


def test_set_epoch_reaches_a_watched_dataset(reader, validator):
    from petastorm_repeat.pytorch import ReaderDataset

    watched = validator.watch(ReaderDataset(reader, batch_size=5))
    for epoch in (3, 3, 4):
        watched.set_epoch(epoch)
        list(watched)
    assert passes(validator) == [WHOLE] * 3
    assert [epoch.samples for epoch in validator.report().epochs] == [
        [row.id for row in reader.epoch(epoch)] for epoch in (3, 3, 4)
    ]


@pytest.mark.parametrize("read", [list, lambda watched: list(itertools.islice(watched, len(watched)))])
def test_the_rest_of_a_loaders_loop_is_incomplete_and_later_loops_are_checked(reader, validator, read):
    from petastorm_repeat.pytorch import DataLoader

    loader = DataLoader(reader, batch_size=4)
    watched = validator.watch(loader)
    next(iter(watched))
    state = watched.state_dict()
    watched.load_state_dict(state)
    read(watched)
    read(watched)
    assert passes(validator) == [(False, 4), (False, 8), WHOLE]
    loader.load_state_dict(state)  # Behind the validator's back, which batches_left shows.
    read(watched)
    assert passes(validator)[3:] == [(False, 8)]
