"""A report as a table, for terminals, and as plain data, for programs."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from petastorm_repeat._validation.judging.outcome import Faults, Outcome
from petastorm_repeat._validation.log import Log
from petastorm_repeat._validation.reports import advice, diagnosis

_EXAMPLE_KEYS = 100


def cells(epoch: Outcome) -> dict[str, str]:
    def score(mixing: float | None) -> str:
        return "-" if mixing is None else f"{mixing:.2f}"

    unnamed = "?" if epoch.has_too_many_faults else "-"
    knows_losses = epoch.complete and epoch.expected_count is not None and not epoch.has_too_many_faults
    passed = "exact" if epoch.faults_named else "counted"
    failed = "UNKNOWN" if epoch.may_overlap else "WRONG"
    return {
        "epoch": "-" if epoch.number is None else str(epoch.number),
        "rows": f"{epoch.count:,}",
        "repeated": f"{epoch.repeated.total:,}" if epoch.faults_named else unnamed,
        "missing": f"{epoch.lost:,}" if knows_losses else unnamed,
        "unexpected": f"{epoch.unexpected.total:,}" if epoch.faults_named else unnamed,
        "order": {None: "-", True: "same", False: "new"}[epoch.same_order],
        "mixing": score(epoch.mixing),
        "label mixing": score(epoch.label_mixing),
        "result": failed if not epoch.ok else passed if epoch.complete else "incomplete",
    }


def headings(epochs: Sequence[Outcome]) -> list[str]:
    labels = ["label mixing"] if advice.has_labels(epochs) else []
    return ["epoch", "rows", "repeated", "missing", "unexpected", "order", "mixing", *labels, "result"]


def rows(epochs: Sequence[Outcome]) -> list[list[str]]:
    shown = headings(epochs)
    return [[row[heading] for heading in shown] for row in map(cells, epochs)]


def as_text(log: Log, epochs: Sequence[Outcome]) -> str:
    table = Table(box=box.MARKDOWN)  # ASCII, so that any terminal or log file can hold it.
    for heading in headings(epochs):
        table.add_column(heading, justify="left" if heading in ("order", "result") else "right")
    for row in rows(epochs):
        table.add_row(*row)
    text = io.StringIO()
    Console(file=text, width=200, color_system=None, force_jupyter=False).print(table)
    lines = [line.rstrip() for line in text.getvalue().splitlines() if line.strip() and epochs]
    return "\n".join(lines + diagnosis.explanation(log, epochs))


def as_data(log: Log, epochs: Sequence[Outcome]) -> dict[str, Any]:
    return {
        "ok": diagnosis.is_exact(epochs),
        "key": list(log.key_names),
        "workers": len(log.workers),
        "allow_missing": log.allow_missing,
        "epochs": [
            {
                "number": epoch.number,
                "complete": epoch.complete,
                "ok": epoch.ok,
                "count": epoch.count,
                "expected_count": epoch.expected_count,
                "repeated": _faults(epoch.repeated, epoch.repeated.total),
                "missing": _faults(epoch.missing, epoch.lost),
                "unexpected": _faults(epoch.unexpected, epoch.unexpected.total),
                "bad_rows": _faults(epoch.bad, epoch.bad_count),
                "same_order": epoch.same_order,
                "mixing": epoch.mixing,
                "label_mixing": epoch.label_mixing,
                "faults_named": epoch.faults_named,
            }
            for epoch in epochs
        ],
        "causes": diagnosis.causes(log, epochs),
        "notes": diagnosis.notes(log, epochs),
        "poor_mixing": advice.poor_mixing(log, epochs),
    }


def _faults(found: Faults, count: int) -> dict[str, Any]:
    return {"count": count, "examples": [_as_json(key) for key in found.keys[:_EXAMPLE_KEYS]]}


def _as_json(key: Any) -> Any:
    if isinstance(key, tuple):
        return [_as_json(part) for part in key]
    return key.decode("utf-8", "backslashreplace") if isinstance(key, bytes) else key
