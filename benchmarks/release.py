"""This checkout against an earlier commit, taking turns on the same files."""

import io
import subprocess
import sys
import tarfile

from benchmarks.measuring import OURS, ROOT, medians, megabytes, ratio, show
from benchmarks.workloads import WORKLOADS, made

EPOCHS, VIRTUAL = {"num_epochs": 5}, {"contender": "batches", "seed": 0, "virtual_shards": 32}
# The workload, the contender's options, and any other number of rows in all and in a group.
CASES = {
    "table": ("table", {}),
    "5 epochs, unbatch().shuffle().batch()": ("table", EPOCHS),
    **{
        f"5 epochs, the reader's shuffle, {each}": (
            "table",
            {"contender": "batches", "framework": each, **EPOCHS},
        )
        for each in ("TensorFlow", "NumPy", "torch")
    },
    "arrays": ("arrays", {}),
    "sparse arrays": ("sparse arrays", {}),
    "jpeg": ("jpeg", {}),
    "strings and lists": ("strings and lists", {}),
    "arrays, map(f).shuffle().batch()": ("arrays", {"chain": "map"}),
    "arrays, vectorize=True": ("arrays", {"chain": "map", "dataset_options": {"vectorize": True}}),
    "arrays, for row in reader": ("arrays", {"contender": "rows"}),
    "loader, table": ("table", {"contender": "loader"}),
    "loader, jpeg": ("jpeg", {"contender": "loader"}),
    "loader, photographs": ("photographs", {"contender": "loader", "decode_images": {"image": (224, 224)}}),
    "virtual shards, groups of 16 MB": ("table", VIRTUAL, 6_000_000, 100_000),
    "virtual shards, groups of 128 MB": ("table", VIRTUAL, 6_400_000, 800_000),
    "a mixture of three": ("table", {"contender": "mixture"}, 6_000_000, 100_000),
}


def measure(settings):
    earlier, results, lines = exported(settings), {}, []
    for title, (name, options, *sizes) in CASES.items():
        if not settings.wants(title):
            continue
        rows, *group_rows = map(settings.rows, sizes or [WORKLOADS[name].rows])
        url, epochs = made(settings.data, name, rows, *group_rows).as_uri(), options.get("num_epochs", 1)
        arguments = {"contender": "pipeline", "package": OURS, "url": url, "name": name, **options}
        cases = {
            "now": (arguments, rows, epochs),
            "then": ({**arguments, "source": str(earlier)}, rows, epochs),
        }
        results[title] = medians(settings, cases)
        now, then = results[title].values()
        speeds = f"{now['speed']:,.0f}", f"{then['speed']:,.0f}", ratio(now, then)
        lines.append((title, *speeds, megabytes(now), megabytes(then)))
    show(f"against {settings.against}", ("case", "rows/s", "then", "ratio", "peak MB", "then"), lines)
    return results


def run_earlier(settings, section):
    """The earlier commit's own section, which prints its tables."""
    print(f"At {settings.against}:", flush=True)
    options = [
        "--only",
        section,
        "--data",
        settings.data,
        "--repeats",
        settings.repeats,
        "--scale",
        settings.scale,
    ]
    subprocess.run(
        [sys.executable, "-m", "benchmarks", *map(str, options)], cwd=exported(settings), check=True
    )


def exported(settings):
    command = ["git", "archive", settings.against, OURS, "benchmarks", "tests"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    folder = settings.data / f"commit-{settings.against.replace('/', '-')}"
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder
