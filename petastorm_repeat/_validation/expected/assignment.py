"""A worker's part of the expected keys, and the request by which those are read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from petastorm_repeat._validation.fields import Key
from petastorm_repeat._validation.log import ExpectedKeys, Kept, whole_of
from petastorm_repeat._validation.recording.iterables import length_of


@dataclass(frozen=True)
class Assignment:
    """What all workers together should deliver, and this worker's part in that."""

    whole: ExpectedKeys | None = None
    shard: tuple[int, int] | None = None
    rows: int | None = None  # Of one epoch of this worker.
    allow_missing: int = 0  # The rows of the short batch that the reader drops in each epoch.
    whole_batches: int | None = None  # The batch size, if that number is only a bound.
    skips_padding: bool = True
    bad_keys: tuple[Callable[[], list[pa.Table]], ...] = ()
    is_of_reader: bool = False
    ranks: int = 1  # Whose samples this validator sees.

    @property
    def delivered_rows(self) -> int | None:
        return None if self.rows is None else self.rows - self.allow_missing

    def find_bad_keys(self) -> list[pa.Table]:
        return [table for find in self.bad_keys for table in find()]

    def of_all_workers(self, gather: Callable[[Any], list[Any]]) -> Assignment:
        """The assignment of a validator that sees all workers' samples. `gather` lists each one's value."""
        ranks = len(gather(None))
        if self.whole is None and ranks > 1:
            raise ValueError(
                f"On {ranks} ranks a validator needs `expected`, or ranks that all read the same rows would "
                "pass. Give it the dataset's URL, the reader or the keys."
            )
        if self.whole is None or self.shard is None:
            return replace(self, ranks=ranks)
        whole = whole_of(gather(self.whole)) if self.whole.share else self.whole
        return replace(
            self,
            whole=replace(whole, left_out=0),
            shard=None,
            rows=whole.epoch_rows,
            allow_missing=whole.left_out + sum(gather(self.allow_missing)),
            whole_batches=None,
            ranks=ranks,
        )

    def batched_by(self, loader: Any) -> Assignment:
        """Allows for the short last step that a loader of ours leaves out, as its length shows."""
        size = (
            getattr(loader, "batch_size", None) if self.is_of_reader and hasattr(loader, "reader") else None
        )
        if not isinstance(size, int) or self.rows is None or (steps := length_of(loader)) is None:
            return self
        whole_steps, rest = divmod(self.rows, size * self.ranks)
        return replace(self, allow_missing=max(self.allow_missing, rest)) if steps == whole_steps else self


@dataclass(frozen=True)
class Request:
    """Which of the expected keys to keep, and how."""

    key: Key
    keep: type[Kept]
    share: tuple[int, int] | None

    def includes(self, piece: int) -> bool:
        return self.share is None or piece % self.share[1] == self.share[0]
