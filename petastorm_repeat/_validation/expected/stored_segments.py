"""The keys of the segments that a reader's documents make, from their tokens as plain pyarrow reads them."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._validation import keys
from petastorm_repeat._validation.expected.assignment import Assignment, Request
from petastorm_repeat._validation.expected.stored import StoredRows
from petastorm_repeat._validation.expected.stored_keys import StoredKeys
from petastorm_repeat._validation.packs import SegmentKey, key_of_tokens


class StoredSegments(StoredKeys):
    """Where "split" cuts a document depends on all before it, so the documents are read in their order."""

    def __init__(self, request: Request, reader: Any):
        assert isinstance(request.key, SegmentKey)
        super().__init__(reader.dataset.manifest, replace(request, share=None), reader)
        self._pack, self._before, self._asked = request.key.pack, 0, request
        self._reads_in_order = self._pack.method == "split"

    def read(self) -> Assignment:
        if self._asked.share:
            raise ValueError("share cannot divide the documents of packs. Leave it out.")
        return replace(super().read(), skips_padding=False)  # The key leaves padding packs out.

    def _keys(self, rows: StoredRows) -> pa.Table:
        pack, found = self._pack, []
        for cell in rows.cells(pack.field):
            if cell is not None and len(cell):
                tokens = cell if pack.eos is None else np.append(np.asarray(cell, np.int64), pack.eos)
                cuts = range(-self._before % pack.length, len(tokens), pack.length)
                edges = sorted({0, *(cuts if pack.method == "split" else ()), len(tokens)})
                found += [key_of_tokens(tokens[start:stop]) for start, stop in pairwise(edges)]
                self._before += len(tokens)
        return keys.key_table([found])
