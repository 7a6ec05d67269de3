"""make_parquet_loader's defaults on files that Spark wrote, and on other shapes that are hard for it."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.measuring import medians, ratio, show
from benchmarks.scaling import ours
from benchmarks.workloads import LISTS, WORKLOADS, made, parts

ONE_GROUP_ROWS = 650_000  # of the table: 110 MB
FIRST_ROWS = 4_000_000  # Enough to fill every queue.
LONG_SECONDS = 30


def measure(settings):
    return {case.__name__: case(settings) for case in CASES if settings.wants(case.__name__)}


def whole(settings, name):
    rows = settings.rows(WORKLOADS[name].rows)
    return made(settings.data, name, rows), rows


def loader(folder, name, **options):
    return ours(folder, name, contender="loader", **options)


def against_floor(settings, title, name, floor, **options):
    folder, rows = whole(settings, name)
    cases = {
        "floor": ({"contender": "floor", "url": folder.as_uri(), "name": name, **floor}, rows),
        "make_parquet_loader": (loader(folder, name, **options), rows),
    }
    results = medians(settings, cases, LONG_SECONDS)
    lines = [(k, f"{r['speed']:,.0f}", ratio(r, results["floor"])) for k, r in results.items()]
    show(title, ("case", "rows/s", "of the floor"), lines)
    return results


def speed(settings):
    return against_floor(settings, "Spark's table", "spark table", {})


def lists(settings):
    columns = ["id", *LISTS]
    title, floor = "four lists; the floor has one thread", {"columns": columns, "threads": 1}
    return against_floor(settings, title, "spark lists", floor, schema_fields=columns, ragged_fields=[*LISTS])


def watched(settings, title, cases):
    """One run of each."""
    results = medians(
        replace(settings, repeats=1), {k: (a | {"watch": True}, *rows) for k, (a, *rows) in cases.items()}
    )
    lines = [
        (
            label,
            f"{r['rows']:,.0f}",
            *(f"{r[key] / 1e6:,.0f}" for key in ("added", "written", "read")),
            f"{r['files']:.0f}",
            f"{r['cpu']:.1f}",
            *(f"{r[key] / r['cpu']:.1%}" for key in ("pump", "consumer", "worker")),
        )
        for label, r in results.items()
    ]
    sizes, shares = ("MB added", "MB written", "MB read"), ("ordering", "consumer", "workers")
    show(title, ("case", "rows", *sizes, "open files", "CPU s", *shares), lines)
    return results


def link(folder, copies, into):
    """Folders of hard links, which take no room."""
    for number in range(copies):
        Path(into, str(number)).mkdir()
        for part in parts(folder):
            os.link(part, Path(into, str(number), part.name))
    return {str(number): Path(into, str(number)).as_uri() for number in range(copies)}


def memory(settings):
    folder, rows = whole(settings, "spark table")
    with tempfile.TemporaryDirectory(dir=settings.data) as links:
        link(folder, 10, links)
        many = loader(Path(links), "spark table", first_rows=settings.rows(FIRST_ROWS))
        cases = {"one epoch": (loader(folder, "spark table"), rows), "10 times the files": (many,)}
        return watched(settings, "Spark's table; memory_limit is 2,147 MB", cases)


def one_group(settings):
    rows = settings.rows(ONE_GROUP_ROWS)
    folder = made(settings.data, "table", rows, rows)
    results = watched(settings, "a file of one row group", {"one epoch": (loader(folder, "table"), rows)})
    times = results["one epoch"]["read"] / parts(folder)[0].stat().st_size
    print(f"It read {times:.2f} times the file's bytes.")
    return results | {"times": times}


def mixture(settings):
    folder = made(settings.data, "table", settings.rows(ONE_GROUP_ROWS), settings.rows(ONE_GROUP_ROWS))
    with tempfile.TemporaryDirectory(dir=settings.data) as links:
        sources = link(folder, 50, links)
        options = {"url": sources, "weights": dict.fromkeys(sources, 1)}
        case = loader(folder, "table", first_rows=settings.rows(FIRST_ROWS), **options)
        return watched(settings, "a mixture; memory_limit is 2,147 MB", {"50 sources": (case,)})


def first_batch(settings):
    wide = settings.rows(WORKLOADS["wide"].group_rows)
    folders = {
        "1,000 columns in three groups": made(settings.data, "wide", 3 * wide, wide),
        "20,000 groups of one row": whole(settings, "tiny groups")[0],
    }
    results = medians(settings, {k: (loader(f, "table", first_rows=1),) for k, f in folders.items()})
    show("the first batch", ("case", "seconds"), [(k, f"{r['seconds']:.2f}") for k, r in results.items()])
    return results


def threads(settings):
    tokens = {"schema_fields": ["id", "tokens"], "first_rows": settings.rows(1_000_000)}
    cases = {
        "table": ("table", {"batch_size": 8192}),
        "Spark's table": ("spark table", {"batch_size": 8192, "first_rows": settings.rows(3 * FIRST_ROWS)}),
        "token lists": ("spark lists", {"ragged_fields": ["tokens"], **tokens}),
        "padded lists": ("spark lists", {"pad_value": 0, **tokens}),
        "jpeg": ("jpeg", {}),
    }
    runs = {k: (loader(whole(settings, name)[0], name, **options),) for k, (name, options) in cases.items()}
    return watched(settings, "CPU time by thread; tables in batches of 8,192", runs)


CASES = (speed, memory, lists, one_group, mixture, first_batch, threads)
