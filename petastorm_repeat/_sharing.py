"""Work that a pool's threads share. A thread that has to wait does what the others have offered."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, TypeVar

from petastorm_repeat._meter import Timing, timed_alike

T = TypeVar("T")


class Crew:
    """The threads of one pool."""

    def __init__(self, threads: int):
        self.threads = threads
        self._offered: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()

    def run(self, submit: Callable[[Callable[[], None]], object], work: Callable[[], T]) -> T:
        """Call `work` as one of the crew. `submit` gives a job to an idle thread."""
        token = _member.set((self, submit))
        try:
            return work()
        finally:
            _member.reset(token)

    def offer(self, tasks: Sequence[Callable[[], None]] = ()) -> None:
        """With no tasks, it only wakes those who wait."""
        with self._changed:
            self._offered.extend(tasks)
            self._changed.notify_all()

    def help_until(self, is_done: Callable[[], bool]) -> None:
        while True:
            with Timing(None), self._changed:
                self._changed.wait_for(lambda: is_done() or self._offered)
                if is_done():
                    return
                task = self._offered.popleft()
            task()

    def help(self) -> None:
        self.help_until(lambda: not self._offered)


_member: ContextVar[tuple[Crew, Any]] = ContextVar("member", default=(Crew(1), None))


class Once(Generic[T]):
    """A job that is done by the first of a crew to ask for its result."""

    def __init__(self, job: Callable[[], T]):
        self._jobs, self._outcome = [job], list[Any]()

    def __call__(self) -> T:
        self.start()
        if not self._outcome:
            _member.get()[0].help_until(lambda: bool(self._outcome))
        result, error = self._outcome
        if error is not None:
            raise error
        return result

    def start(self) -> None:
        try:
            job = self._jobs.pop()  # In one step, so only one thread gets it.
        except IndexError:
            return
        try:
            self._outcome = [job(), None]
        except BaseException as error:
            self._outcome = [None, error]
        if (member := _member.get())[1] is not None:
            member[0].offer()


def share(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Their results, from as many threads as are free. A job must not wait for another."""
    crew, submit = _member.get()
    if len(jobs) < 2 or crew.threads < 2:
        return [job() for job in jobs]
    tasks = [Once(partial(timed_alike(), job)) for job in jobs]
    crew.offer([task.start for task in tasks])
    for _ in range(min(len(jobs) - 1, crew.threads)):
        submit(crew.help)
    crew.help()
    return [task() for task in tasks]


def crew_size() -> int:
    return _member.get()[0].threads
