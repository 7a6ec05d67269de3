"""Each private member of CPython that we use, on this version."""

import _thread
import multiprocessing
import pickle
import queue
import threading

import pytest

from petastorm_repeat import _cpython
from tests.support.processes import run_python


@pytest.mark.slow
def test_a_callback_runs_before_threads_are_joined():
    result = run_python("""
        import threading
        from petastorm_repeat._cpython import before_threads_are_joined
        called = threading.Event()
        before_threads_are_joined(lambda: (print("callback"), called.set()))
        threading.Thread(target=lambda: (called.wait(60), print("thread"))).start()
    """)
    assert result.stdout.split() == ["callback", "thread"]


def test_a_thread_that_python_did_not_start_is_forgotten_and_ours_is_not():
    listed = queue.SimpleQueue()

    def foreign():
        thread = threading.current_thread()
        _cpython.forget_foreign_thread()
        listed.put(thread in threading.enumerate())

    _thread.start_new_thread(foreign, ())
    assert listed.get(timeout=60) is False
    foreign()
    assert listed.get() is True


class Probe:
    def __init__(self):
        self.answers = []

    def __reduce__(self):
        self.answers.append(_cpython.is_starting_a_process())
        return int, ()


def test_a_pickle_for_a_child_process_is_told_from_any_other():
    probe = Probe()
    pickle.dumps(probe)
    child = multiprocessing.get_context("spawn").Process(target=abs, args=(probe,))
    child.start()
    child.join()
    assert probe.answers == [False, True]
