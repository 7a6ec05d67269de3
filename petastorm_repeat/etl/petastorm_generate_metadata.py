"""Give an existing dataset new metadata: after files were added or removed, or the metadata was lost."""

from __future__ import annotations

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from petastorm_repeat._schema.stored import ROW_GROUPS_PER_FILE_KEY, ROWGROUPS_INDEX_KEY
from petastorm_repeat._schema.unischema import Unischema
from petastorm_repeat._sources.stores.urls import Location
from petastorm_repeat._spark.command_line import HDFS_DRIVER_HELP, errors_as_messages
from petastorm_repeat._writing.sidecar import stamp
from petastorm_repeat.errors import PetastormMetadataError
from petastorm_repeat.etl.dataset_metadata import get_schema_from_dataset_url

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


__all__ = ["ROWGROUPS_INDEX_KEY", "ROW_GROUPS_PER_FILE_KEY", "generate_petastorm_metadata", "main"]


def generate_petastorm_metadata(
    spark: SparkSession | None,
    dataset_url: Location,
    unischema_class: str | None = None,
    use_summary_metadata: bool = False,
    hdfs_driver: str = "libhdfs3",
) -> None:
    """Replace a dataset's metadata in one step. Indexes stay, unless the files have changed.

    Args:
        spark: Is not used, since only footers are read. It may be None.
        dataset_url: The dataset's folder.
        unischema_class: The dotted name of a `Unischema` to import. By default the stored schema is kept.
        use_summary_metadata: Also write `_metadata`, which holds every file's footer.
        hdfs_driver: Has no effect: HDFS is always reached through libhdfs.

    Raises:
        ValueError: `unischema_class` names no `Unischema`, or it is None and no usable schema is stored.
        FileNotFoundError: There are no data files at the URL.
        PetastormMetadataGenerationError: A summary is needed, but the files differ in their schemas.
    """
    if unischema_class is not None:
        schema = _import_schema(unischema_class)
    else:
        try:
            schema = get_schema_from_dataset_url(dataset_url)
        except PetastormMetadataError as error:
            raise ValueError(
                f"{dataset_url} has no usable schema, so unischema_class must name one, as in "
                f"'my_package.schemas.MySchema'. The cause: {error}"
            ) from error
    stamp(dataset_url, schema, with_summary=use_summary_metadata)


def _import_schema(name: str) -> Unischema:
    rule = "unischema_class must be the dotted name of a petastorm_repeat Unischema"
    try:
        schema = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{rule}, but {name!r} cannot be imported: {error}. Check PYTHONPATH.") from error
    if not isinstance(schema, Unischema):
        raise ValueError(f"{rule}, but {name!r} is a {type(schema)}.")
    return schema


def _main(args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="petastorm-repeat-generate-metadata", description=__doc__)
    parser.add_argument("--dataset_url", "--dataset-url", required=True, help="the dataset's folder")
    parser.add_argument(
        "--unischema_class",
        "--unischema-class",
        help="dotted name of a Unischema, such as my_package.schemas.MySchema (default: the stored one)",
    )
    parser.add_argument("--use-summary-metadata", action="store_true", help="also write _metadata")
    parser.add_argument("--master", help="accepted for compatibility; no Spark is started")
    parser.add_argument("--spark-driver-memory", default="4g", help="likewise")
    parser.add_argument("--hdfs-driver", default="libhdfs3", help=HDFS_DRIVER_HELP)
    options = parser.parse_args(args)
    with errors_as_messages():
        generate_petastorm_metadata(
            None, options.dataset_url, options.unischema_class, options.use_summary_metadata
        )


def main() -> None:
    """Run `petastorm-repeat-generate-metadata` with the process's arguments. See its `--help`.

    Raises:
        SystemExit: The arguments are not valid, or the metadata cannot be written.
    """
    _main(sys.argv[1:])


if __name__ == "__main__":
    main()
