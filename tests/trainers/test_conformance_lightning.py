import pytest

from tests.support.trainers.run import GLOBAL_BATCH, PAIRS, ROWS, SAVED
from tests.trainers import conformance
from tests.trainers.conformance import ALL_MOVES, INSIDE, assert_goes_on, flat

pytestmark = pytest.mark.slow
# Each one's moves from one number of processes to another, and its checkpoints.
TRAINERS = {
    "loader": (ALL_MOVES, SAVED),
    "released": (ALL_MOVES, SAVED),
    "stateful": (ALL_MOVES, SAVED),
    "stateful with workers": ([(1, 1)], SAVED),
    "wrapped": ([(2, 2)], ["last", "end"]),
    "plain shards": ([(2, 2)], SAVED),
    "in memory": ([(1, 1)], SAVED),
    "unknown length": ([(1, 1)], SAVED),
}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return conformance.run_job(tmp_path_factory, "lightning")


@pytest.mark.parametrize("trainer", TRAINERS)
def test_three_epochs_are_exact_and_the_same_on_one_process_and_two(result, trainer):
    conformance.assert_exact_and_the_same_on_one_process_and_two(result, trainer, TRAINERS[trainer][0])


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_resumed_run_makes_the_steps_of_the_uninterrupted_one(result, trainer):
    conformance.assert_resumes_as_if_uninterrupted(result, trainer, *TRAINERS[trainer])


@pytest.mark.parametrize("pair", PAIRS)
def test_the_arguments_that_count_steps_work_in_pairs(result, pair):
    conformance.assert_works_in_a_pair(result, pair, limits_each_epoch=True)


@pytest.mark.parametrize("name", INSIDE)
def test_lightning_reads_its_way_into_an_epoch_of_a_loader_with_no_state(result, name):
    assert_goes_on(result("wrapped", 2), result("wrapped", f"2-{name}-2"), SAVED[name])


@pytest.mark.parametrize("name", INSIDE)
def test_lightning_resumes_an_endless_loader(result, name):
    whole = result("endless", 1).steps
    assert {len(step) for step in whole} == {GLOBAL_BATCH}
    assert result("endless", f"1-{name}-1").steps == whole[SAVED[name] :]


def test_two_ranks_give_each_row_once_with_no_mask(result):
    assert sorted(flat(result("predicting", 2).steps)) == list(range(ROWS))


def test_lightning_validates_on_our_loaders(result):
    assert len(result("validating", 1).steps) == 2  # The job has compared the rows.
