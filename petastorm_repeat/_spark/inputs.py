"""What a DataFrame's rows depend on. Spark's own comparison of plans does not see that data has changed."""

from __future__ import annotations

import contextlib
import io
import re
from typing import TYPE_CHECKING
from urllib.parse import unquote

from petastorm_repeat._spark.cache_folders import logger

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_STEP = re.compile(r"^\(\d+\) (.+)$", re.MULTILINE)
# Scans of plain files, and steps that only compute. Any other may read a database, a table's log or an RDD.
_FILE_SCAN = re.compile(r"Scan (parquet|orc|csv|json|text|avro|binaryFile)\b")
_PURE_STEP = re.compile(
    r"(Range|Project|Filter|Sort|Union|Sample|Expand|Generate|Coalesce|Window\w*|ColumnarToRow"
    r"|AdaptiveSparkPlan|TakeOrderedAndProject|CartesianProduct|\w*(Exchange|Aggregate|Join|Limit))\b"
)
_UNSEEN = re.compile(r"subquery|udf|reflect\(|java_method\(| more fields", re.IGNORECASE)
_ABOUT_FILES = re.compile(r"^(Location|ReadSchema): .*", re.MULTILINE)
_NUMBERING = re.compile(r"#\d+|plan_id=\d+")


def inputs_of(df: DataFrame) -> object:
    """A value that equals an earlier one only if the inputs are known to be the same."""
    try:
        plan = _plan(df)
        steps = _STEP.findall(plan)
        scans = sum(bool(_FILE_SCAN.match(step)) for step in steps)
        is_known = (
            steps
            and all(_FILE_SCAN.match(step) or _PURE_STEP.match(step) for step in steps)
            and plan.count("\nLocation: InMemoryFileIndex") == scans
            and not _UNSEEN.search(_ABOUT_FILES.sub("", plan))
        )
        if is_known:
            return _NUMBERING.sub("", plan), _file_versions(df)
    except Exception as error:
        logger.info("Saving anew, since the inputs cannot be checked: %s", error)
    return object()


def _plan(df: DataFrame) -> str:
    """The plan, made anew to hold today's value of `current_date()`. Only `explain` gives its text."""
    with contextlib.redirect_stdout(io.StringIO()) as text:
        df.alias("anew").explain("formatted")
    return text.getvalue()


def _file_versions(df: DataFrame) -> object:
    """Each input file, with its size and its time. Spark is asked, since it has the credentials."""
    urls = sorted(df.inputFiles())
    if not urls:
        return None
    patterns = [re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", unquote(url)) for url in urls]
    files = df.sparkSession.read.format("binaryFile").option("recursiveFileLookup", True).load(patterns)
    return urls, sorted(files.selectExpr("path", "length", "unix_micros(modificationTime)").collect())
