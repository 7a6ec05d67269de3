"""Writing a Petastorm dataset with no Spark and no JVM."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from petastorm_repeat._schema.row_coding import encode_row
from petastorm_repeat._schema.storage import arrow_type_of
from petastorm_repeat._schema.stored import ROW_GROUPS_PER_FILE_KEY, UNISCHEMA_KEY, dump_schema
from petastorm_repeat._schema.unischema import Unischema
from petastorm_repeat._sources.stores.urls import Filesystem, Location, resolve
from petastorm_repeat._writing.destination import Destination
from petastorm_repeat._writing.files import naming, write_file
from petastorm_repeat._writing.part_files import PartFiles, row_group_bytes
from petastorm_repeat._writing.partitioning import check_partition_columns, partition_folder
from petastorm_repeat._writing.sidecar import COMMON_METADATA, encode_counts, sidecar_bytes

__all__ = ["write_dataset"]

_DEFAULT_ROW_GROUP_MB = 32


def write_dataset(
    url: Location,
    schema: Unischema,
    rows: Iterable[Mapping[str, Any] | tuple[Any, ...]],
    *,
    row_group_size_mb: float | None = None,
    partition_by: Sequence[str] | str = (),
    overwrite: bool = False,
    filesystem: Filesystem | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write rows as a dataset that this package, Petastorm and Spark all read.

    Rows are streamed: about four row groups, or 64 MB if that is more, are held at once. Within a
    partition they are stored in the order given. A write that fails leaves what was there before, and one
    that is killed leaves nothing that reads as a part of a dataset.

    A killed write leaves a `_temporary-*` folder that you may delete. If it was moving its files into place,
    `INCOMPLETE-WRITE.txt` makes readers refuse the folder, though not a list of its files, and the earlier
    files are in place or in `_replaced-*`. Write again with `overwrite=True`. A writer that is silent for 20
    seconds while it moves files is taken for dead, so do not suspend one. Spark's writes take no such lock.

    Args:
        url: The dataset's folder, as a path or a URL.
        schema: Each value is checked against its field and encoded by its codec.
        rows: Dicts or named tuples. They may come from a reader of the dataset being overwritten.
        row_group_size_mb: Encoded size of a row group before compression; 32 by default. Smaller groups
            shuffle better and need less memory to read; very small ones are slow to read.
        partition_by: Fields whose values become `name=value` folders.
        overwrite: Replace the dataset in the folder. Files that are not part of one are never deleted.
        filesystem: A pyarrow or fsspec filesystem to use. By default the URL's scheme chooses one.
        storage_options: Arguments for the filesystem that the scheme chooses, such as credentials.

    Raises:
        FileExistsError: The folder holds data and `overwrite` is False, it holds a file that is not Parquet,
            the path is a file, or another writer has written there meanwhile.
        ValueError: A row does not fit the schema, or an argument is not valid.
        TypeError: A field of single values is given several.
        OSError: A file cannot be written.
    """
    stored_schema = dump_schema(schema)
    group_bytes = row_group_bytes(_DEFAULT_ROW_GROUP_MB if row_group_size_mb is None else row_group_size_mb)
    if isinstance(rows, Mapping | str) or not isinstance(rows, Iterable):
        raise ValueError(f"rows must be an iterable of dicts, but got a {type(rows).__name__}.")
    if not schema.fields:
        raise ValueError("A dataset needs at least one field, but the schema has none.")
    keys = [partition_by] if isinstance(partition_by, str) else list(partition_by or ())
    columns = pa.schema([pa.field(f.name, arrow_type_of(f), f.nullable) for f in schema.fields.values()])
    check_partition_columns(columns, keys)
    file_schema = pa.schema([column for column in columns if column.name not in keys])

    filesystem, root = resolve(url, filesystem=filesystem, storage_options=storage_options)
    destination = Destination(filesystem, root, overwrite)
    files = PartFiles(filesystem, destination.staging, file_schema, group_bytes)
    try:
        _add_rows(files, schema, rows, keys)
        files.finish()
        if not files.group_counts:
            file_schema = columns
            files.write_empty(columns)
        entries = {UNISCHEMA_KEY: stored_schema, ROW_GROUPS_PER_FILE_KEY: encode_counts(files.group_counts)}
        with naming(sidecar := posixpath.join(destination.staging, COMMON_METADATA)):
            write_file(filesystem, sidecar, sidecar_bytes(file_schema, entries))
        destination.commit()
    except BaseException:
        files.abandon()
        destination.discard()
        raise


def _add_rows(files: PartFiles, schema: Unischema, rows: Iterable[Any], keys: list[str]) -> None:
    names = list(schema.fields)
    key_places = [names.index(name) for name in keys]
    other_places = [place for place in range(len(names)) if place not in key_places]
    for number, row in enumerate(rows):
        try:
            cells = encode_row(schema, row._asdict() if hasattr(row, "_asdict") else row)
            folder = partition_folder(keys, [cells[place] for place in key_places])
        except (ValueError, TypeError) as error:
            kind = ValueError if isinstance(error, ValueError) else TypeError
            raise kind(f"Row {number}: {error}") from error
        files.add(folder, [cells[place] for place in other_places])
