import pytest

from tests.support.trainers.run import PAIRS, ROWS, SAVED
from tests.trainers import conformance
from tests.trainers.conformance import ALL_MOVES, INSIDE, flat

pytestmark = pytest.mark.slow
# Each one's moves from one number of processes to another, and its checkpoints.
TRAINERS = {
    "accelerate": (ALL_MOVES, SAVED),
    "accelerate, accumulating": ([(1, 2), (2, 1)], SAVED),
    "trainer": (ALL_MOVES, INSIDE),
}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return conformance.run_job(tmp_path_factory, "hugging_face")


@pytest.mark.parametrize("trainer", TRAINERS)
def test_three_epochs_are_exact_and_the_same_on_one_process_and_two(result, trainer):
    conformance.assert_exact_and_the_same_on_one_process_and_two(result, trainer, TRAINERS[trainer][0])


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_resumed_run_makes_the_steps_of_the_uninterrupted_one(result, trainer):
    conformance.assert_resumes_as_if_uninterrupted(result, trainer, *TRAINERS[trainer])


@pytest.mark.parametrize("pair", PAIRS)
def test_the_arguments_that_count_steps_work_in_pairs(result, pair):
    conformance.assert_works_in_a_pair(result, pair, limits_each_epoch=False)


@pytest.mark.parametrize(
    ("trainer", "problem"),
    [
        ("sharded twice by trainer", "accelerate divides it again among 2 ranks"),
        ("sharded twice on each rank", "accelerate divides it again among 2 ranks"),
        ("divided with no seed", "Give the reader a seed"),
        ("filled by accelerate", "49 is no multiple of 12"),
        ("filled by trainer", "49 is no multiple of 12"),
        (
            "unsharded mixture",
            "2 copies of the model, each on rows of its own, but the loader divides the rows among 1",
        ),
        ("split batches", "split_batches would have"),
    ],
)
def test_what_cannot_be_exact_is_refused(result, trainer, problem):
    for rank in result(trainer, 2).ranks:
        assert problem in rank["error"]


@pytest.mark.parametrize("trainer", ["gathering", "batches of one"])
def test_two_ranks_give_each_row_once_with_no_mask(result, trainer):
    assert sorted(flat(result(trainer, 2).steps)) == list(range(ROWS))


def test_accelerate_may_divide_a_whole_dataset_for_evaluation(result):
    divided = result("divided by accelerate", 2)
    # accelerate gives the second rank a row that it has used already, as it does for any dataset.
    *steps, (first, second) = zip(*divided.batches, strict=True)
    assert (sorted(flat(map(flat, steps)) + first), len(second)) == (list(range(ROWS)), 1)
    assert result("evaluating", 2).steps == []  # The job has compared the predictions.
