"""The files that were found at one location."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow.fs as pafs


@dataclass
class Found:
    folder: str | None  # where partition folders start; None for a single file
    data: list[pafs.FileInfo]  # sorted by path, zero-byte files included
    sidecars: dict[str, pafs.FileInfo] = field(default_factory=dict)
    is_glob: bool = False
    entries: Sequence[pafs.FileInfo] = ()  # all that was listed, hidden files too
