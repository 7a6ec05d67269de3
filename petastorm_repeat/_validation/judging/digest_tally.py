"""Compares one epoch's digests with the expected one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from petastorm_repeat._validation import keys
from petastorm_repeat._validation.digest import Digest
from petastorm_repeat._validation.judging.tally import FAULT_COLUMNS, Naming, Tally


class DigestReference:
    """The expected keys. Given in several pieces, a key is wanted as often as any one piece has it."""

    def __init__(self, pieces: Sequence[Digest], schema: pa.Schema):
        self.pieces, self.schema = tuple(pieces), schema

    @cached_property
    def _wanted(self) -> Digest | None:
        return Digest.without_overlap(self.pieces)

    def tally(self, runs: Sequence[Digest], *, cover: bool) -> Tally:
        wanted, nothing = self._wanted or Digest.joined(self.pieces), np.zeros(0, np.int64)
        faults, extra = self.schema.empty_table(), nothing
        if not (cover and self.pieces):  # In a part of an epoch, what has yet to come hides the faults.
            naming = Naming.NOT_COMPARED
        elif (found := Digest.joined(runs).less(wanted, self.schema)) is None:
            naming = Naming.TOO_MANY
        elif self._wanted is None and not len(found[1]):
            naming = Naming.NO_STANDARD
        else:
            naming, (faults, extra) = Naming.ALL, found
        # Only the difference is known. A key that came too often is taken to be wanted once.
        times_wanted = np.where(extra > 0, 1, -extra)
        known = {"seen": times_wanted + extra, "wanted": times_wanted}
        for name in FAULT_COLUMNS:
            faults = faults.append_column(name, pa.array(known.get(name, np.full(len(extra), -1))))
        return Tally(keys.in_key_order(faults), wanted.count, nothing, nothing, naming)
