"""Filters with text, on folders that hold dates or numbers as text."""

import datetime
import re

import pyarrow.compute as pc
import pytest

from petastorm_repeat import make_reader
from tests.support.stores import write

DAYS, MONTHS = ["2026-12-01", "2026-12-02", "2026-12-10", "unknown"], ["01", "02", "10"]
TIMES = ["2026-12-01 06%3A00%3A00", "2026-12-01 18%3A00%3A00"]


def chosen(folder, texts, filters):
    for number, text in enumerate(texts):
        write(folder / f"k={text}" / "a.parquet", {"id": [number]})
    with make_reader(folder, filters=filters) as reader:
        return sorted(row.id for row in reader)


@pytest.mark.parametrize(
    ("texts", "operator", "value"),
    [
        *((DAYS, "<", text) for text in ("20261203", "2026/12/03", "12-03-2026", "2026-12-3", "Dec 3")),
        (DAYS, ">=", "2026-12-02 00:00:00"),
        (DAYS, "!=", "20261202"),
        (DAYS, "not in", ["2026-12-01", "2026-12-2"]),
        (DAYS, "=", "2026-12"),
        (TIMES, "<", "2026-12-01T12:00:00"),
        (["2026-9-30", "2026-10-1"], "<", "2026-10-1"),
        (["30-11-2026", "01-12-2026"], "<", "01-12-2026"),
        (MONTHS, "<", "9"),
        (MONTHS, "!=", "1"),
        (["true", "false"], "!=", "True"),
        (["0.5", "10.5"], "<", "9.5"),
    ],
)
def test_text_of_another_form_is_refused_and_the_folders_form_is_shown(tmp_path, texts, operator, value):
    forms = "|".join(re.escape(text.replace("%3A", ":")) for text in texts)
    with pytest.raises(ValueError, match=f"partition 'k', which is text such as '({forms})'"):
        chosen(tmp_path, texts, [("k", operator, value)])


def test_so_it_is_in_an_expression(tmp_path):
    with pytest.raises(ValueError, match="such as '2026-12-01'"):
        chosen(tmp_path, DAYS, ~(pc.field("k") >= "20261203"))


@pytest.mark.parametrize(
    ("texts", "operator", "value", "ids"),
    [
        (DAYS, "<", "2026-12-03", [0, 1]),
        (DAYS, "<", "2027", [0, 1, 2]),
        (DAYS, ">=", "2026-12", [0, 1, 2, 3]),
        (DAYS, "in", ["2026-12-02", "2026-12-25", "unknown"], [1, 3]),
        (DAYS[:3], "<", datetime.date(2026, 12, 3), [0, 1]),
        (TIMES, "<", "2026-12-01 12", [0]),
        (["30-11-2026", "01-12-2026"], "!=", "01-12-2026", [0]),
        (MONTHS, "<", "09", [0, 1]),
        (["true", "false"], "!=", "true", [1]),
        (["007", "7"], "=", "7", [1]),
        (["a10", "a9"], "<", "a9", [0]),
    ],
)
def test_text_that_means_what_it_says_is_compared(tmp_path, texts, operator, value, ids):
    assert chosen(tmp_path, texts, [("k", operator, value)]) == ids
