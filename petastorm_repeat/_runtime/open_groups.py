"""The only holder of decoded row groups and open decoders, for all shards and sources of one iteration.

A stream, such as a virtual shard, takes a few rows of its group for each window. Each span says which rows
are wanted after it, so a group is opened in the cheapest way that fits, and let go of with its last row.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from petastorm_repeat._columns import Block
from petastorm_repeat._meter import Timing
from petastorm_repeat._order.addresses import Span
from petastorm_repeat._runtime.memory import Allotment, held_bytes
from petastorm_repeat._runtime.spill import SpillFile
from petastorm_repeat._sharing import Once
from petastorm_repeat._sources.base import NO_ROWS, RowGroups, Rows, Source
from petastorm_repeat._sources.limits import Pace, TooLarge, span_limit

Blocks = Callable[[Pace], Generator[Block, None, None]]  # a group's rows, from its first

_MOST_OPEN_FILES = 128
_MOST_GROUPS_OF_A_STREAM = 3
_MOST_DECODINGS = 8  # of one group for one stream. With more, a temporary file is faster.
_DISK_PER_MEMORY = 8  # The temporary file's cap, in memory limits.
_LEAST_STEP_ROWS = 1 << 15


class _Reading:
    """One stream's way through one group. Its requests are served in turn."""

    def __init__(self, blocks: Blocks, step_rows: int, *, copies_end: bool = False):
        """With `copies_end`, the last two windows do not keep the group alive while the next is read."""
        self._pace, self._step_rows, self._copies_end = Pace(), step_rows, copies_end
        self._blocks, self._position = blocks(self._pace), 0
        self._held: deque[tuple[int, Block]] = deque()  # each with the number of its first row

    def rows(self, wanted: range, later: range, most_bytes: float) -> Block | None:
        """None if they are too large to hold."""
        first, nbytes = min(wanted.start, later.start) if later else wanted.start, 0
        while self._position < wanted.stop and nbytes <= most_bytes:
            self._pace.rows = min(
                (first if self._position < first else wanted.stop) - self._position, self._step_rows
            )
            if (block := next(self._blocks, None)) is None:  # The window's count will show it.
                break
            if self._position + block.num_rows > first:
                self._held.append((self._position, block))
                nbytes += block.nbytes
            self._position += block.num_rows
        parts = [block.slice(max(wanted.start - at, 0), max(wanted.stop - at, 0)) for at, block in self._held]
        while self._held and (not later or self._held[0][0] + self._held[0][1].num_rows <= later.start):
            self._held.popleft()
        if not later:
            self._blocks.close()
        is_whole = self._position >= wanted.stop or nbytes <= most_bytes
        rows = Block.concat(parts or [NO_ROWS]) if is_whole else None
        return rows.compacted() if rows and self._copies_end and len(later) <= len(wanted) else rows


@dataclass
class _Part:
    """The rows of a group that a stream may still ask for, and what it takes to keep them."""

    rows: range
    reading: _Reading
    latest: Once | None = None  # Its next request waits for this one.
    files: int = 0
    disk_bytes: int = 0
    must_load: bool = False  # Its first request decodes all its rows.


