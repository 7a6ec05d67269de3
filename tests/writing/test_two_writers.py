"""Two writers in one folder: one wins, and the other is told."""

import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from petastorm_repeat import write_dataset
from petastorm_repeat._writing import claim
from petastorm_repeat.unischema import Unischema, UnischemaField
from tests.support.faulty_disk import watched_disk
from tests.support.stores import ids_in

SCHEMA = Unischema("S", [UnischemaField("id", np.int64, ()), UnischemaField("k", np.int64, ())])
IDS = (range(4), range(10, 14))


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(claim, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(claim, "SILENT_SECONDS", 2)


def wins(folder, ids, **options):
    try:
        write_dataset(folder, SCHEMA, ({"id": i, "k": i % 2} for i in ids), partition_by="k", **options)
    except FileExistsError:
        return False
    return True


def assert_holds_only(folder, ids):
    assert sorted(ids_in(folder)) == list(ids)
    assert sorted(path.name for path in folder.iterdir()) == ["_common_metadata", "k=0", "k=1"]


@pytest.mark.slow
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_writer_at_any_step_of_the_first(tmp_path, overwrite):
    def race(folder, step):
        calls, second = itertools.count(), []

        def interrupt():
            if threading.current_thread() is first_thread and next(calls) == step:
                second.append(wins(folder, IDS[1], overwrite=overwrite))

        return [wins(folder, IDS[0], overwrite=overwrite, filesystem=watched_disk(interrupt)), *second]

    first_thread, winners = threading.current_thread(), set()
    for step in itertools.count():
        folder = tmp_path / str(step)
        if overwrite:
            assert wins(folder, range(20, 24))
        if len(results := race(folder, step)) == 1:
            break
        assert sum(results) == 1, step
        winners.add(winner := results.index(True))
        assert_holds_only(folder, IDS[winner])
    assert winners == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize("overwrite", [False, True])
def test_writers_that_finish_together(tmp_path, overwrite):
    finish = threading.Barrier(4)

    def ids(writer):
        yield from range(4 * writer, 4 * writer + 4)
        finish.wait()

    for folder in (tmp_path / str(attempt) for attempt in range(10)):
        with ThreadPoolExecutor(4) as pool:
            jobs = [pool.submit(wins, folder, ids(writer), overwrite=overwrite) for writer in range(4)]
        (winner,) = [writer for writer, job in enumerate(jobs) if job.result()]
        assert_holds_only(folder, range(4 * winner, 4 * winner + 4))


@pytest.mark.parametrize("when", ["opening", "claiming"])
def test_a_file_may_be_moved_while_the_folder_is_listed(tmp_path, monkeypatch, when):
    marker, scandir = tmp_path / "INCOMPLETE-WRITE.txt", os.scandir

    @contextlib.contextmanager
    def list_then_move(folder):
        with scandir(folder) as scan:
            entries = list(scan)
        marker.unlink(missing_ok=True)
        yield entries

    def ids():
        yield from IDS[0]
        marker.touch()

    if when == "opening":
        marker.touch()
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", list_then_move)
        assert wins(tmp_path, ids()) == (when == "claiming")
    if when == "claiming":
        assert_holds_only(tmp_path, IDS[0])
