"""A warning of ours fails the test that does not expect it."""

from pathlib import Path

import pytest

from petastorm_repeat import TransformSpec, make_reader
from petastorm_repeat._checks import warn_caller
from petastorm_repeat.errors import PetastormWarning
from tests.support.datasets import write_ids

PACKAGE = Path(__file__).parents[2] / "petastorm_repeat"


def test_a_warning_is_raised_also_from_a_readers_thread(tmp_path):
    url = write_ids(tmp_path, [3])
    with pytest.raises(PetastormWarning, match="shard_seed"):
        make_reader(url, shard_seed=1)
    spec = TransformSpec(lambda row: warn_caller("in a worker"))
    with make_reader(url, transform_spec=spec) as reader, pytest.raises(PetastormWarning, match="a worker"):
        next(reader)


def test_every_warning_has_our_category():
    assert [path.name for path in PACKAGE.rglob("*.py") if "warnings.warn(" in path.read_text()] == [
        "_checks.py"
    ]