class OpenGroups:
    """One thread asks it for spans, in the order of the plan. Any worker may then read them."""

    def __init__(self, allotments: Mapping[Source, Allotment], limit: int, streams: int):
        self._allotments, self._limit, self._streams = allotments, limit, streams
        self._parts: dict[Hashable, dict[int, _Part]] = {}  # of each stream, by unit
        self._wholes: weakref.WeakValueDictionary[Hashable, Once[Block]] = weakref.WeakValueDictionary()
        self._kept: set[Once[Block]] = set()  # for as long as this lives
        self._latest_load: Once | None = None
        self._spill = SpillFile()

    def read(
        self, source: Source, stream: Hashable, spans: Sequence[Span], later_units: range
    ) -> list[Callable[[], Rows]]:
        """A job for each span, of one unit each. The stream will want only `later_units` again."""
        if not isinstance(source, RowGroups) or spans[0].is_padding:
            return [partial(source.read, span) for span in spans]
        parts = self._parts.setdefault((source, stream), {})
        if len(spans) > _MOST_GROUPS_OF_A_STREAM and not self._allotments[source].keeps_all:
            parts.clear()  # Scattered samples would keep all the data open.
            return [partial(source.read, span) for span in spans]
        jobs = [self._read(source, parts, span, len(spans)) for span in spans]
        for unit in [unit for unit in parts if unit not in later_units]:
            del parts[unit]
        return jobs

    def _read(self, source: RowGroups, parts: dict[int, _Part], span: Span, among: int) -> Callable[[], Rows]:
        unit, wanted, later = span.unit, range(span.start, span.stop), span.later
        rows = range(min(wanted.start, later.start), max(wanted.stop, later.stop)) if later else wanted
        part = parts.pop(unit, None)
        if part is None or rows.start < part.rows.start or wanted.stop > part.rows.stop:
            is_shared = span.stream is not None and len(wanted) < source.units.rows[unit]
            if source.is_ruled_out(unit) or not (later or is_shared or source.is_large(unit)):
                return partial(source.read, span)
            part = self._open(source, unit, rows, wanted.stop - rows.start, among)
        later = range(later.start, min(later.stop, part.rows.stop))
        serve = partial(part.reading.rows, wanted, later, span_limit(self._limit))
        part.latest = request = Once(partial(_after, part.latest, serve))
        if part.must_load:
            self._latest_load, part.must_load = request, False
        if later:
            parts[unit], part.rows = part, range(later.start, part.rows.stop)
        return lambda: source.finished(request(), span)

    def _open(self, source: RowGroups, unit: int, rows: range, span_rows: int, among: int) -> _Part:
        size, allotment, total = source.size_of(unit), self._allotments[source], int(source.units.rows[unit])
        room, row_bytes = allotment.stream_bytes // among, max(held_bytes(size.decoded) / total, 1)
        step = max(int(min(room, span_limit(self._limit)) / 8 / row_bytes), min(span_rows, _LEAST_STEP_ROWS))
        pieces = partial(source.pieces, unit, max(room - size.decoder, 0), self._streams)
        is_small = size.decoded <= span_limit(self._limit)
        keeps = allotment.keeps_all and self._streams > 1
        if keeps or (is_small and held_bytes(size.decoded) <= room):
            whole = self._whole(source, unit, max(held_bytes(size.decoded), room))
            if keeps:
                self._kept.add(whole)
            return _Part(rows, _Reading(partial(_whole_or_pieces, whole, pieces), step, copies_end=not keeps))
        others = [part for parts in self._parts.values() for part in parts.values()]
        has_file = sum(part.files for part in others) < _MOST_OPEN_FILES
        may_stay_open = (size.decoder <= room and has_file) or len(rows) == span_rows or self._streams == 1
        if may_stay_open and (size.decoder < held_bytes(size.decoded) or not is_small):
            return _Part(rows, _Reading(pieces, step), files=1)
        # The rows are decoded at once, and wait in memory or on disk. What has no room is decoded again.
        nbytes = int(len(rows) * row_bytes)
        on_disk = sum(part.disk_bytes for part in others) + nbytes
        spills = (
            nbytes > _MOST_DECODINGS * max(room, span_rows * row_bytes)
            and on_disk <= _DISK_PER_MEMORY * self._limit
        )
        rows = rows if spills else rows[: max(int(room / row_bytes), 2 * span_rows)]
        blocks: Blocks = pieces
        if is_small:
            blocks = partial(_whole_or_pieces, self._whole(source, unit, span_limit(self._limit)), pieces)
        put = self._spill.put if spills else _in_memory
        load = partial(_loaded, _Reading(blocks, step), rows, max(span_rows, len(rows) // 256), put)
        # One at a time, since a load takes more than the stream's room while it runs.
        return _Part(
            rows, _Reading(load, step), self._latest_load, disk_bytes=nbytes * spills, must_load=True
        )

    def _whole(self, source: RowGroups, unit: int, most_bytes: int) -> Once[Block]:
        return self._wholes.setdefault((source, unit), Once(partial(source.whole, unit, most_bytes)))


def _after(previous: Once | None, serve: Callable[[], Block | None]) -> Block | None:
    if previous is not None:
        previous()
    return serve()


def _whole_or_pieces(whole: Once[Block], pieces: Blocks, pace: Pace) -> Generator[Block, None, None]:
    with contextlib.suppress(TooLarge):  # Text may be much larger than its footer shows.
        yield whole()
        return
    yield from pieces(pace)


def _in_memory(block: Block) -> Callable[[], Block]:
    return lambda: block


def _loaded(
    reading: _Reading, rows: range, step: int, put: Callable[[Block], Callable[[], Block]], _: Pace
) -> Generator[Block, None, None]:
    waiting: deque[Callable[[], Block]] = deque()
    for start in range(0, len(rows), step):
        with Timing("reread") as timing:
            block = reading.rows(rows[start : start + step], rows[start + step :], float("inf"))
            waiting.append(put(timing.made((block or NO_ROWS).compacted())))
    block = None
    yield Block({}, rows.start)  # It stands for the rows that are passed over.
    while waiting:
        yield waiting.popleft()()
