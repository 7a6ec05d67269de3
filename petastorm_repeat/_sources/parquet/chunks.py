"""Safe access to a footer's column chunks.

pyarrow checks a chunk's description only when Python asks for it, and if it is damaged, aborts the process.
"""

from __future__ import annotations

import contextlib
import os

import pyarrow as pa
import pyarrow.parquet as pq

_USUAL_WIDTHS = (4, 8, 16, 32)


class _ReadBegan(Exception):
    pass


class _NoData:
    """A file of any size, which cannot be read."""

    closed = False

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        pass

    def tell(self) -> int:
        return 1 << 62

    def read(self, size: int) -> bytes:
        raise _ReadBegan


def check_chunks(metadata: pq.FileMetaData) -> None:
    """Raise OSError or one of Arrow's errors, unless `metadata.row_group(i).column(j)` is safe for all.

    To plan a buffered read, pyarrow makes the same checks, and there it does raise.
    """
    reader = pq.ParquetReader()
    reader.open(pa.PythonFile(_NoData(), mode="r"), metadata=metadata, pre_buffer=True)
    with contextlib.suppress(_ReadBegan):
        next(reader.iter_batches(1, range(metadata.num_row_groups), use_threads=False), None)


def chunk_statistics(metadata: pq.FileMetaData, group: int, leaf: int) -> pq.Statistics | None:
    """Of a footer that has passed `check_chunks`. None also where they may not fit the column's type."""
    column, chunk = metadata.schema.column(leaf), metadata.row_group(group).column(leaf)
    fits = chunk.physical_type == column.physical_type and has_known_width(column)
    return chunk.statistics if fits else None


def has_known_width(column: pq.ColumnSchema) -> bool:
    """Whether anything confirms the width of its values. Bounds that are narrower abort the process."""
    if column.physical_type != "FIXED_LEN_BYTE_ARRAY" or column.length in _USUAL_WIDTHS:
        return True
    if column.logical_type.type == "DECIMAL":
        return column.length == (10**column.precision).bit_length() // 8 + 1
    return column.logical_type.type != "NONE"
