"""Packs of tokens, against the decode floor and Hugging Face's `datasets`."""

from dataclasses import replace

from benchmarks.measuring import medians, ratio, show
from benchmarks.spark import whole

FIRST_TOKENS = 100_000_000
METHODS = {"split": {}, "best_fit": {"method": "best_fit", "length_field": "length"}}


def measure(settings):
    return {case.__name__: case(settings) for case in (speed, planning) if settings.wants(case.__name__)}


def speed(settings):
    url = str(whole(settings, "documents")[0])
    cases = {"floor": {"contender": "token_floor"}}
    cases |= {label: {"contender": "packs", **options} for label, options in METHODS.items()}
    cases["datasets"] = {"contender": "hugging_face_packs", "first_tokens": settings.rows(FIRST_TOKENS)}
    results = medians(settings, {label: ({**case, "url": url},) for label, case in cases.items()})
    if len(counts := {results[label]["rows"] for label in ("floor", *METHODS)}) > 1:
        raise RuntimeError(f"The packs do not hold all tokens: {counts}")
    lines = [
        (
            label,
            f"{r['speed']:,.0f}",
            *(ratio(r, results[other]) for other in ("floor", "datasets")),
            f"{r['padding']:.4%}" if "padding" in r else "",
            f"{r['added'] / 1e6:,.0f}",
        )
        for label, r in results.items()
    ]
    show(
        f"{counts.pop():,.0f} tokens",
        ("case", "tokens/s", "of the floor", "of datasets", "padding", "MB added"),
        lines,
    )
    return results


def planning(settings):
    folder, rows = whole(settings, "short documents")
    cases = {
        k: ({"contender": "plan_packs", "url": str(folder), **options},) for k, options in METHODS.items()
    }
    results = medians(replace(settings, repeats=1), cases)
    lines = [
        (k, f"{r['rows']:,.0f}", f"{r['seconds']:.1f}", f"{r['added'] / 1e6:,.0f}")
        for k, r in results.items()
    ]
    show(f"planning {rows:,} documents", ("method", "packs", "seconds", "MB added"), lines)
    return results
