import functools

import pytest

from tests.support.trainers.run import SAVED
from tests.trainers import conformance
from tests.trainers.conformance import ALL_MOVES, INSIDE

pytestmark = pytest.mark.slow
# The trainer's module and name, and its checkpoints.
TRAINERS = [
    ("torchdata", "no workers", SAVED),
    ("torchdata", "two workers", SAVED),
    *(("keras", backend, INSIDE) for backend in ("tensorflow", "jax", "torch")),
    ("jax", "loop", INSIDE),
]
every_trainer = pytest.mark.parametrize(
    ("module", "trainer", "checkpoints"), TRAINERS, ids=[f"{each[0]} {each[1]}" for each in TRAINERS]
)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    run = functools.cache(functools.partial(conformance.run_job, tmp_path_factory))
    return lambda module, trainer: run(module, trainer if module == "keras" else None)


@every_trainer
def test_three_epochs_are_exact_and_the_same_on_one_process_and_two(job, module, trainer, checkpoints):
    conformance.assert_exact_and_the_same_on_one_process_and_two(job(module, trainer), trainer, ALL_MOVES)


@every_trainer
def test_a_resumed_run_makes_the_steps_of_the_uninterrupted_one(job, module, trainer, checkpoints):
    result = job(module, trainer)
    conformance.assert_resumes_as_if_uninterrupted(result, trainer, ALL_MOVES, checkpoints)
