"""The speed, memory and CPU use of a row reader."""

from __future__ import annotations

import collections
import enum
import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from petastorm_repeat._checks import whole_number
from petastorm_repeat.reader import make_reader

__all__ = ["BenchmarkResult", "ReadMethod", "WorkerPoolType", "reader_throughput"]

_logger = logging.getLogger(__name__)


class BenchmarkResult(NamedTuple):
    time_mean: float  # seconds for each row
    samples_per_second: float
    memory_info: Any  # psutil's, for the reading process
    cpu: float  # percent of one core, for the reading process


class WorkerPoolType(enum.Enum):
    THREAD = "thread"
    PROCESS = "process"
    NONE = "dummy"

    def __str__(self) -> str:
        return self.value


class ReadMethod(enum.Enum):
    TF = "tf"
    PYTHON = "python"

    def __str__(self) -> str:
        return self.value


def reader_throughput(
    dataset_url: str,
    field_regex: Sequence[str] | None = None,
    warmup_cycles_count: int = 300,
    measure_cycles_count: int = 1000,
    pool_type: WorkerPoolType = WorkerPoolType.THREAD,
    loaders_count: int = 3,
    profile_threads: bool = False,
    read_method: ReadMethod = ReadMethod.PYTHON,
    shuffling_queue_size: int = 500,
    min_after_dequeue: int = 400,
    reader_extra_args: Mapping[str, Any] | None = None,
    spawn_new_process: bool = True,
) -> BenchmarkResult:
    """Time `measure_cycles_count` rows of an endless reader, after `warmup_cycles_count` others.

    Measure many more rows than the reader holds ahead, or the figure shows only how fast they are handed
    over. `ReadMethod.TF` reads through tf.data with a shuffle of `shuffling_queue_size`; that buffer is
    always full, so `min_after_dequeue` has no effect. A new process keeps the caller's memory out of it.
    """
    if profile_threads:
        raise ValueError(
            "profile_threads=True is not supported. Profile with pool_type=WorkerPoolType.NONE under "
            "cProfile, or with a sampling profiler such as py-spy."
        )
    options = {
        "schema_fields": field_regex,
        "num_epochs": None,
        "reader_pool_type": WorkerPoolType(pool_type).value,
        "workers_count": loaders_count,
        **(reader_extra_args or {}),
    }
    measure = functools.partial(
        _measure,
        functools.partial(make_reader, dataset_url, **options),
        whole_number("warmup_cycles_count", warmup_cycles_count, minimum=0),
        whole_number("measure_cycles_count", measure_cycles_count, minimum=1),
        ReadMethod(read_method),
        whole_number("shuffling_queue_size", shuffling_queue_size, minimum=0),
    )
    _logger.info("Reading %s with %s", dataset_url, options)
    if not spawn_new_process:
        return measure()
    from loky import ProcessPoolExecutor

    with ProcessPoolExecutor(1) as executor:
        return executor.submit(measure).result()


def _measure(
    open_reader: Callable[[], Any], warmup: int, count: int, method: ReadMethod, buffer_size: int
) -> BenchmarkResult:
    import psutil

    process = psutil.Process()
    with open_reader() as reader:
        rows = reader
        if method is ReadMethod.TF:
            from petastorm_repeat.tf_utils import make_petastorm_dataset

            dataset = make_petastorm_dataset(reader)
            rows = iter(dataset.shuffle(buffer_size) if buffer_size else dataset)
        _consume(rows, warmup)
        process.cpu_percent()
        start = time.perf_counter()
        _consume(rows, count)
        seconds = time.perf_counter() - start
        cpu = process.cpu_percent()
        return BenchmarkResult(seconds / count, count / seconds, process.memory_full_info(), cpu)


def _consume(rows: Iterator[Any], count: int) -> None:
    last = collections.deque(enumerate(islice(rows, count), 1), maxlen=1)
    if count and (not last or last[0][0] < count):
        raise ValueError(
            f"The reader ended before {count} rows. Check its predicate, filters and num_epochs."
        )
