import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from petastorm_repeat import make_batch_reader, make_reader
from petastorm_repeat.ngram import NGram
from petastorm_repeat.weighted_sampling_reader import WeightedSamplingReader
from tests.support.datasets import assert_exact_epochs, ids_of, write_ids


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("data"), [3, 10, 10, 10], x=lambda i: -i)


def readers(url, make=make_reader, **options):
    return [make(url, filters=[("id", side, 3)], **options) for side in ("<", ">=")]


def test_it_ends_with_the_first_exhausted_reader(url):
    with WeightedSamplingReader(readers(url), [1, 1], seed=0) as mixture:
        ids = ids_of(mixture)
        assert (mixture.last_row_consumed, list(islice(mixture, 9)), bool(mixture)) == (True, [], True)
    assert sorted(ids)[:3] == [0, 1, 2]
    assert len(ids) < 33


@pytest.mark.filterwarnings("ignore:WeightedSamplingReader weighs batches")
@pytest.mark.parametrize("make", [make_reader, make_batch_reader])
def test_until_all_are_exhausted_every_pass_is_exact(url, make):
    with WeightedSamplingReader(readers(url, make), [1, 1], until_all_exhausted=True) as mixture:
        ids = []
        for _ in range(3):
            next(mixture, None)
            mixture.reset()
            with ThreadPoolExecutor(3) as threads:
                ids += [i for part in threads.map(ids_of, [mixture] * 3) for i in part]
    assert_exact_epochs(ids, range(33), 3)


@pytest.mark.slow
def test_draws_follow_the_weights_and_the_seed(url):
    def draws(reader_seed=None, **options):
        with WeightedSamplingReader(
            readers(url, num_epochs=None, seed=reader_seed), [1, 3], **options
        ) as mixture:
            first = [i < 3 for i in ids_of(islice(mixture, 400))]
            mixture.reset()
            assert first != [i < 3 for i in ids_of(islice(mixture, 400))]
            return first

    assert draws(seed=0) == draws(seed=0) != draws(seed=1)
    assert draws(0) == draws(0) != draws()
    assert 70 < sum(draws(seed=0)) < 130


def test_rows_have_the_first_readers_field_order(url):
    with make_reader(url) as one:
        other = make_reader(url, [one.schema.x, one.schema.id])
        with WeightedSamplingReader([one, other], [1, 1], until_all_exhausted=True) as mixture:
            assert len(mixture) == 66
            assert sorted(map(tuple, mixture)) == sorted([(i, -i) for i in range(33)] * 2)
    assert other.stopped


def test_ngrams(url):
    ngram = NGram({0: ["id"], 1: ["x"]}, 1, "id", span_row_groups=True)
    with WeightedSamplingReader(
        readers(url, schema_fields=ngram), [1, 1], until_all_exhausted=True
    ) as mixture:
        assert [window[0].id + window[1].x for window in mixture] == [-1] * 31


def test_bad_arguments(url):
    with make_reader(url) as one, make_reader(url, ["id"]) as narrow, make_batch_reader(url) as batched:
        for pair, weights, message in [
            ([one], [1], "two readers"),
            ([one, one], [1], "one probability"),
            ([one, one], [0, 0], "not all 0"),
            ([one, one], [-1, 2], "at least 0"),
            ([one, one], [0, 2], "Leave that reader out"),
            ([one, narrow], [1, 1], "same fields"),
            ([one, batched], [1, 1], "same batched_output"),
        ]:
            with pytest.raises(ValueError, match=message):
                WeightedSamplingReader(pair, weights, until_all_exhausted=True)


@pytest.mark.parametrize(("groups", "warns"), [([2] * 9, True), ([2], True), ([40] * 5 + [1], False)])
def test_batches_of_unequal_size_are_warned_of(tmp_path, groups, warns):
    urls = [write_ids(tmp_path / "common", [40] * 9), write_ids(tmp_path / "rare", groups)]
    readers = [make_batch_reader(url, seed=0) for url in urls]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(WeightedSamplingReader(readers, [0.5, 0.5], until_all_exhausted=True))
    assert sum("Use petastorm_repeat.mix" in str(each.message) for each in caught) == warns
