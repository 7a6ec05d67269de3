"""Rows per second against other loaders and against decoding alone."""

from benchmarks.measuring import OURS, medians, megabytes, ratio, show
from benchmarks.workloads import WORKLOADS, made

# Loaders that move a table row by row would take minutes, so they read this share of the rows.
SLOW_SHARE = 0.1
EPOCHS = 5


def ours(**arguments):
    return {"contender": "pipeline", "package": OURS, **arguments}, 1


def other(contender, share=1, **arguments):
    return {"contender": contender, **arguments}, share


def petastorm(share, **arguments):
    return {"contender": "pipeline", "package": "petastorm", **arguments}, share


def against_others(settings):
    references = {"TFRecord": other("tfrecord"), "floor": other("floor")}
    on_the_table = {
        "Petastorm": petastorm(SLOW_SHARE),
        "Petastorm, tuned": petastorm(1, chain="tuned"),
        "Hugging Face datasets": other("hugging_face", SLOW_SHARE),
        "Grain": other("grain", SLOW_SHARE),
    }
    slow, floor = petastorm(SLOW_SHARE * 2), other("floor")
    comparisons = {
        "table": ("table", {OURS: ours(), **on_the_table, **references}),
        "arrays": ("arrays", {OURS: ours(), "Petastorm": slow, **references}),
        "sparse arrays": ("sparse arrays", {OURS: ours(), **references}),
        "jpeg": ("jpeg", {OURS: ours(), "Petastorm": petastorm(1), **references}),
        "strings and lists": ("strings and lists", {OURS: ours(), "Petastorm": slow, "floor": floor}),
        "arrays, for row in reader": (
            "arrays",
            {OURS: ours(contender="rows"), "Petastorm": petastorm(SLOW_SHARE * 2, contender="rows")},
        ),
    }
    return {title: compare(settings, title, *each) for title, each in comparisons.items()}


def over_epochs(settings):
    contenders = {
        "floor": other("floor", num_epochs=EPOCHS),
        "unbatch().shuffle().batch()": ours(num_epochs=EPOCHS),
        **{
            f"the reader's shuffle, {framework}": ours(
                contender="batches", framework=framework, num_epochs=EPOCHS
            )
            for framework in ("TensorFlow", "NumPy", "torch")
        },
    }
    return compare(settings, f"the table, {EPOCHS} epochs", "table", contenders)


def row_functions(settings):
    contenders = {
        "map after batch": ours(chain="map last"),
        "map first, vectorize=True": ours(chain="map", dataset_options={"vectorize": True}),
        "map first": ours(chain="map"),
    }
    return compare(settings, "arrays, with a cast and a one-hot", "arrays", contenders)


def in_pytorch(settings):
    def contenders(share):
        return {
            OURS: ours(contender="loader"),
            "Hugging Face datasets": other("hugging_face_loader", share),
            "MosaicML Streaming": other("mosaic_loader", share),
            "Lance": other("lance_loader", share),
            "floor": other("floor"),
        }

    shares = {"table": SLOW_SHARE, "jpeg": 1}
    return {name: compare(settings, f"{name}, PyTorch", name, contenders(shares[name])) for name in shares}


def compare(settings, title, name, contenders):
    """Each with the first."""
    cases = {}
    for label, (arguments, share) in contenders.items():
        if label in settings.without:
            continue
        rows = settings.rows(WORKLOADS[name].rows * share)
        url = made(settings.data, name, rows).as_uri()
        cases[label] = {"url": url, "name": name, **arguments}, rows, arguments.get("num_epochs", 1)
    found = medians(settings, cases)
    label, first = next(iter(found.items()))
    lines = [
        (k, f"{r['speed']:,.0f}", ratio(first, r) if label == OURS else ratio(r, first), megabytes(r))
        for k, r in found.items()
    ]
    show(
        title, ("contender", "rows/s", "ours / theirs" if label == OURS else f"of {label}", "peak MB"), lines
    )
    return found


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
