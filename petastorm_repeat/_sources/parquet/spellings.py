"""Names that differ only in case, which Spark and DuckDB take for one column."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import combinations

import pyarrow as pa

from petastorm_repeat._sources.parquet.footer import Layout
from petastorm_repeat._sources.stores.file_bytes import DataFile


def case_conflicts(files: Iterable[tuple[DataFile, Layout | None]]) -> dict[str, str]:
    """An error for each column, folder or struct member that the files spell in different cases."""
    kinds = {(layout, tuple(file.partition)): file.path for file, layout in files}
    spellings: dict[tuple[str, ...], dict[tuple[str, ...], list[str]]] = {}
    for (layout, folders), path in kinds.items() if len(kinds) > 1 else ():
        names = {(folder,) for folder in folders} | {
            n for field in (layout.schema if layout else ()) for n in _member_names(field)
        }
        for name in names:
            spellings.setdefault((*name[:-1], name[-1].casefold()), {}).setdefault(name, []).append(path)
    conflicts = {}
    for found in spellings.values():
        for (one, paths), (other, other_paths) in combinations(found.items(), 2):
            # A file that has both shows that they are two columns.
            if set(paths).isdisjoint(other_paths):
                conflicts[one[0]] = conflicts[other[0]] = (
                    f"{paths[0]} has {'.'.join(one)!r} and {other_paths[0]} has {'.'.join(other)!r}. Names "
                    "that differ in case are different columns, so each would be null in the other's files. "
                    "Rewrite the files with one spelling, or leave both out with schema_fields."
                )
    return conflicts


def _member_names(field: pa.Field) -> Iterator[tuple[str, ...]]:
    yield (field.name,)
    kind = field.type
    while kind.num_fields and not pa.types.is_struct(kind):
        kind = kind.field(0).type
    for index in range(kind.num_fields):
        yield from ((field.name, *name) for name in _member_names(kind.field(index)))
