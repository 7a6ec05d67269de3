"""Shares out what some workers had left among any number of others."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from petastorm_repeat._order.maps.shards import share
from petastorm_repeat._order.maps.shuffle import ShardEpoch
from petastorm_repeat._order.options import Shard
from petastorm_repeat._order.order import Order
from petastorm_repeat._order.ranges import PADDING, Range, Ranges, between, size_of
from petastorm_repeat._order.state import State

Worker = tuple[Order, State]
_MOST_RANGES = 1 << 20


def take_over(shard: Shard, workers: Sequence[Worker]) -> State:
    """The shard's part of all that the workers had left, pass by pass."""
    workers = sorted(workers, key=_number)
    _check_complete(workers)
    states = [state for _, state in workers]
    behind = min(state.passes_done for state in states)
    ahead = max(state.passes_done + len(state.remaining) for state in states)
    _check_one_loop(states, ahead - behind)
    orders = [replace(order, parts=state.parts) for order, state in workers]
    remaining = []
    for number in range(behind, ahead):
        left = [
            each
            for theirs, state in zip(orders, states, strict=True)
            if number >= state.passes_done
            for each in theirs.ranges(state, number - state.passes_done)
            if each != PADDING
        ]
        _check_disjoint(left)
        remaining.append(_balanced_share(left, shard))
    slowest = min(states, key=lambda state: (state.passes_done, state.loops_done is None))
    return replace(
        slowest,
        seed=states[shard.index % len(states)].seed,  # Unseeded workers that stay keep their own.
        passes=None if slowest.passes is None else max(slowest.passes, len(remaining)),
        remaining=tuple(remaining),
        rows_done=0,
        parts=(),
        has_ended=all(state.has_ended for state in states),
    )


def in_step_with(shard: Shard, first: Worker) -> State | None:
    """Of a shard that has delivered as many rows as the first, by the same seed. None if that is not sure."""
    theirs, state = first
    if (theirs.shard.index, theirs.shard.count) != (0, shard.count) or state.parts:
        return None
    key = state.seed, state.epoch, state.assignment
    their_pass, my_pass = theirs.whole(*key), replace(theirs, shard=shard).whole(*key)
    has_other_passes = state.passes is None or state.passes + state.passes_done > 1
    if has_other_passes and size_of(their_pass) != size_of(my_pass):
        return None  # Batches run on into the next pass, so the shards have drifted apart.
    if not state.remaining:
        return state
    if state.remaining != (between(their_pass, state.rows_done),):
        return None
    rest = between(my_pass, state.rows_done)
    return replace(state, remaining=(rest,)) if rest else state.after(1)


def _balanced_share(ranges: Sequence[Range], shard: Shard) -> Ranges:
    total = size_of(ranges)
    first, last = share(total, shard.index, shard.count)
    if shard.remainder == "drop":
        last = first + total // shard.count
    mine = between(ranges, first, last)
    is_short = last - first < -(-total // shard.count)
    return (*mine, PADDING) if shard.remainder == "pad" and is_short else mine


def _number(worker: Worker) -> int:
    """Counts the parts of each shard in turn."""
    number = worker[0].shard.index
    for part in worker[1].parts:
        number = number * part.of + part.number
    return number


def _check_complete(workers: Sequence[Worker]) -> None:
    found = Counter(map(_number, workers))
    counts = sorted(
        {order.shard.count * math.prod(part.of for part in state.parts) for order, state in workers}
    )
    divisions = {tuple(part._replace(number=0) for part in state.parts) for _, state in workers}
    if counts != [len(workers)] or len(found) != len(workers) or len(divisions) > 1:
        missing = [number for number in range(min(counts[-1], _MOST_RANGES)) if number not in found]
        doubled = [number for number, times in found.items() if times > 1]
        raise ValueError(
            f"A list of states needs one from each shard of one run, but got {len(workers)} with shard_count "
            f"{counts[:10]}: missing shards {missing[:10]}, doubled shards {doubled[:10]}. Pass each "
            "worker's last state once."
        )


def _check_one_loop(states: Sequence[State], passes_apart: int) -> None:
    """A worker may have used up epochs on peeks, so either count may show that they ran side by side."""
    first = next((state for state in states if state.loops_done is not None), states[0])

    def ran_beside(state: State) -> bool:
        is_same_loop = state.loops_done in (None, first.loops_done)
        is_same_assignment = state.opening_assignment == first.opening_assignment
        return (is_same_loop and is_same_assignment) or state.opening_epoch == first.opening_epoch

    if passes_apart > _MOST_RANGES // len(states) or not all(map(ran_beside, states)):
        raise ValueError(
            "The states must come from the same loop over the reader, but they are in the epochs "
            f"{sorted({state.epoch for state in states})[:10]}. Save all of them in one loop."
        )


def _check_disjoint(ranges: Sequence[Range]) -> None:
    by_rows: dict[object, list[Range]] = {}
    for each in ranges:
        order = each.order
        rows = (order.shard_index, order.parts) if isinstance(order, ShardEpoch) else order
        by_rows.setdefault(rows, []).append(each)
    counts = {each.order.shard_count for each in ranges if isinstance(each.order, ShardEpoch)}
    in_turn = (sorted(same, key=lambda each: each.start) for same in by_rows.values())
    if len(counts) > 1 or any(b.start < a.stop for same in in_turn for a, b in itertools.pairwise(same)):
        raise ValueError(
            "The states must come from one run, but two of them claim the same rows. "
            "Pass the last state of each worker of the run that was interrupted."
        )
