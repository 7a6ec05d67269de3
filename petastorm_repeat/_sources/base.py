"""What a pipeline needs of the place that its rows come from."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from petastorm_repeat._columns.blocks.block import FAILED_ROW, Block, CellError
from petastorm_repeat._columns.nulls.advice import advice
from petastorm_repeat._columns.nulls.in_tensors import NullError
from petastorm_repeat._operators.base import BadRow
from petastorm_repeat._order.addresses import Span, Units
from petastorm_repeat._sources.limits import GroupSize, Pace


class Oversized(NamedTuple):
    """The rows of a span that has turned out too large to hold. They are read again at each call."""

    num_rows: int
    blocks: Callable[[], Iterator[Block]]
    nbytes: int = 0  # It holds nothing.


Rows = Block | Oversized
NO_ROWS = Block({}, 0)


def as_block(rows: Rows) -> Block:
    return Block.concat(list(rows.blocks())) if isinstance(rows, Oversized) else rows


class Source:
    """Units of stored rows, such as row groups."""

    units: Units
    counts_are_live = True  # A span gives as many rows as it names. A filter may make that untrue.
    is_seekable = True  # Any span can be read at any time. Otherwise only `read_pass` is used.
    fingerprint = ""  # Differs where the rows differ.
    bytes_per_row = 0.0

    def read(self, span: Span) -> Rows:
        """Any thread may call it, and nothing is kept."""
        raise NotImplementedError

    @property
    def bad_rows(self) -> list[BadRow]:
        """Those that a source with operators of its own has met."""
        return []

    def counted(self) -> Source:
        """The same source, with live counts."""
        return self

    def address(self, row_id: int) -> tuple[str, int]:
        """The file of a row, and its place there."""
        return "", row_id

    def read_pass(self) -> Iterator[Block]:
        raise NotImplementedError

    def locate(self, block: Block, row: int | None) -> str:
        """Where a row of the block is stored, or else all of its rows. Empty if that is not known."""
        return ""

    def suggested_fills(self, holds_text: bool) -> dict[str, Any]:
        """A fill for each delivered column that has none, and is known to have nulls that need one."""
        return {}

    def check_running(self) -> None:
        """Raise if the source has been closed from outside."""

    def release(self) -> None:
        """Free what can be made again."""

    @contextlib.contextmanager
    def locating_errors(self, block: Block) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            where = "" if error.row is None else self.locate(block, error.row)
            message = f"{error} The value is in {where}." if where else str(error)
            if isinstance(error, NullError):
                message += advice(self.suggested_fills(error.holds_text), error.column)
            raise error.kind(message) from error.__cause__
        except Exception as error:
            # The user's own error keeps its type and its message. Python prints notes from 3.11 on.
            if where := self.locate(block, vars(error).pop(FAILED_ROW, None)):
                note, notes = f"It was raised on {where}.", getattr(error, "__notes__", [])
                vars(error)["__notes__"] = [*(each for each in notes if each != note), note]
            raise


class RowGroups(Source, abc.ABC):
    """A source that decodes a unit only from its start, so the runtime keeps units open between spans."""

    @property
    @abc.abstractmethod
    def footprint(self) -> tuple[GroupSize, int]:
        """The size of its largest unit, and the decoded bytes of all."""

    @abc.abstractmethod
    def size_of(self, unit: int) -> GroupSize: ...

    @abc.abstractmethod
    def is_large(self, unit: int) -> bool:
        """Whether it may be too large to decode at once."""

    @abc.abstractmethod
    def is_ruled_out(self, unit: int) -> bool:
        """Whether it is known to give no rows, though it stands in the plan."""

    @abc.abstractmethod
    def whole(self, unit: int, most_bytes: int) -> Block:
        """Raises TooLarge if it turns out larger."""

    @abc.abstractmethod
    def pieces(self, unit: int, buffer_bytes: int, streams: int, pace: Pace) -> Generator[Block, None, None]:
        """The same rows, a few at a time. `streams` such readings share the workers."""

    @abc.abstractmethod
    def finished(self, block: Block | None, span: Span) -> Rows:
        """What `read` gives, from the span's part of those rows. None stands for rows too large to hold."""
