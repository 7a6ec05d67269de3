"""Says where each loop over a reader starts: at the loaded state, or else at the next epoch.

A loop uses up its start, even if it is abandoned. The exception is a first peek, which changes nothing.
That a loop is no peek shows when it asks for more, or when it follows a peek.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from petastorm_repeat._checks import warn_caller
from petastorm_repeat._order.maps.shards import Part
from petastorm_repeat._order.randomness import draw_seed
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.variables import SharedVariable, Variable

ENDLESS_STRIDE = 1 << 32
_WORKER_LOOPS_REMEMBERED = 32

# The worker processes of one loop know each other by PyTorch's base seed, and their number of earlier loops.
Key = tuple[int, int]


class Turn(NamedTuple):
    """What the clock has given to one loop."""

    start: State
    generation: int
    parts: tuple[Part, ...] = ()  # of a dataset's shard, which has its own share of a loaded state


class _WorkerLoop(NamedTuple):
    key: Key
    epoch: int | None  # None if it starts at the loaded state
    generation: int
    awaited: int = 0  # workers that have not begun it
    running: int = 0  # workers that have not ended it


@dataclass(frozen=True)
class _Count:
    next: State  # of the next whole loop
    generation: int = 0  # how often the clock has been set
    is_resuming: bool = False
    used_parts: frozenset[tuple[Part, ...]] = frozenset()  # shares of the loaded state
    has_peeked: bool = False  # The latest loop to begin has not gone past a peek.
    has_looped: bool = False  # Some loop has, since the clock was set.
    worker_loops: tuple[_WorkerLoop, ...] = ()
    ran_in_workers: bool = False  # the latest loop

    def past(self, state: State) -> _Count:
        return replace(self, next=replace(self.next, epoch=max(self.next.epoch, _after(state).epoch)))

    def without(self, loop: Turn, loaded: State | None) -> _Count:
        """Once the loop has used up its start."""
        count, start = self.past(loop.start), loop.start
        if not self.is_resuming or loaded is None or (start.seed, start.epoch) != (loaded.seed, loaded.epoch):
            return count
        is_share = len(loop.parts) > len(loaded.parts)
        return replace(count, is_resuming=is_share, used_parts=self.used_parts | {loop.parts})


class EpochClock:
    def __init__(self, seed: int | None, *, reassigns: bool = False):
        self.given_seed, self._reassigns = seed, reassigns
        self._count = Variable(_Count(State(draw_seed() if seed is None else seed, 0, 0, None)))
        self.generation = 0  # as of this process's copy of the loaded state
        self._loaded: State | None = None
        self._start_once: State | None = None

    @property
    def seed(self) -> int:
        return self._count.get().next.seed

    @property
    def loaded(self) -> State | None:
        """The rest of an interrupted loop, until another has used it up."""
        return self._loaded if self._count.get().is_resuming else None

    @property
    def ran_in_workers(self) -> bool:
        """Whether the worker processes of a torch DataLoader made the latest loop."""
        return self._count.get().ran_in_workers

    @property
    def is_open_in_workers(self) -> bool:
        """Whether they did, and have not all ended it."""
        count = self._count.get()
        return count.ran_in_workers and count.worker_loops[-1].running > 0

    def loaded_for(self, parts: tuple[Part, ...]) -> State | None:
        """The loaded state, unless that shard of a dataset has used up its share."""
        return None if parts in self._count.get().used_parts else self.loaded

    def check_seed(self, seeds: Collection[int]) -> None:
        """Of states that are to be loaded. Where workers had a seed each, there is none to compare with."""
        if self.given_seed is not None and len(seeds) == 1 and self.given_seed not in seeds:
            raise ValueError(
                f"The state was saved with seed {min(seeds)}, but this reader has seed={self.given_seed}. "
                "Pass that seed, or none to take it from the state."
            )

    def upcoming(self, passes: int | None) -> State:
        """The whole loop that would begin next."""
        return replace(self._count.get().next, passes=passes)

    def at_epoch(self, epoch: int, passes: int | None) -> State:
        return replace(self.upcoming(passes), epoch=epoch, assignment=epoch, loops_done=0)

    def set(self, state: State, *, resume: bool) -> None:
        """Count on after the state's loop. With `resume`, that loop comes first."""
        with self._count.locked():
            old = self._count.get()
            self.generation, self._loaded, self._start_once = old.generation + 1, state, None
            # A loop that still expects workers must give them what it gave the others.
            waiting = tuple(each for each in old.worker_loops if each.awaited)
            self._count.set(_Count(_after(state), self.generation, resume, worker_loops=waiting))

    def reset(self) -> None:
        """Forget the loaded state, and that workers were in a loop."""
        self._change(is_resuming=False, ran_in_workers=False)

    def start_next_at(self, state: State) -> None:
        """For an iterator that someone else makes, such as Keras: the next to begin starts there."""
        self._start_once = state

    def begin(
        self, passes: int | None, start: State | None, parts: tuple[Part, ...], *, counts_peek: bool
    ) -> Turn:
        """With `counts_peek`, even a first peek takes its epoch's number. It never uses up a loaded state."""
        with self._count.locked():
            count = self._count.get()
            loop = Turn(start or self._start_once or self.upcoming(passes), count.generation, parts)
            if start is None and self._reassigns and count.has_looped:
                warn_caller(
                    f"reshard_each_epoch=True, but the shards of epoch {loop.start.assignment} are used "
                    "again, so this one holds the same rows as before. Call set_epoch(epoch) on every worker "
                    "before each epoch, or give Keras the callback petastorm_repeat.callbacks.SetEpoch."
                )
            if count.has_peeked:
                count = count.without(loop, self._loaded)
            elif counts_peek:
                count = count.past(loop.start)
            # In one step, so that Ctrl-C cannot cost an epoch.
            self._count.set(replace(count, has_peeked=True, ran_in_workers=False))
            self._start_once = None
        return loop

    def use_up(self, loop: Turn) -> None:
        """The loop is more than a peek."""
        with self._count.locked():
            if loop.generation == (count := self._count.get()).generation:
                self._count.set(replace(count.without(loop, self._loaded), has_peeked=False, has_looped=True))

    def move_past(self, state: State) -> None:
        with self._count.locked():
            self._count.set(self._count.get().past(state))

    def end(self, loop: Turn, *, is_empty: bool) -> None:
        """The loop has been read to its end. Workers compare their numbers of such loops in a handover."""
        with self._count.locked():
            self.use_up(loop)
            following, done = self._count.get().next, loop.start.loops_done
            if loop.start.opening_assignment == following.assignment:
                loops = None if is_empty or done is None else max(following.loops_done or 0, done + 1)
                self._change(next=replace(following, loops_done=loops))

    def share_with_workers(self) -> None:
        """From now on, the copies of this clock in child processes keep one count."""
        if not isinstance(self._count, SharedVariable):
            self._count = SharedVariable(self._count.get())

    def begin_in_worker(
        self, key: Key, workers: int, passes: int | None, own: State | None, *, counts_peek: bool
    ) -> Turn:
        """The first worker begins the loop, and the others join it. Each may have loaded its `own` rest."""
        with self._count.locked():
            count = self._count.get()
            shared = next((each for each in count.worker_loops if each.key == key), None)
            # With PyTorch reseeded, a later loop has the same key. It gets the same epoch, but never a rest.
            if shared is None or (not shared.awaited and (own or shared.epoch is None)):
                if own is not None:
                    self.set(own, resume=False)
                rest = own or (self._of_generation(count.generation) if count.is_resuming else None)
                loop = self.begin(passes, rest, (), counts_peek=counts_peek)
                shared = _WorkerLoop(key, None if rest else loop.start.epoch, loop.generation)
            if not shared.awaited:
                shared = shared._replace(awaited=workers, running=workers)
            self._remember(shared._replace(awaited=shared.awaited - 1))
            if own is None and shared.epoch is not None:
                return Turn(replace(self.upcoming(passes), epoch=shared.epoch), shared.generation)
            return Turn(own or self._of_generation(shared.generation), shared.generation)

    def end_in_worker(self, key: Key, loop: Turn) -> None:
        """A peek may finish a worker that has few rows, so the loop is used up when all have ended."""
        with self._count.locked():
            for shared in [each for each in self._count.get().worker_loops if each.key == key]:
                self._remember(shared._replace(running=shared.running - 1))
                if shared.running == 1:
                    self.use_up(loop)

    def _of_generation(self, generation: int) -> State:
        if self._loaded is None or generation != self.generation:
            raise RuntimeError(
                "A state was loaded after this DataLoader's workers had started, so they do not have it. "
                "Make a new torch DataLoader after load_state_dict()."
            )
        return self._loaded

    def _remember(self, shared: _WorkerLoop) -> None:
        others = [each for each in self._count.get().worker_loops if each.key != shared.key]
        self._change(worker_loops=(*others, shared)[-_WORKER_LOOPS_REMEMBERED:], ran_in_workers=True)

    def _change(self, **changes: Any) -> None:
        with self._count.locked():
            self._count.set(replace(self._count.get(), **changes))


def _after(state: State) -> State:
    """A loop takes the numbers of all its passes at once, so that read-ahead cannot affect the count."""
    epoch = state.epoch + (ENDLESS_STRIDE if state.passes is None else state.passes)
    return State(state.seed, epoch, state.opening_assignment, None, state.loops_done, state.quotas)
