"""The folders that the converter writes: where they go, and deleting them."""

import atexit
import datetime as dt
import logging
import os
import re
import uuid
from collections.abc import Callable

from petastorm_repeat._sources.stores.urls import parse_url, resolve
from petastorm_repeat._writing.files import delete_if_present

PARENT_URL_SETTING = "petastorm.spark.converter.parentCacheDirUrl"

logger = logging.getLogger("petastorm_repeat.spark")
logger.addHandler(logging.NullHandler())

_live: dict[str, int] = {}  # Each folder, and the process that made it.
_delete_handler: Callable[[str], object] | None = None


def normalize_url(url: str) -> str:
    """Databricks mounts its filesystem at /dbfs, on the driver and on every executor."""
    if re.match(r"(?i:dbfs):/+Volumes/", url):  # Volumes are not under /dbfs, and Spark needs this spelling.
        return "dbfs:/" + url.partition(":")[2].strip("/")
    return re.sub(r"^(?:dbfs:/+|file:/+dbfs(?:/+|$))", "file:///dbfs/", url, flags=re.IGNORECASE).rstrip("/")


def parent_url(configured: str | None) -> str:
    if not configured or not parse_url(configured).scheme:
        raise ValueError(
            f"The Spark setting {PARENT_URL_SETTING} must be a URL that the driver and all executors can "
            f"reach, but is {configured!r}. Call spark.conf.set(SparkDatasetConverter."
            "PARENT_CACHE_DIR_URL_CONF, 'file:///tmp/converter'), or give an hdfs:// or s3a:// URL. "
            "If the session takes no such setting, pass parent_cache_dir_url to make_spark_converter."
        )
    return normalize_url(configured)


def new_folder(parent: str, app_id: str) -> str:
    """The URL of a folder that is deleted when this process exits."""
    url = f"{parent}/{dt.datetime.now():%Y%m%d%H%M%S}-appid-{app_id}-{uuid.uuid4()}"
    _live[url] = os.getpid()
    return url


def is_live(url: str) -> bool:
    """False once it is deleted, here or by a copy of the converter in another process."""
    if url not in _live:
        return False
    return parse_url(url).scheme != "file" or os.path.isdir(resolve(url)[1])


def set_delete_handler(handler: Callable[[str], object] | None) -> None:
    global _delete_handler
    _delete_handler = handler


def delete_folder(url: str) -> None:
    if _delete_handler is not None:
        _delete_handler(url)
    else:
        delete_if_present(*resolve(url))
    _live.pop(url, None)


def delete_quietly(url: str) -> None:
    try:
        delete_folder(url)
    except Exception as error:
        logger.warning("Could not delete the cache folder %s: %s", url, error)


@atexit.register
def _delete_own_folders() -> None:
    for url, process in list(_live.items()):
        if process == os.getpid():  # A forked child must leave its parent's data.
            delete_quietly(url)
