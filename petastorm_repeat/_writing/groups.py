"""Decodes whole row groups and indexes them, here or on Spark's executors."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from petastorm_repeat._checks import warn_caller
from petastorm_repeat._columns import CellError, decode_column, infer_field, normalize_column, to_cells
from petastorm_repeat._schema.indexers import RowGroupIndexerBase
from petastorm_repeat._schema.stored import ROWGROUPS_INDEX_KEY, dump_indexes, load_indexes
from petastorm_repeat._schema.unischema import Unischema, UnischemaField
from petastorm_repeat._sources.parquet.manifest import Manifest
from petastorm_repeat._writing.sidecar import folder_of, has_current_indexes, record_files
from petastorm_repeat.errors import PetastormMetadataError

_ROWS_AT_ONCE = 256
_MOST_TASKS = 2000


def schema_of(manifest: Manifest) -> Unischema:
    stored = manifest.listing.stored_schema
    return Unischema("inferred_schema", map(infer_field, manifest.arrow_schema)) if stored is None else stored


def decoded_rows(
    manifest: Manifest, group: int, fields: Sequence[UnischemaField]
) -> Iterator[tuple[Any, ...]]:
    """The group's rows, with the values that a row reader gives."""
    first_row = 0
    for table in manifest.stream(group, [field.name for field in fields], _ROWS_AT_ONCE):
        try:
            stored = map(normalize_column, table.columns, table.schema)
            cells = [
                to_cells(decode_column(c, field), field) for c, field in zip(stored, fields, strict=True)
            ]
        except CellError as error:
            row = "" if error.row is None else f"row {first_row + error.row} of "
            raise error.kind(f"In {row}{manifest.describe(group)}: {error}") from error
        yield from zip(*cells, strict=True)
        first_row += table.num_rows


def distribute(spark_context: Any, manifest: Manifest, work: Any) -> Any:
    """An RDD of all that `work(manifest, group_numbers)` yields, over the row groups that have rows."""
    groups = manifest.group_rows.nonzero()[0].tolist()
    shared = spark_context.broadcast(manifest)
    tasks = spark_context.parallelize(groups, min(max(len(groups), 1), _MOST_TASKS))
    return tasks.mapPartitions(lambda numbers: work(shared.value, numbers))


def build_indexes(manifest: Manifest, indexers: Sequence[RowGroupIndexerBase], spark_context: Any) -> None:
    folder_of(manifest.listing)
    fields = _indexed_fields(schema_of(manifest), indexers)
    dump_indexes({indexer.index_name: indexer for indexer in indexers})  # Refuse now, not after the job.
    work = functools.partial(_index_groups, indexers=indexers, fields=fields)
    if spark_context is None:
        (built,) = work(manifest, manifest.group_rows.nonzero()[0].tolist())
    else:
        built = distribute(spark_context, manifest, work).reduce(_merge)
    indexes = {**_earlier_indexes(manifest), **{indexer.index_name: indexer for indexer in built}}
    record_files(manifest, {ROWGROUPS_INDEX_KEY: dump_indexes(indexes)})


def _indexed_fields(schema: Unischema, indexers: Sequence[RowGroupIndexerBase]) -> list[UnischemaField]:
    if not indexers or not all(isinstance(indexer, RowGroupIndexerBase) for indexer in indexers):
        raise ValueError(f"indexers must be a list such as [SingleFieldIndexer(...)], but got {indexers!r}.")
    names = [indexer.index_name for indexer in indexers]
    if len(set(names)) < len(names):
        raise ValueError(f"Each index needs a name of its own, but got {names}.")
    columns = list(dict.fromkeys(column for indexer in indexers for column in indexer.column_names))
    if not columns or any(column not in schema.fields for column in columns):
        raise ValueError(f"Indexes must be on the fields {list(schema.fields)}, but got {columns}.")
    return [schema.fields[column] for column in columns]


def _index_groups(
    manifest: Manifest,
    groups: Iterable[int],
    *,
    indexers: Sequence[RowGroupIndexerBase],
    fields: Sequence[UnischemaField],
) -> Iterator[list[RowGroupIndexerBase]]:
    built = copy.deepcopy(list(indexers))
    names = [field.name for field in fields]
    for group in groups:
        rows = [dict(zip(names, row, strict=True)) for row in decoded_rows(manifest, group, fields)]
        for indexer in built:
            indexer.build_index(rows, group)
    yield built


def _merge(left: list[RowGroupIndexerBase], right: list[RowGroupIndexerBase]) -> list[RowGroupIndexerBase]:
    return list(map(operator.add, left, right))


def _earlier_indexes(manifest: Manifest) -> dict[str, RowGroupIndexerBase]:
    if not has_current_indexes(manifest):
        return {}
    try:
        return load_indexes(manifest.listing.sidecar[ROWGROUPS_INDEX_KEY])
    except PetastormMetadataError as error:
        warn_caller(f"The earlier indexes are replaced. {error}")
        return {}
