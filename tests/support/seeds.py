"""The seeds that the package draws follow from the test's id, so that a run can be repeated."""

import hashlib
import itertools
import os
from unittest import mock

import pytest

from petastorm_repeat._order import randomness


class Draws:
    """It stands in for the module `secrets`."""

    def __init__(self, name):
        self.name, self.counter, self.forks = name, itertools.count(), 0

    def randbits(self, count):
        digest = hashlib.sha256(f"{self.name} {next(self.counter)}".encode()).digest()
        return int.from_bytes(digest, "big") >> (256 - count)


def _count_fork():
    if isinstance(draws := randomness.secrets, Draws):
        draws.forks += 1


def _part_from_parent():
    if isinstance(draws := randomness.secrets, Draws):
        draws.name += f" child {draws.forks}"


os.register_at_fork(before=_count_fork, after_in_child=_part_from_parent)


def drawing_for(name):
    return mock.patch.object(randomness, "secrets", Draws(name))


@pytest.fixture(autouse=True, scope="module")
def seeds_of_shared_fixtures(request):
    with drawing_for(request.node.nodeid):
        yield


@pytest.fixture(autouse=True)
def seeds_of_the_test(request):
    with drawing_for(request.node.nodeid):
        yield
