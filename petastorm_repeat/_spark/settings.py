"""Parquet settings for the length of a `with` block."""

import contextlib
from collections.abc import Iterator
from typing import Any

# By default Parquet first looks at a row group's size after 100 rows, too late for large images.
_SIZE_CHECKS = (
    "parquet.block.size.row.check.min",
    "parquet.page.size.row.check.min",
    "parquet.row-group.size.row.check.min",
)


def parquet_options(group_bytes: int | None) -> dict[str, str]:
    options = dict.fromkeys(_SIZE_CHECKS, "3")
    # Spark would rewrite _common_metadata in place, without the schema. We write the summary ourselves.
    options["parquet.summary.metadata.level"] = "NONE"
    if group_bytes is not None:
        options["parquet.block.size"] = str(group_bytes)
    return options


@contextlib.contextmanager
def parquet_settings(spark: Any, group_bytes: int | None) -> Iterator[None]:
    """Spark copies a session's settings into the Hadoop configuration of each write."""
    with contextlib.ExitStack() as restore:
        for key, value in parquet_options(group_bytes).items():
            before = spark.conf.get(key, None)
            if before is None:
                restore.callback(spark.conf.unset, key)
            elif key in _SIZE_CHECKS:
                continue
            else:
                restore.callback(spark.conf.set, key, before)
            spark.conf.set(key, value)
        yield
