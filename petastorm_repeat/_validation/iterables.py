"""Watches any Python iterable."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from petastorm_repeat._validation.fields import Key, padding_flags
from petastorm_repeat._validation.recorder import Recorder, Stream


@dataclass(frozen=True)
class Watch:
    """What to take from a pipeline's elements, and where to put it."""

    recorder: Recorder
    key: Key
    epoch_size: int | None
    skips_padding: bool

    def padding(self, element: Any) -> Any:
        return padding_flags(element) if self.skips_padding else None

    def stream(self, length: int | None, *, resumed: bool = False) -> Stream:
        return Stream(self.recorder, self.epoch_size, length, resumed=resumed)


def watch_iterable(source: Any, watch: Watch) -> Any:
    if inspect.isgenerator(source):  # Keras takes generators only by their type.
        return _elements(source, watch)
    if isinstance(source, Iterator):
        return _WatchedIterator(source, watch)
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise TypeError(
            f"watch() takes a tf.data.Dataset or another iterable, but got {type(source).__name__}. "
            "To hand over keys yourself, use record()."
        )
    return (_WatchedSized if isinstance(source, Sized) else _Watched)(source, watch)


def _length(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):  # Loaders have the method, and raise where they cannot tell.
        return None


def _elements(source: Any, watch: Watch) -> Iterator[Any]:
    stream = watch.stream(_length(source))
    for element in source:
        stream.add(watch.key.parts(element), watch.padding(element))
        yield element
    stream.end()


class _Watched:
    """Iterates as its source does, and has its source's attributes."""

    def __init__(self, source: Any, watch: Watch):
        self._source, self._watch = source, watch

    def __iter__(self) -> Iterator[Any]:
        return _elements(self._source, self._watch)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)


class _WatchedSized(_Watched):
    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return _length(self._source) != 0


class _WatchedIterator(_Watched):
    """Calls of `next()`, from any thread, make one pass, until `reset()`."""

    def __init__(self, source: Any, watch: Watch):
        super().__init__(source, watch)
        self._stream: Stream | None = None

    def __next__(self) -> Any:
        try:
            element = next(self._source)
        except StopIteration:
            if self._stream is not None:
                self._stream.end()
            raise
        with self._watch.recorder.lock:
            if self._stream is None:
                self._stream = self._watch.stream(None)
        self._stream.add(self._watch.key.parts(element), self._watch.padding(element))
        return element

    next: Callable[..., Any] = __next__

    def reset(self) -> None:
        self._source.reset()
        self._stream = None
