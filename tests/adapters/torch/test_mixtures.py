from itertools import islice

import pytest

from petastorm_repeat import make_reader, mix
from petastorm_repeat.pytorch import make_parquet_loader
from tests.support.datasets import write_ids

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:'set_vital'")


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder, groups = tmp_path_factory.mktemp("sources"), {"a": [30, 40, 30], "b": [7]}
    return {name: write_ids(folder / name, groups[name], key=f"{name}{{}}".format) for name in groups}


def mixture(urls, weight=1, **options):
    readers = {name: make_reader(url, shuffle_buffer_size=16, **options) for name, url in urls.items()}
    return mix(readers, {"a": weight, "b": 1}, rows_per_epoch=21)


def keys_of(batches):
    return [key for batch in batches for key in batch["key"]]


def test_the_one_call_loader_takes_a_mixture_and_resumes_it_on_other_ranks(urls):
    def loaders(count):
        shard = {"shard_count": count, "virtual_shards": 4, "shard_remainder": "pad", "seed": 0}
        return [make_parquet_loader(mixture(urls, cur_shard=n, **shard), 4 // count) for n in range(count)]

    def real(step):
        return sorted(k for b in step for k, pads in zip(b["key"], b["is_padding"], strict=True) if not pads)

    (one,), two = loaders(1), loaders(2)
    list(islice(batches := iter(one), 2))
    for loader in two:
        loader.load_state_dict(one.state_dict())
    assert list(map(real, zip(*two, strict=True))) == [real([batch]) for batch in batches]
    assert len(one) == len(two[0]) == 6
    with pytest.raises(ValueError, match="Give the others to its readers"):
        make_parquet_loader(mixture(urls), 4, seed=1)
    uneven = [make_parquet_loader(mixture(urls, cur_shard=n, shard_count=2), 5) for n in range(2)]
    assert [[len(batch["key"]) for batch in loader] for loader in uneven] == [[5, 5, 1], [5, 4, 1]]
    with pytest.raises(ValueError, match="with drop_last shard_remainder='drop', but have 1 and 'keep'"):
        make_parquet_loader(mixture(urls, cur_shard=0, shard_count=2), 4, drop_last=True)
    with pytest.raises(ValueError, match="no batch to split"):
        make_parquet_loader(mixture(urls, cur_shard=0, shard_count=2), 1)


def test_a_mixture_of_unshuffled_readers_is_not_passed_off_as_shuffled(urls):
    readers = {"only": make_reader(urls["b"])}
    with pytest.raises(ValueError, match=r"\['only'\] keep them in the order of storage"):
        make_parquet_loader(mix(readers, {"only": 1}), 4)
    assert len(list(make_parquet_loader(mix(readers, {"only": 1}), 100, shuffle=False))) == 1
