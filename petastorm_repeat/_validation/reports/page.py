"""A report as one HTML page that needs no script, no network and no plotting library."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

import numpy as np

from petastorm_repeat._validation.judging.outcome import Outcome
from petastorm_repeat._validation.judging.tally import plotted_positions
from petastorm_repeat._validation.log import Log
from petastorm_repeat._validation.reports import diagnosis, table

_MOST_PLOTS, _MOST_MARKS, _MOST_KEYS = 48, 400, 2000
# The plot's frame within its 300 by 280 picture. Samples that have one position only go in a strip beside it.
_LEFT, _TOP, _WIDTH, _HEIGHT, _STRIP = 46, 18, 232, 226, 10

_LOADS_NOTHING = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 1000px;
  margin: 24px auto; padding: 0 16px; }
h1 { font-size: 22px; } h2 { font-size: 17px; margin-top: 28px; }
p { overflow-wrap: anywhere; margin: 6px 0; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 12px 0; }
th, td { padding: 3px 12px; text-align: right; border-bottom: 1px solid #dde2e8; }
.keys td:nth-child(2), .keys th:nth-child(2) { text-align: left; }
.keys td:nth-child(2) { font-family: monospace; white-space: pre-wrap;
  overflow-wrap: anywhere; min-width: 6em; }
.wrong { color: #b3261e; } .exact { color: #176b3a; }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(280px, 1fr)); gap: 16px; }
figure { margin: 0; } figcaption { text-align: center; font-weight: 600; }
svg text { font-size: 10px; fill: #4a5565; }
.legend svg { width: 14px; height: 14px; vertical-align: -2px; margin: 0 3px 0 12px; }
path, rect { fill: none; stroke-linecap: round; } rect { stroke: #b9c1cc; }
.sample { stroke: #3d74b8; stroke-width: 2.2; opacity: .65; } .sample.few { stroke-width: 5; }
.repeated { stroke: #c62f1f; } .missing { stroke: #a86400; } .unexpected { stroke: #7b3fb5; }
"""
# Each kind has a shape of its own, so that colour is not the only sign.
_SHAPES = {
    "sample": "h0",
    "repeated": "m-2.5 -2.5l5 5m0 -5l-5 5",
    "missing": "m-4 0h8",
    "unexpected": "m0 -3.5l3 6h-6z",
}


def as_fragment(log: Log, epochs: Sequence[Outcome]) -> str:
    """The table and the diagnosis, for notebooks."""
    lines = "".join(f"<p>{escape(line)}</p>" for line in diagnosis.explanation(log, epochs))
    return f"<div>{_summary(epochs)}{lines}</div>"


def as_page(log: Log, epochs: Sequence[Outcome]) -> str:
    verdict, *lines = diagnosis.explanation(log, epochs)
    parts = [
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_LOADS_NOTHING}">',
        f"<title>Epoch report</title><style>{_STYLE}</style></head><body>",
        f'<h1 class="{"exact" if diagnosis.is_exact(epochs) else "wrong"}">{escape(verdict)}</h1>',
        *(f"<p>{escape(line)}</p>" for line in lines),
        _summary(epochs),
        _plots(log, epochs),
        _faulty_keys(epochs),
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _table(headings: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]], kind: str) -> str:
    head = "".join(f'<th scope="col">{heading}</th>' for heading in headings)
    body = "\n".join(
        f'<tr class="{style}">{"".join(f"<td>{escape(cell)}</td>" for cell in row)}</tr>'
        for style, row in rows
    )
    content = f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody>"
    return f'<div class="scroll"><table class="{kind}">{content}</table></div>'


def _summary(epochs: Sequence[Outcome]) -> str:
    styles = ("" if epoch.ok else "wrong" for epoch in epochs)
    return _table(table.headings(epochs), zip(styles, table.rows(epochs), strict=True), "epochs")


def _plots(log: Log, epochs: Sequence[Outcome]) -> str:
    if not epochs or log.keep == "digest":
        return ""
    by_interest = sorted(range(len(epochs)), key=lambda i: (epochs[i].ok, not epochs[i].complete))
    shown = [epochs[i] for i in sorted(by_interest[:_MOST_PLOTS])]
    side = "storage position" if log.expected else "position in the first epoch"
    legend = "".join(
        f'<svg viewBox="0 0 14 14"><path class="{kind} few" d="M7 7{shape}"/></svg>{kind}'
        for kind, shape in _SHAPES.items()
    )
    left_out = f" {len(shown)} of {len(epochs):,} passes are plotted." if len(shown) < len(epochs) else ""
    workers = " The workers follow one another from left to right." if len(log.workers) > 1 else ""
    return (
        "<h2>Where each sample came from</h2><p>Storage order is a diagonal, and a full shuffle an even "
        f"cloud. A long epoch shows a sample of its points and faults.{workers}{left_out}</p>"
        f'<p class="legend">{legend}</p>'
        f'<div class="plots">{"".join(_plot(epoch, side) for epoch in shown)}</div>'
    )


