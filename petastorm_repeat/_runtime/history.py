"""From a number of rows consumed to the state that continues there."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import NamedTuple

from petastorm_repeat._order.ranges import CountedWindow, Ranges, between
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.pipeline import Pipeline

_WINDOWS_REMEMBERED = 1024


class Seen(NamedTuple):
    """What one window came to, where filters or transforms make that unknown in advance."""

    state: State  # at its first row
    ranges: Ranges  # from its own to the end of the pass
    window: CountedWindow
    delivered: range  # which of its rows


class History:
    """Of one iteration. It takes no lock, since a signal handler may ask it."""

    def __init__(self, pipeline: Pipeline, state: State):
        self.pipeline = pipeline
        self.handed_over = state  # The consumer has been given no more than this.
        self.is_peek = True  # so far
        self.is_whole = False  # The consumer has had all of it.
        self.is_over = False  # That, or the consumer has left it for good.
        self._windows: deque[Seen] = deque()

    def record(self, seen: Seen) -> None:
        windows = self._windows
        windows.append(seen)
        while (
            len(windows) > _WINDOWS_REMEMBERED
            and windows[_WINDOWS_REMEMBERED].state.rows < self.handed_over.rows
        ):
            windows.popleft()

    def rest_after(self, consumed: int) -> State:
        """The iteration of what follows that many rows, with nothing of it delivered yet."""
        if self.pipeline.why_not_resumable:
            raise ValueError(
                f"state_dict(consumed={consumed}) needs an order that the reader can replay, but the latest "
                f"iteration went through {self.pipeline.why_not_resumable}. Use the reader's own arguments "
                "for that (shuffle_buffer_size, cur_shard, predicate), or save the iterator with "
                "tf.train.Checkpoint."
            )
        if self.pipeline.counts_are_known or not consumed:
            state = self._by_count(consumed)
            # A slice is spelled out even at its start, since other ranks or batches would cut it elsewhere.
            is_cut = state.row or (self.pipeline.worker_slice is not None and state.has_pass)
            return self._rest(state, between(self.pipeline.plan(state).ranges, state.row) if is_cut else None)
        return self._by_windows(consumed)

    def _by_count(self, consumed: int) -> State:
        state, left = self.handed_over.at(0), consumed
        while left and state.has_pass:
            rows, is_whole = self.pipeline.plan(state).rows, state.pass_number >= len(state.remaining)
            if left < rows:
                return replace(state, row=left)
            if is_whole and not rows:
                break
            passes = left // rows if is_whole else 1
            if state.passes is not None:
                passes = min(passes, state.passes - state.pass_number)
            state, left = state.at(state.pass_number + passes), left - passes * rows
        if left:
            raise ValueError(
                f"consumed must be at most the iteration's {consumed - left} rows, but got {consumed}."
            )
        return state

    def _by_windows(self, consumed: int) -> State:
        for state, ranges, window, delivered in reversed(self._windows.copy()):
            if 0 < (rows := consumed - state.rows) <= len(delivered):
                first = window.rest_of(ranges[0], delivered.start + rows)
                return self._rest(
                    replace(state, row=state.row + rows),
                    ranges[1:] if not first.size else (first, *ranges[1:]),
                )
        raise ValueError(
            f"With a predicate or a transform, consumed must lie in the last {_WINDOWS_REMEMBERED} row "
            f"groups or windows read, but got {consumed} after {self.handed_over.rows} rows. Count the rows "
            "that you took."
        )

    def _rest(self, state: State, left_of_pass: Ranges | None) -> State:
        pipeline, rest = self.pipeline, state.after(state.pass_number)
        remaining = tuple(
            pipeline.plan(rest.at(number)).ranges
            if pipeline.worker_slice
            else pipeline.order.ranges(rest, number)
            for number in range(len(rest.remaining))
        )
        rows_done = rest.rows_done if rest.parts == pipeline.parts else 0
        rest = replace(rest, remaining=remaining, rows_done=rows_done + state.row, parts=pipeline.parts)
        if left_of_pass is None:
            return rest
        return replace(rest, remaining=(left_of_pass, *remaining[1:])) if left_of_pass else rest.after(1)
