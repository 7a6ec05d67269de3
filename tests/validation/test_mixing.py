"""`mixing` and `label_mixing`, and what is said about them."""

import datetime

import numpy as np
import pytest

from benchmarks import mixing as grid
from benchmarks.measuring import Settings
from petastorm_repeat import EpochValidator
from petastorm_repeat.validation import EpochReport
from tests.support.reports import worker

ROWS = 20_000
SHUFFLED = np.random.default_rng(0).permutation(ROWS)


def in_windows(*windows):
    """Ten row groups, of which each window's are shuffled together."""
    groups, random = np.arange(ROWS).reshape(10, -1), np.random.default_rng(0)
    return np.concatenate([random.permutation(groups[list(window)].ravel()) for window in windows])


NEIGHBOURS = in_windows(*((group, group + 1) for group in range(0, 10, 2)))
FAR_APART = in_windows(*((group, group + 5) for group in range(5)))


def watched(order, label_of=lambda ids: ids // 2000, batch=100, expected=range(ROWS), **options):
    validator = EpochValidator("id", expected, label="y", **options)
    batches = (order[start : start + batch] for start in range(0, len(order), batch))
    list(validator.watch({"id": ids, "y": label_of(ids)} for ids in batches))
    return validator.report()


def label_mixing(*arguments, **options):
    return watched(*arguments, **options).epochs[0].label_mixing


@pytest.mark.parametrize("seed", range(5))
def test_two_row_groups_of_ten_score_low_wherever_they_lie(seed):
    anywhere = in_windows(*np.random.default_rng(seed).permutation(10).reshape(5, 2))
    epochs = worker(range(ROWS), NEIGHBOURS, FAR_APART, anywhere).epochs
    assert [0.15 < epoch.mixing < 0.3 for epoch in epochs] == [True] * 3


def test_workers_are_judged_by_their_steps_together():
    """Each of four workers shuffles its own quarter."""
    quarters = [SHUFFLED[index == SHUFFLED // 5000] for index in range(4)]
    reports = [watched(ids, batch=32) for ids in quarters]
    assert [report.epochs[0].mixing < 0.35 for report in reports] == [True] * 4
    (epoch,) = EpochReport.merge(reports).epochs
    assert (epoch.mixing, epoch.label_mixing) == pytest.approx((1, 1), abs=0.05)
    (epoch,) = EpochReport.merge([watched(FAR_APART[rank::4], batch=32) for rank in range(4)]).epochs
    assert (epoch.mixing, epoch.label_mixing) == pytest.approx((0.22, 0.11), abs=0.05)


@pytest.mark.both
@pytest.mark.parametrize(
    "label_of",
    [
        lambda ids: ids // 2000,
        lambda ids: ids // 20,
        lambda ids: [f"class {i // 2000}" for i in ids],
        lambda ids: [None if i < 2000 else i // 2000 for i in ids.tolist()],
        lambda ids: (ids / 7).astype(np.float32)[:, None],
        lambda ids: 1_700_000_000 + ids,
        lambda ids: np.datetime64("2020-01-01T00:00") + ids,
        lambda ids: [datetime.date(2000, 1, 1) + datetime.timedelta(i) for i in ids.tolist()],
    ],
)
def test_classes_numbers_and_dates(label_of):
    scores = [label_mixing(order, label_of) for order in (np.arange(ROWS), FAR_APART, SHUFFLED)]
    assert scores[0] < 0.02 and 0.05 < scores[1] < 0.35 and scores[2] > 0.95


def test_lopsided_batches_score_low_though_they_hold_both_labels():
    assert label_mixing(np.arange(ROWS), lambda ids: (ids < ROWS // 2) ^ (ids % 20 == 0)) < 0.3


def test_labels_that_are_stored_in_random_order_need_no_shuffle():
    report = watched(np.arange(ROWS), lambda ids: SHUFFLED[ids] % 10)
    assert (report.epochs[0].mixing, report.to_dict()["poor_mixing"]) == (0, None)
    report.assert_exact(min_mixing=0.95)


@pytest.mark.parametrize("batch", [1, 8, 100, 5000])
@pytest.mark.parametrize("keep", ["samples", "digest"])
def test_any_batch_size(batch, keep):
    assert 0.1 < label_mixing(FAR_APART, batch=batch, keep=keep) < (0.15 if batch < 1000 else 0.2)


@pytest.mark.parametrize("shares", [[0.5] * 2, [0.98, 0.02], [0.1] * 10, [0.002] * 500])
def test_a_full_shuffle_of_little_data_is_not_called_poor(shares):
    for seed in range(20):
        labels = np.random.default_rng(seed).choice(len(shares), 1000, p=shares)
        assert label_mixing(np.arange(1000), labels.take, batch=32, expected=None) > 0.9


def test_label_mixing_is_not_guessed():
    assert label_mixing(SHUFFLED, lambda ids: ids * 0) is None
    assert label_mixing(SHUFFLED[:100]) is None
    assert worker(range(ROWS), SHUFFLED).epochs[0].label_mixing is None


def test_labels_can_be_recorded_by_hand():
    validator = EpochValidator("id")
    for ids in FAR_APART.reshape(-1, 100):
        validator.record(0, ids, labels=ids // 2000)
    assert validator.report().epochs[0].label_mixing == label_mixing(FAR_APART)


def test_poor_mixing_is_pointed_out_and_fails_only_if_asked(tmp_path):
    report = watched(FAR_APART)
    report.to_html(tmp_path / "page.html")
    for text in (str(report), report._repr_html_(), (tmp_path / "page.html").read_text()):
        assert "label mixing" in text and "label_mixing is 0.1" in text and "virtual_shards" in text
    assert report.ok
    report.assert_exact(min_mixing=0.1)
    with pytest.raises(
        AssertionError, match=r"label_mixing is 0.1\d in epoch 0.*random order.*min_mixing is 0.5"
    ):
        report.assert_exact(min_mixing=0.5)
    assert "Poor" not in str(watched(SHUFFLED))


def test_without_labels_min_mixing_is_about_storage():
    worker(range(ROWS), SHUFFLED).assert_exact(min_mixing=0.9)
    with pytest.raises(AssertionError, match=r"mixing is 0.2\d in epoch 1.*stored sorted"):
        worker(range(ROWS), SHUFFLED, FAR_APART).assert_exact(min_mixing=0.9)
    with pytest.raises(AssertionError, match=r"cannot be checked.*Pass `label`"):
        worker(range(ROWS), SHUFFLED, keep="digest").assert_exact(min_mixing=0.9)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: EpochValidator("id", label=["a"]), ValueError, "label must be a field name"),
        (lambda: list(EpochValidator("id", label="y").watch([{"id": 1}])), ValueError, "label field 'y'"),
        (lambda: watched(SHUFFLED, lambda ids: np.eye(2)[ids % 2]), ValueError, "one label for each key"),
        (lambda: watched(SHUFFLED, lambda ids: [{}] * len(ids)), TypeError, "number, date or text"),
        (lambda: EpochValidator("id").assert_exact(min_mixing=90), ValueError, "from 0 to 1, but got 90"),
    ],
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.slow
def test_label_mixing_ranks_pipelines_as_accuracy_does(monkeypatch):
    monkeypatch.setattr(grid, "LAYOUTS", dict(list(grid.LAYOUTS.items())[:2]))
    correlations = grid.measure(Settings(None, repeats=1, scale=0.2, against=""))["correlations"]
    assert correlations["of ranks"]["label_mixing"] > 0.85
