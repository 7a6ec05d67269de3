"""Rows per second against other loaders and against decoding alone."""

from benchmarks.measuring import OURS, medians, megabytes, show
from benchmarks.workloads import WORKLOADS, made

# Loaders that move a table row by row would take minutes, so they read this share of the rows.
SLOW_SHARE = 0.1


def measure(settings):
    results = {}
    for title, name, contenders in comparisons():
        cases = {}
        for label, (arguments, share) in contenders.items():
            rows = settings.rows(WORKLOADS[name].rows * share)
            cases[label] = (
                {"url": made(settings.data, name, rows).as_uri(), "name": name, **arguments},
                rows,
            )
        found = results[title] = medians(settings, cases)
        lines = [
            (
                label,
                f"{r['rows']:,.0f}",
                f"{r['speed']:,.0f}",
                f"{found[OURS]['speed'] / r['speed']:.2f}x",
                megabytes(r),
            )
            for label, r in found.items()
        ]
        show(title, ("contender", "rows", "rows/s", "ours / theirs", "peak MB"), lines)
    return results


def comparisons():
    def ours(**arguments):
        return {"contender": "pipeline", "package": OURS, **arguments}, 1

    def petastorm(share, **arguments):
        return {"contender": "pipeline", "package": "petastorm", **arguments}, share

    references = {"TFRecord": ({"contender": "tfrecord"}, 1), "floor": ({"contender": "floor"}, 1)}
    on_the_table = {
        "Petastorm": petastorm(SLOW_SHARE),
        "Petastorm, tuned": petastorm(1, chain="tuned"),
        "Hugging Face datasets": ({"contender": "hugging_face"}, SLOW_SHARE),
        "Grain": ({"contender": "grain"}, SLOW_SHARE),
    }
    yield "table", "table", {OURS: ours(), **on_the_table, **references}
    yield "arrays", "arrays", {OURS: ours(), "Petastorm": petastorm(SLOW_SHARE * 2), **references}
    yield "sparse arrays", "sparse arrays", {OURS: ours(), "floor": references["floor"]}
    yield "jpeg", "jpeg", {OURS: ours(), "Petastorm": petastorm(1), **references}
    name = "strings and lists"
    yield name, name, {OURS: ours(), "Petastorm": petastorm(SLOW_SHARE * 2), "floor": references["floor"]}
    plain = ours(chain="map", dataset_options={"fuse": False})
    mapped = {
        OURS: ours(chain="map"),
        "fuse=False": plain,
        "Petastorm": petastorm(SLOW_SHARE * 2, chain="map"),
    }
    yield "arrays, map(f).shuffle().batch()", "arrays", mapped
    looped = {OURS: ours(contender="rows"), "Petastorm": petastorm(SLOW_SHARE * 2, contender="rows")}
    yield "arrays, for row in reader", "arrays", looped


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.9), layout="constrained")
    for axes, title in zip(figure.subplots(1, 3), ("table", "arrays", "jpeg"), strict=True):
        speeds = sorted((result["speed"], label) for label, result in results[title].items())
        colours = [{OURS: "#1f6feb", "floor": "#d0d7de"}.get(label, "#8c959f") for _, label in speeds]
        bars = axes.barh([label for _, label in speeds], [speed for speed, _ in speeds], color=colours)
        axes.bar_label(bars, [f"{speed:,.0f}" for speed, _ in speeds], padding=3)
        axes.set(title=f"{title}: rows per second", xticks=[], xlim=(0, speeds[-1][0] * 1.4))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=90)
