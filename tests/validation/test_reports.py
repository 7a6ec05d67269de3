"""Saving, loading and merging reports, and the page."""

import hashlib
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from petastorm_repeat import EpochValidator
from petastorm_repeat.validation import EpochReport
from tests.support.datasets import write_ids
from tests.support.reports import cases, everything, saved, worker

pytestmark = pytest.mark.both

SAMPLE = Path(__file__).parent.parent / "samples" / "epoch_report_v1.parquet"


@pytest.mark.parametrize("name", cases())
def test_saving_changes_no_report_and_no_merge(name, tmp_path):
    reports = cases()[name]
    paths = saved(tmp_path, reports)
    assert [everything(EpochReport.load(path)) for path in paths] == [everything(each) for each in reports]
    EpochReport.merge(paths).save(tmp_path / "merged.parquet")
    assert everything(EpochReport.load(tmp_path / "merged.parquet")) == everything(EpochReport.merge(reports))


def test_the_stored_sample_still_opens():
    report = EpochReport.load(SAMPLE)
    assert [(e.number, e.samples, e.duplicates, e.missing, e.unexpected) for e in report.epochs] == [
        (None, [(3, "d")], {}, [], []),
        (0, [(3, "d"), (1, "b"), (0, "a"), (2, "c")], {}, [], []),
        (1, [(0, "a"), (0, "a"), (9, "é")], {(0, "a"): 2}, [(1, "b"), (2, "c"), (3, "d")], [(9, "é")]),
    ]


def test_the_stored_sample_merges_with_a_new_report():
    expected = [(0, "a"), (1, "b"), (2, "c"), (3, "d")]
    new = worker(expected, [], expected[1:], key=["id", "name"])
    epochs = [epoch for epoch in EpochReport.merge([SAMPLE, new]).epochs if epoch.number is not None]
    assert [(e.duplicates, e.missing, e.unexpected) for e in epochs] == [
        ({}, [], []),
        ({(0, "a"): 2}, [], [(9, "é")]),
    ]


def test_one_workers_peek_does_not_misalign_the_merge():
    def watched(deals, peeks):
        validator = EpochValidator("id", range(4))
        for _ in range(peeks):
            next(iter(validator.watch([{"id": key} for key in deals[0]])))
        for deal in deals:
            list(validator.watch([{"id": key} for key in deal]))
        return validator.report()

    merged = EpochReport.merge([watched([[0, 1], [1, 2]], peeks=1), watched([[2, 3], [3, 0]], peeks=0)])
    assert [(e.number, e.samples) for e in merged.epochs] == [
        (0, [0, 1, 2, 3]),
        (1, [1, 2, 3, 0]),
        (None, [0]),
    ]
    assert merged.ok


@pytest.mark.parametrize("expected", [range(4), None])
def test_overlapping_shards(expected):
    merged = EpochReport.merge([worker(expected, [0, 1, 2]), worker(expected, [2, 3])])
    assert merged.epochs[0].duplicates == {2: 2}
    with pytest.raises(AssertionError, match="overlapping shards"):
        merged.assert_exact()


def test_merges_can_be_merged_and_allowances_add_up():
    parts = [worker(range(9), [3 * i, 3 * i + 1], allow_missing=1) for i in range(3)]
    assert not EpochReport.merge(parts[:2]).ok
    nested = EpochReport.merge([EpochReport.merge(parts[:2]), parts[2]])
    assert (nested.ok, nested.epochs[0].missing) == (True, [2, 5, 8])


def test_an_epoch_that_some_worker_did_not_finish_is_incomplete():
    merged = EpochReport.merge([worker(range(4), [0, 1], [1, 0]), worker(range(4), [2, 3])])
    assert [(epoch.complete, epoch.missing) for epoch in merged.epochs] == [(True, []), (False, [])]
    assert "Not every worker finished epoch 1" in str(merged)
    assert not EpochReport.merge([worker(range(4), [0, 1]), worker(range(4))]).ok


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (lambda: worker(range(5), [0]), "expect 4 and 5 samples"),
        (lambda: worker(range(1, 5), [1]), "expect different keys"),
        (lambda: worker(None, [1]), "only one was told"),
        (lambda: worker(range(4), [1], key="row"), "key fields"),
    ],
)
def test_reports_of_different_datasets_are_refused(other, difference):
    with pytest.raises(ValueError, match=f"different datasets.*{difference}"):
        EpochReport.merge([worker(range(4), [0]), other()])


