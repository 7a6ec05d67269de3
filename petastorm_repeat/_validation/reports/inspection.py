"""A dataset's shape, from its footers: what decides how it will read, shuffle and shard."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import pyarrow as pa

from petastorm_repeat._sources.layouts.listing import Listing
from petastorm_repeat._sources.parquet.chunks import chunk_statistics
from petastorm_repeat._sources.parquet.manifest import Manifest, load_manifest
from petastorm_repeat._sources.tables import Snapshot
from petastorm_repeat._validation.expected.stored import OpenFile, for_each_file

_SORTED_SHARE = 0.8  # Under 1, so that files which are each sorted count too.


@dataclass(frozen=True)
class _FileFacts:
    group_rows: list[int]
    group_bytes: list[int]
    types: dict[str, str]
    present: Counter[str]  # Values that are not null.
    bounds: dict[str, list[tuple[Any, Any]]]  # The least and the greatest value of each row group.


def describe_dataset(listing: Listing) -> dict[str, Any]:
    if isinstance(listing, Snapshot):
        manifest = load_manifest(listing)
        files = [_live_facts(manifest, number) for number in range(len(listing.files))]
    else:
        if listing.partition_schema.names:
            listing = load_manifest(listing).listing  # Footers may correct what the folders suggest.
        files = list(for_each_file(listing, listing.files, _facts))
    group_rows = [rows for file in files for rows in file.group_rows]
    declared = listing.stored_schema.fields if listing.stored_schema else {}
    columns = [
        {
            "name": name,
            "type": " | ".join(dict.fromkeys(file.types[name] for file in files if name in file.types)),
            "partition": name in listing.partition_schema.names,
            "field": _declared(declared[name]) if name in declared else None,
            "nulls": sum(group_rows) - sum(file.present[name] for file in files),
            "sorted": len({file.partition.get(name) for file in listing.files}) > 1
            or _is_sorted([pair for file in files for pair in file.bounds.get(name, ())]),
        }
        for name in dict.fromkeys(name for file in files for name in file.types)
    ]
    return {
        "rows": sum(group_rows),
        **({} if listing.table_version is None else {"table_version": listing.table_version}),
        "files": len(files),
        "row_groups": len(group_rows),
        "bytes": sum(file.size for file in listing.files),
        "petastorm_schema": listing.stored_schema._name if listing.stored_schema else None,
        "rows_per_file": _spread([sum(file.group_rows) for file in files]),
        "rows_per_row_group": _spread(group_rows),
        "bytes_per_row_group": _spread([size for file in files for size in file.group_bytes]),
        "columns": columns,
    }


def _facts(file: OpenFile) -> _FileFacts:
    footer, partitions = file.parquet.metadata, file.listing.partition_schema
    groups = [footer.row_group(group) for group in range(footer.num_row_groups)]
    present: Counter[str] = Counter()
    bounds: dict[str, list[tuple[Any, Any]]] = {}
    leaf = 0
    for field in file.schema:
        for number, group in enumerate(groups):
            known = chunk_statistics(footer, number, leaf)
            if known is not None and known.has_min_max and not field.type.num_fields:
                bounds.setdefault(field.name, []).append((known.min_raw, known.max_raw))
            # In a nested column the statistics count empty lists and null members too.
            if (
                known is not None
                and known.has_null_count
                and not (field.type.num_fields and known.null_count)
            ):
                present[field.name] += group.num_rows - known.null_count
            elif field.name in file.encrypted:
                present[field.name] += group.num_rows  # Its nulls cannot be counted.
            elif group.num_rows:
                present[field.name] += group.num_rows - file.read(number, field.name).null_count
        leaf += _leaves(field.type)
    stored = {
        field.name: str(field.type) + " (encrypted)" * (field.name in file.encrypted) for field in file.schema
    }
    types = {}
    for name in file.names:
        if name in partitions.names:
            value = file.listing.partition_scalar(file.file, name)
            types[name], present[name] = str(value.type), footer.num_rows * value.is_valid
        elif name in stored:
            types[name] = stored[name]
        elif name in file.file.partition:
            types[name], present[name] = "folder", footer.num_rows * (file.file.partition[name] is not None)
        else:
            types[name], present[name] = "int64", footer.num_rows  # pandas' index
    return _FileFacts(
        [group.num_rows for group in groups], [g.total_byte_size for g in groups], types, present, bounds
    )


def _live_facts(manifest: Manifest, number: int) -> _FileFacts:
    """The facts of a table's file. Its footer counts deleted rows, so it can only show a lack of nulls."""
    layout, footer = manifest.layout(number), manifest.file_metadata(number)
    facts = _FileFacts([], [], {each.name: str(each.type) for each in manifest.arrow_schema}, Counter(), {})
    for group in range(*manifest.group_file.searchsorted([number, number + 1])):
        stored, rows = footer.row_group(int(manifest.group_index[group])), int(manifest.group_rows[group])
        facts.group_rows.append(rows)
        facts.group_bytes.append(stored.total_byte_size)
        for name in facts.types:
            known = layout.statistics(stored, name) if name in layout.leaves_of else None
            if known is not None and known.has_min_max:
                facts.bounds.setdefault(name, []).append((known.min_raw, known.max_raw))
            is_full = known is not None and known.has_null_count and not known.null_count
            pieces = () if is_full else manifest.stream(group, [name], 1 << 16)
            facts.present[name] += rows - sum(piece[name].null_count for piece in pieces)
    return facts


def _is_sorted(bounds: Sequence[tuple[Any, Any]]) -> bool:
    """Whether nearly every row group begins where the one before has ended, upwards or downwards."""
    # Two groups of one and the same value say nothing: a rare label has many of those in any order.
    pairs = [(a, b) for a, b in pairwise(bounds) if type(a[0]) is type(b[0]) and len({*a, *b}) > 1]
    rising, falling = sum(a[1] <= b[0] for a, b in pairs), sum(a[0] >= b[1] for a, b in pairs)
    return bool(pairs) and max(rising, falling) >= _SORTED_SHARE * len(pairs)


def _leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaves(kind.field(child).type) for child in range(kind.num_fields)) or 1


def _declared(field: Any) -> str:
    dtype = getattr(field.numpy_dtype, "__name__", field.numpy_dtype)
    return " ".join(str(part) for part in (dtype, field.shape, field.codec) if part)


def _spread(values: Sequence[int]) -> dict[str, Any]:
    """Skew is the largest over the mean: 1 when all are alike."""
    values = values or [0]
    skew = round(max(values) / statistics.fmean(values), 2) if any(values) else 1.0
    return {"min": min(values), "median": statistics.median_low(values), "max": max(values), "skew": skew}
