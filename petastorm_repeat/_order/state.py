"""All that is needed to continue a pipeline. The stored formats are serializers of it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from petastorm_repeat._order.maps.mixture import Quotas
from petastorm_repeat._order.maps.shards import Part
from petastorm_repeat._order.ranges import Ranges


@dataclass(frozen=True)
class State:
    """An iteration, and how far it has come."""

    seed: int
    epoch: int  # of the first pass
    assignment: int  # of rows to shards in the first pass
    passes: int | None
    # Iterations read to their end since set_epoch; unlike epochs, a peek adds none. None if the shard is
    # empty, since a peek then looks like a whole iteration.
    loops_done: int | None = 0
    quotas: Quotas | None = None  # of a mixture. None is those with which it was made.

    # What an interruption has left.
    passes_done: int = 0
    remaining: tuple[Ranges, ...] = ()  # These stand in for the first passes.
    rows_done: int = 0  # of the first pass
    parts: tuple[Part, ...] = ()  # `remaining` has been cut down to these.

    # How far it has come since.
    pass_number: int = 0
    row: int = 0  # Rows that this pass has delivered.
    rows_before: int = 0  # Rows that earlier passes delivered.
    has_ended: bool = False  # The consumer has seen the end.

    @property
    def rows(self) -> int:
        return self.rows_before + self.row

    @property
    def opening_epoch(self) -> int:
        """The epoch with which it began, before any interruption."""
        return self.epoch - self.passes_done

    @property
    def opening_assignment(self) -> int:
        return self.assignment - self.passes_done

    @property
    def has_pass(self) -> bool:
        return self.passes is None or self.pass_number < self.passes

    @property
    def is_as_good_as_endless(self) -> bool:
        return self.passes is None or self.passes >= 1 << 32

    def lies_in(self, epoch: int, *, counts_peeks: bool) -> bool:
        """Whether it was interrupted in that epoch, or in a loop that began with it.

        Where peeks take numbers, a program's own number for the loop is the one that it set last.
        """
        opening = self.opening_epoch, self.opening_assignment if counts_peeks else None
        current = self.epoch, self.assignment if counts_peeks else None
        return (
            epoch in (*opening, *current) if self.remaining else bool(self.passes_done) and epoch in opening
        )

    def at(self, pass_number: int, row: int = 0, rows_before: int = 0) -> State:
        return replace(self, pass_number=pass_number, row=row, rows_before=rows_before, has_ended=False)

    def next_pass(self) -> State:
        return self.at(self.pass_number + 1, 0, self.rows)

    def after(self, passes: int) -> State:
        """The iteration of the passes that follow that many."""
        return replace(
            self.at(0),
            epoch=self.epoch + passes,
            assignment=self.assignment + passes,
            passes=None if self.passes is None else self.passes - passes,
            passes_done=self.passes_done + passes,
            remaining=self.remaining[passes:],
            rows_done=0 if passes else self.rows_done,
        )
