"""What a pipeline needs of the place that its rows come from."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from petastorm_repeat._columns.blocks.block import FAILED_ROW, Block, CellError
from petastorm_repeat._meter import Step
from petastorm_repeat._operators.base import BadRow
from petastorm_repeat._order.shards import Units
from petastorm_repeat._order.spans import Span


class Oversized(NamedTuple):
    """The rows of a span that has turned out too large to hold. They are read again at each call."""

    num_rows: int
    blocks: Callable[[], Iterator[Block]]
    nbytes: int = 0  # It holds nothing.


Rows = Block | Oversized
# A read that any thread may do, and about how many bytes it gives.
Read = tuple[Callable[[], Rows], int]


class Source(abc.ABC):
    """Units of stored rows, such as row groups."""

    units: Units
    counts_are_live = True  # A span gives as many rows as it names. A filter may make that untrue.
    is_seekable = True  # Any span can be read at any time. Otherwise only `read_pass` is used.
    fingerprint = ""  # Differs where the rows differ.
    bytes_per_row = 0.0
    step: Step = "read"  # under which its time is counted

    @abc.abstractmethod
    def start_reading(self) -> Callable[[Span], Read]:
        """A function for one iteration, which calls it for each span in turn."""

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

    def check_running(self) -> None:  # noqa: B027
        """Raise if the source has been closed from outside."""

    def release(self) -> None:  # noqa: B027
        """Free what can be made again."""

    @contextlib.contextmanager
    def locating_errors(self, block: Block) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            where = "" if error.row is None else self.locate(block, error.row)
            raise error.kind(
                f"{error} The value is in {where}." if where else str(error)
            ) from error.__cause__
        except Exception as error:
            # The user's own error keeps its type and its message. Python prints notes from 3.11 on.
            if where := self.locate(block, vars(error).pop(FAILED_ROW, None)):
                note, notes = f"It was raised on {where}.", getattr(error, "__notes__", [])
                vars(error)["__notes__"] = [*(each for each in notes if each != note), note]
            raise
