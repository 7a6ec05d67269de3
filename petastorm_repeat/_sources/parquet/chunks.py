"""Safe access to a footer's column chunks.

pyarrow checks a chunk's description only when Python asks for it, and if it is damaged, aborts the process.
"""

from __future__ import annotations

import pyarrow as pa
import pyarrow.parquet as pq

_USUAL_WIDTHS = (4, 8, 16, 32)


def check_chunks(metadata: pq.FileMetaData) -> None:
    """Raise OSError or one of Arrow's errors, unless `metadata.row_group(i).column(j)` is safe for all.

    To plan a buffered read, pyarrow makes the same checks, and there it does raise. The plan is for a file of
    any size, which is closed before a byte is asked of it.
    """
    reader, some_memory = pq.ParquetReader(), pa.allocate_buffer(1)
    with pa.BufferReader(pa.foreign_buffer(some_memory.address, 1 << 62, some_memory)) as no_file:
        reader.open(no_file, metadata=metadata, pre_buffer=True)
    try:
        next(reader.iter_batches(1, range(metadata.num_row_groups), use_threads=False), None)
    except (OSError, pa.ArrowInvalid) as error:
        if "closed BufferReader" not in str(error):
            raise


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
