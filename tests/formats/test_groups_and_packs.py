"""States of groups and packs as 0.3.0 wrote them. Run this file as a module to record missing ones."""

import json
from itertools import islice
from pathlib import Path

import pytest

from petastorm_repeat import Pack, make_reader
from tests.support.grouped import write_groups
from tests.support.packed import write_documents

pytestmark = pytest.mark.both
FOLDER = Path(__file__).parents[1] / "samples" / "v0_3_0" / "groups_and_packs"
SHUFFLES = {"window": {"shuffle_buffer_size": 4}, "virtual": {"shuffle_buffer_size": 8, "virtual_shards": 2}}
SAMPLES = {
    "together": ("groups", {"group_by": "query"}),
    "scattered": ("groups", {"group_by": ["keep", "user"]}),
    "split": ("documents", {"pack": Pack("tokens", 9, eos=1)}),
    "best_fit": ("documents", {"pack": Pack("tokens", 9, method="best_fit")}),
}


def opened(samples, shuffle):
    data, options = SAMPLES[samples]
    return make_reader(FOLDER / data, ["id"], seed=3, num_epochs=2, **options, **SHUFFLES[shuffle])


def ids_in(reader):
    return [sample.id.tolist() for sample in reader]


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("samples", SAMPLES)
def test_a_state_goes_on_in_the_order_that_it_was_saved_in(samples, shuffle):
    saved = json.loads((FOLDER / f"{samples}-{shuffle}.json").read_text())
    with opened(samples, shuffle) as reader:
        assert ids_in(islice(reader, 3)) == saved["before"]
        reader.load_state_dict(saved["state"])
        assert ids_in(reader) == saved["after"]


if __name__ == "__main__":
    if not FOLDER.exists():
        (FOLDER / "groups").mkdir(parents=True)
        write_groups(FOLDER / "groups")
        write_documents(FOLDER / "documents", [n * n % 10 for n in range(25)], 6)
    for path in (FOLDER / f"{samples}-{shuffle}.json" for samples in SAMPLES for shuffle in SHUFFLES):
        if not path.exists():
            with opened(*path.stem.split("-")) as reader:
                before, state = ids_in(islice(reader, 3)), reader.state_dict()
                path.write_text(
                    json.dumps({"before": before, "state": state, "after": ids_in(reader)}) + "\n"
                )