def _plot(epoch: Outcome, side: str) -> str:
    tally, repeated = epoch.tally, epoch.repeated
    last_delivered = max(epoch.count, epoch.expected_count or 0, 1) - 1
    positions = np.concatenate([tally.stored_at, tally.faults.column("stored_at").to_numpy()])
    last_stored = max(tally.wanted - 1, int(positions.max(initial=0)))

    def marks(kind: str, delivered_at: np.ndarray, stored_at: np.ndarray, style: str = "") -> str:
        xs = np.where(delivered_at < 0, _WIDTH + _STRIP, delivered_at / max(last_delivered, 1) * _WIDTH)
        ys = np.where(stored_at < 0, -_STRIP, (1 - stored_at / max(last_stored, 1)) * _HEIGHT)
        points = list(zip(xs + _LEFT, ys + _TOP, strict=True))
        if kind != "sample":
            points = points[:: len(points) // _MOST_MARKS + 1]
        path = "".join(f"M{x:.1f} {y:.1f}{_SHAPES[kind]}" for x, y in points)
        return f'<path class="{kind}{style}" d="{path}"/>' if path else ""

    both_times = np.concatenate([repeated.column("first_at"), repeated.column("last_at")])
    lost_at, strangers_at = epoch.missing.column("stored_at"), epoch.unexpected.column("first_at")
    plotted = np.isin(tally.delivered_at, plotted_positions(epoch.count))
    bottom, right = _TOP + _HEIGHT, _LEFT + _WIDTH
    title = f"{epoch.name}: {table.cells(epoch)['result'].lower()}"
    return (
        f'<figure><figcaption class="{"" if epoch.ok else "wrong"}">{title}</figcaption>'
        f'<svg viewBox="0 0 300 280" role="img" aria-label="{title}; {side} against delivery position">'
        f'<rect x="{_LEFT - 3}" y="{_TOP - 3}" width="{_WIDTH + 6}" height="{_HEIGHT + 6}"/>'
        + marks("sample", tally.delivered_at[plotted], tally.stored_at[plotted], " few" * (epoch.count < 100))
        + marks("repeated", both_times, np.tile(repeated.column("stored_at"), 2))
        + marks("missing", np.full(len(lost_at), -1), lost_at)
        + marks("unexpected", strangers_at, np.full(len(strangers_at), -1))
        + f'<text x="{_LEFT}" y="{bottom + 16}" text-anchor="middle">0</text>'
        f'<text x="{right + 3}" y="{bottom + 16}" text-anchor="end">{_short(last_delivered)}</text>'
        f'<text x="{_LEFT + _WIDTH / 2}" y="{bottom + 20}" text-anchor="middle">delivery position</text>'
        f'<text x="{_LEFT - 7}" y="{bottom + 3}" text-anchor="end">0</text>'
        f'<text x="{_LEFT - 7}" y="{_TOP + 4}" text-anchor="end">{_short(last_stored)}</text>'
        f'<text transform="translate({_LEFT - 14} {_TOP + _HEIGHT / 2}) rotate(-90)" text-anchor="middle">'
        f"{side}</text></svg></figure>"
    )


def _short(number: int) -> str:
    return f"{number:,}" if number < 100_000 else f"{number / 1e6:,.1f}M"


def _faulty_keys(epochs: Sequence[Outcome]) -> str:
    found = [(epoch, kind, faults) for epoch in epochs for kind, faults in epoch.faults_by_kind.items()]
    if not found:
        return ""
    total = sum(len(faults.keys) for _, _, faults in found)
    share = total if total <= _MOST_KEYS else max(1, _MOST_KEYS // len(found))
    rows = [
        (
            "",
            (
                table.cells(epoch)["epoch"],
                key if isinstance(key, str) else repr(key),
                kind,
                f"{seen:,}",
                f"{wanted:,}",
            ),
        )
        for epoch, kind, faults in found
        for key, seen, wanted in zip(
            faults.keys[:share], faults.column("seen"), faults.column("wanted"), strict=False
        )
    ]
    left_out = f"<p>{len(rows):,} of {total:,} are listed; the saved report holds all.</p>" * (
        len(rows) < total
    )
    headings = ("epoch", "key", "fault", "times seen", "times expected")
    return f"<h2>Faulty keys</h2>{left_out}{_table(headings, rows, 'keys')}"
