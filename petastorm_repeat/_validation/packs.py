"""With a pack, a sample is a segment, and its key is made of its tokens."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from petastorm_repeat._validation.fields import Key, find, padding_flags
from petastorm_repeat._validation.keys import as_numpy


class SegmentKey(Key):
    def __init__(self, key: Key, pack: Any):
        if key.names != (pack.field,):
            raise ValueError(
                f"A pack's segments are told apart by their tokens, so the key must be {pack.field!r}, but "
                f"got {key.function or list(key.names)}."
            )
        super().__init__(pack.field)
        self.pack = pack

    def parts(self, element: Any) -> list[Any]:
        """The tokens, their positions, their segments' numbers, and whether each pack is padding."""
        numbers, flags = find(element, "seq_idx"), padding_flags(element)
        if numbers is not None:
            numbers = numbers + 1
        elif (numbers := find(element, "segment_ids")) is None:
            raise ValueError(
                "To check packs, the elements need segment_ids, or the form of Pack(flatten=True). Watch the "
                "pipeline before the step that drops that field."
            )
        return [
            *super().parts(element),
            self._field(element, "position_ids"),
            numbers,
            False if flags is None else flags,
        ]

    def of_samples(self, parts: Sequence[Any]) -> Sequence[Any]:
        tokens, positions, numbers, is_padding = (np.ravel(as_numpy(each)) for each in parts)
        edges = np.append(np.flatnonzero(positions == 0), len(tokens)).tolist()
        if edges[0]:  # These tokens have lost their start.
            edges.insert(0, 0)
        keys = []
        is_flat = len(tokens) < len(is_padding) * self.pack.length
        if is_flat and is_padding.any() and not is_padding.all():
            raise ValueError(
                "A flat batch does not show which tokens are of a padding pack. Do not flatten it."
            )
        for start, stop in pairwise(edges):
            if numbers[start] and not is_padding[min(start // self.pack.length, len(is_padding) - 1)]:
                keys.append(key_of_tokens(tokens[start:stop]))
        return [keys]


def key_of_tokens(tokens: np.ndarray) -> str:
    digest = hashlib.sha256(np.asarray(tokens, np.int64).tobytes()).hexdigest()[:16]
    return f"{len(tokens)} tokens from {tokens[:3].tolist()} {digest}"
