"""Print a dataset's schema and row-group indexes."""

import argparse
import sys
from collections.abc import Sequence

from petastorm_repeat._petastorm.parquet_dataset import ParquetDataset
from petastorm_repeat._schema.stored import ROWGROUPS_INDEX_KEY
from petastorm_repeat._sources.layouts.listing import list_dataset
from petastorm_repeat._spark.command_line import HDFS_DRIVER_HELP, errors_as_messages
from petastorm_repeat.etl.dataset_metadata import infer_or_load_unischema
from petastorm_repeat.etl.rowgroup_indexing import get_row_group_indexes

__all__ = ["main"]


def _print_indexes(dataset: ParquetDataset, skipped: Sequence[str], with_values: bool) -> None:
    if ROWGROUPS_INDEX_KEY not in dataset.listing.sidecar:
        print("No row-group indexes.")
        return
    for name, indexer in get_row_group_indexes(dataset).items():
        if name not in skipped:
            print(f"Index {name} on {', '.join(indexer.column_names)}: {len(indexer.indexed_values)} values")
            for value in indexer.indexed_values if with_values else ():
                print(f"  {value}: row groups {sorted(indexer.get_row_group_indexes(value))}")


def _main(args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m petastorm_repeat.etl.metadata_util", description=__doc__)
    parser.add_argument("--dataset-url", "--dataset_url", required=True, help="the dataset's folder")
    parser.add_argument("--schema", action="store_true", help="print the schema alone")
    parser.add_argument("--index", action="store_true", help="print the indexes alone")
    parser.add_argument("--print-values", action="store_true", help="list each indexed value's row groups")
    parser.add_argument("--skip-index", nargs="+", default=[], help="names of indexes to leave out")
    parser.add_argument("--hdfs-driver", default="libhdfs3", help=HDFS_DRIVER_HELP)
    options = parser.parse_args(args)
    with errors_as_messages():
        dataset = ParquetDataset(list_dataset(options.dataset_url))
        if options.schema or not options.index:
            print(infer_or_load_unischema(dataset))
        if options.index or not options.schema:
            _print_indexes(dataset, options.skip_index, options.print_values)


def main() -> None:
    """Print the schema and indexes of the dataset that the process's arguments name. See `--help`.

    Raises:
        SystemExit: The arguments are not valid, or the metadata cannot be read.
    """
    _main(sys.argv[1:])


if __name__ == "__main__":
    main()
