"""Runs a sequential reader from its start for each pass. All that is known of Petastorm 0.13's insides."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from petastorm_repeat._checks import warn_caller
from petastorm_repeat._runtime.pool import stopped_error
from petastorm_repeat._sources.foreign import Passes

_END = object()
_rewound_by_id: weakref.WeakValueDictionary[int, Rewound] = weakref.WeakValueDictionary()


class Rewound(Passes):
    """Lends one reader to one pass at a time."""

    def __init__(self, reader: Any):
        self._reader, self._lock, self._passes = reader, threading.Lock(), 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Rewound.of, (self._reader,)

    @classmethod
    def of(cls, reader: Any) -> Rewound:
        return _rewound_by_id.setdefault(id(reader), cls(reader))

    def elements(self) -> Generator[Any, None, None]:
        with self._lock:
            mine = self._passes = self._passes + 1
            is_whole = self._rewind(is_first=mine == 1)
            _note_read_ahead(self._reader)
        elements = _to_the_end(self._reader)
        while True:
            with self._lock:
                if self._passes != mine:
                    raise RuntimeError(
                        f"A {type(self._reader).__name__} serves one loop at a time, and a newer one has "
                        "taken it over. Give each loop a reader of its own, or pass make_petastorm_dataset a "
                        "function that makes the reader, such as lambda: make_reader(url)."
                    )
                if (element := next(elements, _END)) is _END:
                    break
            yield element
        if not is_whole:  # A reader that never ends may go on where it stood.
            raise self._one_loop_only()

    def check_running(self) -> None:
        if getattr(self._reader, "stopped", False):
            raise stopped_error()

    def _rewind(self, *, is_first: bool) -> bool:
        """Returns False if the reader stays where an earlier loop has left it."""
        reader = self._reader
        if getattr(reader, "has_loaded_state", False):
            return True
        if getattr(reader, "_is_resuming", False):
            raise RuntimeError(
                f"An earlier loop, perhaps a peek, went on from the states in this {type(reader).__name__} "
                "and stopped early. It cannot go back there. Call its reset() to begin a whole loop, and "
                "then load the states again if you want their rest. Or use petastorm_repeat.mix."
            )
        if _is_petastorms(reader):
            if not (is_first and reader.num_epochs == 1 and _is_surely_unread(reader)):
                _begin_one_epoch(reader)
            return True
        if not hasattr(reader, "reset"):
            if not is_first and getattr(reader, "last_row_consumed", False):
                raise self._one_loop_only()
            return is_first or not isinstance(reader, Iterator)
        try:
            reader.reset()
        except NotImplementedError:  # It wraps a reader of Petastorm's.
            if is_first or getattr(reader, "num_epochs", None) is None:
                return is_first
            deque(_to_the_end(reader), maxlen=0)
            reader.reset()
        return True

    def _one_loop_only(self) -> RuntimeError:
        return RuntimeError(
            f"A {type(self._reader).__name__} has no reset() that works at any time, so it gives only one "
            "loop, and this one lacks the rows that an earlier one took. Make a new reader for each loop."
        )


class Repeated(Passes):
    """An iterable whose every loop is whole."""

    def __init__(self, elements: Iterable[Any]):
        self._elements = elements

    def elements(self) -> Generator[Any, None, None]:
        yield from self._elements


class Remade(Passes):
    """Makes a new reader for each pass. The one that gave the schema serves the first."""

    def __init__(self, first: Any, make: Callable[[], Any]):
        self._unused, self._make = [first], make

    def elements(self) -> Generator[Any, None, None]:
        try:
            reader = self._unused.pop()
        except IndexError:
            reader = self._make()
        try:
            if passes_of(reader) != 1:
                _begin_one_epoch(reader)
            yield from _to_the_end(reader)
        finally:
            _close(reader)

    def release(self) -> None:
        while self._unused:
            _close(self._unused.pop())


def _note_read_ahead(reader: Any) -> None:
    """The places of a WeightedSamplingReader's readers now run ahead of the loop."""
    for each in getattr(reader, "_readers", ()):
        each._is_read_ahead = True
        _note_read_ahead(each)


def _close(reader: Any) -> None:
    reader.stop()
    reader.join()


def _to_the_end(reader: Any) -> Iterator[Any]:
    """Petastorm's thread pool sometimes reports the end while its last row groups are being handed out.

    By the second time it is asked, they all have been.
    """
    while True:
        for element in reader:  # `yield from` would close a reader that has a close().
            yield element
        if not _is_petastorms(reader) or (element := next(reader, _END)) is _END:
            return
        yield element


def _begin_one_epoch(reader: Any) -> None:
    """Its own reset() works only at the end, and begins all its epochs with no sign of where each ends."""
    ventilator = reader.ventilator
    ventilator.stop()
    deque(_to_the_end(reader), maxlen=0)  # the few row groups that were under way
    ventilator._current_item_to_ventilate, ventilator._iterations_remaining = 0, 1
    ventilator._stop_requested = reader.last_row_consumed = False
    ventilator.start()


def passes_of(reader: Any) -> int | None:
    """The passes in one iteration. Petastorm's reader gives an epoch in each, and any other all it has."""
    return reader.num_epochs if _is_petastorms(reader) else 1


def may_be_shuffled(reader: Any) -> bool:
    """A process pool gives its row groups as they arrive."""
    if not _is_petastorms(reader):
        return True
    return bool(reader.ventilator._randomize_item_order or getattr(_worker(reader), "_shuffle_rows", True))


def check_rows_stay_whole(reader: Any) -> None:
    """Petastorm shuffles a row group anew for each of its reads, and then puts the parts together."""
    if not _is_petastorms(reader):
        return
    items, worker = reader.ventilator._items_to_ventilate, _worker(reader)
    is_cut = any(item["shuffle_row_drop_partition"][1] > 1 or item["worker_predicate"] for item in items)
    # With a seed, its row reader shuffles alike each time.
    if not is_cut or getattr(worker, "_shuffle_seed", None) is not None:
        return
    problem = (
        "If shuffle_rows is combined with a predicate or with shuffle_row_drop_partitions, Petastorm loses, "
        "repeats or mixes up rows. Leave shuffle_rows off and call .shuffle(k), or use petastorm_repeat's "
        "reader."
    )
    if worker is None:
        warn_caller(f"Petastorm's process pool does not show whether shuffle_rows is on. {problem}")
    elif worker._shuffle_rows:
        raise ValueError(problem)


def _worker(reader: Any) -> Any:
    """None for a process pool."""
    pool = reader._workers_pool
    return (
        pool._workers[0]._worker_impl if hasattr(pool, "_results_queues") else getattr(pool, "_worker", None)
    )


def _is_petastorms(reader: Any) -> bool:
    """Any other, such as a later version without these members, is read through its public methods alone."""
    return hasattr(reader, "_workers_pool") and hasattr(
        getattr(reader, "ventilator", None), "_items_to_ventilate"
    )


def _is_surely_unread(reader: Any) -> bool:
    if not _is_petastorms(reader) or reader.last_row_consumed:
        return False
    pool = reader._workers_pool
    if hasattr(pool, "_results_queues"):  # threads: every result that was put is still queued
        return all(_is_untouched(queue) for queue in pool._results_queues)
    if hasattr(pool, "_worker"):  # dummy: the worker opens the dataset when it is first asked
        return pool._worker._dataset is None
    return False


def _is_untouched(queue: Any) -> bool:
    with queue.mutex:
        return bool(queue.unfinished_tasks == len(queue.queue))
