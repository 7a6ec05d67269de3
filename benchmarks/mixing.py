"""Whether label_mixing ranks pipelines as a small model's accuracy does. Nothing here is timed."""

import tempfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measuring import show
from petastorm_repeat import EpochValidator, make_batch_reader

ROWS, ROW_GROUPS, BATCH, FEATURES, HIDDEN, TEST_ROWS = 200_000, 20, 128, 32, 64, 10_000
# The number of labels, the distance between their centres, and into how many sorted stretches the rows fall.
LAYOUTS = {
    "10 labels, sorted": (10, 0.4, 1),
    "10 labels, sorted in 4 files": (10, 0.4, 4),
    "100 labels, sorted": (100, 0.6, 1),
    "10 labels, random order": (10, 0.4, None),
}
# The share of the rows that is held, and the virtual shards.
SHUFFLES = {
    "row groups only": (0, None),
    "window of 10%": (0.1, None),
    "window of 25%": (0.25, None),
    "window of 50%": (0.5, None),
    "4 virtual shards, 10%": (0.1, 4),
    "8 virtual shards, 10%": (0.1, 8),
    "32 virtual shards, 10%": (0.1, 32),
    "128 virtual shards, 10%": (0.1, 128),
    "full shuffle": (1, None),
}


def make_data(rows, classes, distance, stretches):
    """Each label is a Gaussian cloud. The last rows are held out."""
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=rows + TEST_ROWS)
    for stretch in np.array_split(labels[:rows], stretches) if stretches else ():
        stretch.sort()
    centres = distance * random.standard_normal((classes, FEATURES))
    return (centres[labels] + random.standard_normal((len(labels), FEATURES))).astype(np.float32), labels


def accuracy(batches, features, labels):
    """Of a network with one hidden layer, after one epoch of SGD with momentum."""
    random = np.random.default_rng(0)
    shapes = [(FEATURES, HIDDEN), (HIDDEN, labels.max() + 1)]
    weights = [random.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]
    speeds = [np.zeros_like(each) for each in weights]
    for batch in batches:
        inputs = features[batch.id]
        hidden = np.maximum(inputs @ weights[0], 0)
        logits = hidden @ weights[1]
        errors = np.exp(logits - logits.max(axis=1, keepdims=True))
        errors /= errors.sum(axis=1, keepdims=True)
        errors[np.arange(len(inputs)), batch.label] -= 1
        gradients = inputs.T @ (errors @ weights[1].T * (hidden > 0)), hidden.T @ errors
        for weight, speed, gradient in zip(weights, speeds, gradients, strict=True):
            speed[:] = 0.9 * speed + gradient / BATCH
            weight -= 0.03 * speed
    guesses = (np.maximum(features[-TEST_ROWS:] @ weights[0], 0) @ weights[1]).argmax(axis=1)
    return float(np.mean(guesses == labels[-TEST_ROWS:]))


def train(folder, features, labels, seed, held, virtual_shards):
    options = {"seed": seed, "shuffle_buffer_size": held, "virtual_shards": virtual_shards}
    with make_batch_reader(folder, batch_size=BATCH, **options) as reader:
        validator = EpochValidator("id", reader, label="label")
        found = accuracy(validator.watch(reader), features, labels)
    validator.assert_exact()
    (epoch,) = validator.report().epochs
    return {"accuracy": found, "label_mixing": epoch.label_mixing, "mixing": epoch.mixing}


def measure(settings):
    rows, results = max(settings.rows(ROWS), 20 * BATCH), []
    for layout, shape in LAYOUTS.items():
        features, labels = make_data(rows, *shape)
        with tempfile.TemporaryDirectory() as folder:
            table = pa.table({"id": np.arange(rows), "label": labels[:rows]})
            pq.write_table(table, f"{folder}/data.parquet", row_group_size=rows // ROW_GROUPS)
            for shuffle, (share, virtual_shards) in SHUFFLES.items():
                runs = [
                    train(folder, features, labels, seed, int(share * rows), virtual_shards)
                    for seed in range(settings.repeats)
                ]
                results.append({"layout": layout, "shuffle": shuffle, **pd.DataFrame(runs).mean()})
    grid = pd.DataFrame(results)
    full = grid[grid.shuffle == "full shuffle"].set_index("layout").accuracy
    grid["kept"] = grid.accuracy / grid.layout.map(full)
    scores = grid[["label_mixing", "mixing"]]
    harmed = grid.kept < 0.99  # The others differ only by chance.
    correlations = {
        "linear": scores.corrwith(grid.kept).to_dict(),
        "of ranks": scores.rank().corrwith(grid.kept.rank()).to_dict(),
        "of ranks, where accuracy is lost": scores[harmed]
        .rank()
        .corrwith(grid.kept[harmed].rank())
        .to_dict(),
    }
    cells = [[*row[:2], *(f"{value:.3f}" for value in row[2:])] for row in grid.to_numpy()]
    show("Accuracy after one epoch", grid.columns, cells)
    cells = [[name, *(f"{value:.2f}" for value in each.values())] for name, each in correlations.items()]
    show("Correlation with the share of accuracy kept", ["", *scores.columns], cells)
    return {"grid": grid.to_dict("records"), "correlations": correlations}


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, grid = figure.subplots(), pd.DataFrame(results["grid"])
    for (layout, points), marker in zip(grid.groupby("layout", sort=False), "os^x", strict=True):
        axes.scatter(points.label_mixing, 100 * points.kept, marker=marker, label=layout, alpha=0.8)
    named = grid[grid.layout == next(iter(LAYOUTS))].set_index("shuffle")
    for shuffle in ("window of 10%", "window of 50%", "32 virtual shards, 10%"):
        place = named.label_mixing[shuffle], 100 * named.kept[shuffle]
        shift, side = ((0, -62), "right") if place[0] > 0.8 else ((-8, 38), "center")
        line = {"arrowstyle": "-", "color": "gray"}
        axes.annotate(shuffle, place, shift, textcoords="offset points", ha=side, arrowprops=line)
    axes.set(xlabel="label_mixing", ylabel="accuracy, in % of a full shuffle's", ylim=(0, 105))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
