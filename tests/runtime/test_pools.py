import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import psutil
import pytest

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader
from petastorm_repeat._runtime.pool import Pool, cores_of_this_rank
from petastorm_repeat._sharing import Once, share
from petastorm_repeat.predicates import in_lambda
from tests.support.datasets import ids_of, write_ids


@pytest.fixture
def url(tmp_path):
    return write_ids(tmp_path, [6] * 5)


def test_a_process_pool_runs_lambdas_elsewhere_in_the_same_order(url):
    spec = TransformSpec(lambda row: {**row, "pid": os.getpid()}, edit_fields=[("pid", np.int64, (), False)])
    options = {"seed": 0, "shuffle_rows": True, "predicate": in_lambda(["id"], lambda value: value % 2)}
    with make_reader(url, reader_pool_type="process", transform_spec=spec, **options) as reader:
        rows = list(reader)
    assert ids_of(rows) == ids_of(make_reader(url, **options))
    workers = {int(row.pid) for row in rows}
    assert os.getpid() not in workers
    assert not any(map(psutil.pid_exists, workers))


def test_a_killed_worker_is_noticed(url):
    spec = TransformSpec(lambda frame: os.kill(os.getpid(), signal.SIGKILL))
    with (
        make_batch_reader(url, reader_pool_type="process", workers_count=1, transform_spec=spec) as reader,
        pytest.raises(RuntimeError, match=r"worker process .* died"),
    ):
        next(reader)


def test_an_error_in_a_worker_process_keeps_its_type(url):
    spec = TransformSpec(lambda row: row["nope"])
    with (
        make_reader(url, reader_pool_type="process", workers_count=1, transform_spec=spec) as reader,
        pytest.raises(KeyError, match="nope"),
    ):
        next(reader)


@pytest.mark.slow
def test_huge_rows_through_a_process_pool_keep_memory_flat(tmp_path):
    url = write_ids(tmp_path, [1] * 3, blob=lambda i: bytes([i]) * (16 << 20))
    this = psutil.Process()
    with make_reader(
        url, reader_pool_type="process", num_epochs=None, transform_spec=TransformSpec(dict)
    ) as reader:
        sizes = [
            sum(process.memory_info().rss for process in [this, *this.children()])
            for _ in zip(range(60), reader, strict=False)
        ]
    # Keeping the rows would add 480 MB.
    assert np.median(sizes[45:]) - np.median(sizes[15:30]) < 240 << 20


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_continues_on_threads_of_its_own(url):
    context = multiprocessing.get_context("fork")
    with make_reader(url, shuffle_rows=True, num_epochs=40) as reader:
        next(reader)
        results = context.SimpleQueue()
        child = context.Process(target=lambda: results.put(ids_of(reader)))
        child.start()
        child.join(60)
        assert child.exitcode == 0
        assert results.get() == ids_of(reader)


@pytest.mark.slow
def test_ctrl_c_stops_a_slow_transform(tmp_path):
    url = write_ids(tmp_path, [10_000])
    program = f"""
import os, time
from petastorm_repeat import TransformSpec, make_reader
def slow(row):
    os.write(1, b".")
    time.sleep(0.5)
    return row
with make_reader({url!r}, transform_spec=TransformSpec(slow), workers_count=2) as reader:
    list(reader)
"""
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], preexec_fn=restore, **pipes) as child:
        child.stdout.read(1)
        child.send_signal(signal.SIGINT)
        rows_after, errors = child.communicate()
    assert b"KeyboardInterrupt" in errors
    assert len(rows_after) < 100  # A worker's job is 256 rows.


def test_shared_jobs_are_done_though_every_other_worker_is_waiting():
    pool, released = Pool("thread", 2), threading.Event()
    waiting = pool.submit(released.wait)
    try:
        jobs = [partial(pow, 2, power) for power in range(4)]
        assert pool.submit(partial(share, jobs)).result() == [1, 2, 4, 8]
        assert not waiting.done()
    finally:
        released.set()
        pool.stop()


def test_workers_that_wait_for_one_job_do_its_parts():
    """Each part ends only once all sixteen are running."""
    pool, together = Pool("thread", 16), threading.Barrier(16)
    once = Once(partial(share, [partial(together.wait, 60)] * 16))
    try:
        assert [sorted(each) for each in pool.map([once] * 16)] == [list(range(16))] * 16
    finally:
        pool.stop()


@pytest.mark.parametrize(
    ("variable", "ranks", "bound_to", "cores"),
    [
        ("LOCAL_WORLD_SIZE", "8", 96, 12),
        ("SLURM_NTASKS_PER_NODE", "8", 12, 12),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "200", 96, 1),
        ("LOCAL_WORLD_SIZE", "", 96, 96),
    ],
)
def test_a_rank_takes_its_share_of_the_cores(tmp_path, monkeypatch, variable, ranks, bound_to, cores):
    from petastorm_repeat.pytorch import make_parquet_loader

    monkeypatch.setenv(variable, ranks)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(bound_to), raising=False)
    url = write_ids(tmp_path, [5])
    assert cores_of_this_rank() == make_parquet_loader(url, 2).reader._runtime.pool.threads == cores
    assert make_parquet_loader(url, 2, workers_count=3).reader._runtime.pool.threads == 3
