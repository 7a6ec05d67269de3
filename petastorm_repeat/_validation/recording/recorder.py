"""Collects keys as they are delivered, and decides which passes were complete."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from petastorm_repeat._validation import keys
from petastorm_repeat._validation.labels import LabelSample, label_column
from petastorm_repeat._validation.log import Kept, Pass

# Pieces wait to be joined until there are this many, or they hold this many keys.
_PIECES_PER_CHUNK, _KEYS_PER_CHUNK = 1024, 1 << 16

# A table of keys, or plain integers as a NumPy array, which is several times cheaper to make.
_Piece: TypeAlias = Any


class Values(NamedTuple):
    """What is taken from one element, in its framework's own types."""

    parts: Sequence[Any]  # Of the key.
    padding: Any = None
    labels: Any = None

    def plain(self) -> tuple[_Piece, np.ndarray | None, np.ndarray | None]:
        """Copies of the keys, the padding flags and the labels, since a loader may reuse its buffers."""
        piece = _piece(self.parts)
        padding = None if self.padding is None else np.array(keys.as_numpy(self.padding), bool).ravel()
        labels = None if self.labels is None else label_column(self.labels).copy()
        if padding is not None and len(padding) != len(piece):
            raise ValueError(
                f"An element needs one is_padding flag for each key, but has {len(padding)} flags and "
                f"{len(piece)} keys. Use a key with one value for each row."
            )
        if labels is not None and len(labels) != len(piece):
            raise ValueError(
                f"An element needs one label for each key, but has {len(labels)} labels and {len(piece)} "
                "keys. Pass a function as `label`, such as one that finds the class of a one-hot vector."
            )
        return piece, padding, labels


def _piece(parts: Sequence[Any]) -> _Piece:
    first = parts[0]
    if len(parts) == 1 and type(first) in (np.ndarray, np.int64, np.int32) and first.dtype.kind == "i":
        return np.array(first, np.int64).ravel()
    return keys.key_table(parts)


class _Stretch:
    """The keys and labels of one pass so far."""

    def __init__(self, kept: Kept, labels: LabelSample | None = None, padding: int = 0):
        self.count = kept.count
        self.rows = kept.count + padding
        self._kept, self._sample = kept, labels
        self._pieces: list[_Piece] = []
        self._labels: list[np.ndarray] = []

    def add(self, piece: _Piece, padding: np.ndarray | None, labels: np.ndarray | None) -> None:
        self.rows += len(piece)
        if padding is not None and padding.any():
            piece = piece.take(np.flatnonzero(~padding))
            labels = None if labels is None else labels[~padding]
        self.count += len(piece)
        self._pieces.append(piece)
        if labels is not None and len(labels):
            self._labels.append(labels)
        if len(self._pieces) >= _PIECES_PER_CHUNK or self.count - self._kept.count >= _KEYS_PER_CHUNK:
            self.compact()

    def compact(self) -> None:
        pieces, kept = self._pieces, self._kept
        if pieces and all(isinstance(piece, np.ndarray) for piece in pieces):
            pieces = [np.concatenate(pieces)]
        if pieces:
            tables = [pa.table({"key_0": each}) if isinstance(each, np.ndarray) else each for each in pieces]
            self._kept, self._pieces = kept.joined([kept, kept.of(keys.join(tables).combine_chunks())]), []
        if self._labels:
            sample = self._sample or LabelSample.for_batches_of(len(self._labels[0]))
            self._sample, self._labels = sample.extended(np.concatenate(self._labels)), []

    def as_pass(self, number: int | None, batch_size: int | None = None) -> Pass:
        """The pass so far. Its keys stay one object until more are added, so its tally can be reused."""
        self.compact()
        return Pass(number, self._kept, batch_size, self._sample)


class Stream:
    """One iteration of a watched pipeline: a single pass, or several if it is cut."""

    def __init__(
        self, recorder: Recorder, epoch_size: int | None, length: int | None, *, resumed: bool = False
    ):
        self.elements = 0
        self.position = 0  # Of a tf.data iterator, which counts the elements before its checkpoint too.
        self._recorder = recorder
        self._epoch_size = epoch_size
        self._length = length
        self.resumed = resumed  # Restored from a checkpoint or a state, so its start was not seen.
        self._continues = False  # Its start was seen by the validator whose state was loaded.
        self._ended = False
        self._sizes: set[int] = set()
        self._stretch: _Stretch | None = None

    def add(self, values: Values) -> None:
        piece, padding, labels = values.plain()
        with self._recorder.lock:
            self.elements += 1
            self._recorder.rows += len(piece)
            self._sizes.add(len(piece))
            while len(piece) or self._epoch_size is None:
                stretch = self._open()
                room = len(piece) if self._epoch_size is None else self._epoch_size - stretch.rows
                if room >= len(piece):
                    return stretch.add(piece, padding, labels)
                columns = (piece, padding, labels)
                stretch.add(*(None if each is None else each[:room] for each in columns))
                piece, padding, labels = (None if each is None else each[room:] for each in columns)

    def end(self) -> None:
        with self._recorder.lock:
            self._ended = True
            recorder = self._recorder
            # A state saved after an epoch's last element may resume with a rest that is empty.
            if self._stretch or recorder.interrupted or not recorder.was_just_loaded:
                (self._stretch or self._open()).compact()
            recorder.was_just_loaded = False

    def forget(self) -> None:
        """If more elements come, they go where a new stream's would."""
        self._stretch = None

    @property
    def is_over(self) -> bool:
        return self._ended or self.elements == self._length

    def _open(self) -> _Stretch:
        recorder = self._recorder
        if self._stretch is None and recorder.interrupted:
            self._stretch, recorder.interrupted = recorder.interrupted, None
            self.resumed, self._continues = False, True
            recorder.watched.append((self, self._stretch))
        if self._stretch is None or (self._epoch_size and self._stretch.rows >= self._epoch_size):
            if self._stretch is not None:
                self._stretch.compact()
            if self.resumed:  # Nothing tells where its epochs end.
                self._epoch_size = None
            self._stretch = recorder.new_stretch()
            recorder.watched.append((self, self._stretch))
        recorder.was_just_loaded = False
        return self._stretch

    def is_complete(self, stretch: _Stretch, epoch_rows: int | None) -> bool:
        if self.resumed:
            return stretch.count == epoch_rows
        if self.is_over:
            return True
        if self._epoch_size is not None:
            return stretch.rows == self._epoch_size
        # Keras stops a pass of unknown length after as many batches as the first had, before its end.
        is_unknown = self._length is None or self._continues
        return is_unknown and epoch_rows is not None and stretch.count >= epoch_rows > 0

    def batch_size(self, stretch: _Stretch) -> int | None:
        return max(self._sizes) if stretch is self._stretch and len(self._sizes) == 1 else None