def test_datasets_with_the_same_keys_are_told_apart_but_a_copy_is_not(tmp_path):
    one, copy, other = (
        write_ids(tmp_path / n, [4], x=lambda i, k=k: i * k) for n, k in zip("abc", (1, 1, 2), strict=True)
    )
    assert EpochReport.merge([worker(one, [0, 1]), worker(copy, [2, 3]), worker([3, 2, 1, 0], [])]).ok
    with pytest.raises(ValueError, match="files with different contents"):
        EpochReport.merge([worker(one, [0, 1]), worker(other, [2, 3])])


@pytest.mark.parametrize("reports", [[], "a.parquet", [3]])
def test_merge_needs_a_list_of_reports(reports):
    with pytest.raises(ValueError, match="takes a list of reports"):
        EpochReport.merge(reports)


def test_any_damage_is_named_or_harmless(tmp_path):
    whole, right, path = (
        SAMPLE.read_bytes(),
        everything(EpochReport.load(SAMPLE)),
        tmp_path / "damaged.parquet",
    )
    rng, refused = np.random.default_rng(0), 0
    for place in rng.integers(len(whole), size=300).tolist():
        flipped = whole[:place] + bytes([whole[place] ^ (1 << int(rng.integers(8)))]) + whole[place + 1 :]
        path.write_bytes(flipped if place % 10 else whole[:place])
        try:
            assert everything(EpochReport.load(path)) == right
        except ValueError as error:
            assert "damaged.parquet is damaged" in str(error)
            refused += 1
    assert refused > 50


def test_other_files_and_later_versions_are_refused(tmp_path):
    path = tmp_path / "report.parquet"
    with pytest.raises(FileNotFoundError, match="no report file"):
        EpochReport.load(path)
    pq.write_table(pa.table({"id": [1]}), path)
    with pytest.raises(ValueError, match="Parquet file of another kind"):
        EpochReport.load(path)
    text = json.dumps({"version": 3}).encode()
    name = "petastorm_repeat.epoch_report"
    pq.write_table(
        pa.table({"id": [1]}, metadata={name: text, f"{name}.sha256": hashlib.sha256(text).hexdigest()}), path
    )
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        EpochReport.load(path)


def test_a_failed_save_leaves_the_old_report(tmp_path, monkeypatch):
    path = tmp_path / "report.parquet"
    worker(range(2), [0, 1]).save(path)

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(pq.ParquetWriter, "write_table", full_disk)
    with pytest.raises(OSError, match="No space"):
        worker(range(2), [0]).save(path)
    assert EpochReport.load(path).ok
    assert list(tmp_path.iterdir()) == [path]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def marks(self, kind):
        """The points of the last plot's marks of this kind."""
        path = [attrs["d"] for _, attrs in self.tags if attrs.get("class", "").split()[:1] == [kind]][-1]
        return [(float(x), float(y)) for x, y in re.findall(r"M([\d.]+) ([\d.]+)", path)]


def test_the_page_plots_the_faults_and_keeps_keys_as_text(tmp_path):
    markup = '<img src="x">&amp;</td>'
    report = worker(["a", "b", "c", "d"], ["a", "b", "c", "d"], ["d", markup, "b", "d"])
    report.to_html(tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert markup in page.texts
    assert [tag for tag, _ in page.tags].count("figure") == 2
    for each in (page, Page(report._repr_html_())):
        assert [tag for tag, attrs in each.tags if tag == "script" or {"src", "href"} & attrs.keys()] == []
    (left, top), (_, lower), (right, _) = page.marks("sample")
    assert page.marks("repeated") == [(left, top), (right, top)] and lower > top
    assert [x > right for x, _ in page.marks("missing")] == [True, True]
    assert [y < top for _, y in page.marks("unexpected")] == [True]


def test_the_page_stays_small_and_says_what_it_left_out(tmp_path):
    worker(range(200_000), np.arange(200_000) // 2).to_html(tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert len(text) < 500_000
    assert "2,000 of 200,000 are listed" in text
