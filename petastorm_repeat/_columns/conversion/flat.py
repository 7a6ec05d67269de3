"""A batch of packs in transformers' padding-free form: one row of all its tokens."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from petastorm_repeat._columns.blocks.block import Block
from petastorm_repeat._schema.pack import POSITIONS, SEGMENTS

ADDED = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def flat_names(names: Iterable[str]) -> list[str]:
    return [*(name for name in names if name != SEGMENTS), *ADDED]


def flattened(packs: Block) -> dict[str, Any]:
    """A field with one value for each pack stays as it is."""
    is_token = packs.columns[SEGMENTS] > 0
    batch = {
        name: column[is_token][np.newaxis] if column.ndim > 1 else column
        for name, column in packs.columns.items()
        if name != SEGMENTS
    }
    (positions,) = batch[POSITIONS]
    edges = np.append(np.flatnonzero(positions == 0), len(positions)).astype(np.int32)
    lengths = np.diff(edges)
    numbers, longest = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths), int(lengths.max())
    return batch | dict(zip(ADDED, (numbers[np.newaxis], edges, edges.copy(), longest, longest), strict=True))
