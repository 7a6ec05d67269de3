"""What every trainer of the conformance test is given, and does.

A trainer is a function of a `Run`. It trains for three epochs, and returns the ids of each of its steps.
A run with no `checkpoint` saves one under each of the names in SAVED that its trainer can.
"""

from functools import partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from petastorm_repeat import TransformSpec, make_reader

# The last step has one row, so a second rank must keep one of its own back for it.
ROWS, GLOBAL_BATCH, EPOCHS = 49, 12, 3
STEPS = 5
SAVED = {"first": STEPS + 1, "middle": STEPS + 3, "last": 2 * STEPS, "end": 2 * STEPS}  # by the steps done
# Trainers run with each pair of these too, and then save after batches that end an accumulation.
PAIRS = [
    " and ".join(pair) for pair in combinations(["accumulating", "limited", "scheduled", "evaluating"], 2)
]
SAVED_IN_PAIRS = {"second": 2, "seventh": 7}


class Run(NamedTuple):
    url: str
    folder: Path  # of this run, on all its ranks
    rank: int
    ranks: int
    checkpoint: Path | None
    saved: dict = SAVED

    @property
    def batch_size(self):
        return GLOBAL_BATCH // self.ranks

    @property
    def options(self):
        return {"shuffle_buffer_size": 64, "transform_spec": TransformSpec(partial(_note, self.folder))}

    def reader(self, **options):
        shard = {"cur_shard": self.rank, "shard_count": self.ranks, "shard_remainder": "pad"}
        return make_reader(self.url, **{"seed": 0, "virtual_shards": 4, **shard, **self.options, **options})

    def saves(self, steps):
        """Where to save after that many steps, before the loop has seen the epoch's end. None if nowhere."""
        names = [name for name, done in self.saved.items() if done == steps and name != "end"]
        return self.folder / names[0] if names and not self.checkpoint else None

    def saves_after(self, epoch):
        return self.folder / "end" if epoch == 1 and "end" in self.saved and not self.checkpoint else None


def real_ids(batch):
    return (batch["id"][batch["is_padding"] == 0] if "is_padding" in batch else batch["id"]).tolist()


def _note(folder, row):
    with open(folder / "decoded", "ab") as file:
        file.write(b".")
    return row
