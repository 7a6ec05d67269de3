"""Calls that are each exact alone, made together."""

from itertools import islice

import pytest
import tensorflow as tf

from petastorm_repeat import make_batch_reader, make_petastorm_dataset, make_reader, mix
from petastorm_repeat.weighted_sampling_reader import WeightedSamplingReader
from tests.support.datasets import ids_of, write_ids

ROWS = list(range(23))


@pytest.fixture
def url(tmp_path):
    return write_ids(tmp_path, [5, 9, 2, 7], tokens=lambda i: [i] * (1 + i % 3))


def ids(url, fuse=True, **options):
    return make_petastorm_dataset(make_reader(url, ["id"], **options), fuse=fuse)


@pytest.mark.parametrize(
    "call",
    [
        lambda d: d.filter(lambda number, row: number % 2 == 0),
        lambda d: d.skip(3),
        lambda d: d.shuffle(4, seed=1),
        lambda d: d.shard(2, 1),
        lambda d: d.cache(),
    ],
    ids=["filter", "skip", "shuffle", "shard", "cache"],
)
def test_a_call_after_enumerate_is_as_on_a_plain_dataset(url, call):
    ours, plain = (
        [
            (int(number), int(row.id))
            for number, row in call(ids(url, fuse, shuffle_row_groups=False).enumerate())
        ]
        for fuse in (True, False)
    )
    assert ours == plain != []


@pytest.mark.parametrize("base", [lambda d: d, lambda d: d.take(20), lambda d: d.repeat(2).batch(2)])
def test_a_child_never_changes_its_parent(url, base):
    options = {"shuffle_row_groups": False}
    reader, other = make_reader(url, ["id"], **options), make_reader(url, ["id"], **options)
    parent = base(make_petastorm_dataset(reader))
    child = parent.skip(1)
    next(iter(parent))
    other.load_state_dict(reader.state_dict(consumed=2))
    assert ids_of(other) == ROWS[2:]
    next(iter(child))
    with pytest.raises(ValueError, match=r"skip\(\)"):
        reader.state_dict(consumed=2)


def test_a_dataset_made_from_a_state_serves_one_iteration_unless_it_repeats(url):
    with make_reader(url, ["id"]) as first, make_reader(url, ["id"]) as reader:
        head = ids_of(islice(first, 4))
        reader.load_state_dict(first.state_dict())
        rest = make_petastorm_dataset(reader)
        endless = rest.repeat()
        assert sorted(head + ids_of(rest)) == sorted(ids_of(make_petastorm_dataset(reader))) == ROWS
        with pytest.raises(tf.errors.OpError, match="only the rest"):
            ids_of(rest)
        assert sorted(ids_of(endless.take(len(ROWS)))) == ROWS


def test_short_loops_over_a_mixture_go_on(tmp_path):
    reader = make_batch_reader(write_ids(tmp_path, [50] * 20), batch_size=10, shuffle_buffer_size=200)
    dataset = make_petastorm_dataset(mix({"a": reader}, {"a": 1}))
    assert len({tuple(ids_of(dataset.take(20))) for _ in range(4)}) == 4


def test_a_mixture_keeps_its_readers_states_and_ragged_fields(url):
    first, *readers = (
        make_batch_reader(url, ragged_fields=["tokens"], batch_size=4, seed=0) for _ in range(3)
    )
    head, state = ids_of(islice(first, 2)), first.state_dict()
    readers[0].load_state_dict(state)
    dataset = make_petastorm_dataset(WeightedSamplingReader(readers, [1, 1], until_all_exhausted=True))
    batches = list(dataset)
    assert sorted(head + ids_of(batches)) == sorted(ROWS * 2)
    tokens = [row for batch in batches for row in batch.tokens.to_list()]
    assert tokens == [[i] * (1 + i % 3) for i in ids_of(batches)]


def test_a_peek_does_not_silently_use_up_a_mixtures_states(url):
    first, *readers = (make_reader(url, ["id"], num_epochs=99) for _ in range(3))
    next(first)
    readers[0].load_state_dict(first.state_dict())
    mixture = WeightedSamplingReader(readers, [1, 1], until_all_exhausted=True)
    dataset = make_petastorm_dataset(mixture)
    next(iter(dataset))
    with pytest.raises(tf.errors.OpError, match=r"Call its reset\(\)"):
        next(iter(dataset))
    mixture.reset()
    assert sorted(ids_of(dataset.batch(999))) == sorted(ROWS * 198)


class WithoutReset:
    batched_output = False

    def __init__(self, reader):
        self.schema, self._reader = reader.schema, reader

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._reader)


def test_a_reader_that_cannot_be_rewound_gives_no_short_loop(url):
    finite, endless = (
        make_petastorm_dataset(WithoutReset(make_reader(url, ["id"], num_epochs=epochs)))
        for epochs in (99, None)
    )
    next(iter(finite))
    with pytest.raises(tf.errors.OpError, match="lacks the rows that an earlier one took"):
        list(finite.batch(999))
    assert [len(ids_of(endless.take(30))) for _ in range(2)] == [30, 30]


def test_a_dataset_made_before_a_load_is_refused(url):
    with make_reader(url, ["id"]) as reader:
        dataset = make_petastorm_dataset(reader)
        next(reader)
        reader.load_state_dict(reader.state_dict())
        with pytest.raises(tf.errors.OpError, match="made before"):
            ids_of(dataset)
        reader.reset()
        assert sorted(ids_of(dataset)) == ROWS


def test_a_count_that_a_peek_never_reached_is_of_the_loop_before_it(tmp_path):
    url = write_ids(tmp_path, [10] * 50)
    with make_batch_reader(url) as reader, make_batch_reader(url) as other:
        dataset = make_petastorm_dataset(reader)
        training = iter(dataset)
        list(islice(training, 30))
        next(iter(dataset))
        other.load_state_dict(reader.state_dict(consumed=300))
        assert ids_of(other) == ids_of(training)
