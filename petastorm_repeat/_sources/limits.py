"""How the runtime and a decoder speak of memory."""

from dataclasses import dataclass
from typing import NamedTuple


class TooLarge(Exception):
    """The columns would take more memory than the caller allows."""


class GroupSize(NamedTuple):
    """In bytes, of the columns that are read."""

    decoded: int
    decoder: int  # What reading it a few rows at a time holds.


@dataclass
class Pace:
    """How many rows a decoder should give next. Its caller changes that between blocks."""

    rows: int = 1


def span_limit(memory_limit: int) -> int:
    """The most bytes of one span that are held. A window has a few spans, and a few windows are held."""
    return memory_limit // 8
