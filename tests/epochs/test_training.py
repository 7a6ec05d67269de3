from collections import Counter
from itertools import islice

import numpy as np
import pytest

from petastorm_repeat.epochs import NonuniformTrainingEpochs, TrainingEpochs, nonuniform_inference_batches
from tests.support.recording import Recording

SIZES = np.random.RandomState(0).randint(1, 1001, 20_000)
size_of = SIZES.__getitem__


def nonuniform(samples, batch_size, **options):
    return NonuniformTrainingEpochs(samples, batch_size, size_of, **options)


def flat(epoch):
    return [sample for batch in epoch for sample in batch]


@pytest.mark.parametrize("make", [TrainingEpochs, nonuniform])
class TestBothKinds:
    @pytest.mark.parametrize(("count", "size"), [(503, 7), (504, 7), (7, 7), (13, 7), (5, 1)])
    def test_full_batches_and_no_repeat(self, make, count, size):
        for epoch in islice(make(range(count), size, seed=0), 3):
            assert [len(batch) for batch in epoch] == [size] * (count // size)
            assert max(Counter(flat(epoch)).values()) == 1

    def test_each_epoch_has_its_own_order_and_leftovers(self, make):
        first, second = map(flat, islice(make(range(503), 7, seed=0), 2))
        assert first != second
        assert sorted(first) != sorted(second)

    def test_seed_and_number_fix_the_order(self, make):
        epochs = make(range(503), 7, seed=0)
        held = list(islice(epochs, 3))
        assert flat(held[1]) == flat(held[1]) == flat(make(range(503), 7, seed=0).epoch(1))
        assert flat(held[1]) != flat(make(range(503), 7, seed=1).epoch(0))
        assert flat(next(epochs)) == flat(epochs.epoch(3))

    def test_a_drawn_seed_can_be_used_again(self, make):
        epochs = make(range(503), 7)
        order = flat(next(epochs))
        assert order == flat(next(make(range(503), 7, seed=epochs.seed)))
        assert order != flat(next(make(range(503), 7)))

    def test_an_epoch_reads_only_the_batches_used(self, make):
        samples = Recording(range(503))
        epochs = make(samples, 7, seed=0)
        assert samples.reads == ([] if make is TrainingEpochs else list(range(503)))
        samples.reads.clear()
        assert list(next(epochs)[5]) == samples.reads

    def test_bad_arguments(self, make):
        with pytest.raises(ValueError, match="6 samples and batch_size=7"):
            make(range(6), 7)
        with pytest.raises(ValueError, match="batch_size must be an integer of at least 1, but got 0"):
            make(range(6), 0)
        with pytest.raises(ValueError, match="seed"):
            make(range(6), 2, seed=1.5)


@pytest.mark.parametrize("batches_per_sort", [None, 1, 3, 1000])
def test_the_first_batch_holds_the_largest_sample(batches_per_sort):
    for epoch in islice(nonuniform(range(503), 7, seed=0, batches_per_sort=batches_per_sort), 5):
        largest = [max(map(size_of, batch)) for batch in epoch]
        assert largest[0] == max(largest)
        assert largest != sorted(largest, reverse=True)


@pytest.mark.parametrize("count", [1000, 20_000])
def test_bucketing_leaves_under_a_tenth_of_padding(count):
    def padding(epochs):
        sizes = SIZES[[list(batch) for batch in next(epochs)]]
        return 1 - sizes.sum() / (sizes.max(axis=1).sum() * 32)

    assert padding(nonuniform(range(count), 32, seed=0)) < 0.1
    assert padding(TrainingEpochs(range(count), 32, seed=0)) > 0.4


@pytest.mark.parametrize("count", [503, 3, 0])
def test_inference_keeps_every_sample_largest_first(count):
    batches = nonuniform_inference_batches(range(count), 7, lambda i: np.uint16(SIZES[i] // 10))
    assert flat(batches) == sorted(range(count), key=lambda i: -(SIZES[i] // 10))
    assert [len(batch) for batch in batches] == [7] * (count // 7) + [count % 7] * (count > 0)


@pytest.mark.parametrize("size", [3, str, np.shape, lambda sample: float("nan")])
def test_size_must_give_numbers(size):
    with pytest.raises(ValueError, match="size must"):
        nonuniform_inference_batches([[1], [2]], 1, size)
