"""The names, calls and command lines of 0.1.0 still work. Additions are free."""

import importlib

import pytest

from tests.released import surface
from tests.released.samples import recorded

# Its constructor takes only values of private classes, so no program can call it. Its members are checked.
MADE_BY_THE_PACKAGE = {"petastorm_repeat.validation:Epoch"}
# Each has its upgrade step in the changelog.
CHANGED = {
    "petastorm_repeat.pytorch": [
        "InMemBatchedDataLoader: rows_capacity had the default 1024 and now has None"
    ]
}


def owners(sample):
    return sorted({key.partition(":")[0] for key in recorded(sample)})


def breaches_in(sample, label, owner):
    for key, described in recorded(sample).items():
        prefix, _, path = key.partition(":")
        if prefix == label and key not in MADE_BY_THE_PACKAGE:
            try:
                value = surface.find(owner, path)
            except AttributeError:
                yield f"{path} is gone"
            else:
                yield from (f"{path}: {breach}" for breach in surface.breaches(value, described))


@pytest.mark.parametrize("module", owners("names"))
def test_a_modules_names_take_the_same_calls(module):
    assert list(breaches_in("names", module, importlib.import_module(module))) == CHANGED.get(module, [])


@pytest.mark.parametrize("label", owners("instances"))
def test_an_instance_has_the_same_attributes(label):
    assert list(breaches_in("instances", label, surface.INSTANCES[label]())) == []


@pytest.mark.parametrize("command", recorded("commands"))
def test_a_command_takes_the_same_arguments(command):
    now = surface.describe_commands()
    assert list(surface.command_breaches(recorded("commands")[command], now[command])) == []


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, *, c=None, **options: 0, True),
        (lambda a=0, b=1, c=None, new=2, **others: 0, True),
        (lambda a, b=1, *, c=None, d=0, e=0: 0, True),
        (lambda a, b=1, *, c=None, d=0: 0, False),
        (lambda a, b=1, *, c=None, d, e=0: 0, False),
        (lambda a, new=0, b=1, *, c=None, **options: 0, False),
        (lambda a, *, b=1, c=None, **options: 0, False),
        (lambda a, /, b=1, *, c=None, **options: 0, False),
        (lambda renamed, b=1, *, c=None, **options: 0, False),
        (lambda a, b=2, *, c=None, **options: 0, False),
        (lambda a, b, *, c=None, **options: 0, False),
        (lambda a, b=1, **options: 0, False),
        (lambda a, b=1, *, c=None, new, **options: 0, False),
    ],
)
def test_the_check_tells_additions_from_breaches(function, is_compatible):
    old = {"parameters": surface.parameters(lambda a, b=1, *, c=None, **options: 0), "keywords": ["d", "e"]}
    assert (not list(surface.breaches(function, old))) == is_compatible