class History(NamedTuple):
    """What a recorder needs to go on in another process."""

    watched: tuple[Pass, ...]
    by_hand: tuple[Pass, ...]
    padding: int  # The padding rows of the last watched pass.
    position: int  # Of the last stream.
    bad_keys: pa.Table | None


class Recorder:
    def __init__(self, keep: type[Kept]):
        self.lock = threading.RLock()
        self.rows = 0  # Of all watched passes.
        self.watched: list[tuple[Stream, _Stretch]] = []
        self.backlogs: list[Callable[[], None]] = []  # Each adds elements that were delivered some time ago.
        self.interrupted: _Stretch | None = None  # From a loaded state. The next stream goes on with it.
        self.was_just_loaded = False
        self._loaded_position = 0
        self._nothing = keep.joined([])
        self._earlier: tuple[Pass, ...] = ()
        self.loaded_epochs = 0  # Whole or begun.
        self.bad_keys: pa.Table | None = None
        self._recorded: dict[int, _Stretch] = {}
        self._recorded_sizes: dict[int, list[int]] = {}

    def __getstate__(self) -> dict[str, Any]:
        self.catch_up()
        return {name: value for name, value in vars(self).items() if name not in ("lock", "backlogs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock(), backlogs=[])

    def new_stretch(self) -> _Stretch:
        return _Stretch(self._nothing)

    def has_loaded(self, position: int) -> bool:
        return self.was_just_loaded and position < self._loaded_position

    def catch_up(self) -> None:
        with self.lock:
            for backlog in self.backlogs:
                backlog()

    def note_bad(self, tables: Sequence[pa.Table]) -> None:
        if tables:
            joined = keys.join([*([] if self.bad_keys is None else [self.bad_keys]), *tables])
            self.bad_keys = joined.group_by(joined.column_names).aggregate([])

    def record(self, epoch: int, values: Values) -> None:
        piece, _, labels = values.plain()
        with self.lock:
            self._recorded.setdefault(epoch, self.new_stretch()).add(piece, None, labels)
            sizes = self._recorded_sizes.setdefault(epoch, [])
            if len(sizes) < 2 or len(piece) not in sizes:
                sizes.append(len(piece))

    def history(self, epoch_rows: int | None) -> History:
        """`epoch_rows` is an epoch's size, if known."""
        with self.lock:
            self.catch_up()
            watched = list(self._earlier)
            counts = [one.keys.count for one in watched if one.number is not None]
            for stream, stretch in self.watched:
                rows = counts[0] if epoch_rows is None and counts else epoch_rows
                if stream.is_complete(stretch, rows):
                    watched.append(stretch.as_pass(len(counts), stream.batch_size(stretch)))
                    counts.append(stretch.count)
                else:
                    watched.append(stretch.as_pass(None))
            if self.interrupted:
                watched.append(self.interrupted.as_pass(None))
            by_hand = []
            for epoch, stretch in sorted(self._recorded.items()):
                sizes = self._recorded_sizes.get(epoch, [])
                by_hand.append(
                    stretch.as_pass(epoch, sizes[0] if len(sizes) == 2 and len(set(sizes)) == 1 else None)
                )
            last = self.interrupted or (self.watched[-1][1] if self.watched else None)
            position = self.watched[-1][0].position if self.watched else self._loaded_position
            return History(
                tuple(watched), tuple(by_hand), last.rows - last.count if last else 0, position, self.bad_keys
            )

    def load(self, history: History) -> None:
        with self.lock:
            self.catch_up()
            for stream, _ in self.watched:
                stream.forget()
            self._earlier, self.watched, self.interrupted = history.watched, [], None
            if history.watched and (last := history.watched[-1]).number is None:
                self._earlier = history.watched[:-1]
                self.interrupted = _Stretch(last.keys, last.labels, history.padding)
            self._recorded = {one.number or 0: _Stretch(one.keys, one.labels) for one in history.by_hand}
            self._recorded_sizes, self.was_just_loaded = {}, bool(history.watched)
            self._loaded_position, self.bad_keys = history.position, history.bad_keys
            self.loaded_epochs = sum(one.number is not None for one in self._earlier) + bool(self.interrupted)

    def passes(self, epoch_rows: int | None) -> tuple[Pass, ...]:
        """Every pass so far, in the order of their starts. Keys added by hand follow their epoch's others."""
        history = self.history(epoch_rows)
        by_hand, passes = {one.number: one for one in history.by_hand}, []
        for one in history.watched:
            more = by_hand.pop(one.number, None)
            passes.append(replace(one, keys=one.keys.joined([one.keys, more.keys])) if more else one)
        return (*passes, *by_hand.values())
