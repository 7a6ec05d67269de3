"""Command-line options that configure a Spark session."""

import argparse
from typing import Any

__all__ = ["add_configure_spark_arguments", "configure_spark"]


def add_configure_spark_arguments(argparser: argparse.ArgumentParser) -> None:
    """Add `--master` and `--spark-session-config`, for `configure_spark`."""
    argparser.add_argument(
        "--master", help="the Spark master, such as local[4] (default: Spark's own choice)"
    )
    argparser.add_argument(
        "--spark-session-config",
        nargs="+",
        metavar="KEY=VALUE",
        help="Spark settings, such as spark.executor.memory=4g",
    )


def configure_spark(spark_session_builder: Any, args: argparse.Namespace) -> Any:
    """Apply the parsed options to a `SparkSession.builder`, and return the builder."""
    if not hasattr(args, "master") or not hasattr(args, "spark_session_config"):
        raise RuntimeError(
            "The arguments lack Spark's options. Call add_configure_spark_arguments on the parser."
        )
    for setting in args.spark_session_config or ():
        key, equals, value = setting.partition("=")
        if not key or not equals:
            raise ValueError(f"Each --spark-session-config item must be KEY=VALUE, but got {setting!r}.")
        spark_session_builder = spark_session_builder.config(key, value)
    return spark_session_builder.master(args.master) if args.master else spark_session_builder
