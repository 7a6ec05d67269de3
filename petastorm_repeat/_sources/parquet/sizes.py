"""What a row group takes in memory, from its footer: decoded, and while it is read in pieces."""

from __future__ import annotations

import re
from collections.abc import Mapping

import pyarrow.parquet as pq

from petastorm_repeat._sources.limits import GroupSize
from petastorm_repeat._sources.parquet.footer import Leaf

_PAGE_BYTES = 1 << 20  # Writers end a page, and a dictionary, at about this size.
_SCRATCH_BYTES = 128 << 10  # A column's read buffer, and its levels for one step.
# Java's writer, which is Spark's, ends a page at so many rows from version 1.11 on.
_JAVA, _JAVA_PAGE_ROWS = re.compile(r"parquet-mr version (\d+)\.(\d+)"), 20_000
_JAVA_LEAST_ROWS, _LEAST_ROWS = 100, 1024  # Writers look at a page's size only that often.


def group_size(metadata: pq.FileMetaData, index: int, leaves: Mapping[int, Leaf]) -> GroupSize:
    group, java = metadata.row_group(index), _JAVA.match(metadata.created_by or "")
    rows = max(group.num_rows, 1)
    most_rows = _JAVA_PAGE_ROWS if java and (int(java[1]), int(java[2])) >= (1, 11) else rows
    decoded = decoder = 0
    for number, leaf in leaves.items():
        chunk = group.column(number)
        stored = max(chunk.total_uncompressed_size, 0)
        decoded += leaf.bytes_in_memory(chunk) if leaf.describes(chunk) else rows * leaf.width
        least = stored * (_JAVA_LEAST_ROWS if java else _LEAST_ROWS) // max(chunk.num_values, 1)
        page = min(max(min(stored * most_rows // rows, _PAGE_BYTES), least), stored)
        # The footer has only the dictionary's compressed size. It is held decoded, beside its buffer.
        packed = (
            max(chunk.data_page_offset - chunk.dictionary_page_offset, 0) if chunk.has_dictionary_page else 0
        )
        saved = max(stored - chunk.total_compressed_size, 0)  # by all its pages
        dictionary = packed and min(packed + saved, max(packed, _PAGE_BYTES))
        decoder += dictionary + max(dictionary, page) + min(_SCRATCH_BYTES, stored)
    return GroupSize(decoded, decoder)
