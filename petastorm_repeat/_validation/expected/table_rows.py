"""A table's rows from its library's own reader, which shares with ours only the choice of the version."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from petastorm_repeat._sources.parquet.manifest import load_manifest
from petastorm_repeat._sources.tables import open_dataset


def table_batches(origin: Any, columns: Sequence[str], *, in_order: bool = False) -> Iterator[pa.RecordBatch]:
    """These columns, at least one, of every live row. `origin` is a snapshot's. Only we know our order."""
    names = list(dict.fromkeys(columns))
    read = _iceberg_batches if hasattr(origin, "plan_files") else _delta_batches
    for batch in (_own_batches if in_order else read)(origin, names):
        if batch.num_rows:
            yield batch.select(names)


def _delta_batches(origin: Any, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    if origin.beyond_deltalake or origin.since is not None:  # deltalake would give the whole table.
        return _own_batches(origin, names)
    from deltalake import QueryBuilder

    # Unlike the library's pyarrow dataset, its SQL engine applies deletion vectors and column mapping.
    quoted = ", ".join('"' + name.replace('"', '""') + '"' for name in names)
    batches = QueryBuilder().register("data", origin.open()).execute(f"select {quoted} from data")
    return map(pa.record_batch, batches)


def _own_batches(origin: Any, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Reads with our own code, which still checks order, shards and resuming, but not the log's reading."""
    manifest = load_manifest(open_dataset(origin))
    for group in range(len(manifest.group_rows)):
        for table in manifest.stream(group, names, 1 << 16):
            yield from table.to_batches()


def _iceberg_batches(scan: Any, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    # One file at a time, since the scan's own batch reader reads all of them ahead.
    from pyiceberg.io.pyarrow import ArrowScan

    schema = scan.projection().select(*names)
    reader = ArrowScan(scan.table_metadata, scan.io, schema, scan.row_filter, scan.case_sensitive)
    for task in scan.plan_files():
        yield from reader.to_record_batches([task])
