"""Refuses a split by position whose parts would overlap. Either part is right by itself."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class _Edge(NamedTuple):
    row: float
    is_fixed: bool  # The same rows lie on each side of it in every iteration, and none on both.
    is_peek: bool = False


@dataclass
class _Edges:
    """Of all the parts that have been cut from one dataset."""

    stops: set[_Edge] = field(default_factory=set)
    starts: set[_Edge] = field(default_factory=set)
    first_filter: bytes | None = None


_edges_by_reader: weakref.WeakKeyDictionary[object, dict[Hashable, _Edges]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Cut:
    """The rows of an iteration that take() and skip() have left."""

    edges: _Edges
    element_rows: int
    start: float = 0
    stop: float = math.inf

    @classmethod
    def whole(cls, reader: object, shard: Hashable, element_rows: int) -> Cut:
        return cls(_edges_by_reader.setdefault(reader, defaultdict(_Edges))[shard], element_rows)

    def batched(self, size: int) -> Cut:
        return replace(self, element_rows=self.element_rows * size)

    def reordered(self) -> Cut:
        """Whatever is cut from a part that has been shuffled or repeated stays inside that part."""
        return self if (self.start, self.stop) == (0, math.inf) else Cut(_Edges(), self.element_rows)

    def note_filter(self, graph: Any) -> None:
        """Of the function that filters what enumerate() has numbered, in an order that is not fixed."""
        if any(op.type != "Identity" for op in graph.inputs[0].consumers()):
            mine = graph.as_graph_def().SerializeToString(deterministic=True)
            self.edges.first_filter = self.edges.first_filter or mine
            if mine != self.edges.first_filter:
                raise _overlap("Two filters on the numbers of enumerate()")

    def after(self, call: str, count: int, *, is_fixed: bool) -> Cut:
        row = self.start + count * self.element_rows
        if not self.start < row < self.stop:
            return self
        if call == "take":
            stop = _Edge(row, is_fixed, is_peek=count == 1)
            for start in self.edges.starts:
                _check(stop, start)
            self.edges.stops.add(stop)
            return replace(self, stop=row)
        start = _Edge(row, is_fixed)
        for stop in self.edges.stops:
            _check(stop, start)
        self.edges.starts.add(start)
        return replace(self, start=row)


def _check(stop: _Edge, start: _Edge) -> None:
    meets = stop.row == start.row and not (stop.is_fixed and start.is_fixed)
    leaves_a_gap = stop.row < start.row and not (stop.is_fixed or start.is_fixed or stop.is_peek)
    if meets or leaves_a_gap:
        raise _overlap(f"A take() of {stop.row:,} rows and a skip() of {start.row:,}")


def _overlap(parts: str) -> ValueError:
    return ValueError(
        f"{parts} do not split this dataset: it is shuffled anew in each iteration, or has several epochs, "
        "so the parts would overlap. Split with predicates.in_pseudorandom_split, or pass "
        "shuffle_row_groups=False and num_epochs=1, and shuffle and repeat after the split. If it is no "
        "split, make the dataset with fuse=False."
    )
