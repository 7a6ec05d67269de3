"""With virtual shards, one state serves all workers: it is a position in the global order.

Workers that step together may differ by a row. If that row would need a step of its own, the others keep
their last row back for it. The last step is then the last W positions, so what has been delivered after any
step is a prefix of the order.
"""

from __future__ import annotations

from dataclasses import replace

from petastorm_repeat._order.maps.mixture import Quotas
from petastorm_repeat._order.maps.stride import GlobalEpoch
from petastorm_repeat._order.options import Shard
from petastorm_repeat._order.order import Order
from petastorm_repeat._order.ranges import Range, Ranges, Reordered, between, size_of
from petastorm_repeat._order.state import State


def split_row(order: Order, ranges: Ranges) -> int | None:
    """Where a batch of these ranges must end early, so that this worker makes as many steps as others."""
    return size_of(ranges) - 1 if _keeps_back(order, ranges) else None


def for_any_worker(order: Order, state: State) -> tuple[Shard, State]:
    """The state as it is saved, and whose it then is: a lone worker's, if it serves all."""
    state = replace(state, quotas=order.quotas(state))
    shared = _as_global(order, state) if order.shard.virtual else None
    return (order.shard, state) if shared is None else (replace(order.shard, index=0, count=1), shared)


def for_this_worker(order: Order, theirs: Shard, state: State) -> State | None:
    """This worker's share of a state that serves all workers. None for any other state."""
    if not order.shard.virtual or list(map(len, state.remaining)) not in ([], [1]):
        return None
    if not state.remaining:
        return state if theirs.count == 1 else None
    ((left,),) = state.remaining
    if isinstance(left.order, Reordered):
        return _reordered_share(order, theirs, state, left.order)
    is_global = theirs.count == 1 and isinstance(left.order, GlobalEpoch) and left.order.shard_count == 1
    return _share(order, state, left) if is_global else None


def reweighted(order: Order, state: State) -> State:
    """A loaded state under this mixture's weights: each source goes on where it stands."""
    mixture, old = order.mixture, order.quotas(state)
    if mixture is None or old is None or old.counts == mixture.counts:
        return state
    epoch = state.epoch + len(state.remaining)
    starts = old.starts(epoch)
    left = [each for ranges in state.remaining for each in ranges]
    # A slice or a shuffled rest does not tell how far the sources have come, so it keeps its weights.
    if len(left) == 1 and isinstance(within := left[0].order, GlobalEpoch) and not state.parts:
        assert within.stretches is not None
        stretches = mixture.reweighted(within.stretches, within.first)
        state = replace(state, remaining=((left[0]._replace(order=within._replace(stretches=stretches)),),))
        starts = tuple(map(sum, zip(stretches.starts, stretches.counts[-1][1], strict=True)))
    shifts = tuple(start - epoch * count for start, count in zip(starts, mixture.counts, strict=True))
    return replace(state, quotas=Quotas(mixture.counts, shifts))


def _as_global(order: Order, state: State) -> State | None:
    if not state.remaining:
        return state
    own = state.remaining[0][0] if list(map(len, state.remaining)) == [1] else None
    if own is None or not isinstance(within := own.order, GlobalEpoch):
        return None
    whole, total, count = order.share_of(within), order.units.total_rows, order.shard.count
    is_equal = order.shard.remainder != "keep" or not (total - within.first) % count
    # A loader's processes cut a single pass at the same places on every worker.
    is_slice = bool(state.parts) and is_equal and (state.passes, state.passes_done) == (1, 0)
    is_own = bool(whole) and whole[0].order == within
    if not is_own or not (is_slice or (own.stop == whole[0].stop and not state.parts)):
        return None  # It has taken over a part of what others had left.
    first = within.first + own.start * count
    if own.size == 1 and _is_split(order, whole):
        first, state = total - count, replace(state, rows_done=state.rows_done + _keeps_back(order, whole))
    last = total if own.stop == whole[0].stop else within.first + own.stop * count
    rest = (Range(within._replace(shard_index=0, shard_count=1, first=first), 0, last - first),)
    return replace(state, remaining=(rest,), rows_done=state.rows_done * count)


def _share(order: Order, state: State, left: Range) -> State | None:
    assert isinstance(left.order, GlobalEpoch)
    count = order.shard.count
    rest = order.share_of(left.order._replace(first=left.order.first + left.start))
    if order.step_rows and left.size < count:
        raise ValueError(
            f"Every rank needs a row for a step, but the state's epoch has {left.size} left for "
            f"{count} ranks. Finish it on fewer ranks, or pass shard_remainder='pad' and "
            "leave out the rows with is_padding."
        )
    if left.order.first + left.stop != order.units.total_rows:
        if not state.parts or left.size % count:
            return None
        rest = between(rest, 0, left.size // count)
    return replace(state, remaining=(rest,), rows_done=state.rows_done // count)


def _reordered_share(order: Order, theirs: Shard, state: State, reordered: Reordered) -> State | None:
    """Operators reorder each worker's own rows, so a place in them fits only as many workers."""
    (((_, start, stop, _),),), (stored, *others) = state.remaining, reordered.ranges
    is_in_step = theirs.count == order.shard.count and (order.step_rows or theirs.remainder != "keep")
    if others or not is_in_step or not isinstance(stored.order, GlobalEpoch):
        return None
    if order.share_of(stored.order, theirs) != (stored._replace(start=0),):
        return None
    mine = (order.share_of(stored.order)[0]._replace(start=stored.start),)
    if order.step_rows:
        is_last_step = stop - start == 1 and _is_split(order, mine)
        state = replace(state, rows_done=state.rows_done + (is_last_step and stop % order.step_rows == 0))
        start, stop = size_of(mine) - 1 if is_last_step else start, size_of(mine)
    return replace(state, remaining=((Range(reordered._replace(ranges=mine), start, stop),),))


def _keeps_back(order: Order, ranges: Ranges) -> bool:
    return _is_split(order, ranges) and size_of(ranges) % order.step_rows == 0


def _is_split(order: Order, ranges: Ranges) -> bool:
    """Whether some workers have whole batches left, and the others a row more."""
    within = ranges[0].order if ranges else None
    within = within.ranges[0].order if isinstance(within, Reordered) else within
    if not order.step_rows or not isinstance(within, GlobalEpoch):
        return False
    longer = (order.units.total_rows - within.first) % order.shard.count
    fewest = size_of(ranges) - ((order.shard.index - within.first) % order.shard.count < longer)
    return longer > 0 and fewest > 0 and fewest % order.step_rows == 0
