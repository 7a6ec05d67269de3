"""What other tests rely on: seeds that repeat, and forked programs that fail as fresh ones do."""

import multiprocessing
import secrets
import subprocess

import pytest

from petastorm_repeat import make_reader
from petastorm_repeat._order import randomness
from tests.support.datasets import write_ids
from tests.support.forks import run_forked
from tests.support.seeds import drawing_for


def test_real_seeds_differ(tmp_path, monkeypatch):
    monkeypatch.setattr(randomness, "secrets", secrets)
    url = write_ids(tmp_path, [3])
    assert len({make_reader(url).seed for _ in range(5)}) == 5


@pytest.mark.slow
def test_seeds_in_tests_repeat_and_yet_differ_between_draws_tests_and_forks():
    def draws(name):
        context = multiprocessing.get_context("fork")
        drawn = context.SimpleQueue()
        with drawing_for(name):
            for _ in range(2):
                child = context.Process(target=lambda: drawn.put(randomness.draw_seed()))
                child.start()
                child.join()
            return [drawn.get(), drawn.get(), randomness.draw_seed(), randomness.draw_seed()]

    assert draws("a") == draws("a")
    assert len({*draws("a"), *draws("b")}) == 8


@pytest.mark.slow
def test_a_forked_program_has_its_own_arguments_folder_output_and_status(tmp_path):
    program = tmp_path / "program.py"
    program.write_text("import atexit, os, sys\natexit.register(print, os.getcwd())\nassert 'a' in sys.argv")
    good, bad = (run_forked((), program, argument, cwd=tmp_path) for argument in "ab")
    assert (good.returncode, good.stdout, good.stderr) == (0, f"{tmp_path}\n", "")
    assert (bad.returncode, bad.stderr.splitlines()[-1]) == (1, "AssertionError")
    program.write_text("import threading\nthreading.Thread(target=threading.Event().wait).start()")
    with pytest.raises(subprocess.TimeoutExpired):
        run_forked((), program, timeout=0.2)
