"""From a Delta or Iceberg table to a snapshot: a listing whose manifest gives the table's live rows."""

from petastorm_repeat._sources.tables.opening import (
    StorageOptions,
    TableObject,
    TableVersion,
    is_table_object,
    open_dataset,
)
from petastorm_repeat._sources.tables.snapshot import Snapshot

__all__ = ["Snapshot", "StorageOptions", "TableObject", "TableVersion", "is_table_object", "open_dataset"]
