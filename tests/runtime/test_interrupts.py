"""Signals and exits, at the worst moments."""

import signal
import subprocess
import sys
import threading

import psutil
import pytest

from petastorm_repeat import TransformSpec, make_reader
from tests.support.datasets import ids_of, write_ids
from tests.support.processes import run_python

ROWS = list(range(30))


@pytest.fixture
def url(tmp_path):
    return write_ids(tmp_path, [6] * 5)


@pytest.mark.parametrize("pool_type", ["thread", "dummy"])
def test_a_signal_handler_gets_a_state_while_next_waits(url, pool_type):
    states, handled = [], threading.Event()

    def signalling(row):
        if row["id"] == 12 and not handled.is_set():
            for _ in range(60):  # Python misses a signal that comes just before its thread begins to wait.
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                if handled.wait(1):
                    break
            assert handled.is_set()
        return row

    def handler(*_):
        if not handled.is_set():
            states.append(reader.state_dict())
            handled.set()

    options = {"shuffle_row_groups": False, "reader_pool_type": pool_type}
    with make_reader(url, transform_spec=TransformSpec(signalling), **options) as reader:
        old = signal.signal(signal.SIGUSR1, handler)
        try:
            assert ids_of(reader) == ROWS
        finally:
            signal.signal(signal.SIGUSR1, old)
    with make_reader(url, **options) as reader:
        reader.load_state_dict(*states)
        rest = ids_of(reader)
    assert rest == ROWS[-len(rest) :]
    assert len(rest) >= 18


class InterruptAt:
    """Raises KeyboardInterrupt in the consumer's thread, as the nth function of ours is entered."""

    def __init__(self, number):
        self.left = number

    def __call__(self, frame, event, argument):
        if "petastorm_repeat" in frame.f_code.co_filename:
            self.left -= 1
            if self.left == 0:
                raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a generator's clean-up
@pytest.mark.parametrize(("pool_type", "step"), [("thread", 1), ("dummy", 7)])
def test_ctrl_c_anywhere_in_next_loses_and_repeats_no_row(url, pool_type, step):
    interrupts = 0
    with make_reader(url, reader_pool_type=pool_type, shuffle_buffer_size=8, seed=0) as reader:
        whole = ids_of(reader)
        for number in range(1, 100_000, step):
            reader.set_epoch(0)
            rows, tracer, old = [], InterruptAt(number), sys.gettrace()
            sys.settrace(tracer)
            try:
                for row in reader:
                    rows.append(row)
            except KeyboardInterrupt:
                interrupts += 1
            finally:
                sys.settrace(old)
            assert ids_of([*rows, *reader]) == whole, f"at call {number}"
            if tracer.left > 0:
                break
    assert interrupts > 50


def test_an_exit_does_not_wait_for_what_a_peek_has_queued(tmp_path):
    result = run_python(f"""
        import os, time
        from petastorm_repeat import TransformSpec, make_reader
        def slow(row):
            if row["id"]:
                os.write(1, b".")
                time.sleep(0.2)
            return row
        url = {write_ids(tmp_path, [1, 1000, 1000])!r}
        spec = TransformSpec(slow)
        reader = make_reader(url, transform_spec=spec, shuffle_row_groups=False, workers_count=2)
        next(reader)
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.stdout) < 50  # Each queued job has 256 rows.


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_the_workers_of_a_process_pool_end_with_their_parent(url, ending):
    program = f"""
import sys
from petastorm_repeat import TransformSpec, make_reader
reader = make_reader({url!r}, reader_pool_type="process", transform_spec=TransformSpec(dict), num_epochs=None)
print(next(reader).id, flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(ending)
        parent.stdout.read()  # Every child holds this pipe open.
    assert children
    _, alive = psutil.wait_procs(children, timeout=1)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
