"""Records the samples that are missing, and never changes one that exists.

Run `python -m tests.released.record` on the released code, first in the current environment and then in the
legacy one.
"""

import contextlib
import io
import json
import re
import shutil
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import petastorm_repeat

if petastorm_repeat.__version__ != "0.1.0":
    sys.exit(f"The samples are of release 0.1.0, but this is {petastorm_repeat.__version__}.")

import keras
import tensorflow as tf

from tests.released import backups, checkpoints, datasets, large, loaders, orders, states, surface
from tests.released.samples import ARCHIVE, DATA, ENVIRONMENT, ROOT, SAMPLES, add, unpacked


def order(cases, name):
    found = cases[name]()
    assert found == cases[name](), "the seed does not fix the order"
    return found


def state(cases, name):
    saved = json.loads(json.dumps(cases[name].save()))
    following = cases[name].resume(saved)
    assert following == cases[name].resume(saved), "the state does not fix the order"
    return {"saved": saved, "following": following}


def large_order(name):
    file, run = large.LARGE_ORDERS[name]
    with tempfile.TemporaryDirectory() as folder:
        return run(large.write_large(Path(folder), *file))


def checkpoint(name):
    uninterrupted = checkpoints.following(checkpoints.save(name))
    assert uninterrupted == checkpoints.following(checkpoints.restore(name))
    return {"tensorflow": tf.__version__, "following": uninterrupted}


def backup(name):
    folder, stop = unpacked() / "backups" / name, backups.STEPS_BEFORE_BACKUP
    with contextlib.suppress(backups.Interrupted):
        backups.fit(name, folder, stop=stop)
    seed = json.loads((folder / "reader-journal.json").read_text())["reader_state"]["seed"]
    with tempfile.TemporaryDirectory() as scratch:
        following = backups.fit(name, shutil.copytree(folder, Path(scratch) / "resumed"))
        assert following == backups.fit(name, Path(scratch) / "whole", seed)[stop:]
    return {"tensorflow": tf.__version__, "keras": keras.__version__, "following": following}


def add_manual():
    (SAMPLES / "manual").mkdir(exist_ok=True)
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        path = SAMPLES / "manual" / f"{page.stem}.py.txt"
        if blocks and not path.exists():
            path.write_text("\n".join(blocks))


def add_common():
    for name, write in {**DATA, "large": large.write_kept}.items():
        if not (SAMPLES / "data" / name).exists():
            write(SAMPLES / "data" / name)
    for name, make, cases in [
        ("reader_orders", order, orders.READER_ORDERS),
        ("reader_states", state, states.READER_STATES),
        ("torch_orders", order, loaders.TORCH_ORDERS),
        ("torch_states", state, loaders.TORCH_STATES),
        ("dataset_orders", order, datasets.DATASET_ORDERS),
        ("dataset_states", state, datasets.DATASET_STATES),
        ("large_states", state, large.LARGE_STATES),
    ]:
        add(name, cases, partial(make, cases))
    add("large_orders", large.LARGE_ORDERS, large_order)
    for name, described in [
        ("names", surface.describe_names()),
        ("instances", surface.describe_instances()),
        ("commands", surface.describe_commands()),
    ]:
        add(name, described, described.get)
    add_manual()


def add_tensorflows():
    folder = unpacked()
    are_new = [
        add("checkpoints", checkpoints.CHECKPOINTS, checkpoint, folder),
        add("backups", backups.BACKUPS, backup, folder),
    ]
    if any(are_new):
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for path in sorted(filter(Path.is_file, folder.rglob("*"))):
                entry = tarfile.TarInfo(path.relative_to(folder).as_posix())  # with no owner and no time
                entry.size = path.stat().st_size
                archive.addfile(entry, io.BytesIO(path.read_bytes()))


if __name__ == "__main__":
    if ENVIRONMENT == "current":
        add_common()
    add_tensorflows()
