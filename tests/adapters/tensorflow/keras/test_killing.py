import json
import random
import signal

import pytest

from tests.support.datasets import assert_exact_epochs, write_ids
from tests.support.forks import TENSORFLOW, run_forked

ROWS, STEPS = 83, 33  # in three epochs


@pytest.mark.slow
@pytest.mark.both
@pytest.mark.parametrize(
    ("kind", "result"), [("loop", {"total": 3 * sum(range(ROWS))}), ("keras", {"updates": STEPS})]
)
def test_the_committed_steps_of_a_killed_training_are_exact(tmp_path, kind, result):
    url = write_ids(tmp_path / "data", [20, 3, 17, 29, 14])
    chance = random.Random(kind)
    kills = [chance.randrange(first + 4, first + 11) for first in (0, 11, 22)]
    done = run_forked(TENSORFLOW, "-m", "tests.support.killed_job", kind, url, tmp_path, *kills)
    assert done.returncode == 0, done.stderr[-4000:]
    log = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    statuses = [entry["status"] for entry in log if "status" in entry]
    assert statuses == [-signal.SIGKILL] * 3 + [0], done.stderr[-4000:]

    committed, lost, starts = [], {}, []
    for entry in log:
        if "start" in entry:
            starts.append(entry["start"])
            lost.update(list(enumerate(committed))[entry["start"] :])
            del committed[entry["start"] :]
        elif "step" in entry:
            assert entry["step"] == len(committed)
            committed.append(entry["ids"])

    assert all(kill - 4 < start <= kill for kill, start in zip(kills, starts[1:], strict=True))
    assert_exact_epochs([i for ids in committed for i in ids], range(ROWS), 3)
    assert lost == {step: committed[step] for step in lost}, "lost steps are made again as they were"
    assert log[-2] == result
