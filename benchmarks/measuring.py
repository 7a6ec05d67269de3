"""Runs contenders in processes of their own, checks what they delivered, and takes medians."""

import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Table

ROOT = Path(__file__).parent.parent
# These need older libraries than the others, so each has an environment of its own.
ENVIRONMENTS = {"petastorm": "legacy", "mosaic_loader": "streaming"}
OURS = "petastorm_repeat"
LONG_SECONDS = 8  # A run this long is steady enough not to be repeated.
ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_OFFLINE": "1",
}


@dataclass(frozen=True)
class Settings:
    data: Path
    repeats: int
    scale: float
    against: str  # a commit
    without: tuple[str, ...] = ()  # contenders
    cases: tuple[str, ...] = ()  # parts of their names

    def wants(self, case):
        return not self.cases or any(part in case for part in self.cases)

    def rows(self, full):
        return max(int(full * self.scale), 1)


def run_once(arguments, rows=None, epochs=1):
    own = ENVIRONMENTS.get(arguments.get("package") or arguments["contender"])
    python = ROOT / ".venv" / own / "bin" / "python" if own else sys.executable
    command = [python, "-m", "benchmarks.contenders", json.dumps(arguments)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{arguments} failed:\n{done.stderr[-3000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    if rows is not None and (result["rows"], result["id_sum"]) != (
        rows * epochs,
        rows * (rows - 1) // 2 * epochs,
    ):
        raise RuntimeError(f"{arguments} did not deliver its {rows} rows: {result}")
    return result


def medians(settings, cases, long_seconds=LONG_SECONDS):
    """`cases` maps a label to the arguments of `run_once`. They take turns, so drift affects all alike."""
    runs = {label: [] for label in cases}
    for _ in range(settings.repeats):
        for label, done in runs.items():
            if not done or done[0]["seconds"] < long_seconds:
                done.append(run_once(*cases[label]))
    results = {
        label: {key: statistics.median(run[key] for run in done) for key in done[0]}
        for label, done in runs.items()
    }
    speeds = {label: [run["rows"] / run["seconds"] for run in done] for label, done in runs.items()}
    return {k: r | {"speed": r["rows"] / r["seconds"], "speeds": speeds[k]} for k, r in results.items()}


def ratio(one, other):
    """Of their speeds, turn by turn: the median and the range."""
    turns = range(max(len(one["speeds"]), len(other["speeds"])))
    ratios = [
        one["speeds"][n % len(one["speeds"])] / other["speeds"][n % len(other["speeds"])] for n in turns
    ]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def show(title, header, rows):
    table = Table(*header, title=title)
    for row in rows:
        table.add_row(*row)
    Console(width=120).print(table)


def megabytes(result):
    return f"{result['peak'] / 1e6:,.0f}"
