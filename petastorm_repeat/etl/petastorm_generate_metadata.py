"""Give an existing dataset new metadata: after files were added or removed, or the metadata was lost."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

from petastorm_repeat._schema.stored import ROW_GROUPS_PER_FILE_KEY, ROWGROUPS_INDEX_KEY
from petastorm_repeat._schema.unischema import Unischema
from petastorm_repeat._spark.command_line import HDFS_DRIVER_HELP, errors_as_messages
from petastorm_repeat._writing.sidecar import stamp
from petastorm_repeat.errors import PetastormMetadataError
from petastorm_repeat.etl.dataset_metadata import get_schema_from_dataset_url

__all__ = ["ROWGROUPS_INDEX_KEY", "ROW_GROUPS_PER_FILE_KEY", "generate_petastorm_metadata", "main"]


def generate_petastorm_metadata(
    spark: Any,
    dataset_url: Any,
    unischema_class: str | None = None,
    use_summary_metadata: bool = False,
    hdfs_driver: str = "libhdfs3",
) -> None:
    """Replace the dataset's metadata in one step. Indexes stay, unless the files have changed.

    `unischema_class` is the dotted name of a `Unischema` to import; by default the stored schema is kept.
    Only footers are read, so `spark` is not used and may be None.
    """
    if unischema_class is not None:
        schema = _import_schema(unischema_class)
    else:
        try:
            schema = get_schema_from_dataset_url(dataset_url, hdfs_driver=hdfs_driver)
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
            None,
            options.dataset_url,
            options.unischema_class,
            options.use_summary_metadata,
            options.hdfs_driver,
        )


def main() -> None:
    _main(sys.argv[1:])


if __name__ == "__main__":
    main()
