"""The table from an S3 server on loopback, with and without latency."""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measuring import medians, run_once, show
from benchmarks.scaling import ours
from benchmarks.workloads import WORKLOADS, made, parts
from tests.support.s3 import FaultProxy, s3_server, upload

LATENCY = 0.03


def measure(settings):
    rows = settings.rows(WORKLOADS["table"].rows)
    folder = made(settings.data, "table", rows)
    with s3_server() as server, FaultProxy(server, remember=True) as proxy:
        url = upload(server, folder, "table")
        remote = ours(folder) | {"url": url, "storage_options": proxy.storage_options}
        run_once(remote, rows)  # Fills the proxy's memory.
        proxy.latency = LATENCY
        results = medians(settings, {"local": (ours(folder), rows), "S3, 30 ms": (remote, rows)})
        results["S3, 30 ms, downloading alone"] = {"speed": rows / download_seconds(proxy, url, folder)}
    lines = [
        (k, f"{r['speed']:,.0f}", f"{r['speed'] / results['local']['speed']:.0%}") for k, r in results.items()
    ]
    show("the table from S3", ("case", "rows/s", "of local"), lines)
    return results


def download_seconds(proxy, url, folder):
    """What the server allows: whole files, ten at a time, with no decoding."""
    filesystem = proxy.filesystem()

    def download(part):
        with filesystem.open_input_file(f"{url.removeprefix('s3://')}/{part.name}") as file:
            return file.read_buffer().size

    def timed():
        start = time.perf_counter()
        with ThreadPoolExecutor(10) as threads:
            assert sum(threads.map(download, parts(folder))) == sum(
                part.stat().st_size for part in parts(folder)
            )
        return time.perf_counter() - start

    return min(timed() for _ in range(3))
