"""What the validator learns from a loader's public face, and from a trainer's ranks."""

import pytest

from petastorm_repeat import EpochValidator
from petastorm_repeat._validation.frameworks import steps
from petastorm_repeat.pytorch import make_parquet_loader
from petastorm_repeat.validation import EpochReport
from tests.support.datasets import write_ids


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("data"), [20, 30, 23, 30])


def passes(validator):
    return [(epoch.complete, epoch.count, epoch.ok) for epoch in validator.report().epochs]


@pytest.mark.parametrize(
    ("resume", "first"),
    [
        (lambda loader, watched, s: (watched.load_state_dict(s), watched.set_epoch(loader.epoch)), 23),
        (lambda loader, watched, s: (loader.load_state_dict(s), loader.set_epoch(loader.epoch)), 23),
        (lambda loader, watched, s: (watched.load_state_dict(s), watched.set_epoch(5)), 103),
    ],
    ids=["through the wrapper", "behind its back", "another epoch"],
)
def test_a_resumed_loader_lacks_nothing(url, resume, first):
    with make_parquet_loader(url, 10) as loader:
        list(zip(range(8), loader, strict=False))
        state = loader.state_dict()
    with make_parquet_loader(url, 10) as loader:
        validator = EpochValidator("id", url)
        watched = validator.watch(loader)
        resume(loader, watched, state)
        list(watched)
        list(watched)
    assert passes(validator) == [(first == 103, first, True), (True, 103, True)]


@pytest.mark.parametrize(("drop_last", "ranks", "dropped"), [(True, 1, 3), (True, 4, 23), (False, 4, 0)])
def test_what_drop_last_drops_is_allowed_for_and_no_more(url, drop_last, ranks, dropped):
    reports = []
    for rank in range(ranks):
        with make_parquet_loader(url, 10, drop_last=drop_last, cur_shard=rank, shard_count=ranks) as loader:
            validator = EpochValidator("id", loader.reader)
            list(validator.watch(loader))
        validator.assert_exact()
        reports.append(validator.report())
    merged = EpochReport.merge(reports)
    assert (merged.ok, len(merged.epochs[0].missing)) == (True, dropped)
    assert merged.to_dict()["allow_missing"] == dropped


def on_two_ranks(monkeypatch, validator, batches, loader=None):
    """Both ranks get the same batches."""
    monkeypatch.setattr(steps, "_gather", lambda value: [value, value])
    recorded = steps.Steps(validator, validator._watch_all_ranks)
    recorded.begin(None, resumed=False, loader=loader)
    for batch in batches:
        recorded.add(recorded.read({"id": batch}))
    recorded.end_epoch()
    return validator.report()


@pytest.mark.parametrize("keep", ["samples", "digest"])
@pytest.mark.parametrize("rows", [100, 103])
def test_ranks_that_all_read_everything_are_named(monkeypatch, tmp_path, keep, rows):
    batches = [list(range(rows))[start : start + 10] for start in range(0, rows, 10)]
    on_two_ranks(monkeypatch, EpochValidator("id", range(103), keep=keep), batches).save(tmp_path / "report")
    assert "not sharded: each of the 2 ranks" in str(EpochReport.load(tmp_path / "report"))
    with pytest.raises(ValueError, match="On 2 ranks a validator needs `expected`"):
        on_two_ranks(monkeypatch, EpochValidator("id", keep=keep), batches)


def test_a_trainers_ranks_are_allowed_their_dropped_step(url, monkeypatch):
    with make_parquet_loader(url, 10) as unsharded:  # As a loader is before the trainer starts its ranks.
        validator = EpochValidator("id", unsharded.reader)
    with make_parquet_loader(url, 15, drop_last=True, cur_shard=0, shard_count=2) as loader:
        assert on_two_ranks(monkeypatch, validator, [], loader).to_dict()["allow_missing"] == 13
