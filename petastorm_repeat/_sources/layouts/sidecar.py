"""`_common_metadata` and `_metadata`: what a dataset's writer recorded about it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq

from petastorm_repeat._schema.stored import ROW_GROUPS_PER_FILE_KEY
from petastorm_repeat._sources.parquet.chunks import check_chunks
from petastorm_repeat._sources.parquet.footer import fetch_footer, open_reader
from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.file_bytes import DataFile, first_open
from petastorm_repeat.errors import PetastormMetadataError

LARGEST_SIDECAR = 256 << 20
REGENERATE = "Write it anew with petastorm-repeat-generate-metadata"


def read_sidecar(store: Store, file: DataFile) -> pq.FileMetaData:
    try:
        with closing(first_open(store, file)) as source:
            footer = fetch_footer(source, file.size, LARGEST_SIDECAR)
        check_chunks(metadata := open_reader(pa.BufferReader(footer)).metadata)
        return metadata
    except (OSError, ValueError, pa.ArrowException) as error:
        raise PetastormMetadataError(
            f"Cannot read {file.path}: {error}. {REGENERATE}, or delete it if the dataset is plain Parquet."
        ) from error


def counts_in_key(sidecar: Mapping[bytes, bytes], root: str | None) -> dict[str, int] | None:
    """Each file's number of row groups, by its path from the root, if Petastorm's key is there."""
    if ROW_GROUPS_PER_FILE_KEY not in sidecar:
        return None
    try:
        counts = json.loads(sidecar[ROW_GROUPS_PER_FILE_KEY])
    except (ValueError, RecursionError):
        counts = None
    if not isinstance(counts, dict) or not all(type(n) is int and 0 <= n < 2**31 for n in counts.values()):
        raise PetastormMetadataError(
            f"The row-group counts in the metadata of {root} must be a JSON object of paths and counts, but "
            f"are {sidecar[ROW_GROUPS_PER_FILE_KEY][:60]!r}. {REGENERATE}."
        )
    return counts


def counts_in_summary(summary: pq.FileMetaData) -> dict[str, int] | None:
    groups = map(summary.row_group, range(summary.num_row_groups))
    return dict(Counter(group.column(0).file_path for group in groups if group.num_columns)) or None


def check_counts(recorded: Mapping[str, int] | None, now: Mapping[str, int | None], dataset: object) -> None:
    """Raise if a row group's number may have moved. A count of None is not known."""
    if recorded is None:
        changes = ["the metadata does not say which files it was built from"]
    else:
        changes = [f"{name} is missing" for name, count in recorded.items() if count and name not in now]
        for name, count in now.items():
            if name not in recorded and count != 0:
                changes.append(f"{name} is new")
            elif count not in (None, recorded.get(name, 0)):
                changes.append(f"{name} has {count} row groups, not {recorded[name]}")
    if changes:
        more = f" and {len(changes) - 3} more changes" if len(changes) > 3 else ""
        raise PetastormMetadataError(
            f"The row-group indexes of {dataset} do not describe its files: {'; '.join(changes[:3])}{more}. "
            "Read the whole folder, after running petastorm-repeat-generate-metadata and "
            "build_rowgroup_index again; or use filters in place of the selector."
        )
