"""What 32 virtual shards cost beside the plain window: in speed, in memory and in bytes read."""

import psutil

from benchmarks.measuring import medians, megabytes, show
from benchmarks.scaling import ours
from benchmarks.workloads import WORKLOADS, made, parts

WORKERS = 8
LARGE_GROUP_ROWS = 800_000  # of the table: 128 MB


def measure(settings):
    rows, results, lines = settings.rows(10 * WORKLOADS["table"].rows), {}, []
    for groups, group_rows in [("16 MB", None), ("128 MB", settings.rows(LARGE_GROUP_ROWS))]:
        folder = made(settings.data, "table", rows, group_rows)
        cases = {
            count: (ours(folder, contender="batches", seed=0, virtual_shards=count), rows)
            for count in (None, 32)
        }
        plain, virtual = medians(settings, cases).values()
        read = bytes_read(folder, rows) / sum(part.stat().st_size for part in parts(folder))
        results[groups] = {"plain": plain, "virtual": virtual, "read": read}
        speeds = f"{plain['speed']:,.0f}", f"{virtual['speed'] / plain['speed']:.0%}"
        lines.append((groups, *speeds, megabytes(plain), megabytes(virtual), f"{read:.2f}x"))
    header = (
        "row groups",
        "plain rows/s",
        "virtual / plain",
        "plain MB",
        "virtual MB",
        f"read by {WORKERS} / stored",
    )
    show(f"32 virtual shards over {rows:,} rows", header, lines)
    return results


def bytes_read(folder, rows):
    """From the files, by all the workers together. What they write to a spill is read back once."""
    from petastorm_repeat import make_batch_reader

    options = {"shard_count": WORKERS, "virtual_shards": 32, "seed": 0, "batch_size": 1024}
    before, delivered = psutil.Process().io_counters(), 0
    for worker in range(WORKERS):
        with make_batch_reader(folder, cur_shard=worker, shuffle_buffer_size=100_000, **options) as reader:
            delivered += sum(len(batch.id) for batch in reader)
    assert delivered == rows
    after = psutil.Process().io_counters()
    return (after.read_chars - before.read_chars) - (after.write_chars - before.write_chars)
