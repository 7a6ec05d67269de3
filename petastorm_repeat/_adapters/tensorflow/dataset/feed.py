"""Answers a tf.data iterator's requests for packed chunks.

The iterator holds its state, in bytes. A request depends on nothing else, so a checkpoint of the iterator
restores in a new process. The cursors kept here only save work.
"""

from __future__ import annotations

import secrets
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from petastorm_repeat._adapters.tensorflow.dataset.chain import Chain
from petastorm_repeat._formats.tf_checkpoint import CheckpointFormat
from petastorm_repeat._operators.shuffle import SlidingShuffle
from petastorm_repeat._order.randomness import Purpose, bits
from petastorm_repeat._order.ranges import PassContext
from petastorm_repeat._order.state import State
from petastorm_repeat._runtime.cursor import Cursor
from petastorm_repeat._runtime.pipeline import Pipeline

UNSTARTED = b""
_ENDED = b"ended"
_MOST_READING = 32
_ITERATORS_REMEMBERED = 256


@dataclass
class _Iterator:
    cursor: Cursor | None = None  # None while it is being read
    was_closed: bool = False
    error: Exception | None = None
    has_only_empty_passes: bool = False


class Feed:
    def __init__(self, chain: Chain, pipeline: Pipeline):
        runtime, packer = chain.runtime, chain.packer()
        self._chain = chain.for_counting()  # TensorFlow may keep this for ever.
        self._runtime, self._pipeline, self._packer = runtime, pipeline, packer
        self._convert = partial(packer.pack_chunks, pipeline.batch, None)
        self._format = CheckpointFormat(runtime.describe, pipeline.order, pipeline.operators, pipeline.batch)
        self._lock = threading.Lock()
        self._iterators: OrderedDict[str, _Iterator] = OrderedDict()
        # tf.data never says that an iterator was abandoned, so only the latest few keep their read-ahead.
        self._capacity = 2 if pipeline.counts_are_known else 4

    def read(self, saved: bytes, *, within_pass: bool = False) -> list[Any]:
        """The next state and a packed chunk, which is empty at the end."""
        if saved == _ENDED:
            return [_ENDED, *self._packer.empty()]
        token, state = self._open(saved)
        cursor = self._take_cursor(token, state)
        try:
            while (chunks := cursor.next_chunk()) == () and not within_pass:
                pass
        finally:
            self._keep_cursor(token, cursor)
        return [self._format.write(token, cursor.state), *chunks[0]] if chunks else self.read(_ENDED)

    def read_pass(self, defers_errors: bool, saved: bytes) -> list[Any]:
        """ignore_errors() would retry a fault for ever, so under it the next `open_pass` raises the fault."""
        try:
            return self.read(saved, within_pass=True)
        except Exception as error:
            if not defers_errors:
                raise
            self._iterator(self._format.token(saved)).error = error
            return self.read(_ENDED)

    def open_pass(
        self, shuffles: Sequence[SlidingShuffle], watched: range, saved: bytes, number: int
    ) -> list[Any]:
        """The state of the next pass, whether it exists, its shuffles' seeds, and whether to watch it."""
        token, state = self._open(saved)
        iterator = self._iterator(token)
        if iterator.error is not None:
            raise iterator.error
        reached = state if iterator.cursor is None else iterator.cursor.state
        if saved != UNSTARTED:
            state = state.at(state.pass_number + 1)
            state = reached if (reached.pass_number, reached.row) == (state.pass_number, 0) else state
        context = PassContext(state.seed, state.epoch + state.pass_number)
        seeds = [
            bits(Purpose.ELEMENTS, *each.key(context)).random_raw(2) >> np.uint64(1) for each in shuffles
        ]
        iterator.has_only_empty_passes |= bool(watched) and number == watched.start
        gives_up = iterator.has_only_empty_passes and number == watched.stop
        if not state.has_pass and state is reached and iterator.cursor is not None:
            iterator.cursor.next_chunk()  # It sees the end, and tells the clock.
        exists = (
            state.has_pass
            and not gives_up
            and not (reached.has_ended and reached.pass_number <= state.pass_number)
        )
        seeds_array = np.array(seeds, np.int64).reshape(len(shuffles), 2)
        return [
            self._format.write(token, state),
            bool(exists),
            seeds_array,
            bool(iterator.has_only_empty_passes),
        ]

    def note_element(self, saved: bytes) -> bool:
        """The watched pass is not empty."""
        self._iterator(self._format.token(saved)).has_only_empty_passes = False
        return True

    def close(self) -> None:
        """It takes no lock, since the garbage collector calls it."""
        self._iterators = OrderedDict()

    def _open(self, saved: bytes) -> tuple[str, State]:
        self._runtime.check_running()
        if saved != UNSTARTED:
            return self._format.read(saved)
        token, cursor = secrets.token_hex(8), self._cursor(self._pipeline, self._chain.next_start())
        cursor.begin()
        self._iterator(token).cursor = cursor
        return token, cursor.state

    def _iterator(self, token: str) -> _Iterator:
        with self._lock:
            iterators = self._iterators
            iterator = iterators.setdefault(token, _Iterator())
            iterators.move_to_end(token)
            if len(iterators) > _ITERATORS_REMEMBERED:
                iterators.popitem(last=False)
        return iterator

    def _take_cursor(self, token: str, state: State) -> Cursor:
        iterator, pipeline = self._iterator(token), self._pipeline
        with self._lock:
            cursor, iterator.cursor = iterator.cursor, None
            if iterator.was_closed:  # It was not abandoned after all.
                self._capacity, iterator.was_closed = min(self._capacity + 1, _MOST_READING), False
        if cursor is not None and (cursor.state.pass_number, cursor.state.row) == (
            state.pass_number,
            state.row,
        ):
            return cursor
        if state.pass_number and not state.rows_before and not pipeline.counts_are_known:
            pipeline = replace(
                pipeline, why_not_resumable="a checkpoint that did not count its earlier epochs"
            )
        return self._cursor(pipeline, state)

    def _cursor(self, pipeline: Pipeline, start: State | None) -> Cursor:
        return Cursor(self._runtime, pipeline, self._convert, start, peek_rows=self._chain.peek_rows())

    def _keep_cursor(self, token: str, cursor: Cursor) -> None:
        self._iterator(token).cursor = cursor
        with self._lock:
            reading = [
                each for each in self._iterators.values() if each.cursor and each.cursor.queued is not None
            ]
            for iterator in reading[: -self._capacity]:
                assert iterator.cursor is not None
                iterator.was_closed = True
                iterator.cursor.close()
