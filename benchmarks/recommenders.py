"""Stacks, offsets and groups, on files that Spark wrote."""

from benchmarks.measuring import medians, ratio, show
from benchmarks.spark import LONG_SECONDS, against_floor, loader, whole
from benchmarks.workloads import FLOATS, LISTS, QUERY_ROWS, WORKLOADS

CLICKS, DENSE = "spark clicks", FLOATS[:13]
OFFSETS = {"stack_fields": {"dense": DENSE}, "ragged_fields": [*LISTS], "ragged_format": "offsets"}


def measure(settings):
    return {
        case.__name__: case(settings) for case in (offsets, matrices, groups) if settings.wants(case.__name__)
    }


def compared(settings, title, cases):
    _, rows = whole(settings, CLICKS)
    results = medians(settings, {label: (case, rows) for label, case in cases.items()}, LONG_SECONDS)
    first = next(iter(results.values()))
    lines = [(label, f"{r['speed']:,.0f}", ratio(r, first)) for label, r in results.items()]
    show(title, ("case", "rows/s", "of the first"), lines)
    return results


def offsets(settings):
    folder, _ = whole(settings, CLICKS)
    by_hand = {"contender": "by_hand", "url": folder.as_uri(), "name": CLICKS}
    columns, stacks = ["id", *DENSE, *LISTS], {"dense": DENSE, "sparse": [*LISTS]}
    cases = {
        "pyarrow by hand, on one thread": by_hand | {"floats": DENSE, "lists": [*LISTS]},
        "offsets": loader(folder, CLICKS, schema_fields=columns, **OFFSETS),
        "the lists stacked too": loader(folder, CLICKS, schema_fields=columns, stack_fields=stacks),
    }
    return compared(settings, "13 stacked floats and four lists", cases)


def matrices(settings):
    stacks = {"first": FLOATS[:20], "second": FLOATS[20:]}
    return against_floor(settings, "Spark's table as two matrices", "spark table", {}, stack_fields=stacks)


def groups(settings):
    folder, _ = whole(settings, CLICKS)
    grouped = {"group_by": "query", "batch_size": WORKLOADS[CLICKS].batch // QUERY_ROWS}
    cases = {
        "rows": loader(folder, CLICKS, **OFFSETS),
        "groups": loader(folder, CLICKS, **grouped, **OFFSETS),
    }
    return compared(settings, f"groups of {QUERY_ROWS} rows that are stored together", cases)
