"""Checks made before a converter's files are read."""

import os
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.urls import resolve_all
from petastorm_repeat._spark.cache_folders import logger

WAIT_SECONDS = 30.0
_SMALL_FILE_BYTES = 50 * 2**20
_RANK_VARIABLES = ("HOROVOD_", "OMPI_COMM_WORLD_", "PMI_")


def wait_for_files(urls: Sequence[str], reader_options: Mapping[str, Any]) -> None:
    """A mounted or cached store may show new files late."""
    filesystem, missing = resolve_all(
        urls,
        filesystem=reader_options.get("filesystem"),
        storage_options=reader_options.get("storage_options"),
    )
    store, deadline, sizes = Store(filesystem), time.monotonic() + WAIT_SECONDS, []
    while True:
        store.forget_listings()
        infos = store.infos(missing)
        sizes += [info.size for info in infos if info.is_file]
        missing = [path for path, info in zip(missing, infos, strict=True) if not info.is_file]
        if not missing:
            break
        if time.monotonic() >= deadline:
            raise RuntimeError(
                f"{len(missing)} of the converter's files, such as {missing[0]}, did not appear in "
                f"{WAIT_SECONDS:g} seconds. The cache folder must be on storage that every machine can "
                "reach, and the process that made the converter must still be running."
            )
        time.sleep(0.2)
    if len(sizes) > 1 and statistics.median(sizes) < _SMALL_FILE_BYTES:
        logger.info("Most of the %d files are under 50 MB. Fewer read faster: try df.coalesce().", len(sizes))


def log_unexpected_shard(reader_options: Mapping[str, Any]) -> None:
    shard = (reader_options.get("cur_shard"), reader_options.get("shard_count"))
    for prefix in _RANK_VARIABLES:
        rank, size = os.environ.get(f"{prefix}RANK"), os.environ.get(f"{prefix}SIZE")
        if rank is not None and size is not None:
            if (rank, size) != tuple(map(str, shard)):
                logger.warning(
                    "This is worker %s of %s, but cur_shard=%s and shard_count=%s, so workers may read the "
                    "same rows. Pass cur_shard=%s and shard_count=%s.",
                    *(rank, size, *shard, rank, size),
                )
            return
