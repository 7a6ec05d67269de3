"""Real samples of the versions that this release writes. Run this file as a module to record missing ones."""

import json
from functools import partial
from itertools import islice
from pathlib import Path

import pytest

from petastorm_repeat import make_petastorm_dataset, mix
from tests.released.loaders import TORCH_STATES
from tests.released.readers import NOT_THIRDS, WINDOW
from tests.released.samples import read, rows
from tests.released.states import READER_STATES, HandedOver

SAMPLES = Path(__file__).parents[1] / "samples" / "v0_2_0"
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


class ThroughOperators:
    def __init__(self, **options):
        self.options = {"schema_fields": ["id"], **WINDOW, **options}

    def dataset(self, reader):
        return make_petastorm_dataset(reader).shard(2, 1).shuffle(6).batch(4).repeat(2)

    def save(self):
        with rows(**self.options) as reader:
            read(self.dataset(reader), 2)
            return reader.state_dict(consumed=8)

    def resume(self, state):
        with rows(**self.options) as reader:
            reader.load_state_dict(state)
            return read(self.dataset(reader))


class Checkpointed(ThroughOperators):
    def save(self):
        import tensorflow as tf

        iterator = iter(self.dataset(rows(**self.options)))
        list(islice(iterator, 2))
        return Path(tf.train.Checkpoint(iterator=iterator).write(str(SAMPLES / "checkpoint"))).name

    def resume(self, name):
        import tensorflow as tf

        iterator = iter(self.dataset(rows(**self.options)))
        tf.train.Checkpoint(iterator=iterator).read(str(SAMPLES / name)).assert_consumed()
        return read(iterator)


class Reweighted:
    """The state has changed its weights once, and changes them again."""

    def open(self, weight):
        options = {"schema_fields": ["id"], "virtual_shards": 2, "num_epochs": 2, **WINDOW}
        readers = {"all": rows(**options), "some": rows(predicate=NOT_THIRDS, **options)}
        return mix(readers, {"all": 1, "some": weight}, rows_per_epoch=30)

    def save(self):
        first, second = self.open(1), self.open(3)
        read(first, 7)
        second.load_state_dict(first.state_dict())
        read(second, 6)
        return second.state_dict()

    def resume(self, state):
        (reader := self.open(0.5)).load_state_dict(state)
        return read(reader)


CASES = {
    **{name: READER_STATES[name] for name in ["huge seed", "3 to 2, pad", "in_lambda with text"]},
    **{name: TORCH_STATES[name] for name in ["3 to 2, capacity", "in memory, shuffle"]},
    "through operators": ThroughOperators(),
    "through operators, predicate": ThroughOperators(predicate=NOT_THIRDS),
    "virtual shards": HandedOver(partial(rows, virtual_shards=6, seed=1, **WINDOW), [[4, 4, 4]], 2),
    "mixture": Reweighted(),
    "checkpoint": Checkpointed(),
}


def path_of(name):
    return SAMPLES / f"{name.replace(',', '').replace(' ', '_')}.json"


@pytest.mark.parametrize("name", CASES)
def test_a_sample_is_followed_by_its_rows(name):
    sample = json.loads(path_of(name).read_text())
    assert CASES[name].resume(sample["saved"]) == sample["following"]


if __name__ == "__main__":
    SAMPLES.mkdir(exist_ok=True)
    for name, case in CASES.items():
        if not path_of(name).exists():
            saved = case.save()
            path_of(name).write_text(json.dumps({"saved": saved, "following": case.resume(saved)}) + "\n")
