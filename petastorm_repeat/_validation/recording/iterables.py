"""Watches any Python iterable."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from petastorm_repeat._validation.fields import Key, padding_flags
from petastorm_repeat._validation.recording.recorder import Recorder, Stream, Values


@dataclass(frozen=True)
class Watch:
    """What to take from a pipeline's elements, and where to put it."""

    recorder: Recorder
    key: Key
    label: Key | None
    epoch_size: int | None
    skips_padding: bool
    bad_keys: Callable[[], list[Any]]

    def values(self, element: Any) -> Values:
        found = self.found_in(element)
        return found._replace(parts=self.key.of_samples(found.parts))

    def found_in(self, element: Any) -> Values:
        """It works inside a graph too."""
        labels, *others = [None] if self.label is None else self.label.parts(element)
        if others:
            raise ValueError("A label function must return one label for each sample, but returned a tuple.")
        return Values(self.key.parts(element), padding_flags(element) if self.skips_padding else None, labels)

    def stream(self, length: int | None, *, resumed: bool = False) -> Stream:
        return Stream(self.recorder, self.epoch_size, length, resumed=resumed)


def watch_iterable(source: Any, watch: Watch) -> Any:
    if inspect.isgenerator(source):  # Keras takes generators only by their type.
        return _elements(source, watch, watch.stream(None))
    if isinstance(source, Iterator):
        return (_WatchedReader if hasattr(source, "last_row_consumed") else _WatchedIterator)(source, watch)
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise TypeError(
            f"watch() takes a tf.data.Dataset or another iterable, but got {type(source).__name__}. "
            "To hand over keys yourself, use record()."
        )
    return (_WatchedSized if isinstance(source, Sized) else _Watched)(source, watch)


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):  # Loaders have the method, and raise where they cannot tell.
        return None


def _batches_left(source: Any) -> int | None:
    try:
        left = source.batches_left
    except (AttributeError, TypeError):
        return None
    return left if isinstance(left, int) else None


def _elements(source: Any, watch: Watch, stream: Stream) -> Iterator[Any]:
    for element in source:
        stream.add(watch.values(element))
        yield element
    stream.end()


class _Watched:
    """Iterates as its source does, and has its source's attributes. Each loop is one pass."""

    def __init__(self, source: Any, watch: Watch):
        self._source, self._watch = source, watch
        self._stream: Stream | None = None  # The latest since the source was moved.
        self._resumes = False

    def __iter__(self) -> Iterator[Any]:
        # After an abandoned loop, only the source knows whether it offers a loaded state's rest again.
        if self._stream is not None and self._stream.is_over:
            self._resumes = False
        yield from _elements(self._source, self._watch, self._begin())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._source, name)
        if name == "set_epoch" and not isinstance(self._source, Iterator):
            return functools.partial(self._set_epoch, found)
        if name in ("reset", "set_epoch"):
            return functools.partial(self._restart, found)
        return functools.partial(self._load, found) if name == "load_state_dict" else found

    def _begin(self) -> Stream:
        whole, left = length_of(self._source), _batches_left(self._source)
        is_rest = self._resumes or (whole is not None and left is not None and left < whole)
        # Nothing tells where a resumed stream's epochs end, so one that is cut is taken to start with one.
        resumed = is_rest and self._watch.epoch_size is None
        self._stream = self._watch.stream(whole if left is None else left, resumed=resumed)
        return self._stream

    def _restart(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        self._stream, self._resumes = None, False
        return result

    def _set_epoch(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A loader keeps a loaded state when it is told the epoch that it is in."""
        is_waiting = self._resumes and not (self._stream is not None and self._stream.is_over)
        before = getattr(self._source, "epoch", None)
        result = self._restart(method, *args, **kwargs)
        self._resumes = is_waiting and getattr(self._source, "epoch", None) == before
        return result

    def _load(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        self._stream, self._resumes = None, True
        return result


class _WatchedSized(_Watched):
    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return length_of(self._source) != 0


class _WatchedIterator(_Watched):
    """Calls of `next()`, from any thread, make one pass, until the source ends or is moved."""

    def __init__(self, source: Any, watch: Watch):
        super().__init__(source, watch)
        self._has_ended = False
        self._lock = threading.RLock()  # So that no thread records an element after another saw the end.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def __iter__(self) -> Iterator[Any]:
        # The source's own __iter__ may rewind it, so next() cannot be taken to have begun this pass.
        yield from _elements(self._source, self._watch, self._begin())
        self._has_ended = True

    def __next__(self) -> Any:
        with self._lock:
            stream = self._current_stream()
            try:
                element = next(self._source)
            except StopIteration:
                stream.end()
                self._has_ended = True
                raise
            self._stream_of_element(stream).add(self._watch.values(element))
            return element

    next: Callable[..., Any] = __next__

    def _begin(self) -> Stream:
        stream = super()._begin()
        self._resumes = self._has_ended = False
        return stream

    def _current_stream(self) -> Stream:
        return self._stream or self._begin()

    def _stream_of_element(self, stream: Stream) -> Stream:
        # An element after the end shows that the source was rewound behind our back.
        return self._begin() if self._has_ended else stream


class _WatchedReader(_WatchedIterator):
    """A reader has one cursor, which `next()` and loops share. Ours also tell which epoch they are in."""

    def __init__(self, source: Any, watch: Watch):
        super().__init__(source, watch)
        self._epoch = self._current_epoch()
        self._looped: Stream | None = None

    def __iter__(self) -> Iterator[Any]:
        with self._lock:
            stream = self._current_stream()
            # A second loop is a pass of its own: if it only goes on, it lacks what the first one took.
            self._looped = self._begin() if stream is self._looped or self._has_ended else stream
        while True:
            try:
                element = next(self)
            except StopIteration:
                return
            self._looped = self._stream
            yield element

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name == "epoch" and callable(found):
            return lambda *args, **kwargs: watch_iterable(found(*args, **kwargs), self._watch)
        return found

    def _begin(self) -> Stream:
        self._stream = self._watch.stream(None, resumed=self._resumes)
        self._resumes = self._has_ended = False
        self._epoch = self._current_epoch()
        return self._stream

    def _current_stream(self) -> Stream:
        if self._current_epoch() != self._epoch:  # It was moved, and not through this object.
            self._stream = None
        return super()._current_stream()

    def _stream_of_element(self, stream: Stream) -> Stream:
        before, self._epoch = self._epoch, self._current_epoch()
        if stream.resumed and self._epoch != before and self._watch.epoch_size is not None:
            return self._begin()  # From here on the cuts are known again.
        return super()._stream_of_element(stream)

    def _load(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            stream, before = self._current_stream(), self._state()
            result = super()._load(method, *args, **kwargs)
            if before is not None and before == self._state():  # Nothing moved, so the pass goes on.
                self._stream, self._resumes, self._looped = stream, False, None
                self._epoch = self._current_epoch()
            return result

    def _current_epoch(self) -> int | None:
        return getattr(self._source, "current_epoch", None)

    def _state(self) -> Any:
        try:
            return self._source.state_dict()
        except (AttributeError, ValueError, RuntimeError):  # It has none, or none at this place.
            return None
