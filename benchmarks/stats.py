"""What the counts behind `reader.stats()` cost.

That is far less than two runs differ by. So the timings of a run are counted, and one is timed on its own.
"""

import time
import timeit
from unittest import mock

from benchmarks.measuring import show
from benchmarks.workloads import WORKLOADS, made


def measure(settings):
    from petastorm_repeat import make_batch_reader
    from petastorm_repeat._meter import Meter, Timing

    def one_timing():
        with Timing("read", meter):
            pass

    meter, results = Meter(), {}
    each = timeit.timeit(one_timing, number=10_000) / 10_000
    cases = {name: (name, WORKLOADS[name].rows, None) for name in ("table", "arrays", "jpeg")}
    for label, (name, rows, group_rows) in (cases | {"groups of 100 rows": ("table", 400_000, 100)}).items():
        workload, folder = WORKLOADS[name], made(settings.data, name, settings.rows(rows), group_rows)
        options = {
            "batch_size": workload.batch,
            "shuffle_buffer_size": workload.buffer,
            "decode_codecs": True,
        }
        counting = mock.patch.object(Timing, "__exit__", autospec=True, side_effect=Timing.__exit__)
        with counting as exits, make_batch_reader(folder, **options) as reader:
            sum(1 for _ in reader)
        with make_batch_reader(folder, **options) as reader:
            start = time.perf_counter()
            sum(1 for _ in reader)
            results[label] = exits.call_count * each / (time.perf_counter() - start)
    show(
        "the cost of stats", ("workload", "of an epoch's time"), [(k, f"{v:.2%}") for k, v in results.items()]
    )
    return results
