"""Whether folders tell the truth about a column that the files hold too."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import pyarrow as pa

from petastorm_repeat._sources.layouts.listing import Listing
from petastorm_repeat.errors import DataReadError

_ROWS_AT_ONCE = 1 << 16


class _Stored(Protocol):
    """A manifest that reads the column from the files, and not from the folders' names."""

    files: Any
    group_file: Any
    group_index: Any
    group_rows: Any

    def layout(self, file_number: int, /) -> Any: ...

    def file_metadata(self, file_number: int, /) -> Any: ...

    def stream(self, group: int, columns: Sequence[str], batch_rows: int, /) -> Iterator[pa.Table]: ...


def folders_agree(listing: Listing, stored: _Stored, name: str) -> bool:
    """Whether every stored value of the column is the one that its file's folder gives."""
    if any(name not in file.partition for file in listing.files):
        return False
    for group, number in enumerate(stored.group_file.tolist()):
        if not stored.layout(number).leaves_of.get(name) or not stored.group_rows[group]:
            continue
        value = listing.partition_scalar(stored.files[number], name)
        if not (_statistics_show(stored, group, name, value) or _rows_show(stored, group, name, value)):
            return False
    return True


def _statistics_show(stored: _Stored, group: int, name: str, value: pa.Scalar) -> bool:
    number = int(stored.group_file[group])
    known = stored.layout(number).statistics(
        stored.file_metadata(number).row_group(int(stored.group_index[group])), name
    )
    if known is None or not known.has_null_count:
        return False
    if not value.is_valid:
        return known.null_count == stored.group_rows[group]
    # Bounds leave NaN out.
    if known.null_count or not known.has_min_max or pa.types.is_floating(value.type):
        return False
    with contextlib.suppress(ValueError, OverflowError):
        return known.min == known.max == value.as_py()
    return False


def _rows_show(stored: _Stored, group: int, name: str, value: pa.Scalar) -> bool:
    # What cannot be read proves nothing. It is an error only for a reader that wants it.
    with contextlib.suppress(DataReadError, pa.ArrowException):
        for table in stored.stream(group, [name], _ROWS_AT_ONCE):
            found = table[name].unique()
            # As text, so that NaN equals itself.
            if len(found) != 1 or not (found[0].as_py() == value.as_py() or repr(found[0]) == repr(value)):
                return False
        return True
    return False
