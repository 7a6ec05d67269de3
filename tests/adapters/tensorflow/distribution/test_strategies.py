"""Each fixture runs all its scenarios in one job, since every process imports TensorFlow."""

import json
from importlib.metadata import version

import pytest

from petastorm_repeat import make_reader
from tests.support.datasets import ids_of, write_ids
from tests.support.keras_models import fit_virtual_shards
from tests.support.tf_cluster import run_workers

pytestmark = [pytest.mark.slow, pytest.mark.both]

IS_KERAS_3 = version("keras").startswith("3")
ROWS = 49  # Two shards make 4 and 3 batches of 8.

MIRRORED = ["loop:shuffled", "loop:stored_static", "function:seeded", "fit:seeded", "fit_from_function"]
LOOPS = [
    "loop:sharded_reader",
    "loop:sharded_unfused",
    "loop:sharded_parquet",
    "loop:sharded_by_data",
    "loop:sharded_then_by_data",
    "loop:dataset_shard",
    "loop:late_shard",
    "loop:stored_order",
    "loop:stored_static",
    "function:sharded_reader",
    "function:dataset_shard",
]
FITS = ["fit:sharded_reader", "fit:late_shard", "fit:stored_order", "fit_from_function", "fit_with_set_epoch"]
REFUSED = [
    "loop:shuffled",
    "loop:seeded",
    "loop:late_shuffle",
    "loop:shuffled_by_data",
    "fit:shuffled_parquet",
]
only_keras_2 = pytest.mark.skipif(IS_KERAS_3, reason="Keras 3 cannot fit on several workers")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("ids"), [7, 3, 10, 9, 5, 15])


def run(count, url, folder, scenarios):
    def arguments(index):
        return ["-m", "tests.support.distribute_job", url, folder / f"{index}.json", *scenarios]

    for status, output in run_workers(count, arguments):
        assert status == 0, output[-4000:]
    workers = [json.loads((folder / f"{index}.json").read_text()) for index in range(count)]
    return {scenario: [worker[scenario] for worker in workers] for scenario in scenarios}


@pytest.fixture(scope="module")
def mirrored(url, tmp_path_factory):
    return run(1, url, tmp_path_factory.mktemp("mirrored"), [*MIRRORED, "fit_with_set_epoch", "resume"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("workers")


@pytest.fixture(scope="module")
def two_workers(url, folder):
    fits = ["fit:plain"] if IS_KERAS_3 else [*FITS, "resume", "move:join", "move:leave"]
    if not IS_KERAS_3:
        fit_virtual_shards(url, folder / "join", stop=10)
    return run(2, url, folder, [*LOOPS, *REFUSED, "len:sharded_reader", *fits])


def values(workers):
    assert [worker.get("error") for worker in workers] == [None] * len(workers)
    return [worker["value"] for worker in workers]


def in_steps(ids):
    return [sorted(ids[first : first + 8]) for first in range(0, len(ids), 8)]


def assert_exact(workers):
    epochs = [sorted(i for ids in epoch for i in ids) for epoch in zip(*values(workers), strict=True)]
    assert epochs == [list(range(ROWS))] * 2


@pytest.mark.parametrize("scenario", MIRRORED)
def test_epochs_are_exact_on_mirrored_devices(mirrored, scenario):
    assert_exact(mirrored[scenario])


def test_set_epoch_outweighs_the_peeks_of_a_mirrored_fit(mirrored, url):
    with make_reader(url, seed=3) as reader:
        expected = [ids_of(reader.epoch(epoch)) for epoch in range(2)]
    (epochs,) = values(mirrored["fit_with_set_epoch"])
    # The two replicas of a step report in either order.
    assert [in_steps(ids) for ids in epochs] == [in_steps(ids) for ids in expected]


def test_a_mirrored_fit_resumes(mirrored):
    assert_exact(mirrored["resume"])


@pytest.mark.parametrize("scenario", LOOPS)
def test_epochs_are_exact_across_workers_though_one_has_peeked(two_workers, scenario):
    assert_exact(two_workers[scenario])


@only_keras_2
@pytest.mark.parametrize("scenario", [*FITS, "resume"])
def test_fit_is_exact_across_workers(two_workers, scenario):
    assert_exact(two_workers[scenario])


@only_keras_2
def test_with_virtual_shards_a_backup_resumes_on_another_number_of_workers(two_workers, url, folder):
    def in_sets(*workers):
        steps = [{i for ids in step for i in ids} for step in zip(*workers, strict=True)]
        return [step for step in steps if step]

    whole = in_sets(fit_virtual_shards(url, folder / "whole"))
    assert in_sets(*values(two_workers["move:join"])) == whole[10:]
    before = in_sets(*values(two_workers["move:leave"]))
    assert before + in_sets(fit_virtual_shards(url, folder / "leave")) == whole


@only_keras_2
def test_set_epoch_deals_anew_across_workers(two_workers):
    for first, second in values(two_workers["fit_with_set_epoch"]):
        assert sorted(first) != sorted(second)


@pytest.mark.parametrize("scenario", REFUSED)
def test_automatic_sharding_of_a_shuffled_order_is_refused_with_the_remedy(two_workers, scenario):
    for worker in two_workers[scenario]:
        assert "give_each_workers_reader_cur_shard_and_shard_count" in worker["error"]


def test_a_shard_keeps_its_len_among_workers(two_workers):
    assert values(two_workers["len:sharded_reader"]) == [4, 3]


@pytest.mark.skipif(not IS_KERAS_3, reason="Keras 2 can")
def test_keras_3_cannot_fit_even_a_plain_dataset_on_several_workers(two_workers):
    """Once this fails, run FITS on Keras 3 too, and correct docs/tensorflow.md."""
    for worker in two_workers["fit:plain"]:
        assert "PerReplica" in worker["error"]
