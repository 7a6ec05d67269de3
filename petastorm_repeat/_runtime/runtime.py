"""What the consumers of one reader have in common: its pipeline, its workers and its clock."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from petastorm_repeat._checks import whole_number
from petastorm_repeat._formats.fingerprints import Describe
from petastorm_repeat._formats.reader_state import read_state, write_state
from petastorm_repeat._order.global_state import for_any_worker, for_this_worker, reweighted
from petastorm_repeat._order.handover import Worker, in_step_with, take_over
from petastorm_repeat._order.order import Order
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.clock import ENDLESS_STRIDE, EpochClock
from petastorm_repeat._runtime.history import History
from petastorm_repeat._runtime.pipeline import Pipeline
from petastorm_repeat._runtime.pool import Pool
from petastorm_repeat._runtime.supply import Supply

StateDict = Mapping[str, Any]


class Reading(Protocol):
    """A cursor, as its runtime sees it."""

    pipeline: Pipeline

    def rest(self, consumed: int | None = None) -> State: ...

    def close(self) -> None: ...


class Runtime:
    def __init__(
        self,
        pipeline: Pipeline,
        pool: Pool,
        seed: int | None,
        describe: Describe | None = None,
        max_queued_chunks: int = 50,
    ):
        self.pipeline, self.pool, self.describe = pipeline, pool, describe
        self.max_queued_chunks = max_queued_chunks
        self.clock = EpochClock(seed, reassigns=pipeline.order.reassigns)
        self.shared_cursor: Any = None  # of all calls of tf_tensors
        self._cursors: weakref.WeakSet[Reading] = weakref.WeakSet()
        # The latest iteration, and the last one before it that was more than a peek.
        self._latest: History | None = None
        self._earlier: History | None = None
        self._latest_uses_clock = True
        self._next_epoch: Supply | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["shared_cursor", "_cursors", "_latest", "_earlier", "_next_epoch"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _cursors=weakref.WeakSet())

    def begin(self, cursor: Reading, state: State, *, uses_clock: bool) -> History:
        """A cursor calls this when it is first read."""
        pipeline = cursor.pipeline
        if state.remaining and state.parts != pipeline.parts[: len(state.parts)]:
            shards = " of ".join(f"shard({part.of}, {part.number})" for part in reversed(state.parts))
            raise ValueError(
                f"The loaded state is of the dataset's {shards}, but it is not read through that shard. Call "
                "shard() as that run did, or load the list of all the shards' states."
            )
        history = History(pipeline, state)
        self._cursors.add(cursor)
        if self._latest is not None and not (self._latest.is_peek and uses_clock):
            self._earlier = self._latest
        self._latest, self._latest_uses_clock = history, uses_clock
        return history

    def read_on(self, supply: Supply) -> None:
        """Begin to read the following epoch, for whichever loop comes next."""
        self._next_epoch = supply.following()

    def supply_for(self, pipeline: Pipeline, state: State) -> Supply:
        """What `read_on` has begun, if it is this loop's. Otherwise that is dropped."""
        begun = vars(self).pop("_next_epoch", None)  # In one step, so that only one loop gets it.
        if begun is not None and begun.serves(pipeline, state):
            return begun
        if begun is not None:
            begun.close()
        return Supply(pipeline, self.pool, state)

    def rest_after(self, consumed: int, otherwise: Reading) -> State:
        """What follows that many rows of the latest iteration that has come so far, whoever made it."""
        consumed, latest, earlier = checked_rows(consumed), self._latest, self._earlier
        if self.clock.ran_in_workers:
            raise ValueError(
                f"state_dict(consumed={consumed}) cannot see into the worker processes of a torch "
                "DataLoader, which made the latest iteration. Use num_workers=0, or our own DataLoader."
            )
        if latest is None:
            return otherwise.rest(consumed)
        if earlier is None or consumed > earlier.handed_over.rows:
            return latest.rest_after(consumed)
        if consumed > latest.handed_over.rows:
            return earlier.rest_after(consumed)
        if not earlier.is_over and (latest.is_peek or latest.is_over or not self._latest_uses_clock):
            raise ValueError(
                f"state_dict(consumed={consumed}) could count the rows of either of two iterations: the "
                "latest, and an earlier one that has not ended. Call reader.reset() when you abandon a loop, "
                "and use another reader to peek or to evaluate inside one."
            )
        return latest.rest_after(consumed)

    def check_not_read_elsewhere(self) -> None:
        """The place of a cursor that has not been read says nothing of a loop that is under way."""
        latest = self._latest
        if self.clock.is_open_in_workers or (latest and latest.handed_over.has_pass and not latest.is_whole):
            raise ValueError(
                "reader.state_dict() is the reader's own place, which the unfinished loop over its dataset "
                "or loader has not moved. Save the loader's state_dict(), or pass consumed=rows. For the "
                "start of the next epoch, call reader.reset() first."
            )

    def save(self, state: State, capacity: int = 0, order: Order | None = None) -> dict[str, Any]:
        assert self.describe is not None
        epochs, order = self.pipeline.passes, order or self.pipeline.order
        if epochs is not None and state.passes != 0:
            # Passes that a dataset's repeat() added belong to that dataset, not to the reader's state.
            left = max(epochs - state.passes_done % epochs, len(state.remaining))
            state = replace(state, passes=min(left, state.passes or left))
        shard, state = for_any_worker(order, state)
        return write_state(state, shard, self.describe, capacity)

    def parse(
        self,
        saved: StateDict | Sequence[StateDict],
        capacity: int | None = None,
        pipeline: Pipeline | None = None,
        *,
        is_in_step: bool = False,
    ) -> State:
        """What this worker has left: of its own state, or as its share of all workers' states.

        `pipeline` is that of a loader with an order of its own. If all workers were `in_step`, the first
        one's state may do for the others.
        """
        assert self.describe is not None
        order, is_own = (pipeline or self.pipeline).order, isinstance(saved, Mapping)
        operators = () if pipeline is None else pipeline.operators
        if not is_own and not (isinstance(saved, list | tuple) and saved):
            raise ValueError(
                f"load_state_dict needs a state_dict() or a list of them, but got {saved!r:.200}. If it is "
                "JSON text, pass it through json.loads()."
            )
        workers = [
            read_state(each, order, self.describe, capacity, operators)
            for each in ([saved] if is_own else saved)
        ]
        self.clock.check_seed({state.seed for _, state in workers})
        return reweighted(order, self._own_rest(order, workers, is_own=is_own, is_in_step=is_in_step))

    def _own_rest(self, order: Order, workers: Sequence[Worker], *, is_own: bool, is_in_step: bool) -> State:
        shared = {for_this_worker(order, theirs.shard, state) for theirs, state in workers}
        if len(shared) == 1 and (state := shared.pop()) is not None:
            return state
        if any(shared) and all(theirs.shard.count == 1 for theirs, _ in workers):
            raise ValueError(
                "With virtual_shards, all workers have the same state at the same step, but these differ. "
                "Save at one step, with shard_remainder='drop' or 'pad' so that every worker makes it."
            )
        if is_own and (theirs := workers[0][0].shard) != order.shard:
            can_follow = is_in_step and self.clock.given_seed is not None and self.pipeline.counts_are_known
            if can_follow and (state := in_step_with(order.shard, workers[0])):
                return state
            raise ValueError(
                f"The state is of shard {theirs.index} of {theirs.count}, but this reader is shard "
                f"{order.shard.index} of {order.shard.count}. To change the number of workers, pass the list "
                "of all their states. For one state that serves every worker, train with virtual_shards "
                "and a shard_remainder of 'drop' or 'pad'."
            )
        return workers[0][1] if is_own else take_over(order.shard, workers)

    def set(self, state: State, *, resume: bool) -> None:
        self.clock.set(state, resume=resume)
        self.shared_cursor = self._latest = self._earlier = None

    def first_epoch_of(self, loop: int) -> int:
        """Of a trainer's loop with that number."""
        return loop * (self.pipeline.passes or ENDLESS_STRIDE)

    def set_epoch(self, epoch: int) -> None:
        """A loaded state that lies in that epoch is kept."""
        if (loaded := self.loaded_in(epoch)) is not None:
            self.set(loaded, resume=True)
        else:
            self.set(self.clock.at_epoch(epoch, 0), resume=False)

    def loaded_in(self, epoch: int) -> State | None:
        loaded, counts_peeks = self.clock.loaded, not self.pipeline.order.shard.virtual
        return loaded if loaded is not None and loaded.lies_in(epoch, counts_peeks=counts_peeks) else None

    def reset(self) -> None:
        self.clock.reset()
        self.shared_cursor = self._latest = self._earlier = None

    def check_running(self) -> None:
        self.pool.check_running()
        self.pipeline.source.check_running()

    def stop(self) -> None:
        self.pool.stop()
        for cursor in list(self._cursors):
            cursor.close()
        self.release()

    def release(self) -> None:
        """Free what can be made again."""
        self._next_epoch = None
        self.pool.release()
        self.pipeline.source.release()


def checked_rows(consumed: int) -> int:
    return whole_number("consumed", consumed, minimum=0, remedy="Count rows, not batches.")
