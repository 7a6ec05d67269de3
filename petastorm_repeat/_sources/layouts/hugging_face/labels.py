"""The names of class labels, which `datasets` notes in each footer."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection, Iterable, Iterator
from itertools import takewhile
from typing import Any

import pyarrow.parquet as pq

_NOTE = b"huggingface"


def class_names(footers: Iterable[pq.FileMetaData], columns: Collection[str]) -> dict[str, list[str]]:
    """The class names of each column of labels, or lists of them. Of other writers, one footer is read."""
    notes = takewhile(bool, ((footer.metadata or {}).get(_NOTE) for footer in footers))
    found: dict[str, set[tuple[str, ...]]] = {}
    for note in dict.fromkeys(notes):
        for column, names in _labels_in(note):
            if column in columns:
                found.setdefault(column, set()).add(names)
    longest = {column: max(sorted(kinds), key=len) for column, kinds in found.items()}
    for column, names in longest.items():
        # Classes that were added later change no number.
        if other := next((each for each in sorted(found[column]) if each != names[: len(each)]), None):
            raise ValueError(
                f"Some files call the classes of {column!r} {list(names)!r:.200} and others "
                f"{list(other)!r:.200}, so one number stands for several classes. Read one subset at a time, "
                "leave the column out with schema_fields, or declare it in a TransformSpec's edit_fields."
            )
    return {column: list(names) for column, names in longest.items()}


def _labels_in(note: Any) -> Iterator[tuple[str, tuple[str, ...]]]:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        for column, feature in json.loads(note)["info"]["features"].items():
            while isinstance(feature, list) or ("feature" in feature and "_type" in feature):
                feature = feature[0] if isinstance(feature, list) else feature["feature"]
            if feature.get("_type") == "ClassLabel":
                yield column, tuple(map(str, feature["names"]))
