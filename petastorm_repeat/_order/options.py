"""What, beside the row counts, the seed and the epoch, fixes an order."""

from dataclasses import dataclass, field
from typing import Literal

Remainder = Literal["keep", "drop", "pad"]


@dataclass(frozen=True)
class Shuffle:
    row_groups: bool = True
    rows: bool = False
    slices: int = 1  # shuffle_row_drop_partitions
    buffer_size: int = 0
    shift_ratio: float = 0.0
    in_memory: bool = False  # The in-memory loader's permutation, which has a key of its own.

    @property
    def joins_groups(self) -> bool:
        return self.buffer_size > 1

    @property
    def is_random(self) -> bool:
        return self.row_groups or self.rows or self.joins_groups


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1
    remainder: Remainder = "keep"
    each_epoch: bool = False
    virtual: int = 0  # the number of virtual shards, if there are any
    is_given: bool = field(default=True, compare=False)  # False if the user has named no shard.

    @property
    def needs_lengths(self) -> bool:
        """Whether the selected rows must be counted before they are divided."""
        return self.remainder != "keep" or self.virtual > 0
